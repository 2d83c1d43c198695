"""Finding the column of a table that names images, and the file that each of its cells means. Needs no torch."""

import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import polars as pl

from vega.datasets.base import SPLITS, names_split
from vega.datasets.images.listing import SUFFIXES, entries_of, folded_name, images_in, several_errors
from vega.datasets.tables.cells import Cells, is_most
from vega.datasets.tables.sheet import Sheet, parse_sheet, read_bytes, sheet_of
from vega.errors import InputError, SettingError

USUAL_COLUMNS = ("image", "path", "file", "filename", "image_path", "image_id", "id")  # they help to find the header
_TABLE_SUFFIXES = (".xlsx", ".csv", ".tsv", ".txt", ".parquet", ".pq", ".json", ".jsonl", ".ndjson")
_CELLS_SAMPLED = 32
_MOST_FOLDERS = 100  # near a table, in which its images are looked for


class _Folder:
    """Finds the image files that cells name below one folder. If `is_searched`, they may lie in any subfolder."""

    def __init__(self, path: Path, is_searched: bool = False) -> None:
        self.path, self._is_searched = path, is_searched
        self._indexes: dict[str, dict[str, list[str]]] = {}

    def find(self, cell: str) -> list[str]:
        """Return the paths of the images that a cell may mean. It may lack the suffix, or come from Windows."""
        parent, name = posixpath.split(cell.replace("\\", "/"))
        if parent not in self._indexes:
            self._indexes[parent] = self._index_of(parent)
        found = self._indexes[parent].get(folded_name(name), [])
        if not found and self._is_searched:
            found = self._everywhere.get(folded_name(name), [])
            found = [path for path in found if f"/{posixpath.dirname(path)}".endswith(parent and f"/{parent}")]
        return [path for path in found if posixpath.basename(path) == name] or found

    def count_found(self, cells: Sequence[str]) -> int:
        """Return how many of these cells name an image here."""
        return sum(bool(self.find(cell)) for cell in cells)

    def _index_of(self, parent: str) -> dict[str, list[str]]:
        parent = os.path.expanduser(parent)  # noqa: PTH111 (pathlib's fails on a cell such as `~5/kg`)
        try:
            names = [entry.name for entry in entries_of(self.path / parent)]
        except (InputError, ValueError):  # no such folder, or a cell that cannot be a path
            return {}
        return _by_name(posixpath.join(parent, name) for name in names if name.lower().endswith(SUFFIXES))

    @cached_property
    def _everywhere(self) -> dict[str, list[str]]:
        return _by_name(os.path.relpath(path, self.path) for path in images_in(str(self.path)))


class ImageFinder:
    """Finds the images of a table that lies at `table`, or of a frame if that is None.

    They are below `root` if the user names one. Otherwise they are looked for beside the table, in the working folder,
    in the folders up to two levels below the table's, and in `hint`.
    """

    def __init__(self, sheet: Sheet, table: Path | None, root: Path | None = None, hint: Path | None = None) -> None:
        self._sheet, self._table, self._hint = sheet, table, hint
        self._home = table.absolute().parent if table else Path.cwd()
        self._first = [_Folder(root, True)] if root else list(map(_Folder, dict.fromkeys([self._home, Path.cwd()])))
        self._has_root = root is not None

    def column(self, others: Collection[str] = ()) -> str | None:
        """Return the column that names images, if any does. `others` are known to hold something else."""
        ranks: dict[str, tuple[bool, bool]] = {}
        for name in self._sheet.columns:
            if name in others or not (sample := self._sample(name)):
                continue
            has_suffixes = is_most(sum(_is_file_name(cell) for cell in sample), len(sample))
            if has_suffixes or len(set(sample)) > len(sample) / 2:  # a count that recurs is no id, though 1.jpg exists
                is_found = any(2 * folder.count_found(sample) > len(sample) for folder in self._folders(sample))
                ranks[name] = is_found, has_suffixes
        best = max(ranks.values(), default=(False, False))
        # Beside many other columns, names of files that are not there are only a detail of an ordinary table.
        if not (best[0] or (best[1] and len(self._sheet.columns) <= len(others) + 2)):
            return None
        first, *rest = (name for name, rank in ranks.items() if rank == best)
        if rivals := [name for name in rest if self._sampled_files(name) != self._sampled_files(first) or not best[0]]:
            raise SettingError(
                "image", f"both '{first}' and '{rivals[0]}' of {self._sheet.source} name images; choose one"
            )
        return first

    def files(self, column: str, split: str = "") -> tuple[Path, list[str]]:
        """Return the folder of a column's images, and each row's path from it. Raises InputError for missing ones."""
        folder, names, errors = self._folder_of(column, split), [], []
        for row, cell in enumerate(self.cells(column)):
            if len(found := folder.find(cell)) == 1:
                names.append(found[0])
            elif found:
                errors.append(f"{self._sheet.place(row)}: '{cell}' may be {found[0]} or {found[1]} in {folder.path}")
            else:
                fault = f"there is no image {folder.path / cell}" if cell else f"the cell in '{column}' is empty"
                errors.append(f"{self._sheet.place(row)}: {fault}")
        if errors:
            advice = "mend or remove them" if names else "write paths from the table's folder, or set `image_root`"
            raise several_errors(f"{len(errors)} of the {len(self._sheet)} rows name no one image; {advice}", errors)
        return folder.path, names

    def cells(self, column: str) -> list[str]:
        """Return a column's cells as they are written."""
        return Cells(self._sheet, column, (), has_keys=False).written.fill_null("").to_list()

    def _sample(self, column: str) -> list[str]:
        cells = self._sheet.columns[column]
        if not (cells.dtype in (pl.String, pl.Categorical, pl.Enum) or cells.dtype.is_integer()):
            return []
        spaced = cells.gather_every(len(cells) // _CELLS_SAMPLED + 1).drop_nulls().cast(pl.String)
        return list(filter(None, spaced.str.strip_chars()))

    def _sampled_files(self, column: str) -> list[list[Path]]:
        sample = self._sample(column)
        folder = self._folders(sample)[0]
        return [[folder.path / name for name in folder.find(cell)] for cell in sample]

    def _folder_of(self, column: str, split: str) -> _Folder:
        """Return the folder of a column's images. If several hold those names, the table's own name tells."""
        folders = self._folders(self._sample(column))
        named = [name for name in SPLITS if self._table and names_split(self._table.name, name)] or [split]
        if len(folders) > 1 and named[0]:
            below = {os.path.relpath(folder.path, self._home): folder for folder in folders}
            folders = [folder for path, folder in below.items() if names_split(path, named[0])] or folders
        if len(folders) > 1:
            places = f"both {folders[0].path} and {folders[1].path}"
            raise SettingError("image_root", f"{places} hold images with the names in {self._sheet.source}; choose one")
        return folders[0]

    def _folders(self, sample: Sequence[str]) -> list[_Folder]:
        """Return the folders that may be meant: those that hold at least half as many of the images as any does."""
        for folder in self._first:
            if self._has_root or 2 * folder.count_found(sample) >= len(sample):
                return [folder]
        counts = {folder: folder.count_found(sample) for folder in (*self._first, *self._nearby)}
        most = max(counts.values())
        return [folder for folder, count in counts.items() if count and 2 * count >= most] or self._first[:1]

    @cached_property
    def _nearby(self) -> list[_Folder]:
        children = _subfolders(self._home)
        paths = itertools.chain(children, itertools.chain.from_iterable(map(_subfolders, children)))
        folders = {path.resolve(): _Folder(path) for path in itertools.islice(paths, _MOST_FOLDERS)}
        if self._hint and (hinted := self._home / self._hint).is_dir():
            folders[hinted.resolve()] = _Folder(hinted.resolve(), True)
        return [
            folder for path, folder in folders.items() if all(path != first.path.resolve() for first in self._first)
        ]


def is_table(path: Path) -> bool:
    """Tell by its name whether a file is a table."""
    return path.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES) and path.is_file()


def listed_images(source: Path | pl.DataFrame, column: str | None, root: str | None) -> list[tuple[str, Path]]:
    """Return the cell and the file of each row to predict from. `column` and `root` are those of training."""
    table = source if isinstance(source, Path) else None
    if isinstance(source, Path):
        expected = [column, *USUAL_COLUMNS] if column else USUAL_COLUMNS
        sheet = parse_sheet(source, read_bytes(source), expected, advice="save it as UTF-8")
    else:
        sheet = sheet_of(source, "the frame")
    finder, named = ImageFinder(sheet, table, hint=Path(root) if root else None), None
    with suppress(SettingError):
        named = sheet.find(column, "image") if column else None
    try:
        if not (named := named or finder.column()):
            raise InputError(f"the model takes images, and no column of {sheet.source} names any that can be found")
        folder, names = finder.files(named)
    except SettingError as error:  # there is no section here in which to set a key
        raise InputError(f"{error.reason}, by giving only one column of whole paths") from error
    return [(cell, folder / name) for cell, name in zip(finder.cells(named), names, strict=True)]


def _by_name(paths: Iterable[str]) -> dict[str, list[str]]:
    """Index the paths of files by their names, with the suffix and without."""
    index = defaultdict(list)
    for path in paths:
        name = folded_name(posixpath.basename(path))
        index[name].append(path)
        index[name.rpartition(".")[0]].append(path)
    return index


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES) and "://" not in cell


def _subfolders(folder: Path) -> list[Path]:
    try:
        return [Path(entry.path) for entry in entries_of(folder) if entry.is_dir()]
    except InputError:  # a folder that may not be read holds none of the user's images
        return []
