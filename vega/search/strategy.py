"""The `Strategy` interface, which the trial loop asks for trials to run, and its request and result types."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import Any

from vega.config.limits import Bound
from vega.report.ranking import costs, is_finite
from vega.report.records import Metrics, Objectives, TrialRecord
from vega.search.space import Sample, Space, sample_key
from vega.seeding import derive_seed

_INFEASIBLE = 1e300


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    """Everything that a searcher or scheduler is told about its search before the first trial."""

    space: Space
    objectives: Objectives
    seed: int = 0
    epochs: int | None = 1  # the length of a full training; None if it varies from trial to trial
    most_epochs: int | None = None  # a cap on each trial, set if the budget is too short for the whole search
    constraints: Sequence[Bound] = ()  # limits on a trial's results
    admits: Callable[[Sample, dict[str, Any] | None], bool] = lambda sample, desc: True  # is it within the quota?
    identity: Callable[[Sample], str] = sample_key  # equal for samples that would train the same thing
    network: Callable[[Sample], dict[str, Any]] = lambda sample: {}  # the description of a sample's network
    size: Callable[[Sample], Metrics | None] = lambda sample: None  # its parameters and MACs, if they can be counted
    initial: Sequence[Sample] = ()  # to be tried first; the values that they leave out are drawn
    own: Sample = field(default_factory=dict)  # the values that the step would have without a search, as far as known
    has_deadline: bool = False  # it runs until its time is used up, so a cheaper trial leaves time for more
    earlier: Sequence[TrialRecord] = ()  # the results of a warm start, all within the space
    warn: Callable[[str], None] = lambda message: None

    def ranking_costs(self, metrics: Metrics) -> tuple[float, ...] | None:
        """Return the costs, lower being better, by which a scheduler ranks a trial that is under way.

        A trial that breaks a constraint comes after all that do not. A constraint on an objective is left out, since
        that is expected to improve, and so is one on a metric that has not been measured yet.
        """
        found = costs(metrics, self.objectives)
        known = (b for b in self.constraints if b.name not in self.objectives and is_finite(metrics.get(b.name)))
        excesses = [bound.excess(metrics[bound.name]) for bound in known if not bound.holds(metrics[bound.name])]
        return (_INFEASIBLE * (1 + math.log1p(sum(excesses))),) * len(found) if found and excesses else found

    def rng(self, *address: object) -> Random:
        """Return a reproducible random generator for one decision, seeded by `address`, such as a trial's id."""
        return Random(derive_seed(self.seed, "proposal", *address))


@dataclass(frozen=True, kw_only=True)
class TrialRequest:
    """A request to run a trial. One for a trial that has paused or ended continues it."""

    trial: int
    hps: Sample = field(default_factory=dict)
    desc: dict[str, Any] | None = None  # a whole description, used instead of the step's own
    total_epochs: int | None = None  # the whole length, which schedules are fitted to; None for `trainer.epochs`
    pause_at: int | None = None  # when so many epochs are done
    clone_from: int | None = None  # a paused trial, whose state replaces this one's
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EpochResult:
    """What a trial reported at the end of one epoch."""

    trial: int
    epoch: int  # counted from 0
    metrics: Metrics  # may lack the objective, or hold values that are not finite
    seconds: float  # the trial's cost so far, without the time for which it was paused


class Idle(Enum):
    """A strategy's answer when it has no trial to run at the moment."""

    AGAIN = auto()  # ask again at once
    WAIT = auto()  # ask again after the next result
    DONE = auto()  # nothing more, unless a running trial's result changes that


class TrialControl:
    """The interface for stopping, retrying and finishing started trials, which strategies and schedulers share."""

    in_lockstep = False  # all of its trials advance together, so their number must be known at the start
    out_of_time = False  # set once the step's duration is used up

    def finish_leader(self) -> TrialRequest | None:
        """Return a request that takes the most promising paused trial straight to its end, as time runs out."""
        return None

    def retry_of(self, request: TrialRequest) -> TrialRequest:
        """Return the request that reruns a trial from its start, after the trial failed while running `request`."""
        return request

    def watches(self, epoch: int) -> bool:
        """Tell whether `should_stop` is to be asked after this epoch."""
        return False

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        """Tell whether a trial is to be stopped for good, after an epoch that `watches` has accepted."""
        return False


class Strategy(TrialControl, ABC):
    """Decides which trials a step runs, by ask and tell.

    A resume makes a fresh strategy, and replays the recorded calls through `recall`, `tell_epoch`, `should_stop` and
    `tell`, in the original order. Its answers may therefore depend only on its inputs and on those calls.
    """

    planned_trials: int | None = None
    uses_trial_folders = False  # it may read a finished trial's files or continue it, so those must be in place
    listens_to_epochs = False  # if set, every epoch is journaled and passed to `tell_epoch`
    may_start = True  # cleared when a limit of the step is reached; paused trials may still go on

    @abstractmethod
    def ask(self) -> TrialRequest | Idle:
        """Return what a free worker should run next, or why there is nothing."""

    @abstractmethod
    def recall(self, answer: TrialRequest | Idle) -> None:
        """Replay an `answer` that `ask` gave before a resume, to restore the state that followed it."""

    def tell_epoch(self, result: EpochResult) -> None:
        """Learn from an epoch's result, before any decision to stop the trial there."""

    def tell(self, trial: TrialRecord) -> None:
        """Learn that a trial has finished, failed, paused or been stopped."""

    def for_simulation(self) -> "Strategy":
        """Return the strategy for a time forecast to run on made-up results. Call it only before the first `ask`."""
        return self


class FixedTrials(Strategy):
    """Runs a fixed list of requests, each for a trial of its own."""

    def __init__(self, requests: Iterable[TrialRequest]) -> None:
        self._requests = {request.trial: request for request in requests}
        self.planned_trials = len(self._requests)

    def ask(self) -> TrialRequest | Idle:
        if self._requests and self.may_start:
            return self._requests.pop(next(iter(self._requests)))
        return Idle.DONE

    def recall(self, answer: TrialRequest | Idle) -> None:
        if isinstance(answer, TrialRequest):
            del self._requests[answer.trial]
