"""Turning a table's typed columns into a network's inputs. The statistics are plain data, saved with the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.errors import SettingError

Statistics = Mapping[str, Any]
Inputs = Mapping[str, pl.Series]

_LEAST_COUNT = 2  # so that the code for unknown values is trained too
_MOST_VALUES = 50_000  # in all columns
_ROUNDING = 1e-14  # values that differ by less than this share of their size are one value
_RANGES_BEYOND = 2  # a number is held within this many times the training range on either side of it
_DEVIATIONS_BEYOND = 1000  # the same, for a model that stores no range


def fit(inputs: Inputs, most_categories: int) -> dict[str, Any]:
    """Return the statistics of the training rows."""
    numeric, categorical, known_shares = {}, {}, {}
    for name, column in inputs.items():
        if column.dtype == pl.String:
            counts = column.fill_null("").alias("value").value_counts().filter(pl.col("count") >= _LEAST_COUNT)
            common = counts.sort("count", "value", descending=[True, False]).head(most_categories)
            categorical[name] = sorted(common["value"])
            known_shares[name] = common.filter(pl.col("value") != "")["count"].sum() / max(len(column), 1)
        else:
            numeric[name] = scale_of(column) | _bounds_of(column) | {"marks_missing": column.has_nulls()}
            known_shares[name] = column.count() / max(len(column), 1)
    if sum(map(len, categorical.values())) > _MOST_VALUES:
        raise SettingError("max_categories", f"the columns have over {_MOST_VALUES:,} categories in all; lower this")
    return {"numeric": numeric, "categorical": categorical, "order": list(inputs), "known_shares": known_shares}


def scale_of(column: pl.Series) -> dict[str, float]:
    """Return the mean and the deviation, which is 1 for a constant."""
    values = column.drop_nulls().to_numpy()
    if _is_constant(values):
        return {"mean": float(values[0]) if len(values) else 0.0, "std": 1.0}
    return {"mean": float(values.mean()), "std": float(values.std()) or 1.0}


def _bounds_of(column: pl.Series) -> dict[str, float]:
    """A network has learnt nothing about values far from those that it saw, and nothing at all from a constant."""
    values = column.drop_nulls().to_numpy()
    if _is_constant(values):
        return dict.fromkeys(("low", "high"), scale_of(column)["mean"])
    margin = _RANGES_BEYOND * np.ptp(values)
    return {"low": float(values.min() - margin), "high": float(values.max() + margin)}


def _is_constant(values: NDArray[Any]) -> bool:
    return not len(values) or bool(np.ptp(values) <= _ROUNDING * abs(values[0]))


def was_constant(statistics: Statistics, name: str) -> bool:
    """Tell whether every training row had the same value in a column, which then has no effect."""
    if statistics.get("known_shares", {}).get(name) != 1:
        return False
    scale = statistics["numeric"].get(name)
    return bool(scale["low"] == scale["high"]) if scale else len(statistics["categorical"][name]) == 1


def bounded(column: pl.Series, scale: Statistics) -> pl.Series:
    """Return a column's numbers as the network is to see them, with those that lie far out held at a bound."""
    if "low" in scale:
        return column.clip(scale["low"], scale["high"])
    mean, deviation = scale["mean"], scale["std"]
    if deviation > _ROUNDING * abs(mean):
        return column.clip(mean - _DEVIATIONS_BEYOND * deviation, mean + _DEVIATIONS_BEYOND * deviation)
    # Such a deviation is the rounding error of a constant's mean, so the constant is the rounder of its neighbours.
    constant = min(mean - deviation, mean + deviation, key=lambda value: len(repr(value)))
    return column.set(((column - mean).abs() > 2 * deviation).fill_null(False), constant)


def encode(inputs: Inputs, statistics: Statistics) -> NDArray[np.float32]:
    """Return standardised numbers (0 if missing), a flag for each that was ever missing, and codes (0 if unknown)."""
    numeric, categorical = in_order(statistics, "numeric"), in_order(statistics, "categorical")
    columns = [
        ((bounded(inputs[name], scale) - scale["mean"]) / scale["std"]).fill_null(0) for name, scale in numeric.items()
    ]
    columns += [inputs[name].is_null() for name, scale in numeric.items() if scale["marks_missing"]]
    for name, values in categorical.items():
        codes = {value: code for code, value in enumerate(values, start=1)}
        unknown = 1 if was_constant(statistics, name) else 0  # the code 0 of a constant has never been trained
        columns.append(inputs[name].fill_null("").replace_strict(codes, default=unknown, return_dtype=pl.Int64))
    return np.column_stack([column.cast(pl.Float32).to_numpy() for column in columns])


def in_order(statistics: Statistics, kind: str) -> dict[str, Any]:
    """Return the `numeric` or the `categorical` columns' statistics. Tools may have sorted the keys of their file."""
    return {name: statistics[kind][name] for name in statistics["order"] if name in statistics[kind]}
