"""How a table's numbers are clipped and standardized."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

_ROUNDING = 1e-14  # values that differ by less than this share of their size are one value
_RANGES_BEYOND = 2  # a number is clipped to this many times the training range on either side of it
_DEVIATIONS_BEYOND = 1000  # the same, for a model that stores no range


@dataclass(frozen=True)
class Scale:
    """The mean and the standard deviation by which a column is standardized. The default changes nothing."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, column: pl.Series) -> "Scale":
        """Compute a column's mean and standard deviation. A constant column gets the deviation 1."""
        values = column.drop_nulls().to_numpy()
        if _is_constant(values):
            return Scale(float(values[0])) if len(values) else Scale()
        return Scale(float(values.mean()), float(values.std()) or 1.0)


@dataclass(frozen=True, kw_only=True)
class NumericColumn:
    """The statistics of a numeric column in the training rows, by which its values are clipped and standardized."""

    mean: float
    std: float
    low: float | None = None  # the bounds to which values are clipped; an old model stores none
    high: float | None = None
    marks_missing: bool  # whether a further input flags its missing cells

    @classmethod
    def of(cls, column: pl.Series) -> Self:
        """Compute a column's statistics, with clipping bounds, since a network cannot handle far outliers."""
        values, scale = column.drop_nulls().to_numpy(), Scale.of(column)
        low = high = scale.mean
        if not _is_constant(values):
            margin = _RANGES_BEYOND * np.ptp(values)
            low, high = float(values.min() - margin), float(values.max() + margin)
        return cls(mean=scale.mean, std=scale.std, low=low, high=high, marks_missing=column.has_nulls())

    @property
    def bounds(self) -> tuple[float, float]:
        """The values to which far outliers are clipped."""
        if self.low is not None and self.high is not None:
            return self.low, self.high
        return self.mean - _DEVIATIONS_BEYOND * self.std, self.mean + _DEVIATIONS_BEYOND * self.std

    def bounded(self, column: pl.Series) -> pl.Series:
        """Return a column's numbers with far outliers clipped."""
        mean, deviation = self.mean, self.std
        if self.low is not None or deviation > _ROUNDING * abs(mean):
            return column.clip(*self.bounds)
        # Such a deviation is the rounding error of a constant's mean, so the constant is the rounder of its neighbors.
        constant = min(mean - deviation, mean + deviation, key=lambda value: len(repr(value)))
        return column.set(((column - mean).abs() > 2 * deviation).fill_null(False), constant)


def _is_constant(values: NDArray[np.float64]) -> bool:
    return not len(values) or bool(np.ptp(values) <= _ROUNDING * abs(values[0]))
