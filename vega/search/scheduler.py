"""The `Scheduler` interface, which decides how long each trial trains, and the schedulers that judge trials at rungs.

A rung is an epoch count. Early stopping ends weak trials there; halving and Hyperband pause all and continue the best.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from vega.config.binding import Count
from vega.errors import InputError
from vega.report.records import Metrics, Status, TrialRecord
from vega.search.evolution import best_first
from vega.search.space import Sample
from vega.search.strategy import SearchProblem, TrialControl, TrialRequest

Eta = Annotated[int, Field(ge=2)]
_Result = tuple[tuple[float, ...], int]  # a trial's costs, and its id
_Size = tuple[int, float]  # a bracket's first rung, and its number of trials

_LEAST_SAVING = 1.5  # a whole trial over one that is worth stopping
_OPTIMISM = 1.5  # a factor on the gain that is extrapolated from a curve


class Scheduler(TrialControl):
    """Starts, pauses, continues and stops trials. This base class runs every trial to its end.

    A resume replays only `on_request`, `on_trial_complete` and `should_stop`, so no other method may change its state.
    """

    def continuation(self, can_start: bool) -> TrialRequest | None:
        """Return a request to continue a paused trial, or None. `can_start` says if a new trial could start instead."""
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
            raise InputError(f"{type(self).__name__} judges by one objective; for several, use SuccessiveHalving")
        length = full_length(problem)
        first = self.min_epochs or math.ceil(length / self.eta**3)
        return self._stopper(problem, _rungs_up_to(length, first, self.eta)[:-1], length)

    def _stopper(self, problem: SearchProblem, rungs: list[int], length: int) -> Scheduler:
        return _Stopper(problem, rungs, self.eta)


@dataclass
class _Curve:
    """A trial's costs after those of its epochs that were watched and validated."""

    epochs: list[int] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)

    def best(self, epochs: int) -> float:
        """Return the lowest cost within so many epochs."""
        return min(self.costs[: bisect.bisect_right(self.epochs, epochs)], default=math.inf)

    def reach(self, epochs: int, length: int) -> float:
        """Return an optimistic forecast of the lowest cost within `length` epochs, made after `epochs`.

        A curve usually gains no more in each doubling of its epochs than in the one before. Movement in either
        direction counts as a gain, so a noisy curve, which a falling learning rate will settle, is given more room.
        """
        last = bisect.bisect_right(self.epochs, epochs) - 1
        first = bisect.bisect_right(self.epochs, math.ceil(epochs / 2)) - 1
        if not 0 <= first < last:
            return -math.inf
        recent = self.costs[first : last + 1]
        doublings = math.log(length / self.epochs[last]) / math.log(self.epochs[last] / self.epochs[first])
        return self.best(epochs) - _OPTIMISM * (max(recent) - min(recent)) * doublings


class _Racer(_Stopper):
    """Also stops a trial after any epoch at which its curve can no longer reach the best finished trial's result.

    A fixed share of the trials passes a rung, even if all of them have stalled far behind.
    """

    def __init__(self, problem: SearchProblem, rungs: list[int], eta: int, length: int) -> None:
        super().__init__(problem, rungs, eta)
        self._length, self._first_rung = length, min(rungs, default=length)
        self._watched = range(max(self._first_rung // 2, 1), int(length / _LEAST_SAVING) + 1 if rungs else 0)
        self._curves: dict[int, _Curve] = defaultdict(_Curve)  # of the running trials
        self._leader, self._leaders_cost = _Curve(), math.inf

    def on_trial_complete(self, trial: TrialRecord) -> None:
        super().on_trial_complete(trial)
        curve, found = self._curves.pop(trial.id, _Curve()), self._problem.ranking_costs(trial.performance)
        if trial.status is Status.FINISHED and found and found[0] < self._leaders_cost:
            self._leader, self._leaders_cost = curve, found[0]

    def watches(self, epoch: int) -> bool:
        return epoch + 1 in self._watched

    def should_stop(self, trial: int, epoch: int, metrics: Metrics) -> bool:
        if (found := self._problem.ranking_costs(metrics)) is None:
            return False
        curve, epochs = self._curves[trial], epoch + 1
        curve.epochs.append(epochs)
        curve.costs.append(found[0])
        if super().watches(epoch) and super().should_stop(trial, epoch, metrics):
            return True
        return epochs >= self._first_rung and curve.reach(epochs, self._length) > self._cost_to_reach(epochs)

    def _cost_to_reach(self, epochs: int) -> float:
        # If the leader beat its own forecast, as after a late step of the learning rate, others may do the same.
        was_underrated = self._leader.reach(epochs, self._length) > self._leaders_cost
        return self._leader.best(epochs) if was_underrated else self._leaders_cost


@dataclass(frozen=True, kw_only=True)
class CurveRacing(EarlyStopping):
    """As EarlyStopping, but a trial also stops once its curve can no longer reach the best result so far."""

    def _stopper(self, problem: SearchProblem, rungs: list[int], length: int) -> Scheduler:
        return _Racer(problem, rungs, self.eta, length)


@dataclass
class _Rung:
    """The results of a bracket's trials after one number of epochs."""

    results: list[_Result] = field(default_factory=list)  # sorted
    paused: list[_Result] = field(default_factory=list)  # sorted
    failures: int = 0

    def best_paused(self, eta: int) -> int | None:
        """Return a paused trial that is among the best 1/eta."""
        places = (len(self.results) + self.failures) // eta
        if not self.paused:
            return None
        costs, best = self.paused[0]
        if len(costs) == 1:
            return best if bisect.bisect_left(self.results, self.paused[0]) < places else None
        waiting = {trial for _, trial in self.paused}
        leaders = (self.results[i][1] for i in best_first(np.array([cost for cost, _ in self.results]), places))
        return next((trial for trial in leaders if trial in waiting), None)


@dataclass
class _Bracket:
    """A group of trials that start at the same rung, and compete only with each other."""

    first_rung: int
    vacancies: float
    rungs: list[_Rung]
    running: int = 0
    has_finisher: bool = False


class Halving(Scheduler):
    """Successive halving: pauses trials at the epochs in `rungs`, and promotes the best 1/`eta` of each to the next.

    `layout` lists the brackets, and repeats if there are more trials. A bracket of a set size is filled before any of
    it is promoted, unless workers would idle. One of unlimited size promotes as soon as a trial has earned it. A
    `thrifty` one of a set size fills each rung before the next, and so never promotes a trial that a later one beats.
    """

    def __init__(
        self, problem: SearchProblem, rungs: Sequence[int], eta: int, layout: Sequence[_Size], thrifty: bool = False
    ) -> None:
        self._thrifty = thrifty
        if (most := problem.most_epochs) and most < rungs[-1]:
            rungs = [*(rung for rung in rungs if _is_worth_a_rung(rung, most)), most]
        self._problem, self._rungs, self._eta = problem, rungs, eta
        self._layout = itertools.cycle((min(first, len(rungs) - 1), size) for first, size in layout)
        self._brackets: list[_Bracket] = []
        self._open_bracket()
        self._requests: dict[int, TrialRequest] = {}
        self._running: set[int] = set()

    def continuation(self, can_start: bool) -> TrialRequest | None:
        for bracket in self._brackets:
            filling = can_start and bracket.vacancies > 0
            if filling and bracket.vacancies < math.inf:
                break
            levels = range(len(self._rungs) - 1)
            for level in levels if self._thrifty and bracket.vacancies < math.inf else reversed(levels):
                if (trial := bracket.rungs[level].best_paused(self._eta)) is not None:
                    return self._promote(trial, level + 1)
            if not (filling or bracket.running):  # a rung may be too small to promote any, but its leader must finish
                for level, rung in reversed(list(enumerate(bracket.rungs))):
                    if rung.paused and (rung.paused[0] == rung.results[0] or not bracket.has_finisher):
                        return self._promote(rung.paused[0][1], level + 1)
        return None

    def finish_leader(self) -> TrialRequest | None:
        for level in reversed(range(len(self._rungs) - 1)):
            if leaders := [b.rungs[level].paused[0] for b in self._brackets if b.rungs[level].paused]:
                return self._promote(min(leaders)[1], len(self._rungs) - 1)
        return None

    def start(self, trial: int, sample: Sample) -> TrialRequest:
        return self._request(trial, sample, len(self._brackets) - 1, self._brackets[-1].first_rung)

    def on_request(self, request: TrialRequest) -> None:
        bracket = self._brackets[request.extras["bracket"]]
        if request.trial in self._requests:
            self._unpause(request.trial)
        else:
            bracket.vacancies -= 1
            if not bracket.vacancies:
                self._open_bracket()
        bracket.running += 1
        self._running.add(request.trial)
        self._requests[request.trial] = request

    def on_trial_complete(self, trial: TrialRecord) -> None:
        bracket, rung = self._place(trial.id)
        if was_running := trial.id in self._running:
            self._running.remove(trial.id)
            bracket.running -= 1
        found = self._problem.ranking_costs(trial.performance)
        if trial.status is Status.STOPPED:
            if not was_running:
                self._unpause(trial.id)
        elif trial.status is Status.FAILED or found is None:
            rung.failures += 1
        else:
            bisect.insort(rung.results, (found, trial.id))
            if trial.status is Status.PAUSED:
                bisect.insort(rung.paused, (found, trial.id))
            bracket.has_finisher |= trial.status is Status.FINISHED

    def _open_bracket(self) -> None:
        self._brackets.append(_Bracket(*next(self._layout), [_Rung() for _ in self._rungs]))

    def _place(self, trial: int) -> tuple[_Bracket, _Rung]:
        extras = self._requests[trial].extras
        bracket = self._brackets[extras["bracket"]]
        return bracket, bracket.rungs[extras["rung_id"]]

    def _unpause(self, trial: int) -> None:
        paused = self._place(trial)[1].paused
        del paused[next(index for index, (_, other) in enumerate(paused) if other == trial)]

    def _promote(self, trial: int, rung: int) -> TrialRequest:
        last = self._requests[trial]
        return self._request(trial, last.hps, last.extras["bracket"], rung)

    def _request(self, trial: int, hps: Sample, bracket: int, rung: int) -> TrialRequest:
        extras = {"bracket": bracket, "rung_id": rung}
        rungs = self._rungs
        return TrialRequest(trial=trial, hps=hps, total_epochs=rungs[-1], pause_at=rungs[rung], extras=extras)


@dataclass(frozen=True, kw_only=True)
class SuccessiveHalving(FullLength):
    """Pause trials after `min_epochs`, `eta` times as many, and so on, and continue the best 1/`eta` (ASHA)."""

    min_epochs: Count = 1
    eta: Eta = 3

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        rungs = _rungs_up_to(full_length(problem), self.min_epochs, self.eta)
        return Halving(problem, rungs, self.eta, self._layout(len(rungs)))

    def _layout(self, levels: int) -> list[_Size]:
        return [(0, math.inf)]


@dataclass(frozen=True, kw_only=True)
class Hyperband(SuccessiveHalving):
    """Successive halving in brackets that start at ever later rungs, for when early epochs may mislead."""

    def _layout(self, levels: int) -> list[_Size]:
        sizes = (math.ceil(levels / remaining * self.eta ** (remaining - 1)) for remaining in range(levels, 0, -1))
        return list(enumerate(sizes))


def full_length(problem: SearchProblem) -> int:
    """Return the epochs of a trial that is not cut short. Raise InputError if trials differ in that."""
    if problem.epochs is None:
        raise InputError("this scheduler compares trials after equal epochs, so `trainer.epochs` cannot be searched")
    return min(problem.epochs, problem.most_epochs or problem.epochs)


def _is_worth_a_rung(epochs: int, length: int) -> bool:
    """Tell whether a rung after so many epochs is far enough from the end to save any time."""
    return epochs * _LEAST_SAVING <= length and epochs < length


def _rungs_up_to(length: int, first: int, eta: int) -> list[int]:
    """Return epoch counts that grow `eta`-fold from `first`, the last being the whole length."""
    rungs = []
    while _is_worth_a_rung(first, length):
        rungs.append(first)
        first *= eta
    return [*rungs, length]
