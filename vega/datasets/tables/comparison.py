"""Comparing a further table with the training one: which of its cells are missing, unseen or far out."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from vega.datasets.tables.cells import are_truth_values, is_most, matched
from vega.datasets.tables.scaling import NumericColumn
from vega.errors import InputError

_UNLIKELY = 0.001
_VALUES_SHOWN = 3
_LOG = logging.getLogger("vega")


class _Fitted(Protocol):
    """What a comparison needs of a `TablePreprocessor`."""

    @property
    def numeric(self) -> Mapping[str, NumericColumn]: ...
    @property
    def categorical(self) -> Mapping[str, list[str]]: ...
    @property
    def known_shares(self) -> Mapping[str, float] | None: ...
    def was_constant(self, name: str) -> bool: ...


@dataclass(kw_only=True)
class _Tally:
    """Counts of the cells in one column that are missing, unseen in training, or far outliers."""

    missing: int = 0
    commonest: Counter[str] = field(default_factory=Counter)  # of the unseen values
    unseen_cells: int = 0
    far_out: int = 0

    @property
    def unseen(self) -> list[str]:
        """A few of the unseen values, the commonest first."""
        return [value for value, _ in self.commonest.most_common(_VALUES_SHOWN + 1)]


class Comparison:
    """Counts the missing, unseen and outlying values in a new table, which may come in parts."""

    def __init__(self, fitted: _Fitted, source: str) -> None:
        self._fitted, self._source, self._rows = fitted, source, 0
        self._tallies: dict[str, _Tally] = {}

    def add(self, inputs: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
        """Count some rows, and return them with their categories spelled as in training."""
        known, numeric = self._fitted.categorical, self._fitted.numeric
        alike = {name: matched(cells, known[name]) if name in known else cells for name, cells in inputs.items()}
        self._rows += len(next(iter(inputs.values())))
        for name, cells in alike.items():
            tally = self._tallies.setdefault(name, _Tally())
            tally.missing += cells.null_count()
            if seen := numeric.get(name):
                tally.far_out += int((seen.bounded(cells) != cells).sum())
            if name not in known:
                continue
            unseen = cells.drop_nulls()
            unseen = unseen.filter(~unseen.is_in(known[name])) if known[name] else unseen
            commonest = unseen.alias("value").value_counts().sort("count", "value", descending=[True, False])
            tally.commonest.update(dict(commonest.head(_VALUES_SHOWN + 1).iter_rows()))
            tally.unseen_cells += len(unseen)
        return alike

    def refuse_useless_columns(self) -> None:
        """Raise InputError for a column of only missing or unseen values, unless chance could explain that."""
        useless = {name: t for name, t in self._tallies.items() if t.missing + t.unseen_cells == self._rows}
        if self._rows == 1 and len(useless) < len(self._tallies):  # one row shows no pattern
            return
        for name, tally in useless.items():
            if self._fitted.was_constant(name) or self._chance_of_nothing(name) >= _UNLIKELY:
                continue
            if not tally.unseen:
                raise InputError(f"{self._source}: column '{name}' is empty, and the model needs its values")
            known = [value for value in self._fitted.categorical[name] if value]
            cause = f"it has {_some(tally.unseen)}, and training had {_some(known)}"
            raise InputError(f"{self._source}: the model knows no value in column '{name}'; {cause}")

    def log_counts(self, only_unusual: bool = False) -> None:
        """Warn of each column's missing cells, unseen values and far outliers.

        With `only_unusual`, a column is skipped if about as much of it is usable as was in training.
        """
        for name, tally in self._tallies.items():
            usable = self._rows - tally.missing - tally.unseen_cells - tally.far_out
            expected = (self._fitted.known_shares or {}).get(name, 0) * self._rows
            if usable == self._rows or (only_unusual and (not expected or is_most(usable, expected))):
                continue
            notes = [
                (tally.missing, "missing cell(s)"),
                (tally.unseen_cells, f"unseen value(s), such as {_some(tally.unseen)}"),
                (tally.far_out, "value(s) far from any in training, which are held at a bound"),
            ]
            counts = " and ".join(f"{count:,} {what}" for count, what in notes if count)
            _LOG.warning("%s: in %s row(s), column '%s' has %s", self._source, f"{self._rows:,}", name, counts)

    def _chance_of_nothing(self, name: str) -> float:
        """Return the probability that a training sample of this size has no usable value in this column."""
        if self._fitted.known_shares:
            return float((1 - self._fitted.known_shares[name]) ** self._rows)
        # A model that stores no shares still shows the columns that were always filled in, and those of yes and no.
        if seen := self._fitted.numeric.get(name):
            return float(seen.marks_missing)
        known = self._fitted.categorical[name]
        if self._tallies[name].unseen:
            return float(not are_truth_values(known))
        return float("" in known or not known)


def _some(values: list[str]) -> str:
    return ", ".join(repr(value[:30]) for value in values[:_VALUES_SHOWN]) + (", ..." if values[_VALUES_SHOWN:] else "")
