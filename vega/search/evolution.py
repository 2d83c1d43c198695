"""Evolutionary search, and the Pareto ranking of NSGA-II on which it and the schedulers rely."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vega.report.ranking import costs, pareto_front
from vega.report.records import Objectives, Status, TrialRecord
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample
from vega.search.strategy import SearchProblem

_ATTEMPTS = 100
_CROSSOVER_PROBABILITY = 0.6


class _Member(NamedTuple):
    """A trial of the population, with its objectives as costs."""

    costs: tuple[float, ...]
    sample: Sample


class EvolutionSearcher(RandomSearcher):
    """Evolutionary search after some random trials: regularized evolution for one objective, NSGA-II for several."""

    def __init__(self, problem: SearchProblem, random_samples: int, population: int) -> None:
        super().__init__(problem)
        self._random_samples, self._size = random_samples, max(2, population)
        self._members: dict[int, _Member] = {}

    def on_trial_complete(self, trial: TrialRecord) -> None:
        found = costs(trial.performance, self.problem.objectives)
        is_feasible = all(bound.holds(trial.performance.get(bound.name)) for bound in self.problem.constraints)
        if trial.status is Status.FAILED or found is None or not is_feasible:
            return
        self._members[trial.id] = _Member(found, self.samples[trial.id])
        if len(found) > 1:  # the fittest survive, and are kept in the order of their fitness
            members = list(self._members.items())
            fittest = best_first(np.array([member.costs for _, member in members]), self._size)
            self._members = dict(members[index] for index in fittest)
        elif len(self._members) > self._size:  # the oldest dies, however good
            del self._members[next(iter(self._members))]

    def suggest(self, rng: Random) -> Sample | None:
        if len(self.samples) >= self._random_samples and self._members:
            for _ in range(_ATTEMPTS):
                if self.is_usable(child := self._child(rng)):
                    return child
        return self.suggest_random(rng)

    def _child(self, rng: Random) -> Sample:
        space, members = self.problem.space, list(self._members.values())
        if len(self.problem.objectives) == 1:
            tournament = rng.sample(members, max(1, min(len(members), self._size // 2)))
            genes = min(tournament, key=lambda member: member.costs).sample
        else:  # each parent is the fitter of two
            genes, other = (members[min(rng.choices(range(len(members)), k=2))].sample for _ in range(2))
            if rng.random() < _CROSSOVER_PROBABILITY:
                genes = genes | {key: value for key, value in other.items() if rng.random() < 0.5}
        return space.mutate(space.complete(genes, rng), rng)


def non_dominated(rows: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the indices of the Pareto front of rows of costs (lower is better), with equal rows listed once."""
    left = np.lexsort(rows.T[::-1])
    front = []
    while len(left):
        front.append(left[0])
        left = left[(rows[left] < rows[left[0]]).any(1)]
    return np.array(front, np.int64)


def best_first(rows: NDArray[np.float64], count: int) -> list[int]:
    """Return the indices of `count` rows in NSGA-II's order: front by front, and in each the least crowded first."""
    left = np.arange(len(rows))
    order: list[int] = []
    while len(left) and len(order) < count:
        front = left[non_dominated(rows[left])]
        room = np.zeros(len(front))
        for column in rows[front].T:
            ranks = np.argsort(column, kind="stable")
            room[ranks[1:-1]] += (column[ranks[2:]] - column[ranks[:-2]]) / (np.ptp(column) or 1)
            room[ranks[[0, -1]]] = np.inf
        order += front[np.argsort(-room, kind="stable")].tolist()
        left = np.setdiff1d(left, front)
    return order[:count]


def best_trials(
    trials: Sequence[TrialRecord], objectives: Objectives, constraints: Sequence[str], count: int
) -> list[TrialRecord]:
    """Return the best `count` finished trials by non-dominated sorting, with crowding distance breaking ties."""
    chosen: list[TrialRecord] = []
    while len(chosen) < count and (front := pareto_front(trials, objectives, constraints)):
        spread = best_first(np.array([costs(trial.performance, objectives) for trial in front]), count - len(chosen))
        chosen += [front[index] for index in sorted(spread)]
        taken = {trial.id for trial in front}
        trials = [trial for trial in trials if trial.id not in taken]
    return chosen
