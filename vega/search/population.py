"""Population-based training: after each round the worst quarter take over the state of the best, and vary it."""

import math
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from vega.config.binding import Count
from vega.report.records import SCHEDULE_KEY, Status, TrialRecord
from vega.search.evolution import best_first
from vega.search.scheduler import FullLength, Scheduler, full_length
from vega.search.space import Sample
from vega.search.strategy import SearchProblem, TrialRequest

_KEEP_PROBABILITY = 0.2
_WHOLE_PARTS = ("network", "dataset", "trainer.optimizer", "trainer.lr_scheduler", "trainer.loss")


class Rounds(Scheduler):
    """Trains a population in rounds of `round_epochs`, between which the worst members become clones of the best.

    All members finish a round before any starts the next. Clones go first, before the member they copy trains on.
    """

    in_lockstep = True

    def __init__(self, problem: SearchProblem, round_epochs: int, length: int) -> None:
        length = min(length, problem.most_epochs or length)
        self._problem, self._round_epochs, self._length = problem, round_epochs, length
        self._lineages: dict[int, list[Sample]] = {}  # the values of each round so far, a donor's included
        self._running: set[int] = set()
        self._any_finished = False
        self._paused: dict[int, tuple[float, ...]] = {}
        self._next_round: dict[int, TrialRequest] = {}
        self._donor_lineages: dict[int, list[Sample]] = {}  # as they were when the round was planned

    def continuation(self, can_start: bool) -> TrialRequest | None:
        if self.out_of_time:  # only the leader goes on, so that the search has a result
            return None if self._running or self._any_finished else self.finish_leader()
        if can_start or (self._running and not self._next_round):
            return None
        return next(iter((self._next_round or self._plan_round()).values()), None)

    def finish_leader(self) -> TrialRequest | None:
        if not self._paused:
            return None
        leader = min(self._paused, key=lambda trial: (-len(self._lineages[trial]), self._paused[trial]))
        lineage = self._lineages[leader]
        rounds = math.ceil(self._length / self._round_epochs)
        return self._request(leader, lineage + lineage[-1:] * (rounds - len(lineage)))

    def start(self, trial: int, sample: Sample) -> TrialRequest:
        return self._request(trial, [sample])

    def on_request(self, request: TrialRequest) -> None:
        past: list[Sample] = []
        if request.trial in self._paused:
            if not self._next_round:
                self._next_round = self._plan_round()
                self._donor_lineages = dict(self._lineages)
            self._next_round.pop(request.trial, None)
            del self._paused[request.trial]
            past = self._donor_lineages[request.clone_from] if request.clone_from else self._lineages[request.trial]
        sample = {key: value for key, value in request.hps.items() if key != SCHEDULE_KEY}
        self._lineages[request.trial] = [*past, sample]
        self._running.add(request.trial)

    def on_trial_complete(self, trial: TrialRecord) -> None:
        self._running.discard(trial.id)
        self._next_round.pop(trial.id, None)
        self._any_finished |= trial.status is Status.FINISHED
        self._paused.pop(trial.id, None)
        if trial.status is Status.FAILED:  # if it is tried again, it trains from the start with its last values
            lineage = self._lineages[trial.id]
            self._lineages[trial.id] = lineage[-1:] * len(lineage)
        if trial.status is Status.PAUSED and (found := self._problem.ranking_costs(trial.performance)):
            self._paused[trial.id] = found

    def retry_of(self, request: TrialRequest) -> TrialRequest:
        return self._request(request.trial, self._lineages[request.trial])

    def _plan_round(self) -> dict[int, TrialRequest]:
        done = min((len(self._lineages[trial]) for trial in self._paused), default=0)
        members = sorted(trial for trial in self._paused if len(self._lineages[trial]) == done)
        if not members:
            return {}
        ranked = [members[i] for i in best_first(np.array([self._paused[trial] for trial in members]), len(members))]
        quarter = max(len(ranked) // 4, 1) if len(ranked) > 1 else 0
        requests = {}
        for donor, trial in zip(ranked[:quarter], reversed(ranked), strict=False):
            lineage = self._lineages[donor]
            varied = self._vary(lineage[-1], self._problem.rng("round", done, trial))
            requests[trial] = replace(self._request(trial, [*lineage, varied]), clone_from=donor)
        for trial in members:
            if trial not in requests:
                requests[trial] = self._request(trial, [*self._lineages[trial], self._lineages[trial][-1]])
        return requests

    def _vary(self, sample: Sample, rng: Random) -> Sample:
        space = self._problem.space
        for _ in range(100):
            free = [key for key in sample if not _shapes_the_state(key)]
            changed = (key for key in free if rng.random() >= _KEEP_PROBABILITY)
            changes = {key: space.parameters[key].perturb(sample[key], rng) for key in changed}
            varied = space.complete(sample | changes, rng)
            fixed = filter(_shapes_the_state, sample.keys() | varied.keys())
            if not space.is_forbidden(varied) and all(sample.get(key) == varied.get(key) for key in fixed):
                return varied
        return sample

    def _request(self, trial: int, lineage: list[Sample]) -> TrialRequest:
        pause_at = min(len(lineage) * self._round_epochs, self._length)
        hps = dict(lineage[-1])
        if pause_at == self._length:  # the last round records the whole schedule, for a later step to replay
            hps[SCHEDULE_KEY] = {str(number): sample for number, sample in enumerate(lineage)}
        extras = {"rung_id": len(lineage) - 1}
        return TrialRequest(trial=trial, hps=hps, total_epochs=self._length, pause_at=pause_at, extras=extras)


@dataclass(frozen=True, kw_only=True)
class Population(FullLength):
    """Train all trials side by side; every `each_epochs`, the worst quarter clone the best and vary their values."""

    each_epochs: Count = 1

    def scheduler(self, problem: SearchProblem) -> Scheduler:
        return Rounds(problem, self.each_epochs, full_length(problem))


def _shapes_the_state(key: str) -> bool:
    """Tell whether a clone must keep its donor's value of this key, for the weights and optimizer state to fit."""
    return key in _WHOLE_PARTS or key.startswith(("network.", "model.")) or key.endswith(".type")
