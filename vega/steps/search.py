"""The step that searches: its check, and the plan of its trials. `vega.search.setup` reads its two sections."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vega.config.diagnostics import Diagnostics, raising, suggestion
from vega.config.node import Node, typed
from vega.errors import RunFailed
from vega.execution.context import CheckContext, InputInfo, Limits, SearchInfo, StepContext, StepInfo, StepPlan
from vega.execution.journal import FINDINGS_KEY, users_to_desc
from vega.execution.placement import run_trials
from vega.execution.trial_folders import clean_search
from vega.execution.trial_loop import require_success
from vega.networks.layers import DataShape
from vega.networks.spec import COMPRESSION_KEYS, brings_weights
from vega.registry import ClassFactory, ClassType
from vega.report.records import EXPORTABLE_KEY, Objectives, TrialRecord
from vega.report.views import vega_fields
from vega.search.algorithms import Algorithm
from vega.search.setup import SearchSetup, built_in_algorithm, network_space, read_search, shaped, translated
from vega.search.space import Sample, sample_key
from vega.search.strategy import SearchProblem, Strategy
from vega.steps.base import PipeStep, StepArguments
from vega.steps.inputs import check_files, check_inputs, going_on_from, going_on_from_best, section_with_files
from vega.steps.own_settings import own_settings
from vega.steps.screening import SIZE_SCORES, Measurements, QuotaFilter, SampledNetworks
from vega.steps.trial_check import SECTIONS, CheckedTrials, Directions, check_keys, check_sections, check_trials
from vega.trainer.cache import Cache
from vega.trainer.job import Role
from vega.trainer.latency import DEVICE_LATENCY, TimingLock
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_metrics_only, plan_trial
from vega.trainer.trial_config import Candidate, resolve


class SearchPipeStep(PipeStep):
    """Try hyperparameters and networks, and hand on the best: one, or with several objectives the Pareto front."""

    _has_a_trainer = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def do(self) -> None:
        context = self._context
        trials = run_trials(self._step_plan(context, {}))
        front = publish_front(context, trials)
        for line in front[0].extras.get(FINDINGS_KEY, ()):
            context.progress.note(f"[{context.name}] {line}")
        if context.general.clean_worker_dir and context.reports.folder:
            exportable = [trial.id for trial in trials if trial.extras.get(EXPORTABLE_KEY)]
            clean_search(context.reports.folder, context.name, [trial.id for trial in front], exportable)

    @classmethod
    def _step_plan(cls, context: StepContext, arguments: StepArguments) -> StepPlan:
        section = section_with_files(replace(context, section=translated(context.section)))
        context, section = going_on_from_best(context, section)
        search, quota, key = _search_of(context), context.quota, sample_key(section.plain())
        prepared = search.cache.get((_Prepared, key), lambda: _prepare(context, section, key))
        setup = prepared.setup
        context = replace(context, info=replace(context.info, search=replace(search, setup=setup)))
        if context.reports.folder:  # a simulation during the run goes on using the lock
            prepared.timing_lock.join(context.reports.folder)
        quota_filter = QuotaFilter(quota, prepared.section, Cache(timing_lock=prepared.timing_lock), prepared.measured)
        weights, inherits = None, setup.built_in and setup.built_in.inherits_weights
        if inherits and context.inputs and _takes_inputs_weights(prepared.section, context.inputs[0].desc):
            weights = context.inputs[0].weights
        return StepPlan(
            context=context,
            section=prepared.section,
            role=Role.SEARCH,
            strategy=lambda: _strategy(context, _screened(context, prepared, quota_filter)),
            choose=lambda trials: setup.choose(trials, context.info.objectives),
            weights=lambda trial: weights,
            limits=lambda: Limits(quota.trials.get(context.name, math.inf), search.target, setup.constraint_texts),
            has_own_count=setup.has_own_count,
            users_strategy=setup.built_in is None,
        )

    @classmethod
    def _check(cls, context: CheckContext) -> StepInfo:
        check_sections(context, ["search_algorithm", "search_space", *SECTIONS])
        section, inputs = check_files(context, translated(context.section), check_inputs(context))
        has_own_network = section["model"]["model_desc"].given
        section, network_known = going_on_from(section, inputs.candidates)
        algorithm, parent = built_in_algorithm(section), CheckedTrials()
        if algorithm and algorithm.inherits_weights:
            parent = _check_parent(context, section, algorithm, inputs, network_known)
        shape = _data_shape(context, section, algorithm)
        if (completed := shaped(section, context.diagnostics, shape)) is None:
            return parent.step_info(context.section, inputs)
        info = _check_completed(replace(context, section=completed), inputs, parent, network_known, shape)
        return replace(info, search=replace(info.search, has_own_network=has_own_network)) if info.search else info


def check_function_search(section: Node, diagnostics: Diagnostics, epochs: int) -> StepInfo:
    """Check a search of a plain function, which has no trainer, data or network."""
    setup = read_search(section, diagnostics)[0]
    objectives = Directions(diagnostics).search_objectives(section)
    if setup is None:
        return StepInfo(objectives=objectives)
    search = SearchInfo(setup=setup, epochs=epochs)
    planned = _count_trials(section, search, objectives, diagnostics)
    return StepInfo(search=search, objectives=objectives, planned_trials=planned)


def strategy_for(context: StepContext) -> Strategy:
    """Return the strategy of a search that `check_function_search` has checked."""
    return _strategy(context, _problem(context))


def publish_front(context: StepContext, trials: list[TrialRecord]) -> list[TrialRecord]:
    """Store a search's best trials as its output models, and return them. Raises RunFailed if there are none."""
    require_success(trials, of_all=False)
    setup = _search_of(context).setup
    if not (front := setup.choose(trials, context.info.objectives)):
        wanted = " and ".join(setup.constraint_texts)
        raise RunFailed(f"none of {len(trials)} trials finished" + (f" with {wanted}" if wanted else ""))
    context.reports.publish(context.name, front)
    return front


@dataclass(frozen=True)
class _Prepared:
    """A search with its space expanded for one input model, and a cache of its networks' measurements."""

    key: str  # of the section before it was completed
    section: Node
    setup: SearchSetup
    networks: SampledNetworks | None
    measured: Measurements = field(default_factory=dict)
    timing_lock: TimingLock = field(default_factory=TimingLock)


def _prepare(context: StepContext, section: Node, key: str) -> _Prepared:
    """Expand the search's space again: it may depend on the input model, which the check did not have yet."""
    search, setup = _search_of(context), None
    with raising() as diagnostics:
        completed = shaped(section, diagnostics, search.data_shape)
        if completed is not None and _search_parts(completed) != _search_parts(section):
            setup = read_search(completed, diagnostics)[0]
    assert completed is not None
    shape = next((model.trained_on for model in context.info.outputs if model.trained_on), None)
    networks = SampledNetworks(completed, DataShape.from_json(shape)) if shape else None
    return _Prepared(key, completed, setup or search.setup, networks)


def _search_parts(section: Node) -> tuple[Node, Node]:
    return section["search_space"], typed(section["search_algorithm"])["type"]


def _search_of(context: StepContext) -> SearchInfo:
    assert context.info.search is not None
    return context.info.search


def _problem(context: StepContext) -> SearchProblem:
    search = _search_of(context)
    return SearchProblem(
        space=search.setup.space,
        objectives=context.info.objectives,
        seed=context.seed,
        epochs=search.epochs,
        most_epochs=context.allotment.epochs,
        constraints=search.setup.constraints,
        initial=search.setup.initial,
        has_deadline=context.has_budget and context.allotment.endless,
        warn=context.progress.warning,
    )


def _screened(context: StepContext, prepared: _Prepared, quota_filter: QuotaFilter) -> SearchProblem:
    """Return the problem with the quota as its filter, and with the best of the screened networks first."""
    own = own_settings(prepared.section, context.inherited_hps, prepared.setup.space)
    problem = replace(_problem(context), admits=quota_filter.admits, own=own)
    if prepared.networks:
        problem = prepared.networks.posed(problem)
    if (screen := prepared.setup.screen) is None:
        return problem
    shortlists, key = _search_of(context).shortlists, (prepared.key, context.seed)
    if key not in shortlists:
        shortlists[key] = screen.shortlist(problem, quota_filter.measure, context.screening_limit)
    best = shortlists[key]
    screened = f"screened {best.screened:,} networks by {' and '.join(screen.names)} in {best.seconds:.1f} s"
    context.progress.note(f"[{context.name}] {screened}; the best {len(best.samples):,} go first")
    return replace(problem, initial=[*problem.initial, *best.samples])


def _strategy(context: StepContext, problem: SearchProblem) -> Strategy:
    setup, folder = _search_of(context).setup.within(context.allotment), context.reports.folder
    if setup.warm_start:
        problem = setup.warm_start.applied(problem, context.reports)
    return setup.strategy(problem, lambda trial: vega_fields(context.name, trial, problem.objectives, folder))


def _check_completed(
    context: CheckContext, inputs: InputInfo, parent: CheckedTrials, is_known: bool, shape: DataShape | None
) -> StepInfo:
    """Check a search whose space is expanded, by trying a few samples. `is_known` says if its network is known yet."""
    section, diagnostics, algorithm = context.section, context.diagnostics, built_in_algorithm(context.section)
    setup, space, declared = read_search(section, diagnostics)
    is_built_in = setup is not None and setup.built_in is not None
    if not is_built_in and not section["model"]["model_desc"].given:
        is_known = False  # a user's algorithm may propose whole descriptions
    if described_by_user := users_to_desc(section) is not None:
        is_known = False
        if context.quota.screens_networks or (setup and setup.screen):
            message = "has to_desc, so it cannot be screened; use `constraints`"
            diagnostics.error(section["search_space"]["type"], message)
    if any(key.startswith("network.") for key in declared.keys() - (space.parameters if space else {}).keys()):
        is_known = False  # one of its parameters is broken, and is reported as that
    probes: list[Sample] = space.probes() if space else [{}]
    candidates = [Candidate(hps=_located(probe, declared), desc=Node() if is_known else None) for probe in probes]
    trials = check_trials(context, section, candidates, Role.SEARCH, sampled=True, after=parent)
    plan = trials.plan
    directions = Directions.of(context, inputs, plan or plan_metrics_only(section))
    objectives = directions.search_objectives(section)
    if plan and plan.metrics():  # a built-in trainer, which reads only keys with certain prefixes
        others_may_read = plan.runs_users_code or described_by_user or not is_built_in
        keys = {key: entry["key"] for key, entry in declared.items()}
        check_keys(keys, diagnostics, None if others_may_read else diagnostics.warn)
    elif plan and algorithm and algorithm.needs_network:
        diagnostics.error(section["trainer"], f"{type(algorithm).__name__} works on networks, not on a function")
    saves = getattr(plan and plan.settings, "save_checkpoint", True)
    leaves_weights = algorithm is None or (algorithm.leaves_weights and (saves or algorithm.discovers_several))
    info = replace(trials.step_info(section, inputs), objectives=objectives, leaves_weights=leaves_weights)
    if setup is None:
        return info
    epochs = plan.settings.epochs if plan else 1
    search = SearchInfo(setup=setup, epochs=None if "trainer.epochs" in declared else epochs, data_shape=shape)
    planned = _count_trials(section, search, objectives, diagnostics)
    inputs = _check_warm_start(context, setup, info)
    if plan:
        for bound in setup.constraints:
            directions.check_reported(bound.name, section["search_algorithm"]["constraints"])
        search = replace(search, target=directions.quota_target(context, objectives))
        _check_quota(context, setup, plan, measurable=is_known and is_built_in)
        _check_screen(context, setup, plan, is_known)
    return replace(info, inputs=inputs, search=search, planned_trials=planned)


def _count_trials(step: Node, search: SearchInfo, objectives: Objectives, diagnostics: Diagnostics) -> int | None:
    """Return how many trials the search plans. Making its strategy lets a built-in algorithm object to the problem."""
    setup = search.setup
    if algorithm := setup.built_in:
        problem = SearchProblem(space=setup.space, objectives=objectives, epochs=search.epochs, initial=setup.initial)
        if algorithm.inherits_weights and search.data_shape:  # its target is a matter of sizes
            problem = SampledNetworks(step, search.data_shape).posed(problem)
        with diagnostics.blaming(typed(step["search_algorithm"])):
            return algorithm.strategy(problem, setup.scheduler).planned_trials
    return setup.trials


def _data_shape(context: CheckContext, step: Node, algorithm: Algorithm | None) -> DataShape | None:
    """Read the step's data, if its space may depend on that."""
    if not (context.reads_data and (network_space(step) or (algorithm and algorithm.inherits_weights))):
        return None
    trial_config = resolve(Node({"dataset": step["dataset"]}, step.origin), Candidate(desc=None), Role.SEARCH)
    plan = plan_trial(trial_config, context.diagnostics)
    shape = plan.try_on_data(context.diagnostics, context.cache).data_shape if plan else None
    return DataShape.from_json(shape) if shape else None


def _takes_inputs_weights(step: Node, input_desc: Mapping[str, object] | None) -> bool:
    """Tell whether the network to compress is the input model's, and has no weights of its own."""
    model = step["model"]
    if input_desc is None or model["pretrained_model_file"].given or model["pretrained"].given:
        return False
    ours, theirs = (typed(desc).without(*COMPRESSION_KEYS) for desc in (model["model_desc"], Node.of(input_desc)))
    return bool(ours.plain() == theirs.plain())


def _check_parent(
    context: CheckContext, section: Node, algorithm: Algorithm, inputs: InputInfo, is_known: bool
) -> CheckedTrials:
    """Check the model to compress as it is, with its weights."""
    model, parent, diagnostics = section["model"], next(iter(inputs.candidates), None), context.diagnostics
    has_own = model["pretrained_model_file"].given or model["pretrained"].given or brings_weights(model["model_desc"])
    if algorithm.needs_weights and not has_own:
        lack = None
        if parent is None:
            lack = "put it after a step that trains one, or give pipe_step.models_folder or this file"
        elif inputs.upstream and not inputs.upstream[0].leaves_weights:
            lack = f"step '{inputs.step}' hands on no weights, so put a fully-train step between them"
        elif inputs.models and parent.weights is None:
            lack = "the best model of pipe_step.models_folder has no weights"
        elif is_known and parent.desc is not None and not _takes_inputs_weights(section, parent.desc.plain()):
            lack = "the step describes another network than its input; leave that out, or give this file"
        if lack:
            name = type(algorithm).__name__
            diagnostics.error(model["pretrained_model_file"], f"{name} needs a trained model: {lack}")
    candidates = [Candidate(desc=Node() if is_known else None)]
    trials = check_trials(context, section, candidates, Role.SEARCH, sampled=parent is not None)
    if parent is not None and getattr(trials.plan, "folds", 1) > 1:
        diagnostics.error(section["dataset"], "cannot have `folds` here: the model has trained on the other folds")
    return trials


def _check_warm_start(context: CheckContext, setup: SearchSetup, info: StepInfo) -> InputInfo:
    """Return the step's inputs, with the earlier search that it learns from among them."""
    source, inputs, diagnostics = setup.warm_start, info.inputs, context.diagnostics
    if source is None:
        return inputs
    node = context.section["search_algorithm"]["warm_start"]
    if source.task is None:
        if source.step and source.step in context.earlier:
            return replace(inputs, reads_steps=[*inputs.reads_steps, source.step])
        diagnostics.error(node["step"], f"is not an earlier step{suggestion(source.step or '', context.earlier)}")
    elif context.reads_data:
        with diagnostics.blaming(node):
            usable, count = source.trials(None, setup.space, info.objectives)
            if not usable:
                wanted = ", ".join(info.objectives)
                diagnostics.error(node, f"none of its {count} trials lies in this space and has {wanted}")
            digest = hashlib.sha256(json.dumps([(t.hps, t.performance) for t in usable]).encode()).hexdigest()
            return replace(inputs, digests={**inputs.digests, "warm_start": digest[:16]})
    return inputs


def _check_quota(context: CheckContext, setup: SearchSetup, plan: TrialPlan, measurable: bool) -> None:
    node, diagnostics, quota = context.general.quota, context.diagnostics, context.quota
    step = f"step '{context.name}'"
    if quota.screens_networks and not plan.metrics():
        diagnostics.error(node, f"{step} has a function trainer, whose network cannot be measured beforehand")
    elif DEVICE_LATENCY in {bound.name for bound in quota.bounds} - plan.metrics().keys():
        diagnostics.error(node, f"{step} has no evaluator.device_evaluator to measure {DEVICE_LATENCY}")
    elif quota.screens_networks and measurable and context.reads_data and not diagnostics.error_count:
        smallest = setup.built_in.smallest(setup.space) if setup.built_in else None
        with diagnostics.blaming(node):
            QuotaFilter(quota, context.section, context.cache).require_any(setup.space, smallest)


def _check_screen(context: CheckContext, setup: SearchSetup, plan: TrialPlan, measurable: bool) -> None:
    if setup.screen is None:
        return
    node, diagnostics = typed(context.section["search_algorithm"])["screen"], context.diagnostics
    known = [*ClassFactory.names(ClassType.SCORE), *SIZE_SCORES]
    if not plan.metrics() or not any(key.startswith("network") for key in setup.space.parameters):
        diagnostics.error(node, "compares networks, and this step searches none")
    for name in (name for name in setup.screen.names if name not in known):
        diagnostics.error(node, f"there is no score '{name}'{suggestion(name, known)}")
    if context.reads_data and measurable and not diagnostics.error_count:
        quota_filter = QuotaFilter(context.quota, context.section, context.cache)
        tries = (quota_filter.measure(probe, set(setup.screen.names)) for probe in setup.space.probes(most=8))
        if isinstance(first := next(tries), str) and all(isinstance(found, str) for found in tries):
            diagnostics.error(node, first)


def _located(sample: Sample, declared: dict[str, Node]) -> dict[str, Node]:
    """Give each sampled value the line of its hyperparameter, and its key as the path."""
    return {
        key: Node.of(value, replace(declared[key].origin, path=f"{declared[key].origin.path} ({key})"))
        for key, value in sample.items()
    }
