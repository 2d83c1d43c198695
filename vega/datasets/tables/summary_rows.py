"""Refusing rows that are about a table and not part of it: units below the header, and totals at the end."""

import math
import re
from collections.abc import Collection, Mapping

import polars as pl

from vega.datasets.tables.cells import Cells
from vega.datasets.tables.columns import Columns
from vega.datasets.tables.sheet import Sheet
from vega.errors import InputError

_NO_UNIT = re.compile(r"[-\u2013\u2014:=]+|\[\D*\]|\(\D*\)")
_HOLDS_A_VALUE = re.compile(r"(?<![^\W\d_])(?<!\^)\d")  # the digits of m2 and m^2 belong to the unit
_SUMMARY = re.compile(
    r"((grand|sub)[ -]?)?totals?|sum|average|mean|summe|gesamt(summe|ergebnis)?|totale|totaal|итого|合计|总计|合計",
    re.IGNORECASE,
)
_LAST_ROWS = 3
_ROWS_BEYOND_CHANCE = 20  # with fewer, one column's last value may be the others' sum by chance

Known = Mapping[str, Collection[str]]  # the categories that a model knows in each column


def refuse_units(columns: Columns, numeric: Collection[str], others: Collection[Cells], known: Known) -> None:
    """Refuse a first row that has units or dashes in place of all its numbers, and no ordinary category."""
    marked = False
    for name in numeric:
        if columns[name].raw.dtype != pl.String:
            return
        written = columns[name].written[0] or ""
        if _HOLDS_A_VALUE.search(written) or written.lower() in ("true", "false", "yes", "no"):
            return
        marked |= bool(_NO_UNIT.fullmatch(written)) or (len(numeric) > 1 and columns[name].text[0] is not None)
    for cells in others:
        if (key := cells.keys[0]) is not None and (key in known.get(cells.name, ()) or (cells.keys == key).sum() > 1):
            return
    if not numeric:
        texts = _texts(columns.sheet, 0).values()
        marked = bool(texts) and all(map(_NO_UNIT.fullmatch, texts))
    if marked:
        raise InputError(f"{columns.sheet.place(0)}: the row holds units or dashes in place of values; remove that row")


def refuse_named_totals(columns: Columns, known: Known) -> None:
    """Refuse a row near the end in which a word such as `Total` is the only text."""
    sheet = columns.sheet
    for row in range(max(len(sheet) - _LAST_ROWS, 2), len(sheet)):
        words = [cell for cell in _texts(sheet, row).values() if not re.search(r"\d|^-*$", cell)]
        if len(words) == 1 and (label := _summary_label(sheet, row, known)):
            raise InputError(f"{sheet.place(row)}: the row '{label}' sums up the others; remove that row")


def refuse_sums(columns: Columns, numbers: Mapping[str, pl.Series], known: Known) -> None:
    """Refuse a last row that holds the sums of its columns, unless that may be chance."""
    sheet, last = columns.sheet, len(columns.sheet) - 1
    sums = [name for name, values in numbers.items() if last >= 2 and _ends_with_its_sum(values)]
    if not sums:
        return
    if not _summary_label(sheet, last, known):
        sums = [name for name in sums if last > 3 and _ends_far_above(numbers[name])]
        has_gaps = any(cells[last] is None and cells.null_count() == 1 for cells in sheet.columns.values())
        if not sums or (len(sums) == 1 and not has_gaps and last < _ROWS_BEYOND_CHANCE):
            return
    is_last = pl.int_range(last + 1, eager=True) == last
    columns[sums[0]].refuse(is_last, "is the column's total; remove that row")


def _ends_with_its_sum(values: pl.Series) -> bool:
    return bool(values[-1]) and math.isclose(values[-1], values[:-1].sum(), rel_tol=1e-4)


def _ends_far_above(values: pl.Series) -> bool:
    return bool((2 * values[:-1].abs() < abs(values[-1])).all())


def _texts(sheet: Sheet, row: int) -> dict[str | int, str]:
    """Return a row's cells of text that are not empty, by their column's name, or its number if it has none."""
    texts = {name: cells[row] for name, cells in _all_columns(sheet).items() if cells.dtype == pl.String}
    return {name: text.strip() for name, text in texts.items() if text and text.strip()}


def _all_columns(sheet: Sheet) -> dict[str | int, pl.Series]:
    return dict([*sheet.columns.items(), *enumerate(sheet.unnamed)])


def _summary_label(sheet: Sheet, row: int, known: Known) -> str | None:
    """Return a word such as `Total` in this row, unless it is an ordinary value of its column."""
    for name, text in _texts(sheet, row).items():
        if _SUMMARY.fullmatch(text.rstrip(": ")) and text.lower() not in known.get(str(name), ()):
            cells = _all_columns(sheet)[name]
            if (cells == cells[row]).sum() == 1:
                return text
    return None
