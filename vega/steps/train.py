"""The steps that take each input model in turn, to train it fully or only to evaluate it.

A training step may also train baselines and repeat itself with other seeds, to tell whether a search was worth it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from types import MappingProxyType
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from vega.config.binding import bind
from vega.config.node import Node, typed
from vega.errors import RunFailed
from vega.execution.context import CheckContext, InputInfo, StepContext, StepInfo, StepPlan
from vega.execution.journal import desc_of, network_part
from vega.execution.placement import run_trials
from vega.execution.trial_loop import require_success
from vega.networks.spec import brings_weights
from vega.report.models import Model
from vega.report.ranking import rank_key
from vega.report.records import BASELINE_KEY, REPEAT_KEY, SCHEDULE_KEY, Status, TrialRecord
from vega.search.space import MAX_DRAWS, Sample
from vega.search.strategy import FixedTrials, TrialRequest
from vega.seeding import derive_seed
from vega.steps.base import PipeStep, StepArguments
from vega.steps.inputs import check_files, check_inputs, is_network_known, section_with_files
from vega.steps.screening import Measurements, QuotaFilter
from vega.steps.trial_check import SECTIONS, CheckedTrials, Directions, check_sections, check_trials
from vega.storage.files import copy_file
from vega.storage.layout import weights_name
from vega.trainer.cache import Cache
from vega.trainer.job import Role
from vega.trainer.settings import ExportFormat, TrainerSettings
from vega.trainer.trial_config import Candidate

Baseline = Literal["own", "random"]


class FullyTrainPipeStep(PipeStep):
    """Train each model of the step before (or, as a first step, `model`), and score it on the test split."""

    _role: ClassVar[Role] = Role.TRAIN
    _has_a_trainer = _trains_finally = True
    _arguments: StepArguments = MappingProxyType({})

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
    def _step_plan(cls, context: StepContext, arguments: StepArguments) -> StepPlan:
        source = context.info.inputs.step
        if source is not None and not context.inputs:
            raise RunFailed(f"step '{source}' handed no models to step '{context.name}'")
        models = context.inputs or [Model(id=1)]
        place = {model.id: position for position, model in enumerate(models)}

        def ranked(trials: list[TrialRecord]) -> list[TrialRecord]:
            finished = [trial for trial in trials if trial.status is Status.FINISHED and trial.id in place]
            return sorted(finished, key=lambda t: (rank_key(t.performance, context.info.objectives)[:-1], place[t.id]))

        section = section_with_files(context)
        requests = [TrialRequest(trial=model.id, hps=model.hps, desc=model.desc or None) for model in models]
        requests += _comparisons(context, section, models, _baselines(arguments), arguments.get("seeds", 1))
        sources = {r.trial: r.extras.get(REPEAT_KEY, r.trial) for r in requests} if _loads_weights(arguments) else {}
        files = {model.id: model.weights for model in models}
        return StepPlan(
            context=context,
            section=section,
            role=cls._role,
            strategy=lambda: FixedTrials(requests),
            choose=ranked,
            weights={trial: file for trial, source in sources.items() if (file := files.get(source))}.get,
        )

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        check_sections(context, SECTIONS)
        settings = context.section["pipe_step"]
        arguments = bind(cls, settings, context.diagnostics, elsewhere=settings.entries)
        kinds, seeds = _baselines(arguments), arguments.get("seeds", 1)
        section, inputs = check_files(context, context.section, check_inputs(context))
        candidates = inputs.candidates or [Candidate()]
        if not is_network_known(section):
            candidates = [c if c.desc and c.desc.given else replace(c, desc=None) for c in candidates]
        own, handed = section["model"]["model_desc"], candidates[0].desc or Node()
        differs = any(own[key].plain() != handed[key].plain() for key in ("type", "modules"))
        if own.given and handed.given and differs and "own" not in kinds:
            context.diagnostics.warn(own, "is not used, since the step takes the networks of its input models")
        if not _loads_weights(arguments):
            candidates = [Candidate(hps=candidate.hps, desc=candidate.desc) for candidate in candidates]
        sampled = inputs.step is not None
        baselines = _check_baselines(replace(context, section=section), inputs, kinds, seeds)
        trials = check_trials(context, section, candidates, cls._role, sampled, after=baselines)
        plan, objectives = trials.plan, inputs.upstream[0].objectives if inputs.upstream else {}
        if plan and plan.metrics():
            objectives = Directions.of(context, inputs, plan).main_objective(context.section)
        if plan and isinstance(plan.settings, TrainerSettings) and cls._role is Role.TRAIN:
            _check_calibration(context, section, plan.settings, bool(inputs.candidates) and _loads_weights(arguments))
        if cls._role is Role.EVALUATE and plan and plan.needs_weights and (inputs.models or not inputs.candidates):
            _check_weights(context, section, candidates)
        planned = None if sampled else (len(candidates) + len(kinds)) * seeds
        return replace(trials.step_info(context.section, inputs), objectives=objectives, planned_trials=planned)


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


def _loads_weights(arguments: StepArguments) -> bool:
    """Tell whether training starts from the input models' weights. With a baseline the default is no, for fairness."""
    given = arguments.get("load_weights")
    return not arguments.get("baseline") if given is None else bool(given)


def _check_weights(context: CheckContext, section: Node, candidates: Sequence[Candidate]) -> None:
    file = section["model"]["pretrained_model_file"]
    has_own = file.given or section["model"]["pretrained"].given or brings_weights(section["model"]["model_desc"])
    if not (has_own or all(model.weights for model in candidates)):
        message = "a benchmark needs weights: give this file, or a models_folder in which every model has them"
        context.diagnostics.error(file, message)


def _check_calibration(context: CheckContext, section: Node, settings: TrainerSettings, inherits: bool) -> None:
    has_weights = (inherits or section["model"]["pretrained_model_file"].given) and settings.load_weights_file
    if settings.calibrate and settings.refit and not has_weights:
        reason = "with `refit`, the temperature is fitted before training, which needs trained weights to start from"
        context.diagnostics.error(section["trainer"]["calibrate"], f"{reason}; put a step without `refit` first")


def _baselines(arguments: StepArguments) -> list[Baseline]:
    named: Baseline | Sequence[Baseline] = arguments.get("baseline") or []
    return list(dict.fromkeys([named] if isinstance(named, str) else named))


def _check_baselines(context: CheckContext, inputs: InputInfo, kinds: Sequence[Baseline], seeds: int) -> CheckedTrials:
    """Check the keys `baseline` and `seeds`, and as a trial the one baseline that is known before the run."""
    diagnostics, section, settings = context.diagnostics, context.section, context.section["pipe_step"]
    if seeds > 1 and (fixed := typed(section["trainer"])["seed"]).given:
        message = f"would make all {seeds} of pipe_step.seeds the same; leave it out, or use general.seed"
        diagnostics.error(fixed, message)
    if kinds and settings["load_weights"].value:
        diagnostics.warn(settings["load_weights"], "gives the models a start that the baseline does not have")
    if "random" in kinds and _latest_search(inputs) is None:
        diagnostics.error(settings["baseline"], "'random' draws from a search's space, and none comes before")
    if "own" in kinds and inputs.candidates:
        own = Candidate(desc=_own_network(section, inputs))
        return check_trials(context, section, [own], Role.TRAIN, sampled=False)
    if "own" in kinds:
        message = "this step trains its own model already, so there is nothing to compare"
        diagnostics.error(settings["baseline"], message)
    return CheckedTrials()


def _comparisons(
    context: StepContext, section: Node, models: Sequence[Model], kinds: Sequence[Baseline], seeds: int
) -> list[TrialRequest]:
    """Return the baselines and the repeats with other seeds, round by round so that a budget treats all kinds alike."""
    picks = _random_picks(context, models[0], seeds) if "random" in kinds else []
    own = TrialRequest(trial=0, desc=_own_network(section, context.info.inputs).plain())
    requests = []
    for turn in range(seeds):
        for model in models if turn else ():
            repeat = TrialRequest(trial=0, hps=model.hps, desc=model.desc or None, extras={REPEAT_KEY: model.id})
            requests.append(repeat)
        requests += [replace(picks[turn] if kind == "random" else own, extras={BASELINE_KEY: kind}) for kind in kinds]
    first = max(model.id for model in models) + 1  # each has an id, and so a seed, of its own
    return [replace(request, trial=number) for number, request in enumerate(requests, first)]


def _own_network(section: Node, inputs: InputInfo) -> Node:
    """Return the step's own network, or else the first that the file gives. A function trainer has none."""
    sections = [section, *(earlier.section for earlier in reversed(inputs.upstream))]
    return next((typed(desc) for each in sections if (desc := each["model"]["model_desc"]).given), Node())


def _latest_search(inputs: InputInfo) -> StepInfo | None:
    """Return the nearest earlier search. A compression does not count, as its space belongs to one trained model."""
    for earlier in inputs.upstream:
        setup = earlier.search.setup if earlier.search else None
        if setup and setup.space.parameters and not (setup.built_in and setup.built_in.inherits_weights):
            return earlier
    return None


def _random_picks(context: StepContext, best: Model, count: int) -> list[TrialRequest]:
    """Draw random baselines from the latest search's space. Settings outside that space stay as `best` has them."""
    searched = _latest_search(context.info.inputs)
    assert searched is not None
    assert searched.search is not None
    space, section = searched.search.setup.space, searched.section
    if not searched.search.has_own_network and best.desc:
        section = section.with_entries({"model": Node({"model_desc": Node.of(best.desc)})})
    measured: Measurements = searched.search.cache.get(_random_picks, dict)  # every forecast draws them again
    quota_filter = QuotaFilter(context.quota, section, Cache(context.info.data.facts), measured)
    kept = {key: value for key, value in best.hps.items() if key not in space.parameters and key != SCHEDULE_KEY}

    def request_of(sample: Sample) -> TrialRequest:
        desc = desc_of(section, TrialRequest(trial=0, hps=network_part(sample)))
        return TrialRequest(trial=0, hps=kept | sample, desc=desc or None)

    rng = Random(derive_seed(context.seed, "baseline"))
    drawn = (request_of(space.draw(rng)) for _ in range(MAX_DRAWS * count))
    picks = list(itertools.islice((pick for pick in drawn if quota_filter.admits(pick.hps, pick.desc)), count))
    if len(picks) < count:
        raise RunFailed(f"only {len(picks)} of {MAX_DRAWS * count:,} random picks are within the quota")
    return picks
