"""Samples as rows of numbers, for a user's algorithm.

A number stands for itself and a choice for its position. A list of bits or choices is given by the seed that draws it.
"""

import itertools
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.errors import InputError
from vega.search.parameters import Choice, Interval, Parameter, position
from vega.search.space import MAX_DRAWS, Sample, Space

MAX_GRID_ROWS = 100_000


def random_rows(space: Space, count: int, rng: Random) -> NDArray[np.float64]:
    def allowed_row() -> list[float]:
        for _ in range(MAX_DRAWS):
            row = [_drawn(parameter, rng) for parameter in space.parameters.values()]
            if not space.is_forbidden(sample_of(space, row)):
                return row
        raise InputError(f"{MAX_DRAWS:,} random rows in a row were forbidden")

    return np.array([allowed_row() for _ in range(count)], float)


def grid_rows(space: Space) -> NDArray[np.float64]:
    """An inactive hyperparameter has its first point."""
    for key, parameter in space.parameters.items():
        if not isinstance(parameter, Choice | Interval) or parameter.grid_size() == float("inf"):
            raise InputError(f"'{key}' has no grid of numbers; a range needs `slice`")
    if len(samples := list(itertools.islice(space.grid(), MAX_GRID_ROWS + 1))) > MAX_GRID_ROWS:
        raise InputError(f"the grid has more than {MAX_GRID_ROWS:,} rows")
    firsts = {key: next(parameter.grid()) for key, parameter in space.parameters.items()}
    return np.array([[_number(space.parameters[k], v) for k, v in (firsts | own).items()] for own in samples], float)


def sample_of(space: Space, row: Sequence[float]) -> Sample:
    """Take the nearest value where a number has none."""
    if len(row) != len(space.parameters):
        raise InputError(f"a row needs {len(space.parameters)} numbers, and this has {len(row)}")
    values = {
        key: _value(part, float(number)) for (key, part), number in zip(space.parameters.items(), row, strict=True)
    }
    return space.complete(values, Random(0))


def _drawn(parameter: Parameter, rng: Random) -> float:
    return _number(parameter, parameter.draw(rng)) if isinstance(parameter, Choice | Interval) else rng.getrandbits(32)


def _number(parameter: Parameter, value: Any) -> float:
    if isinstance(parameter, Choice):
        return position(value, parameter.choices)
    return float(value)


def _value(parameter: Parameter, number: float) -> Any:
    if isinstance(parameter, Choice):
        return list(parameter.values())[min(max(round(number), 0), len(parameter.choices) - 1)]
    if isinstance(parameter, Interval):
        within = min(max(number, parameter.low), parameter.high)
        return round(within) if parameter.whole else within
    return parameter.draw(Random(round(number)))
