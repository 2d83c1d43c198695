"""The images of one split: decoded once into a file that all workers map, or decoded as they are needed.

Decoding new images as a model's own were decoded.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from vega.datasets.base import FIRST, Preprocessing
from vega.datasets.images.decoding import (
    Levels,
    Sizing,
    decode,
    decoding_threads,
    deep_extremes,
    describe_image,
    levels_for,
)
from vega.datasets.images.listing import Listing, images_in
from vega.datasets.sources import ArraySource, RowSource, Source, digest_of
from vega.datasets.splits import fingerprints_of
from vega.errors import InputError
from vega.storage import cache

Result = TypeVar("Result")
_VERSION = 2  # of what is cached
_SAMPLED_FILES = 64
_CHUNK = 64
_NAMED = 5
_VALUES_AT_ONCE = 2**20
_MOST_AT_ONCE = 256


class ImageFiles(RowSource):
    def __init__(self, listing: Listing, sizing: Sizing | None, channels: int, fitted: Preprocessing) -> None:
        """Without a sizing, all images must be as large as the first.

        `fitted` is the preprocessing of the model or of the training split, if either is known already.
        """
        self.listing, self.channels, self._resized = listing, channels, sizing is not None
        self.labels = np.array(listing.labels, np.int64)
        self.targets, self.num_classes = torch.from_numpy(self.labels), len(listing.classes)
        try:
            stamps = (os.stat(self._path(row)) for row in range(len(self)))  # noqa: PTH116
            self._stamps = np.fromiter(((s.st_size, s.st_mtime_ns) for s in stamps), np.dtype((np.int64, 2)), len(self))
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error
        self._files_key = (_VERSION, digest_of([str(listing.folder), listing.names, self._stamps]), self._resized)
        rows, columns, _ = (0, 0, False) if sizing else describe_image(self._path(0))
        self.sizing: Sizing = (sizing or Sizing(rows=rows, columns=columns)).with_tones_of(fitted)
        if "rows" not in fitted and self.sizing.version != FIRST and not self.sizing.levels:
            self.sizing = replace(self.sizing, levels=self._levels())

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.stack([self._decode(row) for row in rows.tolist()]))

    @cached_property
    def digest(self) -> str:
        """Covers every label and file size, and the content of evenly spaced files."""
        return digest_of([self.labels, self._stamps[:, 0], *(path.read_bytes() for path in self._sampled_files())])

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {"kind": "images", "classes": self.listing.classes, "channels": self.channels, **self.sizing.to_json()}

    def opened(self, may_cache: bool) -> Source:
        """Decode every image once, if no earlier run has. Raises InputError, naming the files that cannot be read."""
        shape = (len(self), self.channels, self.sizing.rows, self.sizing.columns)
        key, size = (self._files_key, shape, self.sizing), int(np.prod(shape))
        fits = size <= psutil.virtual_memory().total / 2
        source: Source = self
        images: Any = self._decoded()
        if may_cache and fits and (cache.prepared_path(key).exists() or size <= cache.free_bytes() / 2):
            images = np.memmap(cache.made_once(key, self._decode_all), np.uint8, "c", shape=shape)
            source = DecodedImages(self, images)
        listed = cache.made_once((key, "fingerprints"), lambda target: fingerprints_of(images).tofile(target))
        source.fingerprints = np.fromfile(listed, np.uint64)
        return source

    def _levels(self) -> Levels | None:
        """Return one black and one white for all deep images, so that a darker image stays darker than another."""

        def measure(target: Path) -> None:
            is_deep = any(map(deep_extremes, self._sampled_files()))
            found = self._each(lambda row: deep_extremes(self._path(row)))
            target.write_text(json.dumps(levels_for(found) if is_deep else None))

        try:
            levels = json.loads(cache.made_once((self._files_key, "levels"), measure).read_bytes())
        except InputError:  # decoding comes next, and names all the damaged files
            return None
        return (levels[0], levels[1]) if levels else None

    def _decode_all(self, target: Path) -> None:
        with target.open("wb") as file:
            for image in self._decoded():
                file.write(image.tobytes())

    def _decoded(self) -> Iterator[NDArray[np.uint8]]:
        return self._each(lambda row: np.ascontiguousarray(self._decode(self._checked(row))))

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

    def _each(self, handle: Callable[[int], Result | None]) -> Iterator[Result]:
        problems: dict[int, InputError] = {}

        def attempt(row: int) -> Result | None:
            try:
                return handle(row)
            except InputError as error:
                problems[row] = error
                return None

        with ThreadPoolExecutor(decoding_threads()) as pool:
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

    def _sampled_files(self) -> Iterator[Path]:
        return map(self._path, range(0, len(self), len(self) // _SAMPLED_FILES + 1))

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


def image_inputs(paths: Sequence[Path], how: Mapping[str, Any]) -> Iterator[tuple[list[str], torch.Tensor]]:
    files: list[str] = []
    for path in paths:
        if not (found := list(images_in(str(path))) if path.is_dir() else [str(path)]):
            raise InputError(f"{path} holds no images, and the model takes those")
        files += found
    sizing, channels = Sizing.stored(how), how["channels"]
    assert sizing is not None
    count = min(max(_VALUES_AT_ONCE // (channels * sizing.rows * sizing.columns), 8), _MOST_AT_ONCE)
    with ThreadPoolExecutor(decoding_threads()) as pool:
        for start in range(0, len(files), count):
            names = files[start : start + count]
            yield names, torch.from_numpy(np.stack(list(pool.map(lambda n: decode(Path(n), sizing, channels), names))))
