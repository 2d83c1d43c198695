"""One table as a split: as it was read, and encoded by the training rows' statistics or by a trained model's.

Turning new rows into a model's inputs, as its own table was turned.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import torch

from vega.datasets.base import Preprocessing
from vega.datasets.holdout import cut_groups, cut_in_time
from vega.datasets.sources import ArraySource, Positions, Source, digest_of
from vega.datasets.tables import encoding
from vega.datasets.tables.cells import is_nearly_all_distinct
from vega.datasets.tables.click_files import read_rows
from vega.datasets.tables.click_rows import click_inputs
from vega.datasets.tables.columns import CATEGORY, Columns, Conventions, Layout
from vega.datasets.tables.delimited import SEPARATORS, folded
from vega.datasets.tables.encoding import Comparison
from vega.datasets.tables.reading import TypedTable, known_classes, read_inputs, read_table
from vega.datasets.tables.sheet import Sheet, parse_sheet, read_bytes, sheet_of
from vega.errors import InputError, SettingError
from vega.problems.base import ProblemType

if TYPE_CHECKING:
    from vega.datasets.tables.table import Table

_READING_KEYS = ("separator", "encoding", "decimal", "date_format", "missing")
_UNSCALED = {"mean": 0.0, "std": 1.0}


def open_rows(table: "Table", training: Source | None, fitted: Preprocessing, problem: ProblemType) -> "TableRows":
    """Read a table by a trained model's columns and classes, or else by the training file's, or else by its own."""
    like = training.typed.layout if isinstance(training, TableRows) else None
    if fitted:
        like, said = Layout.from_json(fitted), fitted["reading"]
        _require_same_problem(table, problem, like, fitted)
        table = replace(table, missing=[*table.missing, *said["missing"]])
        if "forms" not in fitted:  # each column's form holds what the keys said of it
            table = replace(table, **{key: getattr(table, key) or said[key] for key in ("decimal", "date_format")})
    typed = read_table(table, like, is_cut=training is None, has_classes=problem.target == "class")
    return TableRows(typed, table, fitted, problem.standardizes_target)


def _require_same_problem(table: "Table", problem: ProblemType, like: Layout, fitted: Preprocessing) -> None:
    """Refuse the keys that ask for other inputs or another target than the model has, rather than pass over them."""
    if bool(like.classes) != (problem.target == "class"):
        task = "classification" if like.classes else "regression"
        raise SettingError("task", f"the model was trained for {task}; write `task: {task}`, or such a `problem`")
    if not like.classes and folded(table.target) != folded(fitted["target"]):  # classes are matched by their own names
        raise SettingError("target", f"the model predicts '{fitted['target']}', on that column's scale")
    if not like.classes and not problem.standardizes_target and fitted["scale"] != _UNSCALED:
        raise SettingError("problem", "takes the target in its own units, but the model learnt it standardised")
    for name, form in like.inputs.items():
        if folded(name) in _folded_names(table.ignore):
            raise SettingError("ignore", f"'{name}' is one of the model's inputs")
        if form != CATEGORY and folded(name) in _folded_names(table.categorical):
            raise SettingError("categorical", f"the model takes '{name}' as a number")


def _folded_names(given: list[str] | str) -> set[str]:
    return {folded(name) for name in ([given] if isinstance(given, str) else given)}


class TableRows(Source):
    """A table's typed columns. They are encoded once it is known which rows train."""

    def __init__(self, typed: TypedTable, table: "Table", fitted: Preprocessing, standardizes: bool) -> None:
        self.typed, self._table, self._fitted, self._standardizes = typed, table, fitted, standardizes
        self._groups, self._times = (None if part is None else part.to_numpy() for part in (typed.groups, typed.times))
        self.in_time_order = self._times is not None
        self.labels = typed.target.to_numpy().astype(np.int64) if typed.layout.classes else None
        self.num_classes = len(typed.layout.classes) or 1
        self._encoded: dict[str, EncodedTable] = {}

    def __len__(self) -> int:
        return len(self.typed.target)

    @cached_property
    def digest(self) -> str:
        columns = [*self.typed.inputs.values(), self.typed.target]
        parts = [column.str.join("").item() if column.dtype == pl.String else column.to_numpy() for column in columns]
        return digest_of([*parts, self._groups, self._times])

    @cached_property
    def objections(self) -> Sequence[SettingError]:  # type: ignore[override]
        """A category is learnt from the rows that share it, so a column of names would be lost without a word."""
        wanted = _folded_names(self._table.categorical)
        categories = {name: keys for name, keys in self.typed.inputs.items() if keys.dtype == pl.String}
        return [
            SettingError(
                "ignore",
                f"column '{name}' has {keys.drop_nulls().n_unique():,} different values in {len(keys):,} rows, and "
                "nothing can be learnt from a value that occurs once; list the column under `ignore`, or under "
                "`categorical` to use the values that recur",
            )
            for name, keys in categories.items()
            if not self._fitted and folded(name) not in wanted and is_nearly_all_distinct(keys)
        ]

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        if self._groups is not None:
            return cut_groups(np.asarray(positions), self._groups, portion)
        if self._times is not None:
            return cut_in_time(np.asarray(positions), self._times, portion)
        return super().cut(positions, portion)

    def prepared(self, training: Source, positions: Positions) -> Source:
        assert isinstance(training, TableRows)
        key = "fitted" if self._fitted else digest_of(np.asarray(positions))
        if key not in self._encoded:
            statistics, inputs = dict(self._fitted) or training._fit(positions), self.typed.inputs
            if self._fitted or self is not training:
                comparison = Comparison(inputs, statistics, str(self._table.path))
                # A validation or test file may fairly hold only new values, such as the months after the training ones.
                if self is training:
                    comparison.refuse_useless_columns()
                comparison.log_counts(only_unusual=True)
                inputs = comparison.inputs
            self._encoded[key] = EncodedTable(self, inputs, statistics)
        return self._encoded[key]

    def _fit(self, positions: Positions) -> dict[str, Any]:
        typed, rows = self.typed, pl.Series(np.asarray(positions))
        inputs = {name: column.gather(rows) for name, column in typed.inputs.items()}
        reading = {name: getattr(self._table, name) for name in _READING_KEYS}
        facts = {"kind": "table", "target": typed.target_name, "reading": reading}
        scale = {}
        if not typed.layout.classes:
            scale["scale"] = encoding.scale_of(typed.target.gather(rows)) if self._standardizes else dict(_UNSCALED)
        return facts | typed.layout.to_json() | scale | encoding.fit(inputs, self._table.max_categories)


class EncodedTable(ArraySource):
    """A table as the network gets it. A quantity is standardised before it becomes float32."""

    def __init__(self, rows: TableRows, inputs: encoding.Inputs, statistics: dict[str, Any]) -> None:
        self._rows, self._statistics, self._scale = rows, statistics, statistics.get("scale")
        targets: Any = rows.labels
        if self._scale:
            targets = ((rows.typed.target - self._scale["mean"]) / self._scale["std"]).to_numpy().astype(np.float32)
        super().__init__(torch.from_numpy(encoding.encode(inputs, statistics)), torch.tensor(targets), rows.num_classes)
        self.categories = tuple(len(values) + 1 for values in encoding.in_order(statistics, "categorical").values())

    @property
    def objections(self) -> Sequence[SettingError]:  # type: ignore[override]
        return self._rows.objections

    @cached_property
    def digest(self) -> str:
        return self._rows.digest

    @property
    def preprocessing(self) -> dict[str, Any]:
        return self._statistics

    def in_own_units(self, values: Any) -> Any:
        """Return standardised quantities in the target's units, as float64, since float32 has only seven digits."""
        return values.double() * self._scale["std"] + self._scale["mean"] if self._scale else values


def table_inputs(source: Path | pl.DataFrame, how: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a network's inputs for the rows of a file or a frame. `how` is the model's stored preprocessing.

    Each column's missing cells and unseen values are counted in a warning on the `vega` logger.
    """
    layout, reading = Layout.from_json(how), how["reading"]
    sheet = sheet_of(source, "the frame") if isinstance(source, pl.DataFrame) else _read_file(source, layout, reading)
    try:
        names = {name: sheet.find(name, "input") for name in layout.inputs}
    except SettingError as error:
        raise InputError(f"the model needs every column that it was trained on, and {error.reason}") from error
    said = {} if "forms" in how else reading  # each column's form holds what the keys said of it
    conventions = Conventions(
        decimal=said.get("decimal"),
        date_format=said.get("date_format"),
        missing=[str(word) for word in reading["missing"]],
        has_keys=False,
    )
    columns = Columns(sheet, conventions, {names[name]: form for name, form in layout.inputs.items()})
    numeric = [name for name, form in layout.inputs.items() if form != CATEGORY]
    known = {name: known_classes(layout) for name in sheet.columns if name not in names.values()}
    known |= {names[name]: values for name, values in how["categorical"].items()}
    inputs, _ = read_inputs(columns, names, numeric, None, known)
    comparison = Comparison(inputs, how, sheet.source)
    comparison.refuse_useless_columns()
    comparison.log_counts()
    yield encoding.encode(comparison.inputs, how)


def _read_file(path: Path, layout: Layout, reading: Mapping[str, Any]) -> Sheet:
    """New rows may be Unicode whatever the training file was, and else they are in that file's encoding."""
    data, separators = read_bytes(path), "".join(dict.fromkeys(SEPARATORS + (reading["separator"] or "")))
    is_unicode = json.detect_encoding(data) != "utf-8" or data.decode(errors="ignore").encode() == data
    named = None if is_unicode else reading["encoding"]
    return parse_sheet(path, data, list(layout.inputs), separators, named, "save it as UTF-8")


def click_log_inputs(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a network's inputs for the rows of a click log, with or without their labels."""
    return (click_inputs(rows, how["buckets"]) for rows in read_rows(path, needs_labels=False))
