"""One column's cells as clean text or as categories, and errors that point at a cell."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from functools import cached_property, lru_cache

import polars as pl

from vega.datasets.tables.sheet import Sheet
from vega.errors import InputError

MISSING = ("", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "#value!", "#div/0!", "\\n", "none", "-", "--", ".")
_MOSTLY = 0.8
TRUTH = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}
# Letters and other languages' words count only against a column that is known to hold truth values.
_SHORT_TRUTH = dict.fromkeys(("t", "y", "on", "wahr", "ja", "vrai", "oui"), 1)
_SHORT_TRUTH |= dict.fromkeys(("f", "n", "off", "falsch", "nein", "faux", "non"), 0)
_ROWS_TO_JUDGE, _NEARLY_ALL = 20, 0.75
_INVISIBLE = r"[\x00\u00ad\u200b\ufeff]|\x1b\[[\d;]*m"


def is_most(part: float, whole: float) -> bool:
    """Tell whether `part` is at least 80% of `whole`, so that the remaining cells are taken for mistakes."""
    return part >= _MOSTLY * whole > 0


def spelt_alike(texts: pl.Series) -> pl.Series:
    """Normalize texts for comparison: lower case, one Unicode form, and 1.0 written as 1."""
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
    """Replace each of the `old` values in a column by its `new` one, which is of the same type."""
    differs = old.ne_missing(new)
    return cells.replace(old.filter(differs), new.filter(differs)) if differs.any() else cells


class Cells:
    """One column of a `Sheet`, with cached views of its cells as text, numbers and category keys.

    `missing` are the words for a missing cell. `has_keys` says whether errors may suggest keys of the `dataset`
    section. It is false for rows to predict from, which have no such section.
    """

    def __init__(self, sheet: Sheet, name: str, missing: Sequence[object], has_keys: bool = True) -> None:
        self.sheet, self.name, self._has_keys = sheet, name, has_keys
        self._missing, self._missing_numbers = _missing_keys(tuple(map(str, missing)))
        self.raw = sheet.columns[name]
        if isinstance(self.raw.dtype, pl.Duration):
            self.raw = self.raw.dt.total_microseconds() / 1e6

    @property
    def has_single_values(self) -> bool:
        """Whether each cell is one value, and not a list, a record or bytes."""
        return not self.raw.dtype.is_nested() and self.raw.dtype not in (pl.Binary, pl.Object)

    @cached_property
    def written(self) -> pl.Series:
        """The cells as text, without the spaces around them."""
        if not self.has_single_values:
            what = "lists or records" if self.raw.dtype.is_nested() else "bytes or objects"
            fix = "; list it under `ignore`" if self._has_keys else ""
            raise InputError(f"{self.sheet.source}: column '{self.name}' holds {what}, not single values{fix}")
        return self.raw if self._at_once is not None else self.raw.cast(pl.String).str.strip_chars()

    @cached_property
    def _at_once(self) -> pl.Series | None:
        """The column as floats if it is text that Polars can cast without any cleaning, and else None."""
        if self.raw.dtype != pl.String:
            return None
        for part in (self.raw.head(100), self.raw):
            if (values := part.cast(pl.Float64, strict=False)).count() < part.count():
                return None
        return values

    @cached_property
    def has_commas(self) -> bool:
        """Whether any cell has a comma in it."""
        return self._at_once is None and self.contains(",")

    def contains(self, part: str) -> bool:
        """Tell whether any cell has this text in it."""
        return any(cells.str.contains(part, literal=True).any() for cells in (self.written.head(100), self.written))

    @cached_property
    def plain(self) -> pl.Series:
        """Each cell's value if it is a bare number with at most a decimal point or comma, and else null.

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
        """The cells normalized by `spelt_alike`, which is the form in which categories are compared."""
        return for_each_value(self.text, spelt_alike)

    @cached_property
    def own_numbers(self) -> pl.Series:
        """The values of a column with a numeric dtype, with null for NaN and for the user's missing values."""
        values = (self.raw.to_physical() if self.raw.dtype == pl.Time else self.raw).cast(pl.Float64).fill_nan(None)
        return values.set(self.text.is_null(), None) if self._missing_numbers else values

    @property
    def is_empty(self) -> bool:
        """Whether every cell is missing."""
        return not (self.own_numbers if self.raw.dtype.is_numeric() else self.text).count()

    def refuse(self, bad: pl.Series, reason: str, by_keys: str = "") -> None:
        """Raise InputError at the first cell where `bad` is true. `by_keys` suggests a fix in the `dataset` section."""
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


def unified(keys: pl.Series) -> pl.Series:
    """Replace the spellings of one value in a column, such as `yes`, `yes.` and `true`, by the most common one."""
    counts = keys.drop_nulls().alias("key").value_counts().sort("count", "key", descending=[True, False])
    meanings = _tidied(counts["key"])
    if meanings.is_in(list(TRUTH)).all() and len(meanings):
        meanings = meanings.replace_strict(TRUTH)
    commonest = counts.with_columns(meaning=meanings).select(pl.col("key").first().over("meaning")).to_series()
    return replaced(keys, counts["key"], commonest)


def matched(keys: pl.Series, known: Collection[str]) -> pl.Series:
    """Replace each unknown category by a `known` one, if it is another spelling of exactly one of those."""
    values = keys.drop_nulls().unique()
    unseen, known = values.filter(~values.is_in(list(known))), [key for key in known if key]
    if unseen.is_empty() or not known:
        return keys
    truth = (TRUTH | _SHORT_TRUTH) if are_truth_values(known) else {}
    by_meaning = defaultdict(list)
    for key, meaning in zip(known, _meanings(pl.Series(known), truth), strict=True):
        by_meaning[meaning].append(key)
    found = [by_meaning.get(meaning, []) for meaning in _meanings(unseen, truth)]
    spellings = [same[0] if len(same) == 1 else key for key, same in zip(unseen, found, strict=True)]
    return replaced(keys, unseen, pl.Series(spellings, dtype=pl.String))


def are_truth_values(keys: Iterable[str]) -> bool:
    """Tell whether a column's categories are boolean. With yes/no or true/false, others like `unknown` may occur."""
    keys = set(keys) - {""}
    if {"true", "false"} <= keys or {"yes", "no"} <= keys:
        return True
    short = [_SHORT_TRUTH.get(key) for key in keys]
    return bool(keys) and (keys <= TRUTH.keys() or (len(short) == 2 and set(short) == {0, 1}))


def is_nearly_all_distinct(keys: pl.Series) -> bool:
    """Tell whether most rows have a value of their own, as with names or free text, so that none can be learned."""
    counts = keys.drop_nulls().unique_counts()
    singles = (counts == 1).sum()
    return len(keys) >= _ROWS_TO_JUDGE and singles > len(keys) / 2 and len(counts) >= _NEARLY_ALL * keys.count()


def without_invisible(texts: pl.Series) -> pl.Series:
    """Remove what exports and terminals leave in a text unseen, such as NULs and color codes."""
    return texts.str.replace_all(_INVISIBLE, "")


def _tidied(keys: pl.Series) -> pl.Series:
    """Remove insignificant differences: full-width letters, invisible characters and a final period."""
    return without_invisible(keys.str.normalize("NFKC")).str.replace(r"(\p{L})\.$", "${1}")


def _meanings(keys: pl.Series, truth: dict[str, int]) -> list[str | int | Decimal]:
    """Return a canonical value for each category: 2101 equals 02101, 1.5 equals 1,50, and a-b equals a_b."""
    meanings: list[str | int | Decimal] = []
    for key in _tidied(keys):
        if key in truth:
            meanings.append(truth[key])
        elif re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+|,[0-9]{1,2})?(e[-+]?[0-9]{1,3})?", key):
            meanings.append(Decimal(key.replace(",", ".")))
        else:
            meanings.append(re.sub(r"(?<=[^\W\d_])[ _-]+(?=\w)", " ", unicodedata.normalize("NFC", key.casefold())))
    return meanings
