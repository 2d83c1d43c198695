"""Looking at a user's tables: which file is which split, which column is the target, and which columns are useless."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vega.config.binding import bind
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.config.reader import as_number
from vega.datasets.base import SPLITS, names_split
from vega.datasets.tables.cells import is_nearly_all_distinct, unified
from vega.datasets.tables.columns import Columns, Conventions
from vega.datasets.tables.labels import holds_lists
from vega.datasets.tables.reading import is_quantity
from vega.datasets.tables.sheet import SEPARATORS, folded, parse_sheet, read_bytes
from vega.errors import InputError
from vega.presets import is_table_file
from vega.problems.choice import stated_problem

Options = Mapping[str, Any]  # keys of the dataset, as the user has given them and not yet checked
_TARGET_NAMES = ("target", "label", "class", "y", "outcome")
_SAVED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")
_IDENTIFIER = re.compile(r"(.* )?(id|uu?id|guid|key|index|idx|row|rowid|rownum|number|num|no|nr|serial|#) ?\d*|id .*")
_NUMBERING = re.compile(r".*id|instant|record|entry|n")  # these count only if the column runs 1, 2, 3 in some order


def tables_by_split(folder: Path, files: list[Path]) -> dict[str, Path]:
    """Return a folder's table for each split, as their file names tell, such as `train.csv` and `test.csv`."""
    tables = list(filter(is_table_file, files))
    if not tables:
        raise InputError(f"{folder} holds no images and no table")
    named = {path: [split for split in SPLITS if names_split(path.name, split)] for path in tables}
    if len(tables) == 1 and not named[tables[0]]:
        return {"train": tables[0]}
    found = {split: [path for path in tables if named[path] == [split]] for split in SPLITS}
    if not found["train"] or any(len(paths) > 1 for paths in found.values()):
        listed = ", ".join(path.name for path in tables[:5]) + (", ..." if len(tables) > 5 else "")
        raise InputError(
            f"{folder} holds {listed}, and the names do not tell which to train on; "
            "give that file itself, and a test table with --test"
        )
    return {split: paths[0] for split, paths in found.items() if paths}


@dataclass(frozen=True, kw_only=True)
class Survey:
    """The findings about a table: its size, its target, whether that calls for regression, and the columns of ids."""

    rows: int
    target: str
    is_quantity: bool
    has_labels: bool  # several for each row
    left_out: dict[str, str]  # the columns to list under `ignore`, each with the reason


def survey(data: Path, target: str | None, options: Options, columns: Columns | None = None) -> Survey:
    """Inspect a table to find its kind of problem and the columns to ignore. Without `target`, one is guessed.

    `columns` are the table's, if it has been read already.
    """
    columns = columns or read_columns(data, target, options)
    sheet = columns.sheet
    ignored = [name for key in ("ignore", "group_by", "time_by") for name in sheet.find_all(options.get(key), key)]
    categorical = [name for key in ("categorical", "text") for name in sheet.find_all(options.get(key), key)]
    reasons = {name: _reason_to_leave_out(columns, name) for name in sheet.columns if name not in ignored + categorical}
    is_given = bool(target)
    if target:
        target = sheet.find(target, "--target")
    else:
        candidates = [name for name in sheet.columns if name not in ignored and not reasons.get(name)]
        candidates = [name for name in candidates if not _is_free_text(columns, name)]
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
    if "task" in options or "problem" in options:
        with raising() as diagnostics:
            problem = stated_problem(Node.of(options.get("problem")), Node.of(options.get("task")), diagnostics)
        quantity, labels = (problem is not None and problem.target == kind for kind in ("quantity", "labels"))
    else:
        quantity = columns[target].has_single_values and is_quantity(columns, target)
        labels = not columns.holds_numbers(target) and holds_lists(columns[target])
    return Survey(rows=len(sheet), target=target, is_quantity=quantity, has_labels=labels, left_out=left_out)


def has_column(data: Path, name: str, options: Options) -> bool:
    """Tell whether a table has a column of this name."""
    return folded(name) in map(folded, read_columns(data, name, options).sheet.columns)


def read_columns(data: Path, expected: str | None, options: Options) -> Columns:
    """Read a table in the way that `options` say. The name of an `expected` column helps to find its header."""
    with raising() as diagnostics:
        said = Conventions(**bind(Conventions, Node.of(options), diagnostics, elsewhere=options))
    names = [expected] if expected else []
    return Columns(parse_sheet(data, read_bytes(data), names, said.separator or SEPARATORS, said.encoding), said)


def _reason_to_leave_out(columns: Columns, name: str) -> str | None:
    cells = columns[name]
    if _SAVED_INDEX.fullmatch(name) and not cells.raw.dtype.is_temporal():
        return "is a saved index"
    if not cells.has_single_values:
        return "does not hold single values"
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|#", name)).lower()
    is_named, is_numbered = _IDENTIFIER.fullmatch(words), _NUMBERING.fullmatch(words)
    if not columns.holds_numbers(name):
        return "only names the rows" if is_named and cells.keys.n_unique() == len(cells.keys) else None
    if (is_named or is_numbered) and cells.text.n_unique() == cells.plain.count() == len(cells.text):
        values = cells.plain
        if (values == values.round()).all() and (is_named or (values.sort().diff() == 1).all()):
            return "only numbers the rows"
    return None


def _is_free_text(columns: Columns, name: str) -> bool:
    cells = columns[name]
    return cells.has_single_values and not columns.holds_numbers(name) and is_nearly_all_distinct(unified(cells.keys))
