"""Criteo's click log: a label, 13 counts and 26 hashed categories in each row."""

import os
import re
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from vega.datasets.base import FileDataset, Preprocessing
from vega.datasets.holdout import names_split
from vega.datasets.sources import Positions, Source, digest_of
from vega.datasets.tables.click_rows import CATEGORIES, ROW, click_inputs
from vega.errors import SettingError
from vega.problems.base import ProblemType
from vega.storage.cache import made_once

_VERSION = 2  # of what is cached
_STRAY_SUFFIXES = (".md", ".json", ".pkl", ".py", ".sh", ".crc", ".index", ".idx", ".db", ".ini")


@dataclass(frozen=True, kw_only=True)
class Criteo(FileDataset):
    """A file or folder of the click log, as text or TFRecords. Each category is hashed into `buckets` codes."""

    kind: ClassVar[str] = "criteo"

    buckets: Annotated[int, Field(ge=2, le=2**24)] = 10_000

    def defaults(self, split: str) -> dict[str, Any]:
        return {"batch_size": 1024 if split == "train" else 8192, "drop_last": False}

    def trainer_defaults(self) -> dict[str, Any]:
        return {"metric": ["auc", "log_loss"]}

    def has_split(self, split: str) -> bool:
        from vega.datasets.tables.click_files import has_labels

        return self.path.is_dir() and any(map(has_labels, self._files(split)))  # Kaggle's test.txt has none

    def open(
        self, split: str, variant: Any, training: Source | None, fitted: Preprocessing, problem: ProblemType
    ) -> Source:
        from vega.datasets.tables.click_files import convert

        if not (files := self._files(split) or self._files("train")):
            raise SettingError("data_path", f"{self.path} holds no click log to train on")
        key = (_VERSION, [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        buckets = fitted.get("buckets", self.buckets)
        return ClickRows(made_once(key, lambda target: convert(files, target)), buckets)

    def _files(self, split: str) -> list[Path]:
        """In a folder, a name says which split a file belongs to. Numbers count as such, so day_2 is before day_10."""
        if not self.path.is_dir():
            return [self.path]
        found = []
        for path in self.path.rglob("*"):
            name = str(path.relative_to(self.path)).lower()
            stray = name.endswith(_STRAY_SUFFIXES) or re.search(r"(^|/)([._]|readme|licen[sc]e)", name)
            belongs = next((other for other in ("val", "test") if names_split(name, other)), "train")
            found += [path] if path.is_file() and not stray and belongs == split else []
        return sorted(found, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), str(path)))


class ClickRows(Source):
    """Read block by block, and split by ranges, so that nothing in memory grows with the log. It is in time order."""

    num_classes = 2
    in_time_order = True

    def __init__(self, path: Path, buckets: int) -> None:
        self._descriptor, self._buckets = os.open(path, os.O_RDONLY), buckets
        weakref.finalize(self, os.close, self._descriptor)
        self.categories = (buckets,) * CATEGORIES

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // ROW.itemsize

    @cached_property
    def digest(self) -> str:
        spaced = (
            self._rows(range(first, min(first + 256, len(self)))) for first in range(0, len(self), len(self) // 64 + 1)
        )
        return digest_of([len(self), *(rows.tobytes() for rows in spaced)])

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"kind": "criteo", "buckets": self._buckets}

    def everything(self) -> Positions:
        return range(len(self))

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        first = int(len(positions) * portion + 1e-9)
        return positions[:first], positions[first:]

    def read_block(self, rows: range) -> tuple[torch.Tensor, torch.Tensor]:
        block = self._rows(rows)
        return torch.from_numpy(click_inputs(block, self._buckets)), torch.from_numpy(block["label"].astype(np.int64))

    def _rows(self, rows: range) -> Any:
        return np.frombuffer(os.pread(self._descriptor, len(rows) * ROW.itemsize, rows.start * ROW.itemsize), ROW)
