"""Regularised evolution for one objective, and NSGA-II for several."""

from random import Random

import numpy as np

from vega.report.ranking import costs
from vega.report.records import Status, TrialRecord
from vega.search.dominance import best_first
from vega.search.problem import SearchProblem
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample

_ATTEMPTS = 100
_CROSSOVER_PROBABILITY = 0.6

_Member = tuple[tuple[float, ...], Sample]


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
