"""Going through a grid, cell by cell."""

import itertools
import math
from random import Random

from vega.errors import InputError
from vega.search.problem import SearchProblem
from vega.search.searcher import RandomSearcher
from vega.search.space import Sample, Space

MAX_CELLS = 100_000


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
