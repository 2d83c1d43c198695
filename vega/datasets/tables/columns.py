"""Parsing a sheet's columns as numbers, dates or categories, in a detected format or in one that a model has stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import polars as pl

from vega.datasets.tables import dates
from vega.datasets.tables.cells import MISSING, TRUTH, Cells
from vega.datasets.tables.numerals import OTHER_MARK, PERCENT, Numerals, is_currency
from vega.datasets.tables.sheet import Sheet

_BY_KEYS = "list it under `missing`, or list the column under `categorical`"
_DAYS_AROUND = 3650  # so far from the training dates, a number is still taken for a spreadsheet's date
_LARGEST = 1e150  # the square of a larger number overflows, and with it the column's deviation


@dataclass(frozen=True, kw_only=True)
class Form:
    """How one column was written in the training table. Dates count in days since 1970.

    The kind `unrecorded` is a number or date of an older model that stores no forms, so it is detected in each file.
    """

    kind: Literal["number", "date", "category", "text", "unrecorded"]
    decimal: Literal[".", ","] | None = None
    unit: str | None = None  # a currency, a percent sign or a unit of measure; the values are counted in it
    date_format: str | None = None
    # The range of the values. It only ever decides between two readings of a cell.
    least: float | None = None
    most: float | None = None


CATEGORY, TEXT, UNRECORDED = Form(kind="category"), Form(kind="text"), Form(kind="unrecorded")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The columns that a model takes, in their order, and what it predicts: one of `classes`, or else a quantity."""

    inputs: dict[str, Form]
    target: Form = UNRECORDED
    classes: list[str] = field(default_factory=list)

    @property
    def numeric(self) -> list[str]:
        """The names of the inputs that are numbers or dates."""
        return [name for name, form in self.inputs.items() if form not in (CATEGORY, TEXT)]

    @property
    def texts(self) -> list[str]:
        """The names of the inputs that are free text."""
        return [name for name, form in self.inputs.items() if form == TEXT]

    @property
    def class_keys(self) -> list[str]:
        """The class names in lower case, so that a class such as `Average` is not taken for a row of totals."""
        return [name.lower() for name in self.classes]


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """The keys of `Table` that say how a file is written."""

    missing: list[str | int | float] = field(default_factory=list)
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    encoding: str | None = None


@dataclass
class Columns:
    """Reads the columns of one sheet as numbers, dates or categories."""

    sheet: Sheet
    conventions: Conventions
    forms: Mapping[str, Form] = field(default_factory=dict)  # of a model's columns, by the sheet's names for them
    has_keys: bool = True  # whether there is a `dataset` section in which the user can say more
    _cells: dict[str, Cells] = field(default_factory=dict, init=False)
    _numerals: dict[str, Numerals] = field(default_factory=dict, init=False)

    def __getitem__(self, name: str) -> Cells:
        if name not in self._cells:
            self._cells[name] = Cells(self.sheet, name, [*MISSING, *self.conventions.missing], self.has_keys)
        return self._cells[name]

    def holds_numbers(self, name: str) -> bool:
        """Tell whether a column is meant as numbers or dates, and not as categories."""
        if (kind := self[name].raw.dtype) != pl.String:
            return kind.is_numeric() or kind.is_temporal()
        return dates.are_dates(self[name], self.conventions.date_format) or self._numerals_of(name).are_numbers

    def numbers(self, name: str) -> tuple[pl.Series, Form]:
        """Return a column's numbers, or dates as days, and its `Form`. An invalid or ambiguous cell is an error."""
        stored = self.forms.get(name)
        if stored and stored.kind == "date":
            return self._days_like(name, stored), stored
        if stored and stored.kind == "number":
            return self._numbers_like(name, stored), stored
        cells = self[name]
        if dates.are_dates(cells, self.conventions.date_format):
            values, date_format = dates.read_days(cells, self.conventions.date_format)
            form = Form(kind="date", date_format=date_format)
        else:
            values, mark = self._read_numbers(name, None)
            form = Form(kind="number", decimal=mark, unit=self._common_unit(name, values, allows_measures=not stored))
        if not stored:
            cells.refuse(values.abs() > _LARGEST, "is too large to compute with; correct it", "list it under `missing`")
        extremes: tuple[Any, Any] = values.min(), values.max()
        return values, replace(form, least=extremes[0], most=extremes[1])

    def _numerals_of(self, name: str) -> Numerals:
        if name not in self._numerals:
            self._numerals[name] = Numerals(self[name])
        return self._numerals[name]

    def _days_like(self, name: str, form: Form) -> pl.Series:
        cells, date_format = self[name], self.conventions.date_format or form.date_format
        if not cells.is_plain or dates.fits_format(cells, date_format):
            return dates.read_days(cells, date_format)[0]
        days = cells.plain.set(cells.text.is_null(), None) - dates.SERIAL_OF_1970
        reason = "is a number, and the column held dates in training; write it as 2024-01-31"
        cells.refuse(~_is_within(days, form, _DAYS_AROUND), reason)
        return days

    def _numbers_like(self, name: str, form: Form) -> pl.Series:
        cells = self[name]
        if dates.are_dates(cells, None):
            serials = dates.read_days(cells, self.conventions.date_format)[0] + dates.SERIAL_OF_1970
            cells.refuse(~_is_within(serials, form, _DAYS_AROUND), "is a date, and the column held numbers in training")
            return serials
        values, _ = self._read_numbers(name, form)
        unit, units = form.unit or "", self._units(name, values)
        if units is None and unit != PERCENT:
            return values
        if units is None:
            units = pl.repeat("", len(values), eager=True).set(values.is_null(), None)
        for other in units.drop_nulls().unique(maintain_order=True):
            if {other, unit} == {"", PERCENT}:
                values = self._with_percent_settled(cells, values, (units == other).fill_null(False), form)
            elif other not in ("", unit) and (unit or not is_currency(other)):
                trained = f"was in {unit}" if unit else "had no unit"
                cells.refuse(units == other, f"is in {other}, and the column {trained} in training; convert it")
        return values

    def _with_percent_settled(self, cells: Cells, values: pl.Series, differs: pl.Series, form: Form) -> pl.Series:
        """Convert between 25% and a bare 25 or 0.25, if only one of the two readings fits the training values."""
        scaled = values * 100 if form.unit == PERCENT else values / 100
        fitting = [reading for reading in (values, scaled) if _is_within(reading.filter(differs), form).all()]
        if len(fitting) == 1:
            return fitting[0].zip_with(differs, values)
        had = "had percent signs" if form.unit == PERCENT else "had no percent signs"
        reason = f"may count in hundredths or in wholes, since the column {had} in training; write it as it was there"
        cells.refuse(differs & (values != 0), reason)
        return values

    def _read_numbers(self, name: str, form: Form | None) -> tuple[pl.Series, Any]:
        """Return the numbers without regard to their units, and the decimal mark if anything shows it."""
        cells = self[name]
        if cells.raw.dtype.is_numeric() or cells.raw.dtype == pl.Time:
            cells.refuse(cells.own_numbers.is_infinite(), "is not a number; correct it", _BY_KEYS)
            return cells.own_numbers, self.conventions.decimal
        mark = self.conventions.decimal or self._decimal_mark(name, form)
        values = self._numerals_of(name).values(mark or ".")
        if values.count() < cells.text.count() and values.is_in([0.0, 1.0]).all() and _may_be_flags(form):
            values = values.fill_null(cells.keys.replace_strict(TRUTH, default=None, return_dtype=pl.Float64))
        bad = cells.text.is_not_null() & ~values.is_finite().fill_null(False)
        cells.refuse(bad, "is not a number; correct it", _BY_KEYS)
        return values, mark

    def _decimal_mark(self, name: str, form: Form | None) -> str | None:
        """Return a column's decimal mark, judged by its own cells, else by its stored form, else by other columns."""
        numerals = self._numerals_of(name)
        stored = form.decimal if form else None
        if len(numerals.marks) > 1 or numerals.marks == {stored}:
            return stored or "."
        if numerals.marks:
            (mark,) = numerals.marks
        elif numerals.are_whole or not numerals.two_ways.any():
            return stored or (next(iter(self._marks_in_use)) if len(self._marks_in_use) == 1 else None)
        else:
            mark = self._mark_since_training(name, stored) if stored else self._mark_of_others(name)
        if form and numerals.two_ways.any():
            chosen, other = (_is_within(numerals.values(each), form) for each in (mark, OTHER_MARK[mark]))
            self._refuse_two_ways(name, numerals.two_ways & ~chosen & other)
        return mark

    def _mark_since_training(self, name: str, stored: str) -> str:
        """Return the stored mark, unless the columns that had it in training all show that this file has the other."""
        alike = [other for other, form in self.forms.items() if form.decimal == stored]
        marks = self._marks_of(alike)
        if len(marks) > 1:
            self._refuse_two_ways(name, self._numerals_of(name).two_ways)
        return next(iter(marks), stored)

    def _mark_of_others(self, name: str) -> str:
        if len(self._marks_in_use) == 1:
            return next(iter(self._marks_in_use))
        doubtful = self._numerals_of(name).two_ways
        if not self._marks_in_use and self.sheet.separator != ";":  # then nothing speaks against a decimal point
            doubtful &= self._numerals_of(name).digits.str.contains(",", literal=True)
        self._refuse_two_ways(name, doubtful)
        return "."

    def _refuse_two_ways(self, name: str, doubtful: pl.Series) -> None:
        reason = "can be read in two ways; write it without a thousands mark and not with three decimals"
        self[name].refuse(doubtful, reason, "say which is meant with `decimal: ','` or `decimal: '.'`")

    @cached_property
    def _marks_in_use(self) -> set[str]:
        """The decimal marks that the columns use. A comma does not count if it is also the file's separator."""
        return self._marks_of(list(self.sheet.columns)) - {self.sheet.separator or ""}

    def _marks_of(self, names: Sequence[str]) -> set[str]:
        texts = (name for name in names if self.sheet.columns[name].dtype == pl.String)
        numerals = (self._numerals_of(n) for n in texts if not dates.are_dates(self[n], self.conventions.date_format))
        return {mark for column in numerals if column.are_numbers for mark in column.marks}

    def _units(self, name: str, values: pl.Series) -> pl.Series | None:
        """Return each number's unit. A bare zero has none, since zero is the same in every currency and in percent."""
        units = self._numerals_of(name).units if self[name].raw.dtype == pl.String else None
        return None if units is None else units.set(((values == 0) & (units == "")).fill_null(False), None)

    def _common_unit(self, name: str, values: pl.Series, allows_measures: bool) -> str | None:
        """Return the one unit that a column's numbers have. Only a currency may be left off some of them."""
        if (units := self._units(name, values)) is None:
            return None
        counts = units.drop_nulls().alias("unit").value_counts().sort("count", "unit", descending=[True, False])
        found: list[str] = counts["unit"].to_list()
        if all(is_currency(unit) for unit in found if unit):
            found = [unit for unit in found if unit]
        common = found[0] if allows_measures or found[0] == PERCENT or is_currency(found[0]) else ""
        like = f"in {common}" if common else "without a unit"
        others = [unit for unit in found if unit != common]
        self[name].refuse(units.is_in(others), f"is not a number {like}, as the others are; correct it", _BY_KEYS)
        return common or None


def _is_within(values: pl.Series, form: Form, margin: float | None = None) -> pl.Series:
    """Return a mask of the values that lie in or near the range that a column had in training."""
    least, most = form.least or 0.0, form.most or 0.0
    margin = 0.1 * (most - least) if margin is None else margin
    return values.is_between(least - margin, most + margin)


def _may_be_flags(form: Form | None) -> bool:
    return form is None or {form.least, form.most} <= {0, 1}
