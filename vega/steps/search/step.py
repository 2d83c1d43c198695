"""The step that searches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.errors import RunFailed
from vega.execution.context import CheckContext, ForAllTrials, Limits, StepContext, StepPlan
from vega.execution.placement import run_trials
from vega.execution.trial_folders import clean_search
from vega.execution.trial_loop import require_success
from vega.networks.layers import DataShape
from vega.report.records import Metrics, TrialRecord
from vega.report.views import vega_fields
from vega.search.algorithms import Algorithm
from vega.search.space import sample_key
from vega.search.strategy import SearchProblem, Strategy
from vega.steps.base import PipeStep
from vega.steps.inputs import going_on_from_best, section_with_files
from vega.steps.search.check import check_search, shaped, takes_inputs_weights, translated
from vega.steps.search.screening import QuotaFilter, SampledNetworks, Shortlist, shortlist
from vega.steps.search.setup import SCREENING_SECONDS, SearchSetup, read_search, with_earlier
from vega.trainer.cache import Cache
from vega.trainer.job import Role
from vega.trainer.latency import TimingLock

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
