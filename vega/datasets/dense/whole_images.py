"""`WholeImages`, the preprocessor of models that take each image at its own size. Needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vega.datasets.base import LATEST
from vega.datasets.images.decoding import Levels, Sizing, raw_pixels
from vega.datasets.images.listing import SUFFIXES
from vega.datasets.preprocessor import Preprocessor, RawInput

TILE_SIDE = 1024  # in the network's pixels. A larger image is scored and predicted in parts


@dataclass(frozen=True, kw_only=True)
class WholeImages(Preprocessor):
    """Decodes image files at their own size, with the channels of the training images."""

    channels: int
    typical_size: tuple[int, int]  # the median rows and columns of the training images
    levels: Levels | None = None  # of images with more than 8 bits
    reduction: int = 1  # the side of the squares of pixels that are averaged before the network sees them
    multiple: int = 1  # of which the sides must then be, so the last row and column are repeated
    enlargement: int = 1  # of the answer, against the image
    classes: list[str] | None = None
    mask_values: list[int] | None = None  # for each class, as `vega.datasets.dense.masks` codes them
    ignored_values: list[int] | None = None
    palette: list[int] | None = None  # the color of each class, if the masks are palette images

    kind = "whole_images"
    placeholder = "IMAGES -o FOLDER"
    suffixes = SUFFIXES
    needs_transforms = True

    @property
    def sizing(self) -> Sizing:
        """How files are decoded. Its size has no effect."""
        return Sizing(rows=self.typical_size[0], columns=self.typical_size[1], version=LATEST, levels=self.levels)

    def read(self, source: RawInput) -> Iterator[NDArray[np.uint8]]:
        assert isinstance(source, Path)
        yield self.prepared(raw_pixels(source, self.sizing)).transpose(2, 0, 1)[None]

    def prepared(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return raw pixels of (row, column, channel) with the network's channels, padded and reduced."""
        pixels, step = with_channels(pixels, self.channels), self.reduction
        padded = np.pad(pixels, [*self.padding(pixels.shape), (0, 0)], "edge")
        if step == 1:
            return padded
        squares = padded.reshape(len(padded) // step, step, -1, step, self.channels)
        reduced: NDArray[np.uint8] = squares.mean((1, 3), np.float32).round().astype(np.uint8)
        return reduced

    def padding(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Return the rows and the columns that are added before and after an image of this shape."""
        return [(0, -side % (self.multiple * self.reduction)) for side in shape[:2]]

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if value is not None}


def with_channels(pixels: NDArray[np.uint8], channels: int) -> NDArray[np.uint8]:
    """Return an image of (row, column, channel) in gray or in color."""
    if pixels.shape[2] == channels:
        return pixels
    return np.atleast_3d(np.asarray(picture_of(pixels).convert("L" if channels == 1 else "RGB")))


def picture_of(pixels: NDArray[Any]) -> Image.Image:
    """Return an array of (row, column) or (row, column, channel) as a picture."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def resized(pixels: NDArray[np.uint8], rows: int, columns: int, how: Image.Resampling) -> NDArray[np.uint8]:
    """Return an image or a mask at another size. Pillow antialiases when it reduces."""
    if pixels.shape[:2] == (rows, columns):
        return pixels
    return np.asarray(picture_of(pixels).resize((columns, rows), how)).reshape(rows, columns, *pixels.shape[2:])
