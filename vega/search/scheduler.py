"""Stopping weak trials as they run. Nothing is paused, so a trainer need keep no state.

The scheduler that runs every trial to its end, which the others extend.
"""

import bisect
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from vega.config.binding import Count
from vega.errors import InputError
from vega.report.records import Metrics, Status, TrialRecord
from vega.search.space import Sample
from vega.search.strategy import SearchProblem, TrialRequest

Eta = Annotated[int, Field(ge=2)]


class Scheduler:
    """Only `note`, `observe` and `should_stop` may change what a scheduler later answers."""

    out_of_time = False
    in_lockstep = False

    def continuation(self, can_start: bool) -> TrialRequest | None:
        """Return an order for a paused trial, if one should go before a new trial."""
        return None

    def finish_leader(self) -> TrialRequest | None:
        return None

    def start(self, trial: int, sample: Sample) -> TrialRequest:
        return TrialRequest(trial=trial, hps=sample)

    def note(self, request: TrialRequest) -> None: ...

    def observe(self, trial: TrialRecord) -> None: ...

    def retry_of(self, request: TrialRequest) -> TrialRequest:
        """Return the order by which a trial runs again from its start, once its failure has been observed."""
        return request

    def watches(self, epoch: int) -> bool:
        return False

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class FullLength:
    """Run every trial to its end."""

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        return Scheduler()


def full_length(problem: SearchProblem) -> int:
    if problem.epochs is None:
        raise InputError("this scheduler compares trials after equal epochs, so `trainer.epochs` cannot be searched")
    return min(problem.epochs, problem.most_epochs or problem.epochs)


def is_worth_a_rung(epochs: int, length: int) -> bool:
    """A rung just short of the end would save next to nothing."""
    return epochs * 1.5 <= length and epochs < length


def rungs_up_to(length: int, first: int, eta: int) -> list[int]:
    """Return epoch counts that grow `eta`-fold from `first`, the last being the whole length."""
    rungs = []
    while is_worth_a_rung(first, length):
        rungs.append(first)
        first *= eta
    return [*rungs, length]


class _Stopper(Scheduler):
    def __init__(self, problem: SearchProblem, rungs: list[int], eta: int) -> None:
        self._problem, self._eta = problem, eta
        self._seen: dict[int, list[float]] = {epochs: [] for epochs in rungs}
        self._entries: dict[int, list[tuple[int, float]]] = {}
        self._any_finished = False

    def observe(self, trial: TrialRecord) -> None:
        self._any_finished |= trial.status is Status.FINISHED
        for epochs, cost in self._entries.pop(trial.id, []):
            if trial.status is Status.FAILED:  # a fast start that ends in divergence is no yardstick
                self._seen[epochs].remove(cost)

    def watches(self, epoch: int) -> bool:
        return epoch + 1 in self._seen

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        if (found := self._problem.standing(metrics)) is None:
            return False  # the trial fails by itself, or has not been validated
        seen = self._seen[epoch + 1]
        better = bisect.bisect_left(seen, found[0])
        bisect.insort(seen, found[0])
        self._entries.setdefault(trial, []).append((epoch + 1, found[0]))
        return self._any_finished and better >= -(-len(seen) // self._eta)


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(FullLength):
    """After `min_epochs`, and `eta` times as many, and so on, stop a trial unless it is in the best 1/`eta` so far."""

    min_epochs: Count | None = None
    eta: Eta = 3

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        if len(problem.objectives) > 1:
            raise InputError("EarlyStopping judges by one objective; for several, use SuccessiveHalving")
        length = full_length(problem)
        first = self.min_epochs or -(-length // self.eta**3)
        return _Stopper(problem, rungs_up_to(length, first, self.eta)[:-1], self.eta)
