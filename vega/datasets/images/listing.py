"""Finding the splits, classes and images in a folder: from class folders, or from a label file as ImageNet has."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.config.diagnostics import suggestion
from vega.datasets.base import FIRST, SPLITS, data_preparation, names_split
from vega.errors import InputError, SettingError

_Rows = list[tuple[int, list[str]]]  # the number and the cells of each line of a label file that has any
# The last two cannot be decoded, but are listed so that such files raise an error and are not silently skipped.
_FORMATS = "jpg jpeg jpe jfif png bmp gif tif tiff webp avif jp2 ppm pgm pbm pnm heic heif"
SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
_DEEPEST = 20
MOST_FILES_NAMED = 5  # in an error
_UNLABELLED = re.compile(r"(?<![a-z])(pred|predict|predictions?|inference|unlabell?ed)(?![a-z])", re.IGNORECASE)
_LABEL_FILE_SUFFIXES = (".txt", ".csv", ".tsv")
_LABEL_FILE_BYTES = 2**26
_FORMS = "a line for each image, as in `ILSVRC2012_val_00000001.JPEG n01751748`"


@dataclass(frozen=True)
class Listing:
    """The image files of one split, each with its target."""

    folder: Path
    classes: list[str]  # or the labels, if an image may have several; none for a regression
    names: list[str]  # relative to the folder
    labels: list[int]  # the number of each image's class, if it has one class
    values: NDArray[Any] | None = None  # or else its quantity, or a row that is true for each of its labels
    groups: list[str] | None = None
    column: str | None = None  # that names the images, if a table does
    named_root: str | None = None  # the way from that table's folder to `folder`, if the user named that

    @property
    def targets(self) -> NDArray[Any]:
        """The `labels` or the `values`, whichever the images have."""
        return np.array(self.labels, np.int64) if self.values is None else self.values


def several_errors(heading: str, errors: Sequence[object]) -> InputError:
    """Return one error that lists the first few of several, a line for each."""
    named = "".join(f"\n  {error}" for error in errors[:MOST_FILES_NAMED])
    return InputError(f"{heading}:{named}" + ("\n  and more" if len(errors) > MOST_FILES_NAMED else ""))


def refuse_lone_images(listing: Listing) -> None:
    """Raise InputError if a class has one image, or one group, since it could not be both learned and scored."""
    members = defaultdict[int, list[int]](list)
    for row, label in enumerate(listing.labels):
        members[label].append(row)
    lone = []
    for label, rows in sorted(members.items()):
        name = listing.classes[label]
        if len(rows) == 1:
            lone.append(f"the class '{name}' has only one image, {listing.folder / listing.names[rows[0]]}")
        elif listing.groups and len({listing.groups[row] for row in rows}) == 1:
            lone.append(f"all images of the class '{name}' are in the group '{listing.groups[rows[0]]}'")
    if lone:
        raise several_errors(
            "a class needs images to learn from and others to be scored on; add some or remove it", lone
        )


def with_groups(listing: Listing, pattern: str, *, is_cut: bool) -> Listing:
    """Give each image the group that a regular expression finds in its name: what it captures, or else all it matches.

    Only a split that `is_cut` needs groups. In another they serve a warning, so there the names need not match.
    """
    try:
        matches = list(map(re.compile(pattern).search, listing.names))
    except re.error as error:
        raise SettingError("group", f"is not a regular expression: {error}") from error
    groups = ["/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in matches]
    if not is_cut:
        return replace(listing, groups=groups)
    if unmatched := [name for name, group in zip(listing.names, groups, strict=True) if not group]:
        paths = f"{len(unmatched)} of the {len(groups)} paths below {listing.folder}"
        raise SettingError("group", f"finds nothing in {paths}, such as '{unmatched[0]}'")
    return replace(listing, groups=enough_groups(groups))


def enough_groups(groups: list[str]) -> list[str]:
    """Return the images' groups, or raise SettingError if they are too few to be cut."""
    if len(distinct := sorted(set(groups))) < len(SPLITS):
        raise SettingError("group", f"gives only {' and '.join(map(repr, distinct))}, too few for three splits")
    return groups


def split_folder(root: Path, split: str) -> Path | None:
    """Return a split's folder, or None. It needs subfolders, so a class named `train` or a flat `test` is no split."""
    named = (entry for entry in entries_of(root) if entry.is_dir() and names_split(entry.name, split))
    found = [entry for entry in named if any(inner.is_dir() for inner in entries_of(entry.path))]
    if len(found) > 1:
        raise InputError(f"{root} has both '{found[0].name}' and '{found[1].name}'; keep one as the {split} split")
    if found and data_preparation() != FIRST:
        _refuse_if_it_may_be_a_class(root, found[0], split)
    return Path(found[0].path) if found else None


def _refuse_if_it_may_be_a_class(root: Path, folder: os.DirEntry[str], split: str) -> None:
    """Refuse a folder such as `test_tube` that may be a class, since taking it for a split would hide other classes."""
    siblings = [entry for entry in entries_of(root) if entry.is_dir() and entry.name != folder.name]
    splits = [entry for entry in siblings if any(names_split(entry.name, name) for name in SPLITS)]
    others = [entry for entry in siblings if entry not in splits and not _UNLABELLED.search(entry.name)]
    others = [entry for entry in others if next(images_in(entry.path), None)]
    classes = _subfolders(folder)
    if any(classes & _subfolders(entry) for entry in splits):
        # Splits with the same classes settle it, unless a folder that is no split is divided in the same way.
        others = [entry for entry in others if classes & _subfolders(entry)]
    if others:
        raise InputError(
            f"{folder.path} may be the {split} split or a class, since '{others[0].name}' beside it holds images too. "
            f"If it is the split, make it that split's `data_path`; if it is a class, rename it, as in '{folder.name}s'"
        )


def _subfolders(folder: os.DirEntry[str]) -> set[str]:
    return {folded_name(entry.name) for entry in entries_of(folder.path) if entry.is_dir()}


def flat_folder(root: Path, split: str) -> Path | None:
    """Return a split's folder that has no class folders: it holds the images itself, or in one subfolder `images`."""
    for entry in entries_of(root):
        is_flat = entry.is_dir() and names_split(entry.name, split) and _subfolders(entry) <= {"images"}
        if is_flat and next(images_in(entry.path), None):
            return Path(entry.path)
    return None


def class_finder(classes: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function from a class's name to its index. Without an exact match, letter case is ignored."""
    numbers = {folded_name(name): n for n, name in enumerate(classes)} | {name: n for n, name in enumerate(classes)}
    return lambda name: numbers.get(name, numbers.get(folded_name(name)))


def list_images(folder: Path, classes: Sequence[str] | None = None) -> Listing:
    """List a folder in which each subfolder is a class. `classes` are a trained model's, if there is one."""
    by_class = {entry.name: list(images_in(entry.path)) for entry in entries_of(folder) if entry.is_dir()}
    by_class = {name: files for name, files in by_class.items() if files}
    if not by_class or (classes is None and len(by_class) < 2):
        loose = any(entry.name.lower().endswith(SUFFIXES) for entry in entries_of(folder))
        held = f"only the class folder '{next(iter(by_class))}'" if by_class else "no class folders with images"
        advice = "; its images lie loose, so their classes are not known" if loose and not by_class else ""
        example = folder / "cats/1.jpg"
        raise InputError(f"{folder} has {held}{advice}. Expected a folder for each class, as in {example}")
    known = list(classes or by_class)
    find_class = class_finder(known)
    names, labels = list[str](), list[int]()
    for name, files in by_class.items():
        if (number := find_class(name)) is None:
            raise InputError(f"{folder / name} is a class that the model was not trained on{suggestion(name, known)}")
        names += [file[len(str(folder)) + 1 :] for file in files]
        labels += [number] * len(files)
    return Listing(folder, known, names, labels)


def images_in(folder: str) -> Iterator[str]:
    """Yield the paths of the images in a folder and its subfolders, in the order of their names."""
    return files_in(folder, SUFFIXES)


def files_in(folder: str, suffixes: tuple[str, ...], depth: int = 0) -> Iterator[str]:
    """Yield the paths with these suffixes in a folder and its subfolders, without hidden files and system clutter."""
    if depth > _DEEPEST:
        raise InputError(f"{folder} is more than {_DEEPEST} folders deep; does a link lead in a circle?")
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from files_in(entry.path, suffixes, depth + 1)
        elif entry.name.lower().endswith(suffixes):
            yield entry.path


def refuse_images(source: object) -> None:
    """Raise InputError if the input to a model of tabular data is a folder or an image file."""
    if isinstance(source, Path) and (source.is_dir() or source.suffix.lower() in SUFFIXES):
        raise InputError(f"{source} is {'a folder' if source.is_dir() else 'an image'}, and the model takes rows")


def entries_of(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return what a folder holds, by name, without hidden files and system clutter."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(kept, key=lambda entry: entry.name)


def folded_name(name: str) -> str:
    """Return one spelling for names that differ only in letter case, spaces around them or the form of accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def find_label_file(folder: Path) -> Path:
    """Find the label file of a validation folder: a text file with `val` in its name, in the folder or its parent."""
    nearby = sorted(path for path in (*folder.iterdir(), *folder.parent.iterdir()) if not path.name.startswith("."))
    found = [path for path in nearby if path.suffix.lower() in _LABEL_FILE_SUFFIXES and names_split(path.stem, "val")]
    if not found:
        advice = f"sort them into class folders, or name a file with {_FORMS}"
        raise SettingError("label_file", f"the images in {folder} lie loose, so their classes are not known; {advice}")
    if len(found) > 1:
        raise SettingError("label_file", f"both {found[0]} and {found[1]} may list the classes of {folder}; name one")
    return found[0]


def list_labelled_images(folder: Path, label_file: Path, classes: Sequence[str]) -> Listing:
    """List a folder's images, each with the class that `label_file` gives it, which must be one of `classes`."""
    names = [str(Path(path).relative_to(folder)) for path in images_in(str(folder))]
    rows = _rows(label_file)
    if rows and all(len(cells) == 1 for _, cells in rows):
        written = _in_order(rows, names, label_file, classes)
    else:
        written = _by_name(rows, names, label_file)
    find_class = class_finder(classes)
    # Where the classes are named by numbers, a number cannot also stand for a place in their list.
    places = {} if any(name.isdecimal() for name in classes) else {str(n): n for n in range(len(classes))}
    labels = []
    for line, label in written:
        first_word = label.partition(" ")[0]  # Kaggle's file goes on with boxes
        meanings = (find_class(label), find_class(first_word), places.get(label.removesuffix(".0")))
        if (number := next((number for number in meanings if number is not None), None)) is None:
            hint = f"; numbers count from 0 to {len(classes) - 1}" if label.isdecimal() and places else ""
            problem = f"'{label[:80]}' is no class of the training data{hint or suggestion(first_word, classes)}"
            raise InputError(f"{label_file}, line {line}: {problem}")
        labels.append(number)
    return Listing(folder, list(classes), names, labels)


def _rows(path: Path) -> _Rows:
    try:
        if path.stat().st_size > _LABEL_FILE_BYTES:
            raise InputError(f"{path} is over {_LABEL_FILE_BYTES // 2**20} MiB, which is too large for a label file")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingError("label_file", f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as that") from error
    rows = []
    for number, line in enumerate(text.splitlines(), start=1):
        parts = re.split("[\t,;|]", line)
        if len(parts) == 1:
            parts = line.split(None, 1)
        if cells := list(filter(None, (part.strip().strip('"').strip() for part in parts))):
            rows.append((number, cells))
    return rows


def _by_name(rows: _Rows, names: list[str], path: Path) -> list[tuple[int, str]]:
    """Return each image's line number and class, from a label file that has both names and classes, in either order."""
    keys = [folded_name(Path(name).stem) for name in names]
    if len(wanted := set(keys)) < len(keys):
        raise InputError(f"{path} names images without their folders and suffixes, so no two may share such a name")
    written: dict[str, tuple[int, str]] = {}
    for line, cells in rows:
        listed = [PurePosixPath(folded_name(cell).replace("\\", "/")) for cell in cells]
        named = [cell.name if cell.name in wanted else cell.stem for cell in listed]
        # Where images are named by numbers, an index or a class may look like one, so a name with a suffix goes first.
        places = [n for n, key in enumerate(named) if key in wanted]
        places.sort(key=lambda n: not listed[n].suffix[1:].isalpha())
        if places and len(cells) > 1:
            label = cells[places[0] + 1 if places[0] + 1 < len(cells) else places[0] - 1]
            earlier, before = written.setdefault(named[places[0]], (line, label))
            if label != before:
                raise InputError(f"{path}, line {line}: {cells[places[0]]} has another class than in line {earlier}")
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in written]:
        raise InputError(f"{path} gives no class for {len(missing)} image(s), such as {missing[0]}; it needs {_FORMS}")
    return [written[key] for key in keys]


def _in_order(rows: _Rows, names: list[str], path: Path, classes: Sequence[str]) -> list[tuple[int, str]]:
    """Return each image's line number and class, from a label file of classes alone, in the order of the names."""
    if all(label.isdecimal() and label not in classes for _, (label,) in rows):
        # The development kit's ground truth is such a file, and its numbers are not in the order of the class folders.
        raise InputError(f"{path} holds only numbers, which do not say which class folder each means; give {_FORMS}")
    if len(rows) != len(names):
        raise InputError(f"{path} lists {len(rows)} classes for {len(names)} images; it needs {_FORMS}")
    if len({len(name) for name in names}) > 1:
        raise InputError(f"{path} lists classes alone, but the images' names have no one clear order; give {_FORMS}")
    return [(line, label) for line, (label,) in rows]
