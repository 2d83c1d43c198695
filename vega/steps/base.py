"""The base of all steps."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

from vega.config.attributes import Config, declared_config, private_config
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, typed
from vega.registry.scope import current_scope, running_scope
from vega.report.models import Model
from vega.report.server import ReportServer
from vega.steps.context import CheckContext, StepContext
from vega.steps.inputs import check_inputs
from vega.steps.work import Work
from vega.storage.task_ops import TaskOps


class PipeStep:
    """Override `do`. Further constructor arguments are keys of the `pipe_step` section."""

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="alias pretrained_folder")
    task = TaskOps()
    settings_class: ClassVar[type | None] = None  # whose fields are further keys of `pipe_step`
    _launcher: ClassVar[str | None] = None  # that its trainings are spread by, unless the file names another
    _has_a_trainer: ClassVar[bool] = False
    _has_tasks: ClassVar[bool] = False
    _trains_finally: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        step = super().__new__(cls)
        if (template := declared_config(cls)) and (scope := running_scope()):  # Vega fills it before the constructor
            step.config = private_config(template, typed(Node.of(scope.section.get("pipe_step"))).plain())
        return step

    def __init__(self, name: str | None = None, **kwargs: Any) -> None:
        self.name = self._context.name

    @property
    def _context(self) -> StepContext:
        context: StepContext = current_scope().step
        return context

    @cached_property
    def config(self) -> Config:
        """The step's sections."""
        return Config(self._context.section.plain())

    @property
    def inputs(self) -> list[Model]:
        """The models of the step before, or of `models_folder`, best first."""
        return list(self._context.inputs)

    @property
    def reports(self) -> ReportServer:
        return self._context.reports

    def update_status(self, status: Any, desc: str | None = None) -> None:
        """Leave a message on the step's record. Whether it finished or failed follows from `do` alone."""
        if desc:
            self.reports.store.update_step(self._context.name, message=desc)

    def do(self) -> Sequence[Model] | None:
        """Return the models to hand on. None hands on those in `task.step_path` or, failing that, the inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define do()")

    def estimate_seconds(self) -> float | None:
        """Return how long `do` will take. A forecast never calls `do`, so without this the step is unknown."""
        return None

    @classmethod
    def _work(cls, context: StepContext, arguments: Mapping[str, Any]) -> Work | None:
        """Return the step's trials, if it runs any. That is all it takes to be forecast and to keep a budget."""
        return None

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        """Report mistakes and fill in the outlook, before step one."""
        check_inputs(context)
