"""Turning a table's typed columns into a network's inputs. The statistics are plain data, saved with the model.

Comparing a further table with what a model knows of its columns.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.datasets.tables.cells import are_truth_values, is_most, matched
from vega.errors import InputError, SettingError

Statistics = Mapping[str, Any]
Inputs = Mapping[str, pl.Series]

_LEAST_COUNT = 2  # so that the code for unknown values is trained too
_MOST_VALUES = 50_000  # in all columns
_ROUNDING = 1e-14  # values that differ by less than this share of their size are one value
_RANGES_BEYOND = 2  # a number is held within this many times the training range on either side of it
_DEVIATIONS_BEYOND = 1000  # the same, for a model that stores no range
_LOG = logging.getLogger("vega")
_UNLIKELY = 0.001
_SHOWN = 3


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


@dataclass(frozen=True, kw_only=True)
class _Tally:
    """The cells of one column that a model cannot use as they are."""

    missing: int
    unseen: list[str]  # the commonest first
    unseen_cells: int
    far_out: int


class Comparison:
    """A further table beside a model's statistics. In `inputs`, its categories are spelt as the model's are."""

    def __init__(self, inputs: Inputs, statistics: Statistics, source: str) -> None:
        self._statistics, self._source, known = statistics, source, statistics["categorical"]
        self.inputs = {name: matched(cells, known[name]) if name in known else cells for name, cells in inputs.items()}
        self._rows = len(next(iter(inputs.values())))
        self._tallies = {name: self._tally(name) for name in inputs}

    def refuse_useless_columns(self) -> None:
        """Raise InputError for a column in which the model can use nothing, unless the rows may be so by chance."""
        useless = {name: t for name, t in self._tallies.items() if t.missing + t.unseen_cells == self._rows}
        if self._rows == 1 and len(useless) < len(self._tallies):  # one row shows no pattern
            return
        for name, tally in useless.items():
            if was_constant(self._statistics, name) or self._chance_of_nothing(name) >= _UNLIKELY:
                continue
            if not tally.unseen:
                raise InputError(f"{self._source}: column '{name}' is empty, and the model needs its values")
            known = [value for value in self._statistics["categorical"][name] if value]
            cause = f"it has {_some(tally.unseen)}, and training had {_some(known)}"
            raise InputError(f"{self._source}: the model knows no value in column '{name}'; {cause}")

    def log_counts(self, only_unusual: bool = False) -> None:
        """Warn of each column's missing cells, unseen values and values far out.

        With `only_unusual`, a column is passed over if about as much of it is usable as was in training.
        """
        for name, tally in self._tallies.items():
            usable = self._rows - tally.missing - tally.unseen_cells - tally.far_out
            expected = self._statistics.get("known_shares", {}).get(name, 0) * self._rows
            if usable == self._rows or (only_unusual and (not expected or is_most(usable, expected))):
                continue
            notes = [
                (tally.missing, "missing cell(s)"),
                (tally.unseen_cells, f"unseen value(s), such as {_some(tally.unseen)}"),
                (tally.far_out, "value(s) far from any in training, which are held at a bound"),
            ]
            counts = " and ".join(f"{count:,} {what}" for count, what in notes if count)
            _LOG.warning("%s: in %s row(s), column '%s' has %s", self._source, f"{self._rows:,}", name, counts)

    def _tally(self, name: str) -> _Tally:
        cells = self.inputs[name]
        if scale := self._statistics["numeric"].get(name):
            far_out = int((bounded(cells, scale) != cells).sum())
            return _Tally(missing=cells.null_count(), unseen=[], unseen_cells=0, far_out=far_out)
        unseen = cells.drop_nulls()
        if known := self._statistics["categorical"][name]:
            unseen = unseen.filter(~unseen.is_in(known))
        commonest = unseen.alias("value").value_counts().sort("count", "value", descending=[True, False])
        values = commonest["value"].head(_SHOWN + 1).to_list()
        return _Tally(missing=cells.null_count(), unseen=values, unseen_cells=len(unseen), far_out=0)

    def _chance_of_nothing(self, name: str) -> float:
        """Return the chance that as many training rows would all be missing or unknown in this column."""
        if "known_shares" in self._statistics:
            return float((1 - self._statistics["known_shares"][name]) ** self._rows)
        # A model that stores no shares still shows the columns that were always filled in, and those of yes and no.
        if scale := self._statistics["numeric"].get(name):
            return float(scale["marks_missing"])
        known = self._statistics["categorical"][name]
        return float(not are_truth_values(known) if self._tallies[name].unseen else "" in known or not known)


def _some(values: list[str]) -> str:
    return ", ".join(repr(value[:30]) for value in values[:_SHOWN]) + ", ..." * (len(values) > _SHOWN)
