"""The trials of a step, as a value. The same value is run, probed and simulated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vega.config.node import Node
from vega.report.records import TrialRecord
from vega.search.algorithms import Algorithm
from vega.search.strategy import Strategy
from vega.steps.context import StepContext
from vega.steps.limits import Limits
from vega.trainer.job import Role, StepSetup


class Weights(Protocol):
    """The files that trials start from."""

    def get(self, trial: int, /) -> Path | None: ...


@dataclass(frozen=True)
class ForAllTrials:
    path: Path | None = None

    def get(self, trial: int, /) -> Path | None:
        return self.path


@dataclass(frozen=True, kw_only=True)
class Work:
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
        search = self.context.outlook.search
        return search.algorithm if search and isinstance(search.algorithm, Algorithm) else None

    @property
    def setup(self) -> StepSetup:
        context = self.context
        return StepSetup(
            name=context.name,
            role=self.role,
            section=self.section,
            general=context.general,
            objectives=context.outlook.objectives,
            folder=context.reports.folder,
            limited=context.outlook.limited,
        )

    @property
    def workers(self) -> int | None:
        """As many as the file asks for; None for as many as the machine holds."""
        general = self.context.general
        parallel = general.parallel_search if self.role is Role.SEARCH else general.parallel_fully_train
        return general.workers or (None if parallel else 1)
