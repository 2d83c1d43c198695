"""A searcher proposes what to try. The random one is also what the others fall back on.

Going through a grid, cell by cell.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from random import Random

from vega.errors import InputError
from vega.report.records import TrialRecord
from vega.search.space import MAX_DRAWS, Sample, Space
from vega.search.strategy import SearchProblem

_MAX_LISTED = 200_000
MAX_CELLS = 100_000


class Searcher(ABC):
    # Normally only `adopt` and `observe` change a searcher, so a resume need not propose everything again.
    proposing_changes_it = False

    @abstractmethod
    def propose(self, rng: Random) -> Sample | None:
        """Return a sample, or None when none is left."""

    @abstractmethod
    def adopt(self, trial: int, sample: Sample) -> None:
        """Count a sample as taken. The ids of an earlier search's trials are negative."""

    def observe(self, trial: TrialRecord) -> None:  # noqa: B027
        """Learn from a result. A trial that pauses has several."""


class RandomSearcher(Searcher):
    def __init__(self, problem: SearchProblem, repeats: bool = False) -> None:
        self._problem, self._repeats = problem, repeats
        self._taken: set[str] = set()
        self._recent: deque[Sample] = deque(maxlen=100)

    def propose(self, rng: Random) -> Sample | None:
        space = self._problem.space
        listable = space.size() <= _MAX_LISTED
        for _ in range(int(min(MAX_DRAWS, 10 * space.size())) if listable else MAX_DRAWS):
            if self.is_usable(sample := space.draw(rng)):
                return sample
        if not listable:
            return next(filter(self.is_usable, self._last_resorts(rng)), None)
        # Nearly all are taken, so look for the rest one by one.
        left = list(filter(self.is_usable, space.samples()))
        return rng.choice(left) if left else None

    def _last_resorts(self, rng: Random) -> Iterator[Sample]:
        """For a tight quota: neighbours of what it has admitted, or at first the draws that the check found one in."""
        space, checked = self._problem.space, Random(0)
        for _ in range(MAX_DRAWS):
            yield space.mutate(rng.choice(self._recent), rng) if self._recent else space.draw(checked)

    def is_usable(self, sample: Sample) -> bool:
        is_new = self._repeats or self._problem.identity(sample) not in self._taken
        return is_new and not self._problem.space.is_forbidden(sample) and self._problem.admits(sample, None)

    def adopt(self, trial: int, sample: Sample) -> None:
        self._recent.append(sample)
        self._taken.add(self._problem.identity(sample))


class GridSearcher(RandomSearcher):
    def __init__(self, problem: SearchProblem) -> None:
        super().__init__(problem)
        self._cells = itertools.islice(problem.space.grid(), MAX_CELLS)
        self._next = next(self._cells, None)

    def propose(self, rng: Random) -> Sample | None:
        while self._next is not None and not self.is_usable(self._next):
            self._next = next(self._cells, None)
        return self._next


def count_cells(space: Space, most: int | None) -> int:
    for key, parameter in space.parameters.items():
        if parameter.grid_size() == math.inf:
            raise InputError(f"a grid needs a number of points for '{key}'; give it a `slice`")
    cells = len([None for _ in itertools.islice(space.grid(), min(most or MAX_CELLS + 1, MAX_CELLS + 1))])
    if cells > MAX_CELLS:
        raise InputError(f"the grid has more than {MAX_CELLS:,} cells; make it coarser, or use AutoSearch")
    return cells
