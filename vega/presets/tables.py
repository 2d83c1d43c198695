"""A first look at a table, from which `vega init` writes a pipeline."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vega.config.reader import as_number
from vega.datasets.tables.cells import is_nearly_all_distinct, unified
from vega.datasets.tables.columns import Columns, Conventions
from vega.datasets.tables.delimited import SEPARATORS, folded
from vega.datasets.tables.reading import is_quantity
from vega.datasets.tables.sheet import Sheet, parse_sheet, read_bytes
from vega.errors import InputError

_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})
_TARGET_NAMES = ("target", "label", "class", "y", "outcome")
_SAVED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")
_IDENTIFIER = re.compile(r"(.* )?(id|uu?id|guid|key|index|idx|row|rowid|rownum|number|num|no|nr|serial|#) ?\d*|id .*")
_NUMBERING = re.compile(r".*id|instant|record|entry|n")  # these count only if the column runs 1, 2, 3 in some order


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What a table seems to hold."""

    rows: int
    target: str
    is_quantity: bool
    left_out: dict[str, str]  # the columns to list under `ignore`, each with the reason


def survey(data: Path, target: str | None, options: Mapping[str, Any] = _NO_OPTIONS) -> Survey:
    """Look at a table. Without `target`, the column to predict is guessed. `options` are keys of `Table`."""
    sheet = _read(data, target, options)
    missing = [str(word) for word in options.get("missing") or ()]
    conventions = Conventions(decimal=options.get("decimal"), date_format=options.get("date_format"), missing=missing)
    columns = Columns(sheet, conventions)

    def named(*keys: str) -> list[str]:
        given = {key: options.get(key) or [] for key in keys}
        return [
            sheet.find(n, key) for key, names in given.items() for n in ([names] if isinstance(names, str) else names)
        ]

    ignored, categorical = named("ignore", "group_by", "time_by"), named("categorical")
    reasons = {name: _reason_to_leave_out(columns, name) for name in sheet.columns if name not in ignored + categorical}
    is_given = bool(target)
    if target:
        target = sheet.find(target, "--target")
    else:
        candidates = [name for name in sheet.columns if name not in ignored and not reasons.get(name)]
        usual = (name for word in _TARGET_NAMES for name in candidates if folded(name) == word)
        target = next(usual, (candidates or list(sheet.columns))[-1])
    others = [name for name in sheet.columns if name != target]
    is_named = is_given or folded(target) in _TARGET_NAMES  # as `spam` may be, above cells of `spam` and `ham`
    looks_like_a_row = (columns[target].text == target).any() or all(as_number(name) is not None for name in others)
    if sheet.lines is not None and others and looks_like_a_row and not is_named:
        raise InputError(
            f"{data} seems to have no header; put a row of column names above the first, or name one with --target"
        )
    left_out = {name: reason for name, reason in reasons.items() if reason and name != target}
    if left_out and left_out.keys() >= set(others):
        name, reason = next(iter(left_out.items()))
        raise InputError(f"{data} has no column to predict '{target}' from: '{name}' {reason}")
    quantity = options["task"] == "regression" if "task" in options else is_quantity(columns, target)
    return Survey(rows=len(sheet), target=target, is_quantity=quantity, left_out=left_out)


def has_column(data: Path, name: str, options: Mapping[str, Any] = _NO_OPTIONS) -> bool:
    """Tell whether a table has a column of this name. `options` are keys of `Table`."""
    return folded(name) in map(folded, _read(data, name, options).columns)


def _read(data: Path, expected: str | None, options: Mapping[str, Any]) -> Sheet:
    separators = options.get("separator") or SEPARATORS
    return parse_sheet(data, read_bytes(data), [expected] if expected else [], separators, options.get("encoding"))


def _reason_to_leave_out(columns: Columns, name: str) -> str | None:
    cells = columns[name]
    if _SAVED_INDEX.fullmatch(name) and not cells.raw.dtype.is_temporal():
        return "is a saved index"
    if not cells.has_single_values:
        return "does not hold single values"
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|#", name)).lower()
    is_named, is_numbered = _IDENTIFIER.fullmatch(words), _NUMBERING.fullmatch(words)
    if not columns.holds_numbers(name):
        if is_named and cells.keys.n_unique() == len(cells.keys):
            return "only names the rows"
        return "has nearly all values different" if is_nearly_all_distinct(unified(cells.keys)) else None
    if (is_named or is_numbered) and cells.text.n_unique() == cells.plain.count() == len(cells.text):
        values = cells.plain
        if (values == values.round()).all() and (is_named or (values.sort().diff() == 1).all()):
            return "only numbers the rows"
    return None
