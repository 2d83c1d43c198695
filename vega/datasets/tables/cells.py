"""What a column's cells mean: numbers however they are written, dates, or categories."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from vega.datasets.tables.sheet import Sheet
from vega.errors import InputError

_MISSING = ["", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "#value!", "#div/0!", "\\n"]
_MISSING_UNLESS_A_CLASS = ["none", "-", "--", "."]
_DECORATION = r"^'|\s*[\p{Sc}%]\s*"
_THOUSANDS_GAP = r"(\d)[\s'\u2019](\d{3})"
_WITH_A_UNIT = r"^[-+]?[\d.,]+ \p{L}{1,4}$"
_NUMBER = r"^[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?$"
_MARKS = {".": (r"\.", ","), ",": (",", r"\.")}  # the decimal mark, and the thousands' one
_ISO_DATE = r"^\d{4}[-/]\d\d?[-/]\d\d?([ T]\d\d?:\d\d.*)?$"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_OTHER_DATE = rf"^(\d\d?[-./]\d\d?[-./]|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(\d\d|\d{{4}})( \d\d?:\d\d.*)?$"
_MOSTLY = 0.8
_FEW_WORDS, _MANY_NUMBERS = 3, 20


def _written_with(mark: str) -> str:
    decimal, thousands = _MARKS[mark]
    return rf"^[-+]?(\d*|[1-9]\d{{0,2}}({thousands}\d{{3}})+)({decimal}\d*)?([eE][-+]?\d+)?$"


def _mostly(fitting: pl.Series) -> bool:
    return int(fitting.sum()) >= _MOSTLY * len(fitting) > 0


def spelt_alike(categories: pl.Series) -> pl.Series:
    """Letter case does not count, and 1.0 is 1."""
    return categories.str.to_lowercase().str.normalize("NFC").str.replace(r"^(-?\d+)[.,]0{1,2}$", "${1}")


class Cells:
    def __init__(self, sheet: Sheet, decimal: str | None, date_format: str | None, missing: Sequence[str]) -> None:
        self.sheet, self._decimal, self._date_format = sheet, decimal, date_format
        self._texts: dict[str, pl.Series] = {}
        self._missing = [*_MISSING, *spelt_alike(pl.Series([word.strip() for word in missing], dtype=pl.String))]
        self.class_column: str | None = None

    def text(self, name: str) -> pl.Series:
        """Null where a cell is missing."""
        if name not in self._texts:
            self._texts[name] = self._cleaned(name)
        return self._texts[name]

    def _cleaned(self, name: str) -> pl.Series:
        column = self.sheet.frame[name]
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise InputError(f"{self.sheet.path}: column '{name}' holds {column.dtype}; list it under `ignore`")
        column = column.cast(pl.String).str.replace_all(r"\s+", " ").str.strip_chars()
        missing = self._missing + _MISSING_UNLESS_A_CLASS * (name != self.class_column)
        return column.set(spelt_alike(column).is_in(missing).fill_null(True), None)

    def keys(self, name: str) -> pl.Series:
        return spelt_alike(self.text(name))

    def is_numeric(self, name: str) -> bool:
        """Also if a few cells are not, since those are then mistakes that `numbers` names."""
        if (kind := self.sheet.frame[name].dtype) != pl.String:
            return kind.is_numeric() or kind.is_temporal()
        bare = self._bare(name).drop_nulls()
        fitting = bare.str.contains(f"{_NUMBER}|{_WITH_A_UNIT}")
        if self._is_date(name) or bare.str.contains(r"^0\d+$").any():  # a leading zero marks a code
            return self._is_date(name)
        few_words = bare.filter(~fitting).n_unique() <= _FEW_WORDS and bare.filter(fitting).n_unique() > _MANY_NUMBERS
        return few_words or _mostly(fitting)

    def numbers(self, name: str) -> pl.Series:
        """Dates become days. Raises InputError at a cell that is no number, or could be two."""
        column = self.sheet.frame[name]
        if column.dtype == pl.String and self._is_date(name):
            column = self._dates(name)
        if column.dtype in (pl.Date, pl.Datetime):
            return column.cast(pl.Datetime("ms")).cast(pl.Int64) / 86_400_000
        if column.dtype != pl.String:
            values = (column.to_physical() if column.dtype.is_temporal() else column).cast(pl.Float64).fill_nan(None)
            values = values.set(self.text(name).is_null(), None)
        else:
            bare, mark = self._bare(name), self._mark(name)
            plain = bare.str.replace_all(_MARKS[mark][1], "").str.replace(",", ".")
            values = plain.cast(pl.Float64, strict=False).set(
                ~bare.str.contains(_written_with(mark)).fill_null(True), None
            )
        fix = "correct it, list it under `missing`, or list the column under `categorical`"
        self.refuse(
            name, self.text(name).is_not_null() & ~values.is_finite().fill_null(False), f"is not a number; {fix}"
        )
        return values

    def refuse(self, name: str, bad: pl.Series, reason: str) -> None:
        if bad.any():
            row = int(bad.arg_true()[0])
            cell = self.sheet.frame[name][row]
            shown = "the empty cell" if cell is None else repr(str(cell)[:60])
            raise InputError(f"{self.sheet.place(row)}: {shown} in column '{name}' {reason}")

    def _bare(self, name: str) -> pl.Series:
        bare = self.text(name).str.replace_all(_DECORATION, "").str.replace("\u2212", "-")
        bare = bare.str.replace_all(_THOUSANDS_GAP, "${1}${2}").str.replace_all(_THOUSANDS_GAP, "${1}${2}")
        return bare.str.replace(r"^\((.*)\)$", "-${1}")

    def _mark(self, name: str) -> str:
        """A column's own cells decide, and else the other columns'. Only 1,234 and 1.234 can be read both ways."""
        elsewhere = set().union(*self._marks_needed.values()) - {self.sheet.separator or ""}
        marks = self._marks_needed.get(name) or elsewhere
        if self._decimal or len(marks) == 1:
            return self._decimal or next(iter(marks))
        if not self._marks_needed.get(name):
            doubtful = "[.,]" if self.sheet.separator == ";" or marks else ","
            reason = "can be read in two ways; say which is meant with `decimal: ','` or `decimal: '.'`"
            self.refuse(
                name,
                self._bare(name).str.contains(doubtful).fill_null(False) & self._bare(name).str.contains(_NUMBER),
                reason,
            )
        return "."

    @cached_property
    def _marks_needed(self) -> dict[str, set[str]]:
        found = {}
        for name in (name for name in self.sheet.columns if self.sheet.frame[name].dtype == pl.String):
            if self.is_numeric(name) and not self._is_date(name):
                point, comma = (self._bare(name).str.contains(_written_with(mark)) for mark in ".,")
                found[name] = {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}
        return found

    def _is_date(self, name: str) -> bool:
        first = self.text(name).drop_nulls().head(50)
        return self._has_given_format(first) or _mostly(first.str.contains(f"{_ISO_DATE}|{_OTHER_DATE}"))

    def _has_given_format(self, text: pl.Series) -> bool:
        return bool(self._date_format) and _mostly(text.str.to_datetime(self._date_format, strict=False).is_not_null())

    def _dates(self, name: str) -> pl.Series:
        text = self.text(name)
        first = text.drop_nulls().head(50)
        is_iso = not self._has_given_format(first) and _mostly(first.str.contains(_ISO_DATE))
        advice = "give the dates' form, as in `date_format: '%d/%m/%Y'`, or list the column under `ignore`"
        if not is_iso and not self._date_format:
            self.refuse(name, text.is_not_null(), f"may begin with the day or the month; {advice}")
        try:
            dates = text.str.to_datetime(None if is_iso else self._date_format, strict=False, time_zone="UTC")
        except pl.exceptions.PolarsError:  # it found no form that fits
            dates = pl.Series([None] * len(text), dtype=pl.Datetime)
        self.refuse(name, dates.is_null() & text.is_not_null(), f"is not a date like the others; {advice}")
        self.refuse(name, (dates.dt.year() < 1000).fill_null(False), "has a short year; write %y in `date_format`")
        return dates
