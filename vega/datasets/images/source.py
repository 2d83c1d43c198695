"""The images of one split: decoded once into a file that all workers map, or decoded as they are needed."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from vega.datasets.images.decoding import Sizing, decode, describe_image
from vega.datasets.images.listing import Listing
from vega.datasets.sources import ArraySource, RowSource, Source, digest_of
from vega.errors import InputError
from vega.storage import cache

Result = TypeVar("Result")
_VERSION = 1  # of what is cached
_DIGESTED_FILES = 64
_CHUNK = 64
_NAMED = 5


class ImageFiles(RowSource):
    def __init__(self, listing: Listing, sizing: Sizing | None, channels: int) -> None:
        """Without a sizing, all images must be as large as the first."""
        self.listing, self.channels, self._resized = listing, channels, sizing is not None
        self.labels = np.array(listing.labels, np.int64)
        self.targets, self.num_classes = torch.from_numpy(self.labels), len(listing.classes)
        rows, columns, _ = (0, 0, False) if sizing else describe_image(self._path(0))
        self.sizing = sizing or Sizing(rows=rows, columns=columns)
        try:
            stamps = (os.stat(self._path(row)) for row in range(len(self)))  # noqa: PTH116
            self._stamps = np.fromiter(((s.st_size, s.st_mtime_ns) for s in stamps), np.dtype((np.int64, 2)), len(self))
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.stack([self._decode(row) for row in rows.tolist()]))

    @cached_property
    def digest(self) -> str:
        """Covers every label and file size, and the content of evenly spaced files."""
        spaced = range(0, len(self), len(self) // _DIGESTED_FILES + 1)
        return digest_of([self.labels, self._stamps[:, 0], *(self._path(row).read_bytes() for row in spaced)])

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"kind": "images", "classes": self.listing.classes, "channels": self.channels, **asdict(self.sizing)}

    def opened(self, may_cache: bool) -> Source:
        """Raises InputError, naming the files that cannot be read."""
        shape = (len(self), self.channels, self.sizing.rows, self.sizing.columns)
        key = (_VERSION, digest_of([str(self.listing.folder), self.listing.names, self._stamps]), self._resized)
        decoded, size = (key, shape, self.sizing), int(np.prod(shape))
        fits = size <= psutil.virtual_memory().total / 2
        if may_cache and fits and (cache.prepared_path(decoded).exists() or size <= cache.free_bytes() / 2):
            return DecodedImages(
                self, np.memmap(cache.made_once(decoded, self._decode_all), np.uint8, "c", shape=shape)
            )
        cache.made_once(key, self._check_all)
        return self

    def _decode_all(self, target: Path) -> None:
        with target.open("wb") as file:
            for image in self._each(lambda row: self._decode(self._checked(row)).tobytes()):
                file.write(image)

    def _check_all(self, target: Path) -> None:
        for _ in self._each(lambda row: describe_image(self._path(self._checked(row)))):
            pass
        target.touch()

    def _checked(self, row: int) -> int:
        if not self._resized and (size := describe_image(self._path(row))[:2]) != (
            self.sizing.rows,
            self.sizing.columns,
        ):
            raise InputError(
                f"{self._path(row)}: it has {size[0]} x {size[1]} pixels, and the first image {self.sizing.rows} x "
                f"{self.sizing.columns}; begin `transforms` with Resize or RandomResizedCrop"
            )
        return row

    def _each(self, handle: Callable[[int], Result]) -> Iterator[Result]:
        problems: dict[int, InputError] = {}

        def attempt(row: int) -> Result | None:
            try:
                return handle(row)
            except InputError as error:
                problems[row] = error
                return None

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(self), _CHUNK):
                results = list(pool.map(attempt, range(start, min(start + _CHUNK, len(self)))))
                yield from (result for result in results if result is not None and not problems)
                if len(problems) > _NAMED:
                    break
        if problems:
            named = itertools.islice((f"\n  {problems[row]}" for row in sorted(problems)), _NAMED)
            more = "\n  and more" * (len(problems) > _NAMED)
            raise InputError(f"not every image can be used; mend or remove:{''.join(named)}{more}")

    def _decode(self, row: int) -> Any:
        return decode(self._path(row), self.sizing, self.channels)

    def _path(self, row: int) -> Path:
        return self.listing.folder / self.listing.names[row]


class DecodedImages(ArraySource):
    def __init__(self, files: ImageFiles, pixels: Any) -> None:
        super().__init__(torch.from_numpy(pixels), files.targets, files.num_classes)
        self._files = files

    @cached_property
    def digest(self) -> str:
        return self._files.digest

    @property
    def preprocessing(self) -> dict[str, Any]:
        return self._files.preprocessing
