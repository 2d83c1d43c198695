"""The steps that take each input model in turn: to train it fully, or only to evaluate it.

The further trainings by which a fully-train step tells whether its search was worth it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field

from vega.config.binding import bind
from vega.config.node import Node, typed
from vega.errors import RunFailed
from vega.execution.context import CheckContext, StepContext, StepInfo, StepPlan
from vega.execution.journal import desc_of, network_part
from vega.execution.placement import run_trials
from vega.execution.trial_loop import require_success
from vega.report.models import Model
from vega.report.ranking import rank_key
from vega.report.records import BASELINE_KEY, REPEAT_KEY, SCHEDULE_KEY, Status, TrialRecord
from vega.search.algorithms import Algorithm
from vega.search.space import MAX_DRAWS, Sample
from vega.search.strategy import FixedTrials, TrialRequest
from vega.seeding import derive_seed
from vega.steps.base import PipeStep
from vega.steps.inputs import check_files, check_inputs, section_with_files
from vega.steps.screening import QuotaFilter
from vega.steps.trial_check import SECTIONS, check_sections, check_trials, main_objective
from vega.storage.files import copy_file
from vega.storage.layout import weights_name
from vega.trainer.cache import Cache
from vega.trainer.engines.mindspore.settings import ExportFormat
from vega.trainer.job import Role
from vega.trainer.trial_config import Candidate

Baseline = Literal["own", "random"]


def kinds_of(baseline: Baseline | Sequence[Baseline] | None) -> list[Baseline]:
    return list(dict.fromkeys([baseline] if isinstance(baseline, str) else baseline or ()))


def baseline_requests(
    context: StepContext, section: Node, models: Sequence[Model], kinds: Sequence[Baseline], seeds: int
) -> list[TrialRequest]:
    """Each has an id, and so a seed, of its own. They go round by round, so that a budget treats all kinds alike."""
    picks = _random_picks(context, models[0], seeds) if "random" in kinds else []
    own = _own_network(section, context.info).plain()

    def rounds() -> Iterator[TrialRequest]:
        for turn in range(seeds):
            for model in models if turn else ():
                yield TrialRequest(trial=0, hps=model.hps, desc=model.desc or None, extras={REPEAT_KEY: model.id})
            for kind in kinds:
                yield replace(
                    picks[turn] if kind == "random" else TrialRequest(trial=0, desc=own), extras={BASELINE_KEY: kind}
                )

    ids = itertools.count(max(model.id for model in models) + 1)
    return [replace(request, trial=next(ids)) for request in rounds()]


def check_baselines(context: CheckContext, section: Node, kinds: Sequence[Baseline], seeds: int) -> list[Candidate]:
    """Return the baselines that are known already, to be checked as trials."""
    diagnostics, info, settings = context.diagnostics, context.info, section["pipe_step"]
    if seeds > 1 and (fixed := typed(section["trainer"])["seed"]).given:
        diagnostics.error(
            fixed, f"would make all {seeds} of pipe_step.seeds the same; leave it out, or use general.seed"
        )
    if kinds and settings["load_weights"].given and settings["load_weights"].value:
        diagnostics.warn(settings["load_weights"], "gives the models a start that the baseline does not have")
    if "random" in kinds and _latest_search(info) is None:
        diagnostics.error(settings["baseline"], "'random' draws from a search's space, and none comes before")
    if "own" not in kinds:
        return []
    if info.input_step is None and info.input_models is None:
        diagnostics.error(
            settings["baseline"], "this step trains its own model already, so there is nothing to compare"
        )
        return []
    return [Candidate(desc=_own_network(section, info))]


def _own_network(section: Node, info: StepInfo) -> Node:
    """The step's own, or else the first that the file gives. A function trainer has none."""
    sections = [section, *(earlier.section for earlier in reversed(info.upstream))]
    return next((typed(desc) for each in sections if (desc := each["model"]["model_desc"]).given), Node())


def _latest_search(info: StepInfo) -> StepInfo | None:
    """A compression's space belongs to one trained model, so it does not count."""
    for earlier in info.upstream:
        algorithm = earlier.search and earlier.search.algorithm
        compresses = isinstance(algorithm, Algorithm) and algorithm.inherits_weights
        if earlier.search and earlier.search.space.parameters and not compresses:
            return earlier
    return None


def _random_picks(context: StepContext, best: Model, count: int) -> list[TrialRequest]:
    """What the latest search did not choose stays as the best model has it."""
    searched = _latest_search(context.info)
    assert searched is not None
    assert searched.search is not None
    space, section = searched.search.space, searched.section
    if not searched.has_own_network and best.desc:
        section = section.with_entries({"model": Node({"model_desc": Node.of(best.desc)})})
    measured: dict[str, Any] = searched.search.memory.setdefault("baselines", {})  # every forecast draws them again
    screen = QuotaFilter(context.quota, section, Cache(context.info.data_facts), measured)
    kept = {key: value for key, value in best.hps.items() if key not in space.parameters and key != SCHEDULE_KEY}

    def request_of(sample: Sample) -> TrialRequest:
        desc = desc_of(section, TrialRequest(trial=0, hps=network_part(sample)))
        return TrialRequest(trial=0, hps=kept | sample, desc=desc or None)

    rng = Random(derive_seed(context.seed, "baseline"))
    drawn = (request_of(space.draw(rng)) for _ in range(MAX_DRAWS * count))
    picks = list(itertools.islice((request for request in drawn if screen.admits(request.hps, request.desc)), count))
    if len(picks) < count:
        raise RunFailed(f"only {len(picks)} of {MAX_DRAWS * count:,} random picks are within the quota")
    return picks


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
        step_plan = self._step_plan(self._context, self._arguments)
        trials = run_trials(step_plan)
        self._publish_exports(chosen := step_plan.choose(trials))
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
    def _step_plan(cls, context: StepContext, arguments: Mapping[str, Any]) -> StepPlan:
        source = context.info.input_step
        if source is not None and not context.inputs:
            raise RunFailed(f"step '{source}' handed no models to step '{context.name}'")
        models = context.inputs or [Model(id=1)]
        place = {model.id: position for position, model in enumerate(models)}

        def ranked(trials: list[TrialRecord]) -> list[TrialRecord]:
            finished = [trial for trial in trials if trial.status is Status.FINISHED and trial.id in place]
            return sorted(finished, key=lambda t: (rank_key(t.performance, context.info.objectives)[:-1], place[t.id]))

        section = section_with_files(context)
        requests = [TrialRequest(trial=model.id, hps=model.hps, desc=model.desc or None) for model in models]
        requests += baseline_requests(
            context, section, models, kinds_of(arguments.get("baseline")), arguments.get("seeds", 1)
        )
        sources = {o.trial: o.extras.get(REPEAT_KEY, o.trial) for o in requests} if _loads_weights(arguments) else {}
        files = {model.id: model.weights for model in models}
        return StepPlan(
            context=context,
            section=section,
            role=cls._role,
            strategy=lambda: FixedTrials(requests),
            choose=ranked,
            weights={trial: file for trial, source in sources.items() if (file := files.get(source))},
        )

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        check_sections(context, SECTIONS)
        settings: dict[str, Any] = context.section["pipe_step"].entries  # type: ignore[assignment]
        arguments = bind(cls, context.section["pipe_step"], context.diagnostics, elsewhere=settings)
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
            context.diagnostics.warn(own, "is not used, since the step takes the networks of its input models")
        if not _loads_weights(arguments):
            candidates = [
                replace(candidate, weights=None, trained_on=None, preprocessing={}) for candidate in candidates
            ]
        sampled = context.info.input_step is not None
        if baselines := check_baselines(context, section, kinds, seeds):
            check_trials(context, section, baselines, cls._role, sampled=False)
        plan = check_trials(context, section, candidates, cls._role, sampled)
        earlier = context.earlier[context.info.input_step].objectives if context.info.input_step else {}
        context.info.objectives = main_objective(context, plan) if plan and plan.metrics() else earlier
        context.info.planned_trials = None if sampled else (len(candidates) + len(kinds)) * seeds
        if cls._role is Role.EVALUATE and plan and plan.needs_weights and not sampled:
            _check_weights(context, section, candidates if inputs is None or context.info.input_models else [])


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
        context.diagnostics.error(
            own, "a benchmark needs weights: give this file, or a models_folder in which every model has them"
        )
