"""What a step is given when it is checked and when it runs.

The parts of a quota that end a search: its duration, its trials and its target.
The trials of a step, as a value. The same value is run, probed and simulated.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from vega.config.diagnostics import Diagnostics
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.config.quota import Quota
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
from vega.search.setup import SearchSetup
from vega.search.strategy import Strategy
from vega.storage.layout import TaskFolder
from vega.trainer.cache import Cache, DataFacts
from vega.trainer.distribution import Distribution
from vega.trainer.job import Role, StepSetup
from vega.trainer.trial_config import Candidate

UNKNOWN_MODEL = Candidate(desc=None)


@dataclass(kw_only=True)
class StepInfo:
    """What the check of a step learnt. The checks of later steps, the run and a resume all use it."""

    candidates: list[Candidate] = field(default_factory=lambda: [UNKNOWN_MODEL])  # like those it will hand on
    section: Node = field(default_factory=Node)  # a search's as its space and algorithm have completed it
    has_own_network: bool = False  # in its section, rather than from an earlier step
    objectives: Objectives = field(default_factory=dict)
    target_direction: Direction | None = None  # of the metric that general.quota.target names
    constraints: list[str] = field(default_factory=list)
    limited: list[str] = field(default_factory=list)
    search: SearchSetup | None = None
    data_shape: DataShape | None = None  # if the space depends on it
    leaves_weights: bool = True
    runs_trials: bool = False
    usable_gpus: int | None = None  # by its trials' engine; None if the user's code decides
    distributions: list[Distribution] = field(default_factory=list)  # that its trials may ask for
    epochs: int | None = 1
    planned_trials: int | None = None
    samples: dict[str, int] = field(default_factory=dict)
    data_facts: dict[str, DataFacts] = field(default_factory=dict)  # so that a forecast need not read data
    digests: dict[str, str] = field(default_factory=dict)  # of the data and files that it reads
    quota: list[Any] | None = None  # the parts of general.quota that apply to it
    limits: list[Any] | None = None
    reads_steps: list[str] = field(default_factory=list)
    read_later: list[Origin] = field(default_factory=list)  # the keys that name those steps' files
    budget_seconds: float = math.inf  # of the whole run
    input_step: str | None = None
    upstream: list["StepInfo"] = field(default_factory=list)  # of the steps that its models come through, nearest first
    input_models: list[Model] | None = None  # from a folder outside the task


@dataclass(frozen=True, kw_only=True)
class CheckContext:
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
    info: StepInfo = field(default_factory=StepInfo)  # for the step to fill in


@dataclass(frozen=True, kw_only=True)
class StepContext:
    name: str
    section: Node
    general: GeneralSettings
    seed: int  # the step's own
    info: StepInfo
    inputs: Sequence[Model]
    reports: ReportServer
    progress: Progress
    plugins: Sequence[Plugin] = ()
    inherited_hps: Mapping[str, Any] = field(default_factory=dict)  # under every trial's own
    retry_failed: bool = False
    quota: Quota = field(default_factory=Quota)
    allotment: BudgetedCounts = field(default_factory=BudgetedCounts)
    warm_workers: WarmWorkers | None = None
    keeper_for: Callable[["StepPlan", int], Timekeeper] = lambda step_plan, workers: Timekeeper()
    pipeline: Node | None = None  # the whole file

    def scope(self) -> Scope:
        """Return what the step's plug-ins see of it."""
        root = self.reports.folder.root if self.reports.folder else None
        return Scope(
            self.name, self.section.plain(), root, self.reports, self, general=self.general, pipeline=self.pipeline
        )


@dataclass
class Limits:
    """When a search starts no more trials."""

    seconds: float = math.inf
    trials: float = math.inf
    target: tuple[str, float, bool] | None = None  # metric, value, and whether lower is better
    constraints: Sequence[str] = ()
    target_met: bool = False

    @classmethod
    def of(cls, quota: Quota, step: str, info: StepInfo) -> "Limits":
        target = None
        if quota.target:
            name, goal = quota.target
            target = name, goal, info.target_direction == "min"
        return cls(quota.hours.get(step, math.inf) * 3600, quota.trials.get(step, math.inf), target, info.constraints)

    def observe(self, trial: TrialRecord) -> None:
        if self.target and pareto_front([trial], {self.target[0]: "min"}, self.constraints):  # that is, it could win
            name, goal, lower_is_better = self.target
            self.target_met |= trial.performance[name] <= goal if lower_is_better else trial.performance[name] >= goal

    def reached(self, seconds: float, trials: int) -> str | None:
        """Name the limit that has been reached. The first trial always starts."""
        limits = {"target": self.target_met, "duration": seconds >= self.seconds, "trial count": trials >= self.trials}
        return next((name for name, reached in limits.items() if reached and trials), None)


class Weights(Protocol):
    """The files that trials start from."""

    def get(self, trial: int, /) -> Path | None: ...


@dataclass(frozen=True)
class ForAllTrials:
    path: Path | None = None

    def get(self, trial: int, /) -> Path | None:
        return self.path


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    context: StepContext
    section: Node  # with its files read in
    role: Role
    strategy: Callable[[], Strategy]  # a fresh one each time
    choose: Callable[[list[TrialRecord]], list[TrialRecord]]  # those to hand on, best first
    weights: Weights = ForAllTrials()
    limits: Callable[[], Limits] = Limits
    hands_on_trials: bool = True  # else the step makes other models of them
    has_own_count: bool = True  # else it can go on for as long as a budget allows
    users_strategy: bool = False  # which may do anything, so it is not simulated beside a run

    @property
    def algorithm(self) -> Algorithm | None:
        """A search's, if it is built in."""
        search = self.context.info.search
        return search.algorithm if search and isinstance(search.algorithm, Algorithm) else None

    @property
    def setup(self) -> StepSetup:
        context = self.context
        return StepSetup(
            name=context.name,
            role=self.role,
            section=self.section,
            general=context.general,
            objectives=context.info.objectives,
            folder=context.reports.folder,
            limited=context.info.limited,
        )

    @property
    def workers(self) -> int | None:
        """As many as the file asks for; None for as many as the machine holds."""
        general = self.context.general
        parallel = general.parallel_search if self.role is Role.SEARCH else general.parallel_fully_train
        return general.workers or (None if parallel else 1)
