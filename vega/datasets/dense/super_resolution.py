"""Reading images for super-resolution: alone, to be reduced, or in pairs of a small and a large one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from vega.datasets.dense import layout
from vega.datasets.dense.layout import File
from vega.datasets.dense.source import (
    DenseDataset,
    DenseSource,
    Item,
    PixelCache,
    Pixels,
    files_key,
    for_each,
    tiles_of,
)
from vega.datasets.dense.whole_images import TILE_SIDE, WholeImages, resized, with_channels
from vega.datasets.images.decoding import raw_pixels, upright_size
from vega.datasets.images.files import ImageFiles
from vega.datasets.images.listing import SUFFIXES
from vega.datasets.sources import ReadRequest, Source
from vega.datasets.tensors import as_float, send
from vega.datasets.transforms import Size, pair
from vega.errors import InputError, SettingError

_SMALL_WORDS, _LARGE_WORDS = {"lr", "lq", "low", "lowres", "lrbicx"}, {"hr", "hq", "high", "highres", "gt", "gtmod"}
_ROLES = {*_SMALL_WORDS, *_LARGE_WORDS, "x", "bicubic"}
_ENDING = re.compile(r"[_-]?x\d$|[_-](lr|hr)$")
_SCALE = re.compile(r"(?:(?<![a-z\d])x|bicx|srf_)([2-8])(?!\d)")  # in a folder's name
_UNFIT = "not every image has a size that can be used"
_LEAST_SIDE = 8  # of a small image, so that something is left to score inside the border


def _is_small(file: File) -> bool:
    return file.lies_in(_SMALL_WORDS) or file.stem.endswith(("_lr", "-lr"))


def _is_large(file: File) -> bool:
    return (file.lies_in(_LARGE_WORDS) or file.stem.endswith(("_hr", "-hr"))) and not _is_small(file)


def reduced(pixels: Pixels, scale: int) -> Pixels:
    """Return an image reduced as the papers do: cut to a multiple of the scale, and by antialiased bicubic."""
    rows, columns = (side // scale for side in pixels.shape[:2])
    return resized(pixels[: rows * scale, : columns * scale], rows, columns, Image.Resampling.BICUBIC)


@dataclass(frozen=True, kw_only=True)
class SuperResolutionDataset(DenseDataset):
    """A folder of images, which are reduced by `scale` for the input, or pairs in the folders `lr` and `hr`."""

    scale: Annotated[int, Field(ge=2, le=4)] = 2
    crop_size: Size = 32  # of the small image
    mirror: Literal["none", "horizontal", "both"] = "both"

    preprocessor_type = WholeImages
    targets = ("image",)
    problem_name = "SuperResolution"

    def splits(self) -> Sequence[str]:
        return list(self._images()[0])

    def defaults(self, split: str) -> dict[str, object]:
        return {"batch_size": 16, "transforms": self._flips()} if split == "train" else {}

    def metric_arguments(self) -> dict[str, object]:
        return {"scale": self.scale}

    def open(self, request: ReadRequest[WholeImages]) -> Source:
        by_split, small = self._images()
        large = by_split.get(request.split) or by_split["train"]
        if small:
            images, partners = (layout.keyed(own, _ROLES, _ENDING) for own in (large, small))
            small = [partner for _, partner in layout.paired(images, partners, "small image")]
        files = self._scanned(large, request)
        sizes = list(for_each(range(len(large)), lambda n: self._size(large[n], small[n] if small else None), _UNFIT))
        known = request.training.preprocessor if request.training else request.trained
        if not isinstance(known, WholeImages):
            rows, columns = np.median(sizes, 0).astype(int).tolist()
            levels = files.preprocessor.sizing.levels
            known = WholeImages(
                channels=self.channels, typical_size=(rows, columns), levels=levels, enlargement=self.scale
            )
        if known.enlargement != self.scale:
            raise SettingError("scale", f"is {self.scale}, but the model enlarges by {known.enlargement}")
        source = _Pairs(self, files, large, small, sizes, known)
        source.warnings = [*source.warnings, *layout.unused_warnings(by_split, request.split)]
        return source

    def _images(self) -> tuple[dict[str, list[File]], list[File]]:
        """Return the large images by split, and the small ones of this scale if there are pairs."""
        if not (files := layout.files_below(self.path, SUFFIXES)):
            raise InputError(f"{self.path} holds no images")
        if not (any(map(_is_small, files)) and any(map(_is_large, files))):
            return layout.by_split(files), []
        files = [file for file in files if set(_SCALE.findall("/".join(file.folders).lower())) <= {str(self.scale)}]
        if not (small := list(filter(_is_small, files))):
            raise SettingError("scale", f"is {self.scale}, but the small images below {self.path} have other scales")
        return layout.by_split(list(filter(_is_large, files))), small

    def _size(self, large: File, small: File | None) -> tuple[int, int]:
        """Return the rows and columns of an item's input."""
        rows, columns = (side // self.scale for side in upright_size(large.path))
        if small and (own := upright_size(small.path)) != (rows, columns):
            needed = f"{large.name} at scale {self.scale} needs {rows} x {columns}"
            raise InputError(f"{small.path}: it has {own[0]} x {own[1]} pixels, but {needed}")
        if min(rows, columns) < _LEAST_SIDE:
            raise InputError(f"{large.path}: at scale {self.scale}, each side needs {_LEAST_SIDE * self.scale} pixels")
        return rows, columns


class _Pairs(DenseSource):
    """Small images, with the large ones as their targets."""

    preprocessor: WholeImages

    def __init__(
        self,
        dataset: SuperResolutionDataset,
        files: ImageFiles,
        large: Sequence[File],
        small: Sequence[File],
        sizes: Sequence[tuple[int, int]],
        known: WholeImages,
    ) -> None:
        super().__init__(files, str([file.path.stat().st_size for file in small]), tiles_of(sizes, TILE_SIDE))
        scale, key = known.enlargement, (files_key([*large, *small]), known.levels, known.enlargement)
        self.preprocessor, self.num_classes = known, known.channels * scale**2
        self._size = pair(dataset.crop_size)

        def read(file: File) -> Pixels:
            return with_channels(raw_pixels(file.path, known.sizing), known.channels)

        def target(number: int) -> Pixels:
            return read(large[number])[: sizes[number][0] * scale, : sizes[number][1] * scale]

        def given(number: int) -> Pixels:
            return read(small[number]) if small else reduced(self._large[number], scale)

        shapes = [(rows * scale, columns * scale, known.channels) for rows, columns in sizes]
        self._large = PixelCache((key, "large"), shapes, target, dataset.cached)
        self._small = PixelCache((key, "small"), [(*size, known.channels) for size in sizes], given, dataset.cached)
        self.is_decoded = self._large.is_decoded and self._small.is_decoded

    def raw(self, position: int) -> Item:
        (number, tile), scale = self._tiles[position], self.preprocessor.enlargement
        enlarged = tuple(slice(span.start * scale, span.stop * scale) for span in tile)
        return self._small[number][tile], self._large[number][enlarged]

    def crop(self, position: int, uniform: Sequence[float]) -> Item:
        (small, large), scale = self.raw(position), self.preprocessor.enlargement
        rows, columns = self._size
        if small.shape[0] < rows or small.shape[1] < columns:  # a mirrored pair is still a true one
            missing = [max(0, wanted - side) for wanted, side in zip(self._size, small.shape, strict=False)]
            small, large = (
                np.pad(pixels, [*((0, count * factor) for count in missing), (0, 0)], "symmetric")
                for pixels, factor in ((small, 1), (large, scale))
            )
        top, left = int(uniform[0] * (small.shape[0] - rows + 1)), int(uniform[1] * (small.shape[1] - columns + 1))
        bottom, right = top + rows, left + columns
        return small[top:bottom, left:right], large[top * scale : bottom * scale, left * scale : right * scale]

    def crops_in(self, position: int) -> float:
        return self._area(position) / math.prod(self._size)

    def stacked(self, targets: Sequence[NDArray[Any]], device: torch.device) -> torch.Tensor:
        return send(torch.from_numpy(np.stack(targets)), device).permute(0, 3, 1, 2)

    def finished(self, targets: torch.Tensor) -> torch.Tensor:
        return as_float(targets)
