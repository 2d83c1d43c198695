"""Listing the images that a table names, each with its target and its group. Needs no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from vega.datasets.images.listing import Listing, enough_groups
from vega.datasets.images.table_paths import ImageFinder
from vega.datasets.tables.cells import unified
from vega.datasets.tables.columns import Columns, Conventions
from vega.datasets.tables.labels import holds_lists, read_labels
from vega.datasets.tables.reading import complete, is_quantity, read_classes
from vega.datasets.tables.sheet import SEPARATORS, folded, parse_sheet, read_bytes, require_one_character
from vega.errors import InputError, SettingError


@dataclass(frozen=True, kw_only=True)
class TableColumns:
    """The keys of `ImageTable` that say which column holds what, and how the file is written."""

    target: list[str] | str
    image: str | None = None
    image_root: str | None = None
    group: str | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        require_one_character(self.separator)
        if not self.target:
            raise SettingError("target", "must name a column")


def image_column(path: Path, target: TableColumns | Sequence[str] = ()) -> str | None:
    """Return the column that names image files, or None for an ordinary table, given its keys or its targets."""
    keys = _keys(target)
    columns, targets = _read(path, keys)
    if keys and keys.image:
        return columns.sheet.find(keys.image, "image")
    return ImageFinder(columns.sheet, path, _root(path, keys)).column(targets)


def problem_of(
    path: Path, target: TableColumns | Sequence[str]
) -> Literal["Classification", "MultiLabel", "Regression"]:
    """Return the name of the problem that the target columns of a table of images show."""
    columns, targets = _read(path, _keys(target))
    if len(targets) > 1 or holds_lists(columns[targets[0]]):
        return "MultiLabel"
    return "Regression" if _is_quantity(columns, targets[0]) else "Classification"


def list_table(path: Path, keys: TableColumns, kind: str, known: Sequence[str] = (), split: str = "train") -> Listing:
    """List a table's images with targets of this `kind` of `ProblemType.target`. `known` are a model's classes, if any.

    Raises InputError, naming the line, for a missing file or a target that cannot be used.
    """
    columns, targets = _read(path, keys)
    sheet, root = columns.sheet, _root(path, keys)
    finder = ImageFinder(sheet, path, root)
    if not (column := sheet.find(keys.image, "image") if keys.image else finder.column(targets)):
        advice = "name the column here, and the images' folder in `image_root`"
        raise SettingError("image", f"no column of {path} names images that can be found; {advice}")
    folder, names = finder.files(column, split)
    named_root = os.path.relpath(root, path.parent) if root else None
    listing = Listing(folder, [], names, [], column=column, named_root=named_root)
    listing = _with_targets(listing, columns, targets, kind, known)
    if keys.group and split == "train":
        cells = columns[sheet.find(keys.group, "group")]
        return replace(listing, groups=enough_groups(complete(cells, unified(cells.keys), "group").to_list()))
    # The user's own split needs no groups, but those that it has may deserve a warning.
    if keys.group and (own := [name for name in sheet.columns if folded(name) == folded(keys.group)]):
        return replace(listing, groups=columns[own[0]].keys.fill_null("").to_list())
    return listing


def _with_targets(listing: Listing, columns: Columns, targets: list[str], kind: str, known: Sequence[str]) -> Listing:
    name = targets[0]
    if kind == "quantity":
        if len(targets) > 1:
            raise SettingError("target", "must be one column for a regression")
        return replace(listing, values=complete(columns[name], columns.numbers(name)[0], "target").to_numpy())
    if kind == "labels":
        flags, labels = read_labels(columns, targets, known)
        return replace(listing, classes=labels, values=flags)
    if len(targets) > 1:
        flags, classes = read_labels(columns, targets, known)
        if len(odd := np.flatnonzero(flags.sum(1) != 1)):
            fault = f"the row has {flags[odd[0]].sum()} classes, not one; if that is right, add `problem: multilabel`"
            raise InputError(f"{columns.sheet.place(int(odd[0]))}: {fault}")
        return replace(listing, classes=classes, labels=flags.argmax(1).tolist())
    if not columns[name].has_single_values:
        raise SettingError("target", f"'{name}' holds lists; add `problem: multilabel`")
    if not known and is_quantity(columns, name) and not _are_whole(columns, name):
        raise SettingError("target", f"'{name}' holds measurements, not classes; add `problem: regression`")
    numbers, classes = read_classes(columns, name, known)
    return replace(listing, classes=classes, labels=numbers.to_list())


def _is_quantity(columns: Columns, name: str) -> bool:
    """Tell a quantity from classes, of which images may have hundreds, numbered from 0 or 1 without a gap."""
    if not is_quantity(columns, name):
        return False
    numbers, counts = np.unique(columns.numbers(name)[0].drop_nulls().to_numpy(), return_counts=True)
    return not (numbers[0] in (0, 1) and (np.diff(numbers) == 1).all() and np.median(counts) > 1)


def _are_whole(columns: Columns, name: str) -> bool:
    values = columns.numbers(name)[0]
    return bool((values == values.round()).all())


def _keys(target: TableColumns | Sequence[str]) -> TableColumns | None:
    if isinstance(target, TableColumns):
        return target
    return TableColumns(target=target if isinstance(target, str) else list(target)) if target else None


def _read(path: Path, keys: TableColumns | None) -> tuple[Columns, list[str]]:
    """Return a table's columns, and its own spelling of the targets among them."""
    if path.is_dir():
        raise SettingError("data_path", f"{path} is a folder; give the table that lists the images")
    if keys is None:
        return Columns(parse_sheet(path, read_bytes(path), ()), Conventions(), has_keys=False), []
    targets = [keys.target] if isinstance(keys.target, str) else keys.target
    sheet = parse_sheet(path, read_bytes(path), targets, keys.separator or SEPARATORS, keys.encoding)
    columns = Columns(sheet, Conventions(decimal=keys.decimal), has_keys=False)
    return columns, list(dict.fromkeys(sheet.find_all(targets, "target")))


def _root(table: Path, keys: TableColumns | None) -> Path | None:
    """Return the folder that `image_root` names, from the working folder or else from the table's."""
    if keys is None or keys.image_root is None:
        return None
    root = Path(keys.image_root).expanduser()
    if not (found := [folder for folder in (root.absolute(), table.absolute().parent / root) if folder.is_dir()]):
        raise SettingError("image_root", f"{root.absolute()} is no folder")
    return found[0]
