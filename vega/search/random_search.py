"""Random search."""

from dataclasses import dataclass
from random import Random

from vega.config.values import Count
from vega.search.space import Sample, Space, sample_key
from vega.search.strategy import Algorithm, FullLength, Searcher, SearchProblem, Strategy

_DRAWS = 200
_MAX_LISTED = 200_000


class RandomSearcher(Searcher):
    def __init__(self, space: Space, repeats: bool = False) -> None:
        self._space, self._repeats = space, repeats
        self._taken: set[str] = set()

    def propose(self, rng: Random) -> Sample | None:
        for _ in range(_DRAWS):
            if self.is_new(sample := self._space.draw(rng)):
                return sample
        if self._space.size() > _MAX_LISTED:
            return None
        # Nearly all are taken, so look for the rest one by one.
        left = [sample for sample in self._space.samples() if self.is_new(sample)]
        return rng.choice(left) if left else None

    def is_new(self, sample: Sample) -> bool:
        return self._repeats or sample_key(sample) not in self._taken

    def adopt(self, sample: Sample) -> None:
        self._taken.add(sample_key(sample))


@dataclass(frozen=True, kw_only=True)
class RandomPolicy:
    num_sample: Count = 10


@dataclass(frozen=True, kw_only=True)
class RandomSearch(Algorithm):
    """Draw each trial at random. No configuration comes twice unless `repeats` is set."""

    repeats: bool = False
    policy: RandomPolicy = RandomPolicy()

    def strategy(self, problem: SearchProblem) -> Strategy:
        trials = self.trials or self.policy.num_sample
        strategy = FullLength(problem, RandomSearcher(problem.space, self.repeats), trials)
        if self.repeats:
            strategy.planned_trials = trials
        return strategy
