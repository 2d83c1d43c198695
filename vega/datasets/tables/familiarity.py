"""Comparing a further table with what a model knows of its columns."""

import logging
from dataclasses import dataclass

from vega.datasets.tables.categories import are_truth_values, matched
from vega.datasets.tables.cells import is_most
from vega.datasets.tables.encoding import Inputs, Statistics, bounded, was_constant
from vega.errors import InputError

_LOG = logging.getLogger("vega")
_UNLIKELY = 0.001
_SHOWN = 3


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
