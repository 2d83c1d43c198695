"""Regularised evolution for one objective, and NSGA-II for several.

Pareto ranking of rows of costs, in which lower is better.
"""

from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from vega.report.ranking import costs, pareto_front
from vega.report.ranking import costs as costs_of
from vega.report.records import Objectives, Status, TrialRecord
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample
from vega.search.strategy import SearchProblem

_ATTEMPTS = 100
_CROSSOVER_PROBABILITY = 0.6

_Member = tuple[tuple[float, ...], Sample]


def non_dominated(costs: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the indices of the rows that no other row beats, one of each group of equals."""
    left, front = np.lexsort(costs.T[::-1]), []
    while len(left):
        front.append(left[0])
        left = left[(costs[left] < costs[left[0]]).any(1)]
    return np.array(front, np.int64)


def best_first(costs: NDArray[np.float64], count: int) -> list[int]:
    """Return the indices of `count` rows in NSGA-II's order: front by front, and in each the least crowded first."""
    left, order = np.arange(len(costs)), list[int]()
    while len(left) and len(order) < count:
        front = left[non_dominated(costs[left])]
        room = np.zeros(len(front))
        for column in costs[front].T:
            ranks = np.argsort(column, kind="stable")
            room[ranks[1:-1]] += (column[ranks[2:]] - column[ranks[:-2]]) / (np.ptp(column) or 1)
            room[ranks[[0, -1]]] = np.inf
        order += front[np.argsort(-room, kind="stable")].tolist()
        left = np.setdiff1d(left, front)
    return order[:count]


def best_trials(
    trials: Sequence[TrialRecord], objectives: Objectives, constraints: Sequence[str], count: int
) -> list[TrialRecord]:
    """Return up to `count` finished trials, front by front, and of the last front those that lie furthest apart."""
    chosen: list[TrialRecord] = []
    while len(chosen) < count and (front := pareto_front(trials, objectives, constraints)):
        spread = best_first(np.array([costs_of(trial.performance, objectives) for trial in front]), count - len(chosen))
        chosen += [front[index] for index in sorted(spread)]
        taken = {trial.id for trial in front}
        trials = [trial for trial in trials if trial.id not in taken]
    return chosen


class EvolutionSearcher(RandomSearcher):
    def __init__(self, problem: SearchProblem, random_samples: int, population: int) -> None:
        super().__init__(problem)
        self._random_samples, self._size = random_samples, max(2, population)
        self._samples: dict[int, Sample] = {}
        self._members: dict[int, _Member] = {}

    def adopt(self, trial: int, sample: Sample) -> None:
        super().adopt(trial, sample)
        self._samples[trial] = sample

    def observe(self, trial: TrialRecord) -> None:
        problem = self._problem
        found = costs(trial.performance, problem.objectives)
        if (
            trial.status is Status.FAILED
            or found is None
            or not all(b.holds(trial.performance.get(b.name)) for b in problem.constraints)
        ):
            return
        self._members[trial.id] = found, self._samples[trial.id]
        if len(found) > 1:  # the fittest survive, best first
            members = list(self._members.items())
            self._members = dict(members[i] for i in best_first(np.array([m[0] for _, m in members]), self._size))
        elif len(self._members) > self._size:  # the oldest dies, however good
            del self._members[next(iter(self._members))]

    def propose(self, rng: Random) -> Sample | None:
        if len(self._samples) >= self._random_samples and self._members:
            for _ in range(_ATTEMPTS):
                if self.is_usable(child := self._child(rng)):
                    return child
        return super().propose(rng)

    def _child(self, rng: Random) -> Sample:
        space, members = self._problem.space, list(self._members.values())
        if len(self._problem.objectives) == 1:
            genes = min(rng.sample(members, max(1, min(len(members), self._size // 2))), key=lambda member: member[0])[
                1
            ]
        else:
            genes, other = (members[min(rng.choices(range(len(members)), k=2))][1] for _ in range(2))
            if rng.random() < _CROSSOVER_PROBABILITY:
                genes = genes | {key: value for key, value in other.items() if rng.random() < 0.5}
        return space.mutate(space.complete(genes, rng), rng)
