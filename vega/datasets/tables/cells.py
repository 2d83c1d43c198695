"""One column's cells as clean text, and errors that point at a cell."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import polars as pl

from vega.datasets.tables.sheet import Sheet
from vega.errors import InputError

MISSING = ("", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "#value!", "#div/0!", "\\n", "none", "-", "--", ".")
_MOSTLY = 0.8


def is_most(part: float, whole: float) -> bool:
    """Tell whether so many cells agree that the others are taken for mistakes."""
    return part >= _MOSTLY * whole > 0


def spelt_alike(texts: pl.Series) -> pl.Series:
    """Return texts as they are compared: letter case does not count, and 1.0 is 1."""
    return texts.str.to_lowercase().str.normalize("NFC").str.replace(r"^(-?\d+)[.,]0{1,2}$", "${1}")


def for_each_value(cells: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Convert a column by converting each of its different values once."""
    values = cells.drop_nulls().unique(maintain_order=True)
    converted = convert(values)
    if converted.dtype == cells.dtype:
        return replaced(cells, values, converted)
    if values.is_empty():
        return converted.clear(len(cells))
    return cells.replace_strict(values, converted, default=None, return_dtype=converted.dtype)


def replaced(cells: pl.Series, old: pl.Series, new: pl.Series) -> pl.Series:
    """Replace values by others of their type. This costs nothing if none differs."""
    differs = old.ne_missing(new)
    return cells.replace(old.filter(differs), new.filter(differs)) if differs.any() else cells


class Cells:
    """A column of a sheet.

    `missing` are the words for a missing cell. `has_keys` says whether the user has a `dataset` section in which
    advice about keys can be followed, as is not so for new rows.
    """

    def __init__(self, sheet: Sheet, name: str, missing: Sequence[str], has_keys: bool = True) -> None:
        self.sheet, self.name, self._has_keys = sheet, name, has_keys
        self._missing, self._missing_numbers = _missing_keys(tuple(missing))
        self.raw = sheet.columns[name]
        if isinstance(self.raw.dtype, pl.Duration):
            self.raw = self.raw.dt.total_microseconds() / 1e6

    @property
    def has_single_values(self) -> bool:
        return not self.raw.dtype.is_nested() and self.raw.dtype not in (pl.Binary, pl.Object)

    @cached_property
    def written(self) -> pl.Series:
        """The cells as text, without the spaces around them."""
        if not self.has_single_values:
            what = "lists or records" if self.raw.dtype.is_nested() else "bytes or objects"
            fix = "; list it under `ignore`" * self._has_keys
            raise InputError(f"{self.sheet.source}: column '{self.name}' holds {what}, not single values{fix}")
        return self.raw if self._at_once is not None else self.raw.cast(pl.String).str.strip_chars()

    @cached_property
    def _at_once(self) -> pl.Series | None:
        """The values of a column of text that Polars reads as numbers just as it is, as most are."""
        if self.raw.dtype != pl.String:
            return None
        for part in (self.raw.head(100), self.raw):
            if (values := part.cast(pl.Float64, strict=False)).count() < part.count():
                return None
        return values

    @cached_property
    def has_commas(self) -> bool:
        return self._at_once is None and self.contains(",")

    def contains(self, part: str) -> bool:
        """Tell whether any cell has this text in it."""
        return any(cells.str.contains(part, literal=True).any() for cells in (self.written.head(100), self.written))

    @cached_property
    def plain(self) -> pl.Series:
        """The value of each cell that is a bare number with at most one mark, which is taken for the decimal one.

        Polars finds these quickly, so only the other cells need the slower work on text.
        """
        if (values := self._at_once) is None:
            text = self.written.str.replace(",", ".", literal=True) if self.has_commas else self.written
            values = text.cast(pl.Float64, strict=False)
        return values if values.is_finite().all() else values.set(~values.is_finite().fill_null(True), None)

    @cached_property
    def text(self) -> pl.Series:
        """The cells with single spaces inside them, and null where one is missing."""
        if self.plain.null_count() == self.written.null_count() and not self._missing_numbers:
            return self.written
        doubtful = self.plain.is_null()
        if self._missing_numbers:
            doubtful |= self.plain.is_in(self._missing_numbers)
        values = self.written.filter(doubtful).drop_nulls().unique()
        clean = values.str.replace_all(r"\s{2,}|[^\S ]", " ")
        return replaced(self.written, values, clean.set(spelt_alike(clean).is_in(self._missing), None))

    @cached_property
    def is_plain(self) -> bool:
        """Whether every cell that is not missing is a bare number."""
        return not (self.plain.is_null() & self.text.is_not_null()).any()

    @cached_property
    def keys(self) -> pl.Series:
        """The cells as categories."""
        return for_each_value(self.text, spelt_alike)

    @cached_property
    def own_numbers(self) -> pl.Series:
        """The values of a column that has a type of number, with null for NaN and for the user's missing values."""
        values = (self.raw.to_physical() if self.raw.dtype == pl.Time else self.raw).cast(pl.Float64).fill_nan(None)
        return values.set(self.text.is_null(), None) if self._missing_numbers else values

    @property
    def is_empty(self) -> bool:
        return not (self.own_numbers if self.raw.dtype.is_numeric() else self.text).count()

    def refuse(self, bad: pl.Series, reason: str, by_keys: str = "") -> None:
        """Raise InputError at the first cell that `bad` marks. `by_keys` says how a `dataset` section can settle it."""
        if bad.any():
            row = int(bad.arg_true()[0])
            cell = self.raw[row] if self.raw.dtype != pl.String else self.written[row]
            shown = "the empty cell" if cell in (None, "") else repr(str(cell)[:60])
            advice = f", or {by_keys}" if by_keys and self._has_keys else ""
            raise InputError(f"{self.sheet.place(row)}: {shown} in column '{self.name}' {reason}{advice}")


@lru_cache(maxsize=8)
def _missing_keys(words: tuple[str, ...]) -> tuple[list[str], list[float]]:
    """Return the words for a missing cell as they are compared, and the values of those that are numbers."""
    keys = spelt_alike(pl.Series([word.strip() for word in words], dtype=pl.String))
    numbers = keys.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return keys.to_list(), numbers.drop_nulls().drop_nans().to_list()
