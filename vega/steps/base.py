"""The base of all steps, and the recording of the models that a step hands on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from vega.config.attributes import Config, declared_config, private_config
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node, typed
from vega.errors import RunFailed
from vega.execution.context import CheckContext, StepContext, StepInfo, StepPlan
from vega.registry.scope import current_scope, running_scope
from vega.report import views
from vega.report.models import Model, read_models
from vega.report.records import PASSED_ON, Status, TrialRecord
from vega.report.server import ReportServer
from vega.steps.inputs import check_inputs
from vega.storage.layout import TaskOps, weights_name
from vega.storage.plain_data import plain

StepArguments = Mapping[str, Any]  # the keys of `pipe_step`, bound to the constructor of its class


class PipeStep:
    """The base of every step. Override `do`; further constructor arguments are keys of the `pipe_step` section."""

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="alias pretrained_folder")
    task = TaskOps()
    settings_class: ClassVar[type | None] = None  # whose fields are further keys of `pipe_step`
    # These say which defaults the pipeline fills in before the check.
    _has_a_trainer: ClassVar[bool] = False
    _has_tasks: ClassVar[bool] = False  # each with a trainer of its own
    _launcher: ClassVar[str | None] = None  # of distributed training, unless the file names another
    _trains_finally: ClassVar[bool] = False  # so all processes that torchrun or Slurm started take part

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        step = super().__new__(cls)
        if (template := declared_config(cls)) and (scope := running_scope()):  # Vega fills it before the constructor
            step.config = private_config(template, typed(Node.of(scope.section.get("pipe_step"))).plain())
        return step

    def __init__(self, name: str | None = None, **kwargs: object) -> None:
        self.name = self._context.name

    @property
    def _context(self) -> StepContext:
        context: StepContext = current_scope().step
        return context

    @cached_property
    def config(self) -> Config:
        """The step's sections, with their keys as attributes."""
        return Config(self._context.section.plain())

    @property
    def inputs(self) -> list[Model]:
        """The models of the step before, or of `models_folder`, best first."""
        return list(self._context.inputs)

    @property
    def reports(self) -> ReportServer:
        """The records of the running task."""
        return self._context.reports

    def update_status(self, status: object, desc: str | None = None) -> None:
        """Leave a message on the step's record. Whether it finished or failed follows from `do` alone."""
        if desc:
            self.reports.store.update_step(self._context.name, message=desc)

    def do(self) -> Sequence[Model] | None:
        """Run the step and return its output models. None means those in `task.step_path`, or else the inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define do()")

    def estimate_seconds(self) -> float | None:
        """Return the seconds that `do` will take, for forecasts and budgets. None leaves the step's time unknown."""
        return None

    def _stored_bytes(self, weights: Sequence[float]) -> float:
        """Forecast what a step without trials writes, given the size of each input model. It hands all of them on."""
        return sum(weights)

    @classmethod
    def _step_plan(cls, context: StepContext, arguments: StepArguments) -> StepPlan | None:
        """Return the plan of the step's trials, if it runs any. Forecasts and budgets need nothing more."""
        return None

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        """Report the step's mistakes before any step runs, and return what is known of it."""
        return StepInfo(section=context.section, inputs=check_inputs(context))


def record_handover(context: StepContext, returned: Sequence[Model] | None) -> None:
    """Store a step's output models: those that `do` returned, else those that it wrote, else its input models."""
    store, task = context.reports.store, context.reports.folder
    assert task is not None
    if returned is None and store.step(context.name).best:
        return  # it has published its own trials
    if returned is not None and not (isinstance(returned, Sequence) and all(isinstance(m, Model) for m in returned)):
        raise RunFailed(f"do() must return a list of vega.Model, or None, not {returned!r:.80}")
    folder = task.step_output(context.name)
    written = read_models(folder) if returned is None and folder.is_dir() else []
    rewritten = {model.id: path for model in context.inputs if (path := folder / weights_name(model.id)).is_file()}
    passed_on = [replace(model, weights=rewritten.get(model.id, model.weights)) for model in context.inputs]
    models = returned if returned is not None else written or passed_on
    if len({model.id for model in models}) < len(models):
        raise RunFailed("do() returned two models with the same id")
    records, published = [], []
    for model in models:
        fields = {name: plain(getattr(model, name)) for name in ("hps", "desc", "performance", "fitted_to")}
        records.append(TrialRecord(id=model.id, status=Status.FINISHED, **fields))
        published.append(Model(id=model.id, weights=Path(model.weights) if model.weights else None, **fields))
    views.publish(folder, published)
    with store.transaction():
        for record in records:
            store.save_trial(context.name, record)
    message = store.step(context.name).message
    if models and returned is None and models == list(context.inputs):
        message = f"{PASSED_ON}: {message}" if message else PASSED_ON
    store.update_step(context.name, best=[model.id for model in models], message=message)
