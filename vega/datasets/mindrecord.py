"""MindRecord files, read through MindSpore for either back end."""

import io
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray

from vega.config.diagnostics import suggestion
from vega.datasets.base import names_split
from vega.datasets.chain import Transform
from vega.datasets.images.decoding import ImagePreprocessor, Levels, Sizing, deep_extremes, levels_for
from vega.datasets.images.files import EncodedImages, ImageRequest, fingerprints_of, sizing_for
from vega.datasets.sources import DIGESTED_ITEMS, ArraySource, FileDataset, RowSource, Source
from vega.datasets.tensors import digest_of
from vega.errors import InputError, SettingError
from vega.lazy import require_extra
from vega.storage import cache

_USUAL_INPUTS = ("image", "data")
_HELD_BYTES = 2**30  # of decoded items; more are read as they are needed


@dataclass(frozen=True, kw_only=True)
class MindRecord(FileDataset):
    """A MindRecord file with its shards, or a folder of them. `input` holds arrays or encoded images."""

    input: str | None = None
    label: str = "label"
    channels: Literal[1, 3] = 3  # of decoded images

    preprocessor_type = ImagePreprocessor

    def has_split(self, split: str) -> bool:
        return bool(self._files_of("train") and self._files_of(split))

    def variant(self, transforms: Sequence[Transform]) -> Sizing | None:
        return sizing_for(transforms)

    def open(self, request: ImageRequest) -> Source:
        files = self._files()
        if self.has_split(request.split):
            files = self._files_of(request.split)
        elif others := [name for name in ("val", "test") if self._files_of(name) and request.split == "train"]:
            raise SettingError("data_path", f"{self.path} has the split '{others[0]}', but no 'train'")
        records = _Records(self, [str(file) for file in files] if self.path.is_dir() else str(self.path), request)
        source: RowSource = records
        if records.first.nbytes * len(records) <= _HELD_BYTES:
            source = ArraySource(records.read(torch.arange(len(records))), records.targets, records.num_classes)
            source.preprocessor = records.preprocessor
        if records.holds_images:
            source.fingerprints = records.fingerprints_of_files(files)
        return source

    def _files(self) -> list[Path]:
        """Return the MindRecord files, which are recognized by the `.db` index file next to each."""
        indexes = sorted(self.path.rglob("*.db")) if self.path.is_dir() else [Path(f"{self.path}.db")]
        if not (files := [index.with_suffix("") for index in indexes if index.is_file()]):
            raise SettingError("data_path", f"{self.path} holds no MindRecord file with its .db index beside it")
        return files

    def _files_of(self, split: str) -> list[Path]:
        """Return the files whose folder or name has the split in it."""
        if not self.path.is_dir():
            return []
        return [file for file in self._files() if names_split(str(file.relative_to(self.path)), split)]


class _Encoded(io.BytesIO):
    """An image's bytes, which stand in for its path and name their record in messages."""

    def __init__(self, content: bytes, place: str) -> None:
        super().__init__(content)
        self._place = place

    def __str__(self) -> str:
        return self._place


class _Records(EncodedImages):
    """The records of one split. They may hold arrays instead of images, and then have no preprocessor."""

    def __init__(self, section: MindRecord, files: list[str] | str, request: ImageRequest) -> None:
        require_extra("mindspore", "MindRecord", "mindspore")
        from mindspore import dataset, mindrecord

        self._section, self._lock = section, threading.Lock()
        try:
            with closing(mindrecord.FileReader(files, 1)) as reader:
                schema, count = reader.schema(), reader.len()
        except Exception as error:  # a damaged file can raise anything
            cause = next((line for line in str(error).splitlines() if line.strip("- ")), type(error).__name__)
            raise SettingError("data_path", f"{section.path} cannot be read as MindRecord: {cause}") from error
        if not count:
            raise SettingError("data_path", f"{section.path} holds no records")
        self._column = _input_column(section, schema)
        self._items = dataset.MindDataset(files, [self._column], shuffle=False)
        labelled = dataset.MindDataset(files, [section.label], shuffle=False)
        targets = np.stack([labelled[row][0] for row in range(count)])
        targets = targets.reshape(-1) if targets.size == count else targets
        self.targets = torch.from_numpy(targets.astype(np.int64 if targets.dtype.kind == "i" else np.float32))
        if targets.dtype.kind == "i" and targets.ndim == 1:
            self.labels, self.num_classes = self.targets.numpy(), int(targets.max()) + 1
        classes = None
        if self.labels is not None:
            classes = list(map(str, range(self.num_classes or 0)))
            if request.trained and request.trained.classes:
                classes = request.trained.classes
                self._renumber(self.labels.tolist(), classes)
        self.holds_images = schema[self._column]["type"] == "bytes"
        if self.holds_images:
            self._set_preprocessor(request, section.channels, classes)
        self.first = self._item(0)

    def _renumber(self, labels: list[int], classes: Sequence[str]) -> None:
        """Map labels to a trained model's classes: by name if all the names are numbers, and else as indices."""
        are_numbers = all(name.isdecimal() for name in classes)
        places = {int(name) if are_numbers else place: place for place, name in enumerate(classes)}
        if unknown := sorted(set(labels) - places.keys()):
            lack = f"which is none of the model's {len(classes)} classes"
            raise SettingError("data_path", f"{self._section.path} has the label {unknown[0]}, {lack}")
        self.targets = torch.tensor([places[label] for label in labels])
        self.labels, self.num_classes = self.targets.numpy(), len(classes)

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        items, shape = [self._item(row) for row in rows.tolist()], self.first.shape
        if odd := [row for row, item in zip(rows.tolist(), items, strict=True) if item.shape != shape]:
            raise InputError(f"{self._place(odd[0])} has another shape than the first, which is {list(shape)}")
        return torch.from_numpy(np.stack(items))

    @cached_property
    def digest(self) -> str:
        return digest_of([self.targets, self.read(torch.arange(0, len(self), len(self) // DIGESTED_ITEMS + 1))])

    def fingerprints_of_files(self, files: Sequence[Path]) -> NDArray[np.uint64]:
        """Return cached fingerprints of the encoded images, since a large dataset is never decoded as a whole."""
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        images = (self._stored(row) for row in range(len(self)))
        key = ("fingerprints", stamps, self._column, len(self))
        return np.fromfile(cache.made_once(key, lambda target: fingerprints_of(images).tofile(target)), np.uint64)

    def _measure_levels(self) -> Levels | None:
        if not deep_extremes(self._image(0)):
            return None
        return levels_for(filter(None, (deep_extremes(self._image(row)) for row in range(len(self)))))

    def _item(self, row: int) -> NDArray[np.generic]:
        if self.holds_images:
            self._require_same_size(row)
            return self._decode(row)
        array: NDArray[np.float32] = np.atleast_1d(self._stored(row)).astype(np.float32)
        if array.ndim == 3 and array.shape[2] in (1, 3) and array.shape[0] not in (1, 3):  # channels last
            return array.transpose(2, 0, 1)
        return array[None] if array.ndim == 2 else array

    def _image(self, row: int) -> Path:
        return cast(Path, _Encoded(self._stored(row).tobytes(), self._place(row)))

    def _stored(self, row: int) -> Any:
        with self._lock:
            return self._items[row][0]

    def _place(self, row: int) -> str:
        return f"{self._section.path}: record {row}"


def _input_column(section: MindRecord, schema: dict[str, Any]) -> str:
    others = [name for name in schema if name != section.label and schema[name]["type"] != "string"]
    guesses = [name for name in _USUAL_INPUTS if name in others] or (others if len(others) == 1 else [])
    for key, name in (("label", section.label), ("input", section.input or next(iter(guesses), "image"))):
        if name not in schema:
            raise SettingError(key, f"{section.path} has no column '{name}'{suggestion(name, schema)}")
        if schema[name]["type"] in (("string", "bytes") if key == "label" else ("string",)):
            raise SettingError(key, f"the column '{name}' of {section.path} holds {schema[name]['type']}, not numbers")
    return name
