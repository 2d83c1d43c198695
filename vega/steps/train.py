"""The steps that take each input model in turn: to train it fully, or only to evaluate it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, get_args

from pydantic import Field

from vega.config.binding import bind
from vega.config.node import Node
from vega.errors import RunFailed
from vega.report.models import Model
from vega.report.ranking import rank_key
from vega.report.records import BASELINE_KEY, REPEAT_KEY, Status, TrialRecord
from vega.search.strategy import Listed, Order
from vega.steps.base import PipeStep
from vega.steps.baselines import Baseline, check_baselines, comparing_orders, kinds_of
from vega.steps.context import CheckContext, StepContext
from vega.steps.execution import run_trials
from vega.steps.failures import require_success
from vega.steps.inputs import check_files, check_inputs, section_with_files
from vega.steps.objectives import main_objective
from vega.steps.trial_check import SECTIONS, check_sections, check_trials
from vega.steps.work import Work
from vega.storage.files import copy_file
from vega.storage.layout import weights_name
from vega.trainer.job import Role
from vega.trainer.mindspore.settings import ExportFormat
from vega.trainer.recipe import Candidate


class FullyTrainPipeStep(PipeStep):
    """Train each model of the step before (or, as a first step, `model`), and score it on the test split."""

    _role: ClassVar[Role] = Role.TRAIN
    _has_a_trainer = _trains_finally = True
    _arguments: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        name: str | None = None,
        load_weights: bool | None = None,
        baseline: Baseline | list[Baseline] | None = None,
        seeds: Annotated[int, Field(ge=1, le=100)] = 1,
    ) -> None:
        super().__init__(name)
        self._arguments = {"load_weights": load_weights, "baseline": baseline, "seeds": seeds}

    def do(self) -> None:
        work = self._work(self._context, self._arguments)
        trials = run_trials(work)
        self._publish_exports(chosen := work.choose(trials))
        self.reports.publish(self._context.name, chosen)
        require_success([trial for trial in trials if BASELINE_KEY not in trial.extras], of_all=True)

    def _publish_exports(self, trials: Sequence[TrialRecord]) -> None:
        task, step = self.reports.folder, self._context.name
        assert task is not None
        for trial, kind in itertools.product(trials, get_args(ExportFormat)):
            if (path := (task.trial(step, trial.id) / weights_name(trial.id)).with_suffix(f".{kind}")).is_file():
                task.step_output(step).mkdir(parents=True, exist_ok=True)
                copy_file(path, task.step_output(step) / path.name)

    @classmethod
    def _work(cls, context: StepContext, arguments: Mapping[str, Any]) -> Work:
        source = context.outlook.input_step
        if source is not None and not context.inputs:
            raise RunFailed(f"step '{source}' handed no models to step '{context.name}'")
        models = context.inputs or [Model(id=1)]
        place = {model.id: position for position, model in enumerate(models)}

        def ranked(trials: list[TrialRecord]) -> list[TrialRecord]:
            finished = [trial for trial in trials if trial.status is Status.FINISHED and trial.id in place]
            return sorted(
                finished, key=lambda t: (rank_key(t.performance, context.outlook.objectives)[:-1], place[t.id])
            )

        section = section_with_files(context)
        orders = [Order(trial=model.id, hps=model.hps, desc=model.desc or None) for model in models]
        orders += comparing_orders(
            context, section, models, kinds_of(arguments.get("baseline")), arguments.get("seeds", 1)
        )
        sources = {o.trial: o.extras.get(REPEAT_KEY, o.trial) for o in orders} if _loads_weights(arguments) else {}
        files = {model.id: model.weights for model in models}
        return Work(
            context=context,
            section=section,
            role=cls._role,
            strategy=lambda: Listed(orders),
            choose=ranked,
            weights={trial: file for trial, source in sources.items() if (file := files.get(source))},
        )

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        check_sections(context, SECTIONS)
        settings: dict[str, Any] = context.section["pipe_step"].entries  # type: ignore[assignment]
        arguments = bind(cls, context.section["pipe_step"], context.findings, elsewhere=settings)
        kinds, seeds = kinds_of(arguments.get("baseline")), arguments.get("seeds", 1)
        inputs = check_inputs(context)
        section, network_known = check_files(context)
        candidates = inputs or [Candidate()]
        if not network_known:
            candidates = [c if c.desc and c.desc.given else replace(c, desc=None) for c in candidates]
        own, handed = section["model"]["model_desc"], candidates[0].desc
        if (
            own.given
            and "own" not in kinds
            and handed
            and handed.given
            and any(own[key].plain() != handed[key].plain() for key in ("type", "modules"))
        ):
            context.findings.warn(own, "is not used, since the step takes the networks of its input models")
        if not _loads_weights(arguments):
            candidates = [
                replace(candidate, weights=None, trained_on=None, preprocessing={}) for candidate in candidates
            ]
        sampled = context.outlook.input_step is not None
        if baselines := check_baselines(context, section, kinds, seeds):
            check_trials(context, section, baselines, cls._role, sampled=False)
        plan = check_trials(context, section, candidates, cls._role, sampled)
        earlier = context.earlier[context.outlook.input_step].objectives if context.outlook.input_step else {}
        context.outlook.objectives = main_objective(context, plan) if plan and plan.metrics() else earlier
        context.outlook.planned_trials = None if sampled else (len(candidates) + len(kinds)) * seeds
        if cls._role is Role.EVALUATE and plan and plan.needs_weights and not sampled:
            _check_weights(context, section, candidates if inputs is None or context.outlook.input_models else [])


class HorovodTrainStep(FullyTrainPipeStep):
    """As FullyTrainPipeStep, with each model in turn trained on all devices through Horovod."""

    _launcher = "horovod"


class HcclTrainStep(FullyTrainPipeStep):
    """As FullyTrainPipeStep, with each model in turn trained by MindSpore on the Ascend devices of a rank table."""

    _launcher = "hccl"


class BenchmarkPipeStep(FullyTrainPipeStep):
    """Evaluate each model of the step before (or, as a first step, `model` with its weights), without training."""

    _role = Role.EVALUATE
    _trains_finally = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)


def _loads_weights(arguments: Mapping[str, Any]) -> bool:
    """Beside a baseline, which has none, all start from nothing unless the file says."""
    given = arguments.get("load_weights")
    return not arguments.get("baseline") if given is None else bool(given)


def _check_weights(context: CheckContext, section: Node, candidates: Sequence[Candidate]) -> None:
    own = section["model"]["pretrained_model_file"]
    if not (own.given or section["model"]["pretrained"].given) and any(
        candidate.weights is None for candidate in candidates
    ):
        context.findings.error(
            own, "a benchmark needs weights: give this file, or a models_folder in which every model has them"
        )
