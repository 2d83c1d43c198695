"""The step that searches."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vega.config.diagnostics import Diagnostics, raising, suggestion
from vega.config.node import Node, typed
from vega.errors import RunFailed
from vega.execution.context import CheckContext, ForAllTrials, Limits, StepContext, StepInfo, StepPlan
from vega.execution.journal import users_describer
from vega.execution.placement import run_trials
from vega.execution.trial_folders import clean_search
from vega.execution.trial_loop import require_success
from vega.networks.layers import DataShape
from vega.networks.spec import COMPRESSION_KEYS
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics, TrialRecord
from vega.report.views import vega_fields
from vega.search.algorithms import Algorithm
from vega.search.setup import (
    SCREENING_SECONDS,
    SearchSetup,
    Shortlist,
    WarmStart,
    built_in_algorithm,
    network_space,
    read_search,
    shaped,
    shortlist,
    translated,
    usable_trials,
    with_earlier,
)
from vega.search.space import Sample, Space, sample_key
from vega.search.strategy import SearchProblem, Strategy
from vega.steps.base import PipeStep
from vega.steps.inputs import check_files, check_inputs, going_on_from, going_on_from_best, section_with_files
from vega.steps.screening import SIZE_SCORES, QuotaFilter, SampledNetworks
from vega.steps.trial_check import (
    SECTIONS,
    check_keys,
    check_sections,
    check_trials,
    function_objectives,
    search_objectives,
    target_direction,
)
from vega.trainer.cache import Cache
from vega.trainer.job import Role
from vega.trainer.latency import DEVICE_LATENCY, TimingLock
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_metrics_only, plan_trial
from vega.trainer.trial_config import Candidate, resolve

_MOST_FOR_SCREENING = 0.15  # of a budget


class SearchPipeStep(PipeStep):
    """Try hyperparameters and networks, and hand on the best: one, or with several objectives the Pareto front."""

    _has_a_trainer = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def do(self) -> None:
        context = self._context
        front = publish_front(context, run_trials(self._step_plan(context, {})))
        if context.general.clean_worker_dir and context.reports.folder:
            clean_search(context.reports.folder, context.name, [trial.id for trial in front])

    @classmethod
    def _step_plan(cls, context: StepContext, arguments: Mapping[str, Any]) -> StepPlan:
        context, section = _completed(context)
        setup, info = _setup_of(context), context.info
        known = _knowledge(context, section)
        if context.reports.folder:  # a simulation beside the run goes on using it
            known.timing_lock.join(context.reports.folder)
        screen = QuotaFilter(context.quota, section, Cache(timing_lock=known.timing_lock), known.measured)
        inherits = isinstance(setup.algorithm, Algorithm) and setup.algorithm.inherits_weights
        inherits = inherits and takes_inputs_weights(section, context.inputs[0].desc if context.inputs else None)
        return StepPlan(
            context=context,
            section=section,
            role=Role.SEARCH,
            strategy=lambda: _strategy(context, known, screen),
            choose=lambda trials: setup.choose(trials, info.objectives),
            weights=ForAllTrials(context.inputs[0].weights if inherits else None),
            limits=lambda: Limits.of(context.quota, context.name, info),
            has_own_count=setup.has_own_count,
            users_strategy=not isinstance(setup.algorithm, Algorithm),
        )

    @classmethod
    def _check(cls, context: CheckContext) -> None:
        check_search(context)


@dataclass
class _Knowledge:
    """Of the networks that a step's samples make."""

    networks: SampledNetworks | None
    measured: dict[str, Metrics | str] = field(default_factory=dict)
    timing_lock: TimingLock = field(default_factory=TimingLock)
    shortlists: dict[int, Shortlist] = field(default_factory=dict)  # by seed


def _completed(context: StepContext) -> tuple[StepContext, Node]:
    """The space may follow from the input model, for which the check had only a stand-in."""
    context, section = going_on_from_best(
        context, section_with_files(replace(context, section=translated(context.section)))
    )
    checked = _setup_of(context)
    if (key := f"sections from {sample_key(section.plain())}") not in checked.memory:
        with raising() as diagnostics:
            completed, setup = shaped(section, diagnostics, context.info.data_shape), None
            if completed is not None and completed["search_space"] != section["search_space"]:
                setup = read_search(completed, diagnostics)[0]
        checked.memory[key] = completed, replace(setup, memory=checked.memory) if setup else checked
    section, setup = checked.memory[key]
    return replace(context, info=replace(context.info, search=setup)), section


def _knowledge(context: StepContext, section: Node) -> _Knowledge:
    shape = next((c.trained_on for c in context.info.candidates if c.trained_on), None)
    fresh = _Knowledge(SampledNetworks(section, DataShape.from_json(shape)) if shape else None)
    known: _Knowledge = _setup_of(context).memory.setdefault(f"networks of {sample_key(section.plain())}", fresh)
    return known


def _setup_of(context: StepContext) -> SearchSetup:
    assert context.info.search is not None
    return context.info.search


def strategy_for(context: StepContext) -> Strategy:
    """For a search that has no network."""
    return _strategy(context, _Knowledge(None), None)


def _strategy(context: StepContext, known: _Knowledge, screen: QuotaFilter | None) -> Strategy:
    setup = _setup_of(context).within(context.allotment)
    objectives, folder = context.info.objectives, context.reports.folder
    problem = SearchProblem(
        space=setup.space,
        objectives=objectives,
        seed=context.seed,
        epochs=context.info.epochs,
        most_epochs=context.allotment.epochs,
        constraints=setup.constraints,
        initial=setup.initial,
        warn=context.progress.warning,
    )
    problem = replace(problem, admits=screen.admits) if screen else problem
    if known.networks:
        problem = known.networks.posed(problem)
    if setup.screen and screen:
        if context.seed not in known.shortlists:
            seconds = context.info.budget_seconds * _MOST_FOR_SCREENING
            known.shortlists[context.seed] = shortlist(setup.screen, problem, screen.measure, seconds)
        best = known.shortlists[context.seed]
        setup.memory[SCREENING_SECONDS] = max(setup.screening_seconds, best.seconds)
        context.progress.note(
            f"[{context.name}] screened {best.screened:,} networks by {' and '.join(setup.screen.names)} in "
            f"{best.seconds:.1f} s; the best {len(best.samples):,} go first"
        )
        problem = replace(problem, initial=[*problem.initial, *best.samples])
    if setup.warm_start:
        problem = with_earlier(problem, setup.warm_start.trials(context.reports))
    return setup.strategy(problem, lambda trial: vega_fields(context.name, trial, objectives, folder))


def publish_front(context: StepContext, trials: list[TrialRecord]) -> list[TrialRecord]:
    require_success(trials, of_all=False)
    if not (front := _setup_of(context).choose(trials, context.info.objectives)):
        wanted = " and ".join(context.info.constraints)
        raise RunFailed(f"none of {len(trials)} trials finished" + (f" with {wanted}" if wanted else ""))
    context.reports.publish(context.name, front)
    return front


def data_shape(step: Node, diagnostics: Diagnostics, cache: Cache) -> DataShape | None:
    """Read the step's data, if its space may depend on that."""
    if not (network_space(step) or getattr(built_in_algorithm(step), "inherits_weights", False)):
        return None
    trial_config = resolve(Node({"dataset": step["dataset"]}, step.origin), Candidate(desc=None), Role.SEARCH)
    plan = plan_trial(trial_config, diagnostics)
    shape = plan and plan.try_on_data(diagnostics, cache).data_shape
    return DataShape.from_json(shape) if shape else None


def takes_inputs_weights(step: Node, input_desc: Mapping[str, Any] | None) -> bool:
    """Tell whether the network to compress is the input model's, and has no weights of its own."""
    model = step["model"]
    if input_desc is None or model["pretrained_model_file"].given or model["pretrained"].given:
        return False
    ours, theirs = (
        typed(desc).without(*COMPRESSION_KEYS).plain() for desc in (model["model_desc"], Node.of(input_desc))
    )
    return bool(ours == theirs)


def check_search(context: CheckContext) -> None:
    diagnostics, info = context.diagnostics, context.info
    check_sections(context, ["search_algorithm", "search_space", *SECTIONS])
    inputs = check_inputs(context)
    section, network_known = check_files(replace(context, section=translated(context.section)))
    info.has_own_network = section["model"]["model_desc"].given
    if inputs and not info.has_own_network:
        section, network_known = going_on_from(section, inputs[0]), network_known and inputs[0].desc is not None
    algorithm = built_in_algorithm(section)
    if algorithm and algorithm.inherits_weights:
        _check_parent(context, section, algorithm, inputs[0] if inputs else None, network_known)
    info.data_shape = data_shape(section, diagnostics, context.cache) if context.reads_data else None
    if (completed := shaped(section, diagnostics, info.data_shape)) is None:
        return
    section = info.section = completed
    setup, space, declared = read_search(section, diagnostics)
    built_in = setup is not None and isinstance(setup.algorithm, Algorithm)
    if not built_in and not section["model"]["model_desc"].given:
        network_known = False  # a user's algorithm may propose whole descriptions
    if described_by_user := users_describer(section) is not None:
        network_known = False
        if context.quota.screens_networks or (setup and setup.screen):
            diagnostics.error(
                section["search_space"]["type"], "has to_desc, so it cannot be screened; use `constraints`"
            )
    if any(key.startswith("network.") for key in declared.keys() - (space.parameters if space else {}).keys()):
        network_known = False  # one of its parameters is broken, and is reported as that
    probes: list[Sample] = space.probes() if space else [{}]
    candidates = [Candidate(hps=_located(probe, declared), desc=Node() if network_known else None) for probe in probes]
    plan = check_trials(context, section, candidates, Role.SEARCH, sampled=True)
    info.objectives = search_objectives(context, section, plan or plan_metrics_only(section))
    if plan and plan.metrics():  # the training loop, which reads three prefixes
        others_may_read = plan.runs_users_code or described_by_user or not built_in
        keys = {key: entry["key"] for key, entry in declared.items()}
        check_keys(keys, diagnostics, None if others_may_read else diagnostics.warn)
    info.epochs = None if "trainer.epochs" in declared else plan.settings.epochs if plan else 1
    saves = getattr(plan and plan.settings, "save_checkpoint", True)
    info.leaves_weights = algorithm is None or (algorithm.leaves_weights and (saves or algorithm.finds_several))
    if setup:
        fill_outlook(section, setup, info, diagnostics)
        if setup.warm_start:
            check_warm_start(setup.warm_start, section["search_algorithm"]["warm_start"], setup.space, context)
    if setup and plan:
        _check_quota(context, section, setup, plan, measurable=network_known and built_in)
        _check_screen(context, section, setup, plan, candidates[0])
    if algorithm and algorithm.needs_network and plan and not plan.metrics():
        diagnostics.error(section["trainer"], f"{type(algorithm).__name__} works on networks, not on a function")


def _check_quota(context: CheckContext, section: Node, setup: SearchSetup, plan: TrialPlan, measurable: bool) -> None:
    node, diagnostics, info = context.general.quota, context.diagnostics, context.info
    quota = context.quota
    info.quota = [*(bound.text for bound in quota.bounds), *["model_valid"] * quota.model_valid] or None
    info.limits = [quota.hours.get(context.name), quota.trials.get(context.name), list(quota.target or ())]
    named = [(bound.name, section["search_algorithm"]["constraints"]) for bound in setup.constraints]
    named += [(quota.target[0], node["target"]["type"])] if quota.target else []
    info.limited = [name for name, _ in named]
    for name, place in named:
        if not plan.runs_users_code and name not in plan.metrics():
            diagnostics.error(place, f"the trainer gives no '{name}'{suggestion(name, plan.metrics())}")
    if quota.target and (plan.runs_users_code or quota.target[0] in plan.metrics()):
        info.target_direction = target_direction(context, plan, quota.target[0])
    if quota.screens_networks and not plan.metrics():
        diagnostics.error(
            node, f"step '{context.name}' has a function trainer, whose network cannot be measured beforehand"
        )
    elif DEVICE_LATENCY in {bound.name for bound in quota.bounds} - plan.metrics().keys():
        diagnostics.error(node, f"step '{context.name}' has no evaluator.device_evaluator to measure {DEVICE_LATENCY}")
    elif quota.screens_networks and measurable and context.reads_data and not diagnostics.error_count:
        smallest = setup.algorithm.smallest(setup.space) if isinstance(setup.algorithm, Algorithm) else None
        with diagnostics.blaming(node):
            QuotaFilter(quota, section, context.cache).require_any(setup.space, smallest)


def _check_parent(
    context: CheckContext, section: Node, algorithm: Algorithm, parent: Candidate | None, is_known: bool
) -> None:
    """Check the model to compress as it is, with its weights."""
    model, info, source = section["model"], context.info, context.info.input_step
    if algorithm.needs_weights and not (model["pretrained_model_file"].given or model["pretrained"].given):
        lack = None
        if parent is None:
            lack = "put it after a step that trains one, or give pipe_step.models_folder or this file"
        elif source and not context.earlier[source].leaves_weights:
            lack = f"step '{source}' hands on no weights, so put a fully-train step between them"
        elif info.input_models and parent.weights is None:
            lack = "the best model of pipe_step.models_folder has no weights"
        elif is_known and parent.desc is not None and not takes_inputs_weights(section, parent.desc.plain()):
            lack = "the step describes another network than its input; leave that out, or give this file"
        if lack:
            name = type(algorithm).__name__
            context.diagnostics.error(model["pretrained_model_file"], f"{name} needs a trained model: {lack}")
    candidates = [Candidate(desc=Node() if is_known else None)]
    plan = check_trials(context, section, candidates, Role.SEARCH, sampled=parent is not None)
    if parent is not None and getattr(plan, "folds", 1) > 1:
        context.diagnostics.error(
            section["dataset"], "cannot have `folds` here: the model has trained on the other folds"
        )


def _check_screen(context: CheckContext, section: Node, setup: SearchSetup, plan: TrialPlan, one: Candidate) -> None:
    if setup.screen is None:
        return
    node, diagnostics = typed(section["search_algorithm"])["screen"], context.diagnostics
    known = [*ClassFactory.names(ClassType.SCORE), *SIZE_SCORES]
    if not plan.metrics() or not any(key.startswith("network") for key in setup.space.parameters):
        diagnostics.error(node, "compares networks, and this step searches none")
    for name in (name for name in setup.screen.names if name not in known):
        diagnostics.error(node, f"there is no score '{name}'{suggestion(name, known)}")
    if context.reads_data and one.desc is not None and not diagnostics.error_count:
        screen = QuotaFilter(context.quota, section, context.cache)
        tries = (screen.measure(probe, set(setup.screen.names)) for probe in setup.space.probes(most=8))
        if isinstance(first := next(tries), str) and all(isinstance(found, str) for found in tries):
            diagnostics.error(node, first)


def _located(sample: Sample, declared: dict[str, Node]) -> dict[str, Node]:
    """Give each sampled value the line of its hyperparameter, and its key as the path."""
    return {
        key: Node.of(value, replace(declared[key].origin, path=f"{declared[key].origin.path} ({key})"))
        for key, value in sample.items()
    }


def check_warm_start(source: WarmStart, node: Node, space: Space, context: CheckContext) -> None:
    if source.task is None and source.step and source.step in context.earlier:
        context.info.reads_steps.append(source.step)
    elif source.task is None:
        context.diagnostics.error(
            node["step"], f"is not an earlier step{suggestion(source.step or '', context.earlier)}"
        )
    elif context.reads_data:
        with context.diagnostics.blaming(node):
            trials = source.trials(None)
            usable = [(t.hps, t.performance) for t in usable_trials(trials, space, context.info.objectives)]
            context.info.digests["warm_start"] = hashlib.sha256(json.dumps(usable).encode()).hexdigest()[:16]
            if not usable:
                wanted = ", ".join(context.info.objectives)
                context.diagnostics.error(node, f"none of its {len(trials)} trials lies in this space and has {wanted}")


def fill_outlook(step: Node, setup: SearchSetup, info: StepInfo, diagnostics: Diagnostics) -> None:
    """Let a built-in algorithm object to the problem, and note how many trials it plans."""
    info.search = setup
    info.constraints, info.planned_trials = [bound.text for bound in setup.constraints], setup.trials
    if isinstance(setup.algorithm, Algorithm):
        problem = SearchProblem(
            space=setup.space, objectives=info.objectives, epochs=info.epochs, initial=setup.initial
        )
        if setup.algorithm.inherits_weights and info.data_shape:  # its target is a matter of sizes
            problem = SampledNetworks(step, info.data_shape).posed(problem)
        with diagnostics.blaming(typed(step["search_algorithm"])):
            info.planned_trials = setup.algorithm.strategy(problem, setup.scheduler).planned_trials


def check_function_search(section: Node, diagnostics: Diagnostics, epochs: int) -> StepInfo:
    """Check a search of a plain function, which has no trainer, data or network."""
    search = read_search(section, diagnostics)[0]
    info = StepInfo(objectives=function_objectives(section, diagnostics), epochs=epochs)
    if search:
        fill_outlook(section, search, info, diagnostics)
    return info
