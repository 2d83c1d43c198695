"""Drafting the pipeline that `vega init` writes for a table or a click log, from a survey of a table's columns."""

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
from vega.datasets.tables.reading import is_quantity
from vega.datasets.tables.sheet import SEPARATORS, folded, parse_sheet, read_bytes
from vega.errors import InputError
from vega.presets import Draft, Setting
from vega.problems.choice import stated_problem

Options = Mapping[str, Any]  # keys of `Table`, as the user has given them and not yet checked
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet"}
_CLICK_ROW_BYTES = 240
_TARGET_NAMES = ("target", "label", "class", "y", "outcome")
_SAVED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")
_IDENTIFIER = re.compile(r"(.* )?(id|uu?id|guid|key|index|idx|row|rowid|rownum|number|num|no|nr|serial|#) ?\d*|id .*")
_NUMBERING = re.compile(r".*id|instant|record|entry|n")  # these count only if the column runs 1, 2, 3 in some order


def draft_for_tables(tables: dict[str, Path], target: str | None, options: Options) -> Draft:
    """Draft an MLP for a table. `tables` has the file of each split."""
    target = target or options.get("target")
    found = survey(tables["train"], target, options)
    about = f"{found.rows:,} rows, to predict the {'number' if found.is_quantity else 'class'} {found.target!a}."
    dataset = [
        Setting("type", "Table"),
        Setting("data_path", tables["train"]),
        Setting("target", found.target, "" if target else "a guess; change it if it is wrong"),
    ]
    if found.is_quantity and "problem" not in options:
        dataset.append(Setting("task", "regression"))
    if found.left_out:
        own = options.get("ignore") or []
        reasons = "; ".join(f"{name!a} {reason}" for name, reason in found.left_out.items())
        dataset.append(Setting("ignore", [*([own] if isinstance(own, str) else own), *found.left_out], reasons))
    for split in (split for split in tables if split != "train"):
        if has_column(tables[split], found.target, options):
            dataset.append(Setting(split, {"data_path": tables[split]}))
            about += f" {tables[split].name!a} is the {split} split."
        else:  # as in a competition, where it is there to be predicted
            about += f" {tables[split].name!a} lacks that column, so it is not used."
    return Draft(
        about=about,
        dataset=dataset,
        network="{type: MLP}",
        space=[
            "{key: network.widths, type: INT_EXP, range: [16, 256]}",
            "{key: network.depth, type: INT, range: [1, 3]}",
            "{key: network.dropout, type: FLOAT, range: [0, 0.4]}",
        ],
        items=found.rows,
        batch_size=64,
        guessed_target=None if target else found.target,
        when_small=None if found.is_quantity else "folds",
        keeps_epoch_by_loss=not found.is_quantity,
    )


def draft_for_click_log(data: Path, files: list[Path]) -> Draft:
    """Draft a Wide&Deep network for a click log."""
    return Draft(
        about="A click log.",
        dataset=[
            Setting("type", "Criteo"),
            Setting("data_path", data),
            Setting("buckets", 10_000, "codes for each category"),
        ],
        network="{type: WideDeep}",
        space=["{key: network.embedding, type: ORDINAL, range: [4, 8, 16]}"],
        items=sum(path.stat().st_size for path in files) // _CLICK_ROW_BYTES,
        batch_size=1024,
        least_final_epochs=1,
        is_quick_to_read=False,  # converting it could take hours
    )


def tables_by_split(folder: Path, files: list[Path]) -> dict[str, Path]:
    """Return a folder's table for each split, as their file names tell, such as `train.csv` and `test.csv`."""
    tables = [path for path in files if _TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]}]
    tables = [path for path in tables if not path.name.startswith(".")]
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
    """The findings about a table: its size, its target, whether that calls for regression, and the useless columns."""

    rows: int
    target: str
    is_quantity: bool
    left_out: dict[str, str]  # the columns to list under `ignore`, each with the reason


def survey(data: Path, target: str | None, options: Options) -> Survey:
    """Inspect a table to find its kind of problem and the columns to ignore. Without `target`, one is guessed."""
    columns = _read(data, target, options)
    sheet = columns.sheet
    ignored = [name for key in ("ignore", "group_by", "time_by") for name in sheet.find_all(options.get(key), key)]
    categorical = sheet.find_all(options.get("categorical"), "categorical")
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
    if "task" in options or "problem" in options:
        with raising() as diagnostics:
            problem = stated_problem(Node.of(options.get("problem")), Node.of(options.get("task")), diagnostics)
        quantity = problem is not None and problem.target == "quantity"
    else:
        quantity = is_quantity(columns, target)
    return Survey(rows=len(sheet), target=target, is_quantity=quantity, left_out=left_out)


def has_column(data: Path, name: str, options: Options) -> bool:
    """Tell whether a table has a column of this name."""
    return folded(name) in map(folded, _read(data, name, options).sheet.columns)


def _read(data: Path, expected: str | None, options: Options) -> Columns:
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
        if is_named and cells.keys.n_unique() == len(cells.keys):
            return "only names the rows"
        return "has nearly all values different" if is_nearly_all_distinct(unified(cells.keys)) else None
    if (is_named or is_numbered) and cells.text.n_unique() == cells.plain.count() == len(cells.text):
        values = cells.plain
        if (values == values.round()).all() and (is_named or (values.sort().diff() == 1).all()):
            return "only numbers the rows"
    return None
