"""Criteo's click log: a label, 13 counts and 26 hashed categories in each row."""

import os
import re
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from vega.datasets.base import names_split
from vega.datasets.sources import DIGESTED_ITEMS, BlockSource, FileDataset, ReadRequest, Source
from vega.datasets.tables.click_files import CATEGORIES, ROW, CriteoPreprocessor, Rows, convert, has_labels
from vega.datasets.tensors import digest_of
from vega.errors import SettingError
from vega.storage.cache import made_once

_VERSION = 2  # of the cache's format
_STRAY_SUFFIXES = (".md", ".json", ".pkl", ".py", ".sh", ".crc", ".index", ".idx", ".db", ".ini")


@dataclass(frozen=True, kw_only=True)
class Criteo(FileDataset):
    """A file or folder of the click log, as text or TFRecords. Each category is hashed into `buckets` codes."""

    buckets: Annotated[int, Field(ge=2, le=2**24)] = 10_000

    preprocessor_type = CriteoPreprocessor

    def defaults(self, split: str) -> dict[str, object]:
        return {"batch_size": 1024 if split == "train" else 8192, "drop_last": False}

    def trainer_defaults(self) -> dict[str, object]:
        return {"metric": ["auc", "log_loss"]}

    def has_split(self, split: str) -> bool:
        return self.path.is_dir() and any(map(has_labels, self._files(split)))  # Kaggle's test.txt has none

    def open(self, request: ReadRequest[CriteoPreprocessor]) -> Source:
        if not (files := self._files(request.split) or self._files("train")):
            raise SettingError("data_path", f"{self.path} holds no click log to train on")
        key = (_VERSION, [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        converted = made_once(key, lambda target: convert(files, target))
        return _ClickRows(converted, request.trained or CriteoPreprocessor(self.buckets))

    def _files(self, split: str) -> list[Path]:
        """Return the files whose names put them in a split, sorted by their numbers, so that day_2 is before day_10."""
        if not self.path.is_dir():
            return [self.path]
        found = []
        for path in self.path.rglob("*"):
            name = str(path.relative_to(self.path)).lower()
            stray = name.endswith(_STRAY_SUFFIXES) or re.search(r"(^|/)([._]|readme|licen[sc]e)", name)
            belongs = next((other for other in ("val", "test") if names_split(name, other)), "train")
            if path.is_file() and not stray and belongs == split:
                found.append(path)
        return sorted(found, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), str(path)))


class _ClickRows(BlockSource):
    """A converted click log, which is in time order."""

    num_classes = 2
    in_time_order = True
    preprocessor: CriteoPreprocessor

    def __init__(self, path: Path, preprocessor: CriteoPreprocessor) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.preprocessor, self.categories = preprocessor, (preprocessor.buckets,) * CATEGORIES

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // ROW.itemsize

    @cached_property
    def digest(self) -> str:
        starts = range(0, len(self), len(self) // DIGESTED_ITEMS + 1)
        spaced = (self._rows(range(start, min(start + 256, len(self)))) for start in starts)
        return digest_of([len(self), *(rows.tobytes() for rows in spaced)])

    def read_block(self, rows: range) -> tuple[torch.Tensor, torch.Tensor]:
        block = self._rows(rows)
        return torch.from_numpy(self.preprocessor.encode(block)), torch.from_numpy(block["label"].astype(np.int64))

    def _rows(self, rows: range) -> Rows:
        return np.frombuffer(os.pread(self._descriptor, len(rows) * ROW.itemsize, rows.start * ROW.itemsize), ROW)
