"""MindRecord files, read through MindSpore for either back end."""

import io
import math
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray

from vega.config.diagnostics import suggestion
from vega.datasets.base import FIRST, FileDataset, Preprocessing
from vega.datasets.holdout import names_split
from vega.datasets.images.decoding import Levels, Sizing, decode, deep_extremes, describe_image, levels_for
from vega.datasets.images.folders import ClassificationDataset
from vega.datasets.sources import ArraySource, RowSource, Source, digest_of
from vega.datasets.splits import fingerprints_of
from vega.errors import InputError, SettingError
from vega.lazy import require_extra
from vega.storage import cache

_USUAL_INPUTS = ("image", "data")
_HELD_BYTES = 2**30  # of decoded items; more are read as they are needed
_DIGESTED_ITEMS = 64


@dataclass(frozen=True, kw_only=True)
class MindRecord(FileDataset):
    """A MindRecord file with its shards, or a folder of them. `input` holds arrays or encoded images."""

    input: str | None = None
    label: str = "label"
    channels: Literal[1, 3] = 3  # of decoded images

    def has_split(self, split: str) -> bool:
        return bool(self._files_of("train") and self._files_of(split))

    def variant(self, transforms: Sequence[Any]) -> Sizing | None:
        return ClassificationDataset(data_path=self.data_path).variant(transforms)

    def open(self, split: str, variant: Sizing | None, training: Source | None, fitted: Preprocessing) -> Source:
        files = self._files()
        if self.has_split(split):
            files = self._files_of(split)
        elif others := [name for name in ("val", "test") if self._files_of(name) and split == "train"]:
            raise SettingError("data_path", f"{self.path} has the split '{others[0]}', but no 'train'")
        sizing = Sizing.stored(fitted) or variant
        section = replace(self, channels=fitted.get("channels", self.channels))
        named = [str(file) for file in files] if self.path.is_dir() else str(self.path)
        records = _Records(section, named, sizing, training.preprocessing if training else fitted)
        if classes := fitted.get("classes"):
            records.number_classes_as(classes)
        source: RowSource = records
        if math.prod(records.shape) * len(records) * records.item_size <= _HELD_BYTES:
            source = ArraySource(records.read(torch.arange(len(records))), records.targets, records.num_classes)
            source.sizing, source.class_names = records.sizing, records.class_names
        if records.sizing:
            source.fingerprints = records.fingerprints_of_files(files)
        return source

    def _files(self) -> list[Path]:
        """They are known by the index beside each."""
        indexes = sorted(self.path.rglob("*.db")) if self.path.is_dir() else [Path(f"{self.path}.db")]
        if not (files := [index.with_suffix("") for index in indexes if index.is_file()]):
            raise SettingError("data_path", f"{self.path} holds no MindRecord file with its .db index beside it")
        return files

    def _files_of(self, split: str) -> list[Path]:
        """Return those whose folder or name has the split in it."""
        if not self.path.is_dir():
            return []
        return [file for file in self._files() if names_split(str(file.relative_to(self.path)), split)]


class _Encoded(io.BytesIO):
    """Stands in for an image's path."""

    def __init__(self, content: bytes, place: str) -> None:
        super().__init__(content)
        self._place = place

    def __str__(self) -> str:
        return self._place


class _Records(RowSource):
    def __init__(
        self, section: MindRecord, files: list[str] | str, sizing: Sizing | None, known: Preprocessing
    ) -> None:
        """`known` is the preprocessing of the model or of the training split, if there is one yet."""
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
        self._resized = sizing is not None
        self.sizing: Sizing | None = None
        if schema[self._column]["type"] == "bytes":
            rows, columns, _ = describe_image(self._image(0))
            self.sizing = (sizing or Sizing(rows=rows, columns=columns)).with_tones_of(known)
            if "rows" not in known and self.sizing.version != FIRST and not self.sizing.levels:
                self.sizing = replace(self.sizing, levels=self._levels())
        first = self._item(0)
        self.shape, self.item_size = first.shape, first.itemsize

    def number_classes_as(self, classes: Sequence[str]) -> None:
        """Take a trained model's classes. A label is a class's name if all names are numbers, and else its place."""
        if self.labels is None:
            return
        are_numbers = all(name.isdecimal() for name in classes)
        places = {int(name) if are_numbers else place: place for place, name in enumerate(classes)}
        if unknown := sorted(set(self.labels.tolist()) - places.keys()):
            lack = f"which is none of the model's {len(classes)} classes"
            raise SettingError("data_path", f"{self._section.path} has the label {unknown[0]}, {lack}")
        self.targets = torch.tensor([places[label] for label in self.labels.tolist()])
        self.labels, self.class_names, self.num_classes = self.targets.numpy(), classes, len(classes)

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        items = [self._item(row) for row in rows.tolist()]
        if odd := [row for row, item in zip(rows.tolist(), items, strict=True) if item.shape != self.shape]:
            raise InputError(f"{self._place(odd[0])} has another shape than the first, which is {list(self.shape)}")
        return torch.from_numpy(np.stack(items))

    @cached_property
    def digest(self) -> str:
        """Covers every label, and evenly spaced items."""
        return digest_of([self.targets, self.read(torch.arange(0, len(self), len(self) // _DIGESTED_ITEMS + 1))])

    def fingerprints_of_files(self, files: Sequence[Path]) -> NDArray[np.uint64]:
        """These are of the encoded images, since a large data set is never decoded as a whole. They are kept."""
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        images = (self._stored(row) for row in range(len(self)))
        key = ("fingerprints", stamps, self._column, len(self))
        return np.fromfile(cache.made_once(key, lambda target: fingerprints_of(images).tofile(target)), np.uint64)

    def _levels(self) -> Levels | None:
        """Return one black and one white for all images, if they have more than 8 bits."""
        if not deep_extremes(self._image(0)):
            return None
        return levels_for(filter(None, (deep_extremes(self._image(row)) for row in range(len(self)))))

    def _item(self, row: int) -> Any:
        if self.sizing is None:
            array = np.atleast_1d(self._stored(row)).astype(np.float32)
            is_rows_first = array.ndim == 3 and array.shape[2] in (1, 3) and array.shape[0] not in (1, 3)
            return array.transpose(2, 0, 1) if is_rows_first else array[None] if array.ndim == 2 else array
        if not self._resized and describe_image(self._image(row))[:2] != (self.sizing.rows, self.sizing.columns):
            raise InputError(f"{self._place(row)} differs in size from the first; begin `transforms` with Resize")
        return decode(self._image(row), self.sizing, self._section.channels)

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
