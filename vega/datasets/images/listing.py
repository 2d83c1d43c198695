"""Finding splits, classes and images in a folder, among whatever else it holds."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vega.config.findings import suggestion
from vega.datasets.base import SPLITS
from vega.datasets.holdout import names_split
from vega.datasets.preparation import FIRST, data_preparation
from vega.errors import InputError

# The last two cannot be decoded, but are better named as that than left out in silence.
_FORMATS = "jpg jpeg jpe jfif png bmp gif tif tiff webp avif jp2 ppm pgm pbm pnm heic heif"
SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
_CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
_DEEPEST = 20
_UNLABELLED = re.compile(r"(?<![a-z])(pred|predict|predictions?|inference|unlabell?ed)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    folder: Path
    classes: list[str]
    names: list[str]  # relative to the folder
    labels: list[int]


def split_folder(root: Path, split: str) -> Path | None:
    """Only a folder of folders counts, so a class may be called `train`, and an unlabelled `test` is left out."""
    named = (entry for entry in _entries(root) if entry.is_dir() and names_split(entry.name, split))
    found = [entry for entry in named if any(inner.is_dir() for inner in _entries(entry.path))]
    if len(found) > 1:
        raise InputError(f"{root} has both '{found[0].name}' and '{found[1].name}'; keep one as the {split} split")
    if found and data_preparation() != FIRST:
        _refuse_if_it_may_be_a_class(root, found[0], split)
    return Path(found[0].path) if found else None


def _refuse_if_it_may_be_a_class(root: Path, folder: os.DirEntry[str], split: str) -> None:
    """A class such as `train` or `test_tube` may have subfolders too. Taking it for a split would drop the others."""
    siblings = [entry for entry in _entries(root) if entry.is_dir() and entry.name != folder.name]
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
    return {folded(entry.name) for entry in _entries(folder.path) if entry.is_dir()}


def flat_folder(root: Path, split: str) -> Path | None:
    """Return a split's folder whose images lie loose, or all in one folder `images`, as Tiny ImageNet's do."""
    for entry in _entries(root):
        is_flat = entry.is_dir() and names_split(entry.name, split) and _subfolders(entry) <= {"images"}
        if is_flat and next(images_in(entry.path), None):
            return Path(entry.path)
    return None


def class_finder(classes: Sequence[str]) -> Callable[[str], int | None]:
    """Return what gives the number of a class's name. If no name is equal, one in another letter case counts."""
    numbers = {folded(name): n for n, name in enumerate(classes)} | {name: n for n, name in enumerate(classes)}
    return lambda name: numbers.get(name, numbers.get(folded(name)))


def list_images(folder: Path, classes: Sequence[str] | None = None) -> Listing:
    """Each folder in it is a class, and may have folders of its own. `classes` are those that the model knows."""
    by_class = {entry.name: list(images_in(entry.path)) for entry in _entries(folder) if entry.is_dir()}
    by_class = {name: files for name, files in by_class.items() if files}
    if not by_class or (classes is None and len(by_class) < 2):
        loose = any(entry.name.lower().endswith(SUFFIXES) for entry in _entries(folder))
        held = f"only the class folder '{next(iter(by_class))}'" if by_class else "no class folders with images"
        advice = "; its images lie loose, so their classes are not known" if loose and not by_class else ""
        raise InputError(
            f"{folder} has {held}{advice}. Expected a folder for each class, as in {folder / 'cats/1.jpg'}"
        )
    known = list(classes or by_class)
    find_class = class_finder(known)
    names, labels = list[str](), list[int]()
    for name, files in by_class.items():
        if (number := find_class(name)) is None:
            raise InputError(f"{folder / name} is a class that the model was not trained on{suggestion(name, known)}")
        names += [file[len(str(folder)) + 1 :] for file in files]
        labels += [number] * len(files)
    return Listing(folder, known, names, labels)


def images_in(folder: str, depth: int = 0) -> Iterator[str]:
    if depth > _DEEPEST:
        raise InputError(f"{folder} is more than {_DEEPEST} folders deep; does a link lead in a circle?")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from images_in(entry.path, depth + 1)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(kept, key=lambda entry: entry.name)


def folded(name: str) -> str:
    """Return one spelling for names that differ only in letter case, spaces around them or the form of accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()
