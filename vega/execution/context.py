"""The values that pass between the pipeline, a step and the trial loop.

Before anything runs, each step is checked: it gets a `CheckContext` and returns a `StepInfo`. In its turn it gets a
`StepContext`, and describes its trials as a `StepPlan`. The same plan is run, probed and simulated.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.config.quota import Quota
from vega.execution.executor import Executor
from vega.execution.forking import ForkServer
from vega.execution.local import WarmWorkers
from vega.execution.timekeeper import Timekeeper
from vega.networks.layers import DataShape
from vega.registry.plugins import Plugin
from vega.registry.scope import Scope
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.ranking import pareto_front
from vega.report.records import BudgetedCounts, Direction, Objectives, TrialRecord
from vega.report.server import ReportServer
from vega.search.algorithms import Algorithm
from vega.search.setup import SearchSetup, Shortlist
from vega.search.strategy import Strategy
from vega.storage.layout import TaskFolder
from vega.trainer.cache import Cache, DataFacts
from vega.trainer.distribution import Distribution
from vega.trainer.job import Role, StepSetup
from vega.trainer.trial_config import Candidate

Weights = Callable[[int], Path | None]  # returns the file that a trial starts from, given its id
UNKNOWN_MODEL = Candidate(desc=None)


@dataclass(frozen=True, kw_only=True)
class InputInfo:
    """Where a step's models and files come from: earlier steps of this task, or somewhere outside it."""

    step: str | None = None  # the earlier step that hands it its models
    models: Sequence[Model] = ()  # or else those of a folder outside the task
    candidates: Sequence[Candidate] = ()  # stand-ins for its models in a check; empty if it is handed none
    upstream: Sequence["StepInfo"] = ()  # the steps that its models come through, nearest first
    reads_steps: Sequence[str] = ()  # every step whose results it reads, starting with `step`
    read_later: Sequence[Origin] = ()  # the keys that name files which those steps have yet to write
    digests: Mapping[str, str] = field(default_factory=dict)  # of the files from outside the task


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """The sizes and checksums of a step's data, found before the run. Empty after `vega check`, which reads no data."""

    samples: dict[str, int] = field(default_factory=dict)  # the number of items in each split
    digests: Mapping[str, str] = field(default_factory=dict)
    facts: dict[str, DataFacts] = field(default_factory=dict)  # so that a forecast need not read the data again


@dataclass(frozen=True, kw_only=True)
class TrialNeeds:
    """The GPUs and distributed ranks that a step's trials can use, which decide where the trials run."""

    usable_gpus: int | None = None  # by their engine; None if the user's code decides
    distributions: Sequence[Distribution] = ()  # each way in which one of them may be spread over ranks


@dataclass(frozen=True)
class QuotaTarget:
    """The value of a metric that is good enough to end a search, from `general.quota.target`."""

    metric: str
    value: float
    direction: Direction


@dataclass(frozen=True, kw_only=True)
class SearchInfo:
    """A search step's algorithm, space and limits, as resolved when the pipeline is checked before the run."""

    setup: SearchSetup
    epochs: int | None  # of one trial; None if they are searched too
    target: QuotaTarget | None = None
    data_shape: DataShape | None = None  # if the space depends on it
    has_own_network: bool = False  # in its section, rather than from an earlier step
    # The run and every forecast plan the step again. They share these, so that no network is measured twice.
    cache: Cache = field(default_factory=Cache)
    shortlists: dict[tuple[str, int], Shortlist] = field(default_factory=dict)  # by section and seed

    @property
    def screening_seconds(self) -> float:
        """The seconds spent on shortlisting networks before the search, which are known once a strategy is made."""
        return max((shortlist.seconds for shortlist in self.shortlists.values()), default=0.0)

    @property
    def limited(self) -> list[str]:
        """The metrics named in the search's constraints and target, which every trial must therefore report."""
        names = [bound.name for bound in self.setup.constraints]
        return [*names, self.target.metric] if self.target else names


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """The result of checking a step. The checks of later steps, the run, forecasts and a resume all use it."""

    section: Node = field(default_factory=Node)  # for a search, as its space and algorithm have completed it
    inputs: InputInfo = InputInfo()
    data: DataInfo = DataInfo()
    trials: TrialNeeds | None = None  # None if it runs none
    search: SearchInfo | None = None
    objectives: Objectives = field(default_factory=dict)
    planned_trials: int | None = None
    outputs: Sequence[Candidate] = (UNKNOWN_MODEL,)  # stand-ins for the models that it will hand on
    leaves_weights: bool = True  # whether those will have weights


@dataclass(frozen=True, kw_only=True)
class CheckContext:
    """What a step is given when it is checked, before any step has run."""

    name: str
    section: Node
    general: GeneralSettings
    quota: Quota
    folder: TaskFolder
    diagnostics: Diagnostics
    reads_data: bool  # false for `vega check`
    earlier: Mapping[str, StepInfo]
    cache: Cache
    stored_objectives: Objectives | None = None  # if the step goes on from a stored task


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What a step is given when it runs, or when a forecast simulates it."""

    name: str
    section: Node
    general: GeneralSettings
    seed: int  # the step's own
    info: StepInfo
    inputs: Sequence[Model]
    reports: ReportServer
    progress: Progress
    plugins: Sequence[Plugin] = ()
    inherited_hps: Mapping[str, object] = field(default_factory=dict)  # a trial's own values override these
    retry_failed: bool = False
    quota: Quota = field(default_factory=Quota)
    allotment: BudgetedCounts = field(default_factory=BudgetedCounts)
    fork_server: ForkServer | None = None
    warm_workers: WarmWorkers | None = None
    timekeeper_for: Callable[["StepPlan", int], Timekeeper] = lambda step_plan, workers: Timekeeper()
    pipeline: Node | None = None  # the whole file
    has_budget: bool = False
    seconds_left: Callable[[], float] = lambda: math.inf  # of its share of the budget, for a step that paces itself
    screening_limit: float = math.inf  # the seconds that the budget allows for screening networks
    clock: Callable[[], float] = time.monotonic  # what the budget reads; a simulated clock in tests
    simulated_workers: Callable[["StepPlan", int], Executor] | None = None  # replaces the step's real workers

    def scope(self) -> Scope:
        """Return the `Scope` through which plug-ins reach this step's settings, folder and records."""
        root = self.reports.folder.root if self.reports.folder else None
        section = self.section.plain()
        return Scope(self.name, section, root, self.reports, self, general=self.general, pipeline=self.pipeline)


@dataclass
class Limits:
    """Says when a search has reached the count of trials or the target that `general.quota` sets."""

    trials: float = math.inf
    target: QuotaTarget | None = None
    constraints: Sequence[str] = ()
    target_met: bool = False

    def observe(self, trial: TrialRecord) -> None:
        """Note whether a trial has met the target. It must also have finished, and be within the constraints."""
        if (target := self.target) and pareto_front([trial], {target.metric: "min"}, self.constraints):
            value = trial.performance[target.metric]
            self.target_met |= value <= target.value if target.direction == "min" else value >= target.value

    def reached(self, trials: int) -> str | None:
        """Name the limit that has been reached. The first trial always starts."""
        limits = {"target": self.target_met, "trial count": trials >= self.trials}
        return next((name for name, reached in limits.items() if reached and trials), None)


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """Describes which trials a step runs and how it picks the best, so that they can be run, timed or simulated."""

    context: StepContext
    section: Node  # with its files read in
    role: Role
    strategy: Callable[[], Strategy]  # makes a fresh one each time
    choose: Callable[[list[TrialRecord]], list[TrialRecord]]  # returns the trials to hand on, best first
    weights: Weights = lambda trial: None
    limits: Callable[[], Limits] = Limits
    hands_on_trials: bool = True  # false if the step derives other models from its trials
    has_own_count: bool = True  # false if it can go on for as long as a budget allows
    users_strategy: bool = False  # a user's code may have side effects, so it is not simulated during a run

    @property
    def algorithm(self) -> Algorithm | None:
        """The step's search algorithm, if it searches with a built-in one."""
        search = self.context.info.search
        return search.setup.built_in if search else None

    @property
    def setup(self) -> StepSetup:
        """The part of the plan that is sent to workers."""
        context = self.context
        return StepSetup(
            name=context.name,
            role=self.role,
            section=self.section,
            general=context.general,
            objectives=context.info.objectives,
            folder=context.reports.folder,
            limited=context.info.search.limited if context.info.search else [],
        )

    @property
    def workers(self) -> int | None:
        """How many trials the file asks to run at once, or None for as many as the machine holds."""
        general = self.context.general
        parallel = general.parallel_search if self.role is Role.SEARCH else general.parallel_fully_train
        return general.workers or (None if parallel else 1)
