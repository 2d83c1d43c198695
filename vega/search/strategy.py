"""What the trial loop asks of anything that decides which trials run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import Any

from vega.config.values import Count
from vega.report.records import Objectives, TrialRecord
from vega.search.space import Sample, Space
from vega.seeding import derive_seed


@dataclass(frozen=True, kw_only=True)
class Order:
    """Run a trial. An order for a trial that has ended continues it."""

    trial: int
    hps: Sample = field(default_factory=dict)
    desc: dict[str, Any] | None = None  # a whole description, instead of the step's own with `network.` keys over it
    total_epochs: int | None = None  # instead of `trainer.epochs`
    extras: dict[str, Any] = field(default_factory=dict)


class Idle(Enum):
    WAIT = auto()  # ask again after the next result
    DONE = auto()


class Strategy(ABC):
    """On resume, a fresh strategy gets `recall` and `tell` for everything in the journal, in the original order."""

    planned_trials: int | None = None
    uses_trial_folders = False  # it may read an ended trial's files or continue it, so those must be in place

    @abstractmethod
    def ask(self) -> Order | Idle: ...

    @abstractmethod
    def recall(self, answer: Order | Idle) -> None:
        """Get into the state that followed this answer to `ask`."""

    def tell(self, trial: TrialRecord) -> None:  # noqa: B027
        """Learn how a trial's order ended."""


@dataclass(frozen=True)
class SearchProblem:
    space: Space
    objectives: Objectives
    seed: int
    warn: Callable[[str], None]

    def rng(self, trial: int) -> Random:
        return Random(derive_seed(self.seed, "proposal", trial))


class Searcher(ABC):
    """Proposes what to try."""

    @abstractmethod
    def propose(self, rng: Random) -> Sample | None:
        """Return a sample, or None when none is left. Only `adopt` and `observe` change what later calls return."""

    @abstractmethod
    def adopt(self, sample: Sample) -> None:
        """Count a sample as taken."""

    def observe(self, trial: TrialRecord) -> None:  # noqa: B027
        """Learn from a result."""


class FullLength(Strategy):
    """Runs each of a searcher's proposals to its end."""

    def __init__(self, problem: SearchProblem, searcher: Searcher, trials: int) -> None:
        self._problem, self._searcher = problem, searcher
        self._limit = trials
        self._started = 0
        self.planned_trials = int(min(trials, problem.space.size()))

    def ask(self) -> Order | Idle:
        trial = self._started + 1
        sample = self._searcher.propose(self._problem.rng(trial)) if trial <= self._limit else None
        answer = Idle.DONE if sample is None else Order(trial=trial, hps=sample)
        self.recall(answer)
        return answer

    def recall(self, answer: Order | Idle) -> None:
        if isinstance(answer, Order):
            self._started += 1
            self._searcher.adopt(answer.hps)

    def tell(self, trial: TrialRecord) -> None:
        self._searcher.observe(trial)


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """A built-in search algorithm. Its fields are its keys in `search_algorithm`."""

    trials: Count | None = None

    @abstractmethod
    def strategy(self, problem: SearchProblem) -> Strategy:
        """Raises InputError if the algorithm cannot search this problem."""
