"""The `Scheduler` interface, which decides how long each trial trains, and the schedulers that never pause a trial."""

import bisect
import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from vega.config.binding import Count
from vega.errors import InputError
from vega.report.records import Metrics, Status, TrialRecord
from vega.search.space import Sample
from vega.search.strategy import SearchProblem, TrialControl, TrialRequest

Eta = Annotated[int, Field(ge=2)]


class Scheduler(TrialControl):
    """Starts, pauses, continues and stops trials. This base class runs every trial to its end.

    A resume replays only `on_request`, `on_trial_complete` and `should_stop`, so no other method may change its state.
    """

    def continuation(self, can_start: bool) -> TrialRequest | None:
        """Return a request for a paused trial, if one should go before a new trial."""
        return None

    def start(self, trial: int, sample: Sample) -> TrialRequest:
        """Return the first request of a new trial."""
        return TrialRequest(trial=trial, hps=sample)

    def on_request(self, request: TrialRequest) -> None:
        """Learn that one of this scheduler's requests is being carried out."""

    def on_trial_complete(self, trial: TrialRecord) -> None:
        """Learn that a trial has finished, failed, paused or been stopped."""


@dataclass(frozen=True, kw_only=True)
class FullLength:
    """Run every trial to its end."""

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        """Return the scheduler that these settings describe. Raise InputError if it does not suit the problem."""
        return Scheduler()


class _Stopper(Scheduler):
    """Stops a trial at a rung unless it is in the best 1/eta there. It never pauses, so trainers need keep no state."""

    def __init__(self, problem: SearchProblem, rungs: list[int], eta: int) -> None:
        self._problem, self._eta = problem, eta
        self._costs_by_rung: dict[int, list[float]] = {epochs: [] for epochs in rungs}
        self._costs_by_trial: dict[int, list[tuple[int, float]]] = {}
        self._any_finished = False

    def on_trial_complete(self, trial: TrialRecord) -> None:
        self._any_finished |= trial.status is Status.FINISHED
        for epochs, cost in self._costs_by_trial.pop(trial.id, []):
            if trial.status is Status.FAILED:  # a fast start that ends in divergence must not set the bar
                self._costs_by_rung[epochs].remove(cost)

    def watches(self, epoch: int) -> bool:
        return epoch + 1 in self._costs_by_rung

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        if (found := self._problem.ranking_costs(metrics)) is None:
            return False  # the trial fails by itself, or has not been validated
        seen = self._costs_by_rung[epoch + 1]
        better = bisect.bisect_left(seen, found[0])
        bisect.insort(seen, found[0])
        self._costs_by_trial.setdefault(trial, []).append((epoch + 1, found[0]))
        return self._any_finished and better >= math.ceil(len(seen) / self._eta)


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(FullLength):
    """After `min_epochs`, and `eta` times as many, and so on, stop a trial unless it is in the best 1/`eta` so far."""

    min_epochs: Count | None = None
    eta: Eta = 3

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        if len(problem.objectives) > 1:
            raise InputError("EarlyStopping judges by one objective; for several, use SuccessiveHalving")
        length = full_length(problem)
        first = self.min_epochs or math.ceil(length / self.eta**3)
        return _Stopper(problem, rungs_up_to(length, first, self.eta)[:-1], self.eta)


def full_length(problem: SearchProblem) -> int:
    """Return the epochs of a trial that is not cut short. Raise InputError if trials differ in that."""
    if problem.epochs is None:
        raise InputError("this scheduler compares trials after equal epochs, so `trainer.epochs` cannot be searched")
    return min(problem.epochs, problem.most_epochs or problem.epochs)


def is_worth_a_rung(epochs: int, length: int) -> bool:
    """Tell whether a rung after so many epochs is far enough from the end to save any time."""
    return epochs * 1.5 <= length and epochs < length


def rungs_up_to(length: int, first: int, eta: int) -> list[int]:
    """Return epoch counts that grow `eta`-fold from `first`, the last being the whole length."""
    rungs = []
    while is_worth_a_rung(first, length):
        rungs.append(first)
        first *= eta
    return [*rungs, length]
