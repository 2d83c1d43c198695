"""Comparing a further table with what a model knows of its columns."""

import logging

import polars as pl

from vega.datasets.tables.categories import are_truth_values, matched
from vega.datasets.tables.encoding import Inputs, Statistics, bounded
from vega.errors import InputError

_LOG = logging.getLogger("vega")
_UNLIKELY = 0.001
_SHOWN = 3


def as_known(inputs: Inputs, statistics: Statistics, source: str, strict: bool) -> dict[str, pl.Series]:
    """Return the columns with their categories spelt as the model's are, and log what it cannot use in each.

    If `strict`, a column in which it can use nothing is an error, unless so few rows could well be like that.
    """
    categories = statistics["categorical"]
    columns = {
        name: matched(cells, categories[name]) if name in categories else cells for name, cells in inputs.items()
    }
    unseen = {name: columns[name].drop_nulls() for name in categories}
    unseen = {name: cells.filter(~cells.is_in(categories[name])) for name, cells in unseen.items()}
    useless = [name for name, cells in columns.items() if cells.count() == len(unseen.get(name, ()))]
    for name in useless if strict else ():
        rows = len(columns[name])
        # One row shows no pattern, unless nothing at all in it is known.
        if (rows > 1 or len(useless) == len(columns)) and _chance_of_nothing(
            columns[name], name, statistics
        ) < _UNLIKELY:
            if not columns[name].count():
                raise InputError(f"{source}: column '{name}' is empty, and the model needs its values")
            known = _some([value for value in categories[name] if value])
            cause = f"it has {_some(unseen[name].unique(maintain_order=True).to_list())}, and training had {known}"
            raise InputError(f"{source}: the model knows no value in column '{name}'; {cause}")
    for name, cells in columns.items():
        notes = [f"{cells.null_count():,} missing cell(s)"] * cells.has_nulls()
        if name not in categories:
            if far := (bounded(cells, statistics["numeric"][name]) != cells).sum():
                notes.append(f"{far:,} value(s) far from any in training, which count as the nearest bound")
        elif len(unseen[name]):
            commonest = unseen[name].alias("value").value_counts().sort("count", "value", descending=[True, False])
            notes.append(f"{len(unseen[name]):,} unseen value(s), such as {_some(commonest['value'].to_list())}")
        if notes:
            _LOG.warning("%s: column '%s' has %s, in %s row(s)", source, name, " and ".join(notes), f"{len(cells):,}")
    return columns


def _chance_of_nothing(cells: pl.Series, name: str, statistics: Statistics) -> float:
    """Return the chance that as many training rows would all be missing or unknown in this column."""
    if "known_shares" in statistics:
        return float((1 - statistics["known_shares"][name]) ** len(cells))
    # A model that stores no shares still shows the columns that were always filled in, and those of yes and no.
    if name in statistics["numeric"]:
        return float(statistics["numeric"][name]["marks_missing"])
    known = statistics["categorical"][name]
    return float(not are_truth_values(known) if cells.count() else "" in known or not known)


def _some(values: list[str]) -> str:
    return ", ".join(repr(value[:30]) for value in values[:_SHOWN]) + ", ..." * (len(values) > _SHOWN)
