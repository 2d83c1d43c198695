"""Finding and reading the boxes of objects, in the forms of Pascal VOC, COCO and YOLO. Needs no torch."""

import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from vega.config.attributes import read_mapping
from vega.datasets.base import SPLITS
from vega.datasets.dense import layout
from vega.datasets.dense.layout import IMAGE_WORDS, File
from vega.datasets.images.listing import SUFFIXES, entries_of, folded_name
from vega.errors import InputError

_ROLES = IMAGE_WORDS | {"annotation", "annotations", "label", "labels", "xml", "xmls", "ann", "anns"}
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
_NOT_BOXES = {"segmentationclass", "segmentationobject", "imagesets"}
_NOT_INSTANCES = {"captions", "keypoints", "info", "panoptic", "stuff"}
_MOST_JSON_BYTES = 2**30
_PEEKED_BYTES = 2**19


class Box(NamedTuple):
    """One object, with its left, top, right and bottom."""

    name: str
    corners: tuple[float, ...]
    is_unsure: bool
    place: str  # the file and the place in it, for messages


@dataclass(frozen=True)
class Labeled:
    """An image and its objects."""

    image: File
    boxes: Sequence[Box] = ()
    size: tuple[float, float] | None = None  # the width and height that the labels state
    source: Path | None = None  # the file of labels, if the image has one
    are_fractions: bool = False  # the corners count in sides of the image, and not in pixels


@dataclass
class Labels(ABC):
    """A folder's labeled images, by split. Making one reads no file of labels."""

    root: Path
    images: list[File]
    files: list[File]  # of labels
    warnings: list[str] = field(default_factory=list, init=False)  # after `read`
    names: list[str] = field(default_factory=list, init=False)  # after `read`: the classes, if the form lists them

    @property
    def may_be_classes(self) -> bool:
        """Whether the images lie in several folders of their own names, as class folders with captions do."""
        is_store = any(image.lies_in(IMAGE_WORDS) for image in self.images)
        return not is_store and len({image.key(_ROLES)[1:-1] for image in self.images}) > 1

    @abstractmethod
    def splits(self) -> list[str]:
        """Return the splits that have labels."""

    @abstractmethod
    def read(self, split: str) -> list[Labeled]:
        """Return a split's images. A folder without that split is taken to be it."""


def find_labels(root: Path) -> Labels | None:
    """Return the labels below a folder, in whichever form they have, or None if there are none."""
    files = layout.files_below(root, (*SUFFIXES, ".xml", ".json", ".txt"))
    files = [file for file in files if not file.lies_in(_NOT_BOXES)]
    by_suffix = {end: [file for file in files if file.name.lower().endswith(end)] for end in (".xml", ".json", ".txt")}
    if not (any(by_suffix.values()) and (images := [file for file in files if file.name.lower().endswith(SUFFIXES)])):
        return None
    keys = {image.key(_ROLES) for image in images}
    if own := [file for file in by_suffix[".xml"] if file.key(_ROLES) in keys]:
        return _Voc(root, images, own)
    candidates = [file for file in by_suffix[".json"] if file.key(_ROLES) not in keys]
    if own := [file for file in candidates if not layout.has_word(file.stem, _NOT_INSTANCES) and _is_coco(file.path)]:
        return _Coco(root, images, own)
    own = [file for file in by_suffix[".txt"] if file.key(_ROLES) in keys]
    return _Yolo(root, images, own) if _are_yolos(own) else None


def _is_coco(path: Path) -> bool:
    """Tell by its two ends whether a JSON file has COCO's boxes, since reading it whole may take long."""
    try:
        with path.open("rb") as file:
            start = file.read(_PEEKED_BYTES)
            file.seek(max(0, path.stat().st_size - _PEEKED_BYTES))
            ends = (start + file.read()).replace(b"\0", b"")  # as UTF-16 has between the letters
    except OSError:
        return False
    return b'"bbox"' in ends and b'"category_id"' in ends


def _are_yolos(files: Sequence[File]) -> bool:
    """Tell labels from captions, by whether any of the first few files has a line of five numbers."""
    texts = (file.path.read_bytes()[:1000].replace(b"\0", b"") for file in files[:100] if os.access(file.path, os.R_OK))
    return any(re.search(rb"\d([ \t,;]+[-+]?[\d.,]+([eE][-+]?\d+)?){4}", text) for text in texts)


class _FileEach(Labels):
    """A form with a file of labels for each image. An image without one has no object."""

    def splits(self) -> list[str]:
        return list(self._by_split())

    def read(self, split: str) -> list[Labeled]:
        by_split, files = self._by_split(), layout.keyed(self.files, _ROLES)
        self.warnings = layout.unused_warnings(by_split, split)
        images = layout.keyed(by_split.get(split) or by_split["train"], _ROLES)
        if 2 * len(images.keys() & files.keys()) < len(images):  # too many to be meant as empty
            layout.paired(images, files, "file of labels")
        return [self._read(image, files[key].path) if key in files else Labeled(image) for key, image in images.items()]

    def _by_split(self) -> dict[str, list[File]]:
        images = [image for image in self.images if image.lies_in(IMAGE_WORDS)] or self.images
        splits = layout.by_split(images, layout.listed_stems(self.root, "Main"))
        keys = {file.key(_ROLES) for file in self.files}
        return {name: own for name, own in splits.items() if name == "train" or any(f.key(_ROLES) in keys for f in own)}

    @abstractmethod
    def _read(self, image: File, path: Path) -> Labeled: ...


class _Voc(_FileEach):
    """An XML file for each image."""

    def _read(self, image: File, path: Path) -> Labeled:
        try:
            tree = ElementTree.fromstring(layout.text_of(path).lstrip())
        except ElementTree.ParseError as error:
            raise InputError(f"{path} is not whole XML: {error}") from error
        boxes = []
        for number, entry in enumerate(tree.findall("object"), start=1):
            place = f"{path}, object {number}"
            if not (name := (entry.findtext("name") or "").strip()):
                raise InputError(f"{place}: it has no name")
            corners = [entry.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
            is_unsure = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            boxes.append(Box(name, _numbers(corners, place), is_unsure, place))
        width, height = _numbers([tree.findtext(f"size/{key}") or 0 for key in ("width", "height")], f"{path}, size")
        return Labeled(image, boxes, (width, height), path)


class _Yolo(_FileEach):
    """A text file for each image, with a line for each object: its class's number, its middle and its size."""

    def read(self, split: str) -> list[Labeled]:
        self._names_file, self._by_number = self._class_names()
        self.names = [self._by_number[number] for number in sorted(self._by_number)]
        self._has_poses = bool(self._names_file and "kpt_shape" in layout.text_of(self._names_file))
        return super().read(split)

    def _class_names(self) -> tuple[Path | None, dict[int, str]]:
        above = [self.root.parent] if layout.split_named(self.root.name) else []
        for folder in (self.root, self.files[0].path.parent, self.files[0].path.parent.parent, *above):
            for entry in entries_of(folder) if folder.is_relative_to((above or [self.root])[0]) else ():
                path, name = Path(entry.path), entry.name.lower()
                if name in _NAME_FILES:
                    return path, dict(enumerate(filter(None, map(str.strip, layout.text_of(path).splitlines()))))
                if name.endswith((".yaml", ".yml")) and re.search(r"^names\s*:", layout.text_of(path), re.MULTILINE):
                    return path, _numbered(read_mapping(path)["names"], path)
        return None, {}

    def _read(self, image: File, path: Path) -> Labeled:
        boxes = []
        for number, line in enumerate(layout.text_of(path).splitlines(), start=1):
            place, cells = (
                f"{path}, line {number}",
                re.split(r"[\s;]+" if "." not in line else r"[\s,;]+", line.strip()),
            )
            if cells == [""]:
                continue
            label, *values = _numbers(cells, place)
            if len(values) == 4 or (self._has_poses and len(values) > 4):
                x, y, width, height = values[:4]
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            elif len(values) >= 6 and len(values) % 2 == 0:  # an outline
                values = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
            else:
                raise InputError(f"{place}: it needs a class, and the box's middle and size as fractions of the image")
            if label % 1 or label < 0 or (self._names_file and int(label) not in self._by_number):
                raise InputError(f"{place}: the class {cells[0]} has no name in {self._names_file or 'any file'}")
            boxes.append(Box(self._by_number.get(int(label), str(int(label))), tuple(values), False, place))
        return Labeled(image, boxes, source=path, are_fractions=True)


def _numbered(names: object, path: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (isinstance(names, dict) and all(str(number).isdecimal() for number in names)):
        raise InputError(f"{path}: `names` must list the classes, or give a name for each number")
    return {int(number): str(name) for number, name in names.items()}


class _Coco(Labels):
    """One JSON file for each split, which lists its images."""

    def splits(self) -> list[str]:
        return list(self._by_split())

    def _by_split(self) -> dict[str, list[File]]:
        named = {file: layout.split_named(file.stem) or file.split for file in self.files}
        found = {split: [file for file in self.files if named[file] == split] for split in SPLITS}
        return {split: own for split, own in found.items() if own} if found["train"] else {"train": self.files}

    def read(self, split: str) -> list[Labeled]:
        by_split = self._by_split()
        file, *others = by_split.get(split) or by_split["train"]
        if others:
            raise InputError(
                f"both {file.path} and {others[0].path} may hold the labels of the {split} split; keep one"
            )
        try:
            return self._labeled(json.loads(layout.bytes_of(file.path, _MOST_JSON_BYTES)), file, split)
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{file.path}: the key {error} is missing somewhere, which COCO's form needs") from error
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{file.path} is not JSON in COCO's form: {error}") from error

    def _labeled(self, content: Any, file: File, split: str) -> list[Labeled]:
        named = [entry for entry in content["categories"] if entry["name"] is not None]
        names = {str(entry["id"]): str(entry["name"]).strip() for entry in named}
        boxes: dict[str, list[Box]] = {str(entry["id"]): [] for entry in content["images"]}
        for number, entry in enumerate(content["annotations"], start=1):
            place = f"{file.path}, annotation {entry.get('id', number)}"
            if not (name := names.get(str(entry["category_id"]))):
                raise InputError(f"{place}: the class {entry['category_id']} has no name in `categories`")
            if str(entry["image_id"]) not in boxes or len(entry["bbox"]) != 4:
                raise InputError(f"{place}: it needs the id of one of the `images`, and four numbers as its `bbox`")
            left, top, width, height = _numbers(entry["bbox"], place)
            box = Box(name, (left, top, left + width, top + height), entry.get("iscrowd") in (1, "1"), place)
            boxes[str(entry["image_id"])].append(box)
        self.names = list(names.values())
        by_name = defaultdict(list)
        for image in self.images:
            by_name[folded_name(image.name.rpartition("/")[2])].append(image)
        found = []
        for entry in content["images"]:
            written = folded_name(entry["file_name"]).replace("\\", "/").removeprefix("./")
            image = _the_image(by_name[written.rpartition("/")[2]], written, file, split)
            width, height = _numbers([entry.get("width") or 0, entry.get("height") or 0], f"{file.path}, {written}")
            found.append(Labeled(image, boxes[str(entry["id"])], (width, height), file.path))
        return found


def _the_image(alike: list[File], written: str, labels: File, split: str) -> File:
    """Return the image that a COCO file means, among those with its name."""
    alike = [image for image in alike if f"/{folded_name(image.name)}".endswith(f"/{written}")] or alike
    alike = [image for image in alike if image.split == split] or alike
    if len(alike) != 1:
        cause = f"both {alike[0].path} and {alike[1].path} have that name" if alike else f"{labels.root} lacks it"
        raise InputError(f"{labels.path} lists the image {written}, but {cause}")
    return alike[0]


def _numbers(cells: Sequence[object], place: str) -> tuple[float, ...]:
    try:
        numbers = tuple(float(str(cell).replace(",", ".")) for cell in cells)
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{place}: expected numbers, but found {' '.join(str(cell) for cell in cells)[:80]!r}")
    return numbers
