"""Numbers as people write them: with either decimal mark, thousands marks, signs, currencies and units."""

import re
from functools import cached_property

import polars as pl

from vega.datasets.tables.cells import Cells, is_most, replaced

PERCENT = "%"
OTHER_MARK = {".": ",", ",": "."}
_CURRENCY = r"(?:\b[A-Z]{1,2})?\p{Sc}|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)\b"
_NUMBER = r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?"
_PARTS = rf"^(?<limit>[<>≤≥~]=? ?)?(?<digits>{_NUMBER}) ?(?<unit>[\p{{L}}°][\p{{L}}°/²³]{{0,11}}[23]?)?$"
_THOUSANDS_GAP = r"(\d)[\s'\u2019](\d{3})"
_TO_ASCII = {chr(0xFF00 + ord(c) - 0x20): c for c in "0123456789.,+-%"} | {"\u2212": "-", "\u2013": "-"}
_WRITTEN_WITH = {
    ".": r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?([eE][-+]?\d+)?$",
    ",": r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?$",
}
_TWO_WAYS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_NOT_MEASURED = r"(?i)^(n\.?d\.?|n/d|bdl|<? ?lo[dq]|not detected|trace)$"  # as laboratories write it
_FEW_WORDS, _MANY_NUMBERS, _SEVERAL_FRACTIONS = 3, 20, 5
_ROWS_FOR_A_LABEL, _LEAST_ODD = 3, 0.02
_LEAST_PADDED = 0.05  # a smaller share of short numbers with a leading zero is a typo, not a code


def is_currency(unit: str) -> bool:
    """Tell whether a unit is the sign or the code of a currency."""
    return bool(pl.Series([unit]).str.contains(f"^(?:{_CURRENCY})$").item())


class Numerals:
    """Reads a column of text as numbers, and tells whether it is meant as such."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells

    @cached_property
    def _decorated(self) -> pl.DataFrame:
        """Each distinct cell that is no bare number, such as `$5`, with its count and any digits, sign and unit."""
        cells = self._cells.text.filter(self._cells.plain.is_null()).drop_nulls().alias("text").value_counts()
        bare = pl.col("text").str.replace_many(list(_TO_ASCII), list(_TO_ASCII.values()))
        sign = bare.str.extract(f"({_CURRENCY}|%)")
        bare = bare.str.replace(rf"^(?:(?:{_CURRENCY}) ?--?|--? ?(?:{_CURRENCY}))$", "0")  # an accountant's zero
        bare = bare.str.replace_all(rf"^'| ?(?:{_CURRENCY}|%) ?", "")
        bare = bare.str.replace_all(_THOUSANDS_GAP, "${1}${2}").str.replace_all(_THOUSANDS_GAP, "${1}${2}")
        bare = bare.str.replace(r"^\((.*)\)$", "-${1}").str.replace(r"^([\d.,]+) ?-$", "-${1}")
        return cells.with_columns(sign=sign, parts=bare.str.extract_groups(_PARTS)).unnest("parts")

    @cached_property
    def digits(self) -> pl.Series:
        """Each cell's sign, digits and marks. It is null where the cell is missing or no number."""
        if self._cells.is_plain:
            return self._cells.text
        exact = self._decorated.select(pl.when(pl.col("limit").is_null()).then("digits")).to_series()
        return replaced(self._cells.text, self._decorated["text"], exact)

    @cached_property
    def units(self) -> pl.Series | None:
        """Each number's currency, percent sign or unit, with "" for none. It is None if no cell has one."""
        if self._cells.is_plain:
            return None
        with_number = self._decorated.filter(pl.col("digits").is_not_null())
        found = with_number.select("text", unit=pl.concat_str("sign", "unit", ignore_nulls=True))
        if not (found["unit"] != "").any():
            return None
        units = self._cells.text.replace_strict(found["text"], found["unit"], default="", return_dtype=pl.String)
        return units.set(self.digits.is_null(), None)

    @cached_property
    def are_numbers(self) -> bool:
        """Whether the column is meant as numbers. A few bad cells are allowed, so that reading can report them."""
        return self._look_like_numbers() and not self._are_codes()

    def _look_like_numbers(self) -> bool:
        if self._cells.is_plain:
            return not self._cells.is_empty
        text, others = self._cells.text, self._decorated
        cells, with_number = text.count(), others.filter(pl.col("digits").is_not_null())
        exact = with_number.filter(pl.col("limit").is_null(), pl.col("unit").is_null())
        exact_cells = cells - int(others["count"].sum()) + int(exact["count"].sum())
        if is_most(exact_cells, cells):
            return True
        plain = text.filter(self._cells.plain.is_not_null()).drop_nulls().unique()
        if len(others) - len(exact) <= _FEW_WORDS and len(plain) + len(exact) > _MANY_NUMBERS:
            return True
        # What is left may be categories such as 1, 2 and 3+, or measurements among which are 12.5kg, <0.1 or ND.
        words = others.filter(pl.col("digits").is_null())
        numbers, units = pl.concat([plain, with_number["digits"]]).unique(), with_number["unit"].drop_nulls().unique()
        has_fractions = bool(numbers.str.contains(r"[.,]\d*[1-9]").any())
        has_only_gaps = bool(exact_cells and words["text"].str.contains(_NOT_MEASURED).all())
        if has_only_gaps and (has_fractions or len(with_number) == len(exact)):
            return True
        if len(units) > _FEW_WORDS or len(numbers) <= (_SEVERAL_FRACTIONS if has_fractions else _MANY_NUMBERS):
            return False
        if self._are_mixed_labels():
            return False
        number_cells = cells - int(words["count"].sum())
        return len(words) <= _FEW_WORDS or is_most(number_cells, cells) or (has_fractions and number_cells > cells / 2)

    def _are_mixed_labels(self) -> bool:
        """Tell whether the cells are labels, such as 500ml and 1L or 1.2L and Electric, and not numbers with a typo.

        Labels recur, and so do those among them that lack the commonest unit.
        """
        text = self._cells.text.drop_nulls()
        if self.units is None or len(text) < _ROWS_FOR_A_LABEL * text.n_unique():
            return False
        odd_cells = len(text) - self.units.drop_nulls().unique_counts().max()  # type: ignore[operator]
        return bool(odd_cells >= max(2, _LEAST_ODD * len(text)))

    def _are_codes(self) -> bool:
        """Tell whether leading zeros show codes such as 02101. A few short ones, or ones among decimals, do not."""
        padded = self.digits.filter(self.digits.str.starts_with("0"))
        padded = padded.filter(padded.str.contains(r"^0\d+$"))
        if padded.is_empty() or self.digits.str.contains("[.,]").sum() >= len(padded):
            return False
        is_long = bool((padded.str.len_bytes() >= 4).any())
        return is_long or len(padded) >= max(2, _LEAST_PADDED * self.digits.count())

    @property
    def are_whole(self) -> bool:
        """Whether all cells are bare numbers without a point or a comma."""
        return self._is_plain_with(".") and not self._has_points

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that some cell shows unambiguously. Whole numbers and cells like 1,234 show none."""
        if self.are_whole:
            return set()
        first = _marks_needed(self.digits.head(100))
        if len(first) == 1 and self._is_plain_with(*first):  # then no later cell can need the other
            return first
        return _marks_needed(self.digits)

    @cached_property
    def two_ways(self) -> pl.Series:
        """A mask of the ambiguous cells, whose value depends on the decimal mark, such as 1,234 and 1.234."""
        return self.digits.str.contains(_TWO_WAYS).fill_null(False)

    def values(self, mark: str) -> pl.Series:
        """Return the numbers, with null where a cell is missing or is no number under this decimal mark."""
        digits = self.digits
        if self._is_plain_with(mark):
            return self._cells.plain.set(digits.is_null(), None) if digits.has_nulls() else self._cells.plain
        values = digits.str.replace_all(re.escape(OTHER_MARK[mark]), "").str.replace(",", ".", literal=True)
        is_malformed = ~digits.str.contains(_WRITTEN_WITH[mark]).fill_null(True)
        return values.cast(pl.Float64, strict=False).set(is_malformed, None)

    def _is_plain_with(self, mark: str) -> bool:
        """Tell whether every cell is a bare number, and none has the other mark."""
        return self._cells.is_plain and not (self._cells.has_commas if mark == "." else self._has_points)

    @cached_property
    def _has_points(self) -> bool:
        return self._cells.contains(".")


def _marks_needed(digits: pl.Series) -> set[str]:
    fits = {mark: digits.str.contains(pattern) for mark, pattern in _WRITTEN_WITH.items()}
    return {mark for mark, other in OTHER_MARK.items() if (fits[mark] & ~fits[other]).any()}
