"""Grid search."""

import itertools
import math
from dataclasses import dataclass
from random import Random

from vega.errors import InputError
from vega.search.space import Sample, Space
from vega.search.strategy import Algorithm, FullLength, Searcher, SearchProblem, Strategy

MAX_CELLS = 100_000


class GridSearcher(Searcher):
    def __init__(self, space: Space) -> None:
        self._cells = space.grid()
        self._next = next(self._cells, None)

    def propose(self, rng: Random) -> Sample | None:
        return self._next

    def adopt(self, sample: Sample) -> None:
        self._next = next(self._cells, None)


@dataclass(frozen=True, kw_only=True)
class GridSearch(Algorithm):
    """Try every combination, or the first `trials` of them. FLOAT axes need `slice`."""

    def strategy(self, problem: SearchProblem) -> Strategy:
        space = problem.space
        for key, parameter in space.parameters.items():
            if parameter.grid_size() == math.inf:
                raise InputError(f"a grid needs a number of points for '{key}'; give it a `slice`")
        most = min(self.trials or MAX_CELLS + 1, MAX_CELLS + 1)
        cells = sum(1 for _ in itertools.islice(space.grid(), most))
        if cells > MAX_CELLS:
            raise InputError(f"the grid has more than {MAX_CELLS:,} cells; make it coarser, or use RandomSearch")
        return FullLength(problem, GridSearcher(space), cells)
