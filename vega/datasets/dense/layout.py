"""Finding images and the files that go with them, in any of the usual arrangements of folders. Needs no torch.

A folder's name gives it a role, such as `masks`, or a split, such as `train`, in either order and at any depth. Two
files belong together if their paths agree in all else.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from vega.config.reader import decode
from vega.datasets.base import SPLITS, names_split
from vega.datasets.images.listing import files_in, folded_name, several_errors
from vega.errors import InputError

Key = tuple[str, ...]
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "leftimg"})
UNUSED = "unused"  # in place of a split
_MOST_TEXT_BYTES = 2**26


@dataclass(frozen=True)
class File:
    """A file below a dataset's folder."""

    root: Path
    name: str  # relative to the root

    @property
    def path(self) -> Path:
        """Where the file is."""
        return self.root / self.name

    @property
    def folders(self) -> list[str]:
        """The folders between the root and the file."""
        return self.name.split("/")[:-1]

    @property
    def stem(self) -> str:
        """The file's name without its suffix, in one letter case."""
        return folded_name(self.name.rpartition("/")[2].rpartition(".")[0])

    @property
    def split(self) -> str | None:
        """The split that one of its folders names."""
        return next(filter(None, map(split_named, self.folders)), None)

    def lies_in(self, words: Collection[str]) -> bool:
        """Tell whether the name of one of its folders has one of these words."""
        return any(has_word(folder, words) for folder in self.folders)

    def key(self, roles: Collection[str], ending: re.Pattern[str] | None = None) -> Key:
        """Return what it shares with its partner: the path without the folders of `roles`, and without an `ending`."""
        others = (name for name in self.folders if not has_word(name, roles) and not split_named(name))
        return self.split or "", *map(folded_name, others), ending.sub("", self.stem) if ending else self.stem


def has_word(name: str, words: Collection[str]) -> bool:
    """Tell whether a name has one of these words, as `train_masks` has `masks`."""
    return not _words(name).isdisjoint(words)


@lru_cache(maxsize=4096)  # each folder is asked about once for each of its files
def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", name.lower()))


@lru_cache(maxsize=4096)
def split_named(name: str) -> str | None:
    """Return the split for which a folder's or file's name has a word."""
    return next((split for split in SPLITS if names_split(name, split)), None)


def files_below(root: Path, suffixes: tuple[str, ...]) -> list[File]:
    """Return the files with these suffixes in a folder and its subfolders, in the order of their names."""
    if not root.is_dir():
        raise InputError(f"{root} is a file; give a folder of images, unpacked")
    return [File(root, path[len(str(root)) + 1 :]) for path in files_in(str(root), suffixes)]


def by_split(files: Sequence[File], lists: Mapping[str, Collection[str]] | None = None) -> dict[str, list[File]]:
    """Divide files by their folders, or by `lists` of stems. Those of no split are for training, unless others are."""
    found = defaultdict(list)
    for file in files:
        listed = (split for split in reversed(SPLITS) if lists and file.stem in lists.get(split, ()))
        found[next(listed, UNUSED) if lists else file.split or UNUSED].append(file)
    if "train" not in found and UNUSED in found:
        found["train"] = found.pop(UNUSED)
    return dict(found) if "train" in found else {"train": list(files)}


def unused_warnings(splits: Mapping[str, Sequence[File]], split: str) -> list[str]:
    """Return a warning, for the training split, if `by_split` has left images out."""
    if split != "train" or not (unused := splits.get(UNUSED)):
        return []
    return [f"{len(unused):,} image(s), such as {unused[0].name}, belong to no split and are not used"]


def listed_stems(root: Path, task: str) -> dict[str, set[str]]:
    """Return the stems that Pascal VOC's `ImageSets/<task>` lists for each split, in `root` or a little below it."""
    lists = defaultdict[str, set[str]](set)
    for folder in (path for depth in range(3) for path in root.glob("*/" * depth + f"ImageSets/{task}")):
        for path in folder.glob("*.txt"):  # those with an underscore are the lists of single classes
            name = "train" if path.stem.lower() == "trainval" else path.stem
            if name.isalpha() and (split := split_named(name)):
                lists[split] |= {folded_name(line) for line in text_of(path).splitlines() if line.strip()}
    return dict(lists)


def keyed(files: Iterable[File], roles: Collection[str], ending: re.Pattern[str] | None = None) -> dict[Key, File]:
    """Return files by their keys. Raises InputError if two would have the same partner."""
    found: dict[Key, File] = {}
    for file in files:
        if (other := found.setdefault(file.key(roles, ending), file)) is not file:
            raise InputError(f"{other.path} and {file.path} have the same name, so their partners cannot be told apart")
    return found


def paired(images: Mapping[Key, File], partners: Mapping[Key, File], partner: str) -> list[tuple[File, File]]:
    """Return each image with its partner. Raises InputError, naming the images that have none."""
    if lone := [image.path for key, image in images.items() if key not in partners]:
        raise several_errors(f"{len(lone)} of the {len(images)} images have no {partner} of the same name", lone)
    return [(image, partners[key]) for key, image in images.items()]


def bytes_of(path: Path, most: int = _MOST_TEXT_BYTES) -> bytes:
    """Return the content of a file of labels."""
    try:
        if path.stat().st_size > most:
            raise InputError(f"{path} is over {most // 2**20:,} MiB, which is too large for such a file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def text_of(path: Path) -> str:
    """Return the text of a file of labels or names."""
    return decode(bytes_of(path), str(path))
