"""The preprocessor of tables: it is fitted on the training rows, and turns any rows into a network's inputs."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import TypeAdapter

from vega.datasets.images.listing import refuse_images
from vega.datasets.preprocessor import Preprocessor, RawInput, StoredPreprocessing
from vega.datasets.tables.cells import are_truth_values, is_most, matched
from vega.datasets.tables.columns import CATEGORY, UNRECORDED, Columns, Conventions, Form, Layout
from vega.datasets.tables.reading import TypedTable, read_inputs
from vega.datasets.tables.sheet import SEPARATORS, Sheet, parse_sheet, read_bytes, sheet_of
from vega.errors import InputError, SettingError

_LEAST_COUNT = 2  # so that the code for unknown values is trained too
_MOST_IN_ALL = 50_000  # categories, in all columns together
_ROUNDING = 1e-14  # values that differ by less than this share of their size are one value
_RANGES_BEYOND = 2  # a number is clipped to this many times the training range on either side of it
_DEVIATIONS_BEYOND = 1000  # the same, for a model that stores no range
_UNLIKELY = 0.001
_VALUES_SHOWN = 3
_LOG = logging.getLogger("vega")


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

    def bounded(self, column: pl.Series) -> pl.Series:
        """Return a column's numbers with far outliers clipped."""
        if self.low is not None:
            return column.clip(self.low, self.high)
        mean, deviation = self.mean, self.std
        if deviation > _ROUNDING * abs(mean):
            return column.clip(mean - _DEVIATIONS_BEYOND * deviation, mean + _DEVIATIONS_BEYOND * deviation)
        # Such a deviation is the rounding error of a constant's mean, so the constant is the rounder of its neighbors.
        constant = min(mean - deviation, mean + deviation, key=lambda value: len(repr(value)))
        return column.set(((column - mean).abs() > 2 * deviation).fill_null(False), constant)


@dataclass(frozen=True, kw_only=True)
class TablePreprocessor(Preprocessor):
    """Reads rows as the training table was read, standardizes their numbers and numbers their categories."""

    target: str = ""
    reading: Conventions
    order: list[str]  # of the inputs, stored apart since tools may sort the keys of a JSON file
    forms: dict[str, Form] | None = None  # an old model stores none, and then `reading` says what is known
    classes: list[str] | None = None
    target_form: Form | None = None  # of a quantity, as is `scale`
    scale: Scale | None = None
    numeric: dict[str, NumericColumn]
    categorical: dict[str, list[str]]  # each column's values; the code 0 is for any other
    known_shares: dict[str, float] | None = None  # of each column's training cells that are neither missing nor rare

    kind = "table"
    placeholder = "TABLE.csv"

    @classmethod
    def fit(cls, table: TypedTable, rows: pl.Series, reading: Conventions, most_values: int, standardize: bool) -> Self:
        """Fit on these rows. A column keeps at most `most_values` categories; `standardize` scales the target too."""
        numeric, categorical, known_shares = {}, {}, {}
        for name, whole in table.inputs.items():
            column = whole.gather(rows)
            if column.dtype == pl.String:
                counts = column.fill_null("").alias("value").value_counts().filter(pl.col("count") >= _LEAST_COUNT)
                common = counts.sort("count", "value", descending=[True, False]).head(most_values)
                categorical[name] = sorted(common["value"])
                known = int(common.filter(pl.col("value") != "")["count"].sum())
            else:
                numeric[name], known = NumericColumn.of(column), column.count()
            known_shares[name] = known / max(len(column), 1)
        if sum(map(len, categorical.values())) > _MOST_IN_ALL:
            raise SettingError("max_categories", f"the columns have over {_MOST_IN_ALL:,} categories in all; lower it")
        scale = None
        if not table.layout.classes:
            scale = Scale.of(table.target.gather(rows)) if standardize else Scale()
        return cls(
            target=table.target_name,
            reading=reading,
            order=list(table.inputs),
            forms=table.layout.inputs,
            classes=table.layout.classes or None,
            target_form=table.layout.target if scale else None,
            scale=scale,
            numeric=numeric,
            categorical=categorical,
            known_shares=known_shares,
        )

    def read(self, source: RawInput) -> Iterator[NDArray[np.float32]]:
        """Yield the inputs of new rows. Missing cells and unseen values are counted in warnings in the log."""
        refuse_images(source)
        sheet = sheet_of(source, "the frame") if isinstance(source, pl.DataFrame) else self.read_sheet(source)
        try:
            names = {name: sheet.find(name, "input") for name in self.order}
        except SettingError as error:
            raise InputError(f"the model needs every column that it was trained on, and {error.reason}") from error
        forms = {names[name]: form for name, form in self.layout.inputs.items()}
        columns = Columns(sheet, self.conventions, forms, has_keys=False)
        known = {name: self.layout.class_keys for name in sheet.columns if name not in names.values()}
        known |= {names[name]: values for name, values in self.categorical.items()}
        inputs, _ = read_inputs(columns, names, self.layout.numeric, None, known)
        comparison = Comparison(inputs, self, sheet.source)
        comparison.refuse_useless_columns()
        comparison.log_counts()
        yield self.encode(comparison.inputs)

    def encode(self, inputs: Mapping[str, pl.Series]) -> NDArray[np.float32]:
        """Return a network's inputs: standardized numbers (0 if missing), missing-value flags, and category codes."""
        numeric = [(inputs[name], self.numeric[name]) for name in self.order if name in self.numeric]
        columns = [((seen.bounded(cells) - seen.mean) / seen.std).fill_null(0) for cells, seen in numeric]
        columns += [cells.is_null() for cells, seen in numeric if seen.marks_missing]
        for name in filter(self.categorical.__contains__, self.order):
            codes = {value: code for code, value in enumerate(self.categorical[name], start=1)}
            unknown = 1 if self.was_constant(name) else 0  # the code 0 of a constant has never been trained
            columns.append(inputs[name].fill_null("").replace_strict(codes, default=unknown, return_dtype=pl.Int64))
        return np.column_stack([column.cast(pl.Float32).to_numpy() for column in columns])

    @cached_property
    def layout(self) -> Layout:
        """The columns that any other table for this model must have, and how each is written."""
        forms = dict.fromkeys(self.numeric, UNRECORDED) | dict.fromkeys(self.categorical, CATEGORY) | (self.forms or {})
        target = CATEGORY if self.classes else self.target_form or UNRECORDED
        return Layout(inputs={name: forms[name] for name in self.order}, target=target, classes=self.classes or [])

    @property
    def conventions(self) -> Conventions:
        """The file-wide settings for reading another table. A column's `Form` has its decimal mark and date format."""
        return replace(self.reading, decimal=None, date_format=None) if self.forms else self.reading

    def was_constant(self, name: str) -> bool:
        """Tell whether every training row had the same value in a column, which then has no effect."""
        if (self.known_shares or {}).get(name) != 1:
            return False
        if name in self.numeric:
            return self.numeric[name].low == self.numeric[name].high
        return len(self.categorical[name]) == 1

    def to_json(self) -> dict[str, object]:
        stored = TypeAdapter(TablePreprocessor).dump_python(self, mode="json", exclude_none=True)
        return {**stored, "reading": asdict(self.reading)}

    @classmethod
    def from_json(cls, stored: StoredPreprocessing) -> Self:
        preprocessor = super().from_json(stored)
        for name in preprocessor.order:
            if name not in preprocessor.numeric and name not in preprocessor.categorical:
                raise KeyError(name)
        return preprocessor

    def read_sheet(self, path: Path) -> Sheet:
        """Read a file of new rows as Unicode if it is valid as such, and else in the training file's encoding."""
        data, separators = read_bytes(path), "".join(dict.fromkeys(SEPARATORS + (self.reading.separator or "")))
        is_unicode = json.detect_encoding(data) != "utf-8" or data.decode(errors="ignore").encode() == data
        encoding = None if is_unicode else self.reading.encoding
        return parse_sheet(path, data, self.order, separators, encoding, "save it as UTF-8")


@dataclass(frozen=True, kw_only=True)
class _Tally:
    """Counts of the cells in one column that are missing, unseen in training, or far outliers."""

    missing: int
    unseen: list[str]  # the commonest first
    unseen_cells: int
    far_out: int


class Comparison:
    """Finds missing, unseen and outlying values in a new table. `inputs` has its categories spelled as in training."""

    def __init__(self, inputs: Mapping[str, pl.Series], fitted: TablePreprocessor, source: str) -> None:
        self._fitted, self._source = fitted, source
        known = fitted.categorical
        self.inputs = {name: matched(cells, known[name]) if name in known else cells for name, cells in inputs.items()}
        self._rows = len(next(iter(inputs.values())))
        self._tallies = {name: self._tally(name) for name in inputs}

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

    def _tally(self, name: str) -> _Tally:
        cells = self.inputs[name]
        if seen := self._fitted.numeric.get(name):
            far_out = int((seen.bounded(cells) != cells).sum())
            return _Tally(missing=cells.null_count(), unseen=[], unseen_cells=0, far_out=far_out)
        unseen = cells.drop_nulls()
        if known := self._fitted.categorical[name]:
            unseen = unseen.filter(~unseen.is_in(known))
        commonest = unseen.alias("value").value_counts().sort("count", "value", descending=[True, False])
        values = commonest["value"].head(_VALUES_SHOWN + 1).to_list()
        return _Tally(missing=cells.null_count(), unseen=values, unseen_cells=len(unseen), far_out=0)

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


def _is_constant(values: NDArray[np.float64]) -> bool:
    return not len(values) or bool(np.ptp(values) <= _ROUNDING * abs(values[0]))
