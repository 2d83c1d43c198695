"""What the trial loop asks of anything that decides which trials run.

Everything that an algorithm is told about a search.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import Any

from vega.config.quota import Bound
from vega.report.ranking import costs, is_finite
from vega.report.records import Metrics, Objectives, TrialRecord
from vega.search.space import Sample, Space, sample_key
from vega.seeding import derive_seed

_INFEASIBLE = 1e300


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    space: Space
    objectives: Objectives
    seed: int = 0
    epochs: int | None = 1  # a full training's; None if that varies from trial to trial
    most_epochs: int | None = None  # set if a budget is too short for the whole search
    constraints: Sequence[Bound] = ()  # on a trial's results
    admits: Callable[[Sample, dict[str, Any] | None], bool] = lambda sample, desc: True  # the quota on its network
    identity: Callable[[Sample], str] = sample_key  # equal for samples that would train the same thing
    network: Callable[[Sample], dict[str, Any]] = lambda sample: {}  # its description
    size: Callable[[Sample], Metrics | None] = lambda sample: None  # of a network of built-in parts, by arithmetic
    initial: Sequence[Sample] = ()  # to be tried first; what they leave out is drawn
    earlier: Sequence[TrialRecord] = ()  # another search's results, all within the space
    warn: Callable[[str], None] = lambda message: None

    def standing(self, metrics: Metrics) -> tuple[float, ...] | None:
        """Return costs by which to rank a trial under way. One that breaks a constraint comes after all that do not.

        A bound on an objective is left out, since that is expected to improve; so is one not measured yet.
        """
        found = costs(metrics, self.objectives)
        known = (b for b in self.constraints if b.name not in self.objectives and is_finite(metrics.get(b.name)))
        excesses = [bound.excess(metrics[bound.name]) for bound in known if not bound.holds(metrics[bound.name])]
        return (_INFEASIBLE * (1 + math.log1p(sum(excesses))),) * len(found) if found and excesses else found

    def rng(self, *address: object) -> Random:
        return Random(derive_seed(self.seed, "proposal", *address))


@dataclass(frozen=True, kw_only=True)
class TrialRequest:
    """Run a trial. An order for a trial that has paused or ended continues it."""

    trial: int
    hps: Sample = field(default_factory=dict)
    desc: dict[str, Any] | None = None  # a whole description, instead of the step's own with `network.` keys over it
    total_epochs: int | None = None  # the whole length, which schedules are fitted to; None for `trainer.epochs`
    pause_at: int | None = None  # when so many epochs are done
    clone_from: int | None = None  # a paused trial, whose state replaces this one's
    extras: dict[str, Any] = field(default_factory=dict)


class Idle(Enum):
    AGAIN = auto()  # ask again at once
    WAIT = auto()  # ask again after the next result
    DONE = auto()  # nothing more, unless a running trial's result changes that


class Strategy(ABC):
    """On resume, a fresh strategy gets `recall`, `should_stop` and `tell` for the whole journal, in its order."""

    planned_trials: int | None = None
    uses_trial_folders = False  # it may read a finished trial's files or continue it, so those must be in place
    in_lockstep = False  # all of its trials advance together, so their number must be known at the start
    may_start = True  # cleared when a limit of the step is reached; paused trials may still go on
    out_of_time = False  # set if that limit is the duration

    @abstractmethod
    def ask(self) -> TrialRequest | Idle: ...

    @abstractmethod
    def recall(self, answer: TrialRequest | Idle) -> None:
        """Get into the state that followed this answer to `ask`."""

    def finish_leader(self) -> TrialRequest | None:
        """With time running out, return an order that takes the most promising paused trial straight to its end."""
        return None

    def retry_of(self, request: TrialRequest) -> TrialRequest:
        """Return the order by which a trial that failed in this one runs again from its start."""
        return request

    def watches(self, epoch: int) -> bool:
        """Tell whether `should_stop` is to be asked after this epoch."""
        return False

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        return False

    def tell(self, trial: TrialRecord) -> None:  # noqa: B027
        """Learn how a trial's order ended, or that a paused trial was stopped for good."""


class FixedTrials(Strategy):
    """Gives fixed orders, each for a trial of its own."""

    def __init__(self, requests: Iterable[TrialRequest]) -> None:
        self._requests = {request.trial: request for request in requests}
        self.planned_trials = len(self._requests)

    def ask(self) -> TrialRequest | Idle:
        return self._requests.pop(next(iter(self._requests))) if self._requests and self.may_start else Idle.DONE

    def recall(self, answer: TrialRequest | Idle) -> None:
        if isinstance(answer, TrialRequest):
            del self._requests[answer.trial]
