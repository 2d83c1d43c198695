"""A first look at a table, from which `vega init` writes a pipeline."""

import re
from dataclasses import dataclass
from pathlib import Path

from vega.config.scalars import as_number
from vega.datasets.tables.cells import Cells
from vega.datasets.tables.reading import is_quantity
from vega.datasets.tables.sheet import folded, read_sheet
from vega.errors import InputError

_TARGET_NAMES = ("target", "label", "class", "y", "outcome")
_IDENTIFIER = re.compile(r"(.*[ _-])?(id|ID|Id|index)|.*[a-z]Id")


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What a table seems to hold."""

    rows: int
    target: str
    is_quantity: bool
    identifiers: list[str]  # columns that only number or name the rows


def survey(data: Path, target: str | None) -> Survey:
    """Look at a table. Without `target`, the column to predict is guessed."""
    sheet = read_sheet(data, target, None, None)
    cells, rows = Cells(sheet, None, None, []), sheet.frame.height
    usual = (name for word in _TARGET_NAMES for name in sheet.columns if folded(name) == word)
    name = sheet.column(target, "--target") if target else next(usual, sheet.columns[-1])
    if (cells.text(name) == name).any() or all(as_number(column) is not None for column in sheet.columns[:-1]):
        raise InputError(f"{data} seems to have no header; put a row of column names above the first")
    unique = [c for c in sheet.columns if c != name and _IDENTIFIER.fullmatch(c) and cells.keys(c).n_unique() == rows]
    return Survey(rows=rows, target=name, is_quantity=is_quantity(cells, name), identifiers=unique)
