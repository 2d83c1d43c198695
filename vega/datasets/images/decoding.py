"""Decoding an image file to an array of a set size, as a viewer would show it: upright, opaque and in 8 bits.

A "deep" image is one with more than 8 bits per channel.
"""

import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vega.datasets.base import FIRST, data_preparation
from vega.datasets.images.listing import SUFFIXES
from vega.datasets.preprocessor import Preprocessor, RawInput, StoredPreprocessing
from vega.errors import InputError

Levels = tuple[float, float]  # the values that are shown as black and as white

_USUAL_WHITES = (1, 255, 65535)
_OVERSHOOT = 1.1  # resampling and noise carry a few values past the ends of their range
_NO_DATA, _HUGE = (-9999, -99999, -32767, -32768), 1e30  # as maps and scanners mark what they have not measured
_STRAY_SHARE = 1e-4  # of an image's pixels, such as a sensor's hot ones
_FAR_OUT = 8  # times the range that nine in ten images keep to
_LIGHT = 200  # a brightness that is hard to tell from a white background
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_MAX_PIXELS = 150_000_000
_MOST_THREADS = 16  # more gain little, since each needs the GIL between Pillow's calls
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit of our own


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """The size to which image files are decoded, and the black and white levels for those of more than 8 bits."""

    rows: int
    columns: int
    crop: bool = False  # keep the proportions and cut off the ends, rather than squeeze
    version: int = field(default_factory=data_preparation)
    levels: Levels | None = None  # of the dataset's deep images

    def to_json(self) -> dict[str, Any]:
        """Return the sizing as the plain data that a model stores with its preprocessing."""
        stored = {"rows": self.rows, "columns": self.columns, "crop": self.crop}
        version = {} if self.version == FIRST else {"version": self.version}
        return stored | version | ({"levels": list(self.levels)} if self.levels else {})


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    """Decodes image files to the size and the channels of the training images."""

    sizing: Sizing
    channels: int
    classes: list[str] | None = None
    typical_size: tuple[int, int] | None = None  # the median rows and columns of the raw training images
    scale: dict[str, float] | None = None  # the `mean` and `std` by which a regression target is standardized
    image_column: str | None = None  # of the table that listed the training images
    image_root: str | None = None  # of those images, as seen from that table's folder, if the user had to name it

    kind = "images"
    placeholder = "IMAGES"
    suffixes = SUFFIXES
    needs_transforms = True

    def read(self, source: RawInput) -> Iterator[NDArray[np.uint8]]:
        assert isinstance(source, Path)
        yield decode(source, self.sizing, self.channels)[None]

    def to_json(self) -> dict[str, object]:
        stored = {"classes": self.classes, "channels": self.channels, **self.sizing.to_json()}
        stored |= {"typical_size": self.typical_size and list(self.typical_size), "scale": self.scale}
        stored |= {"image_column": self.image_column, "image_root": self.image_root}
        return {key: value for key, value in stored.items() if value is not None}

    @classmethod
    def from_json(cls, stored: StoredPreprocessing) -> Self:
        sizing = {key: stored[key] for key in ("rows", "columns", "crop")}
        sizing |= {"version": stored.get("version", FIRST), "levels": stored.get("levels")}
        return super().from_json({**stored, "sizing": sizing})


def decode(path: Path, sizing: Sizing, channels: int) -> NDArray[np.uint8]:
    """Decode an image file to bytes of shape (channel, row, column). Raises InputError, naming the file."""
    with opened_picture(path, sizing, 2 * max(sizing.rows, sizing.columns)) as (picture, _):
        picture = picture.convert("RGB" if channels == 3 else "L")
        if picture.size != (size := (sizing.columns, sizing.rows)):
            fit = ImageOps.fit if sizing.crop else Image.Image.resize
            picture = fit(picture, size, Image.Resampling.BILINEAR)
        return np.asarray(picture).reshape(sizing.rows, sizing.columns, channels).transpose(2, 0, 1)


def raw_pixels(path: Path, sizing: Sizing) -> NDArray[np.uint8]:
    """Decode an image file at its own size, to bytes of shape (row, column, channel). A gray file has one channel."""
    with opened_picture(path, sizing, _MAX_PIXELS) as (picture, _):
        return np.atleast_3d(np.array(picture.convert("L" if picture.mode in ("1", "L") else "RGB")))


@contextmanager
def opened_picture(path: Path, sizing: Sizing, side: int) -> Iterator[tuple[Image.Image, bool]]:
    """Give an image upright, opaque and in 8 bits, by the version and levels of `sizing`, and whether it is reduced.

    A JPEG decodes several times faster at a fraction of its size, so it is reduced as far as leaves it `side` pixels.
    """
    with opened_image(path) as image:
        whole = image.size
        if side <= min(whole):
            image.draft(None, (side, side))
        is_reduced = image.size != whole
        if sizing.version == FIRST:
            yield _as_in_the_first_version(ImageOps.exif_transpose(image)), is_reduced
        elif _is_deep(image):
            yield _on_a_background(_in_eight_bits(_deep_values(path, image), sizing.levels)), is_reduced
        else:
            yield _on_a_background(ImageOps.exif_transpose(image)), is_reduced


def can_resize(whole: tuple[int, ...], sizing: Sizing) -> bool:
    """Tell whether `resize` turns whole images of these rows and columns into what `decode` gives."""
    keeps_all = not sizing.crop or whole[0] * sizing.columns == whole[1] * sizing.rows
    return keeps_all and min(whole) < 4 * max(sizing.rows, sizing.columns)  # a larger JPEG is decoded reduced


def resize(images: NDArray[np.uint8], sizing: Sizing) -> NDArray[np.uint8]:
    """Resize a batch of shape (item, channel, row, column) to the same bytes as Pillow gives for each image alone.

    Pillow resizes along the rows and then along the columns, so each pass can take the whole batch as one picture.
    """
    items, channels, rows, columns = images.shape
    planes = items * channels
    stacked = Image.fromarray(images.reshape(planes * rows, columns))
    wide = np.asarray(stacked.resize((sizing.columns, stacked.height), Image.Resampling.BILINEAR))
    abreast = Image.fromarray(wide.reshape(planes, rows, -1).swapaxes(0, 1).reshape(rows, -1))
    resized = np.asarray(abreast.resize((abreast.width, sizing.rows), Image.Resampling.BILINEAR))
    return resized.reshape(sizing.rows, items, channels, sizing.columns).transpose(1, 2, 0, 3).copy()


def describe_image(path: Path) -> tuple[int, int, bool]:
    """Return an image's rows and columns and whether it is gray, from its header alone."""
    with opened_image(path) as image:
        sideways = image.format != "PNG" and image.getexif().get(_ORIENTATION) in _SIDEWAYS
        columns, rows = image.size[::-1] if sideways else image.size
        return rows, columns, Image.getmodebase(image.mode) == "L" and image.mode != "P"


def upright_size(path: Path) -> tuple[int, int]:
    """Return the rows and columns that `raw_pixels` gives. Unlike `describe_image`, it heeds the tag of a PNG."""
    with opened_image(path) as image:
        is_plain = image.format == "PNG" and not _may_be_tagged(path)  # asking a PNG for its tags decodes it
        return image.size[::-1] if is_plain or image.getexif().get(_ORIENTATION) not in _SIDEWAYS else image.size


def _may_be_tagged(png: Path) -> bool:
    return bool(re.search(rb"eXIf|type exif|Orientation", png.read_bytes()))


def deep_extremes(path: Path) -> tuple[float, float] | None:
    """Return the value range of an image of more than 8 bits, or None for another, whose header alone is read."""
    with opened_image(path) as image:
        return _extremes(_deep_values(path, image)) if _is_deep(image) else None


def decoding_threads() -> int:
    """Return how many threads to decode images with: one for each core that this process may use, up to a limit.

    Torch's own count will not do: `torchrun` and `srun` set OMP_NUM_THREADS=1, and one thread cannot feed a GPU.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


@contextmanager
def opened_image(path: Path) -> Iterator[Image.Image]:
    """Open an image file. Any failure within the block becomes an InputError that names the file."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")
            yield image
    except Exception as error:  # a damaged file can raise anything
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not an image in a format that Pillow reads"
        raise InputError(f"{path}: {cause}") from error


def _is_deep(image: Any) -> bool:
    """Tell from its header whether an image has more than 8 bits per channel."""
    if _is_deep_grey(image):
        return True
    return image.format in ("PNG", "TIFF") and _raw_mode(image.tile[0])[:-1] in ("RGB;16", "RGBA;16")


def _deep_values(path: Path, image: Image.Image) -> NDArray[np.float32]:
    """Return the values of an image of more than 8 bits, upright."""
    if _is_deep_grey(image):
        return np.asarray(ImageOps.exif_transpose(image), np.float32)
    # Pillow keeps only the high byte of 16-bit color. Reading again with the byte order swapped gives the low byte.
    with Image.open(path) as again:
        again.tile = [_with_other_byte(tile) for tile in again.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(half), np.float32) for half in (image, again))
    return high * 256 + low


def _extremes(values: NDArray[np.float32]) -> tuple[float, float]:
    """Return the smallest and the largest value, leaving out opacity, a few stray pixels and marks for "no data"."""
    colours = values[..., :3] if values.ndim == 3 else values
    measured = colours[(np.abs(colours) < _HUGE) & ~np.isin(colours, _NO_DATA)]
    if not measured.size:
        return 0.0, 0.0
    smallest, largest = np.quantile(measured, [_STRAY_SHARE, 1 - _STRAY_SHARE], method="nearest")
    return min(float(smallest), 0.0), max(float(largest), 0.0)


def levels_for(found: Iterable[tuple[float, float]]) -> Levels:
    """Choose black and white levels from each image's value range. Cameras often fill only 10 or 12 of the 16 bits."""
    extents = np.abs(np.array(list(found)))  # for each image, how far it reaches below and above zero
    reach = extents.max(1)
    usual = np.quantile(reach[reach > 0], 0.9, method="higher") if reach.any() else 0.0
    below, above = map(float, extents[reach <= _FAR_OUT * usual].max(0))  # a few odd files must not blank all others
    return -_end_of_range(below) if below > above * (_OVERSHOOT - 1) else 0.0, _end_of_range(above)


def _end_of_range(largest: float) -> float:
    for usual in _USUAL_WHITES:
        if usual / 4 <= largest <= usual * _OVERSHOOT:
            return float(usual)
    return 2.0 ** math.ceil(math.log2(largest)) if largest > 0 else 1.0


def _in_eight_bits(values: NDArray[np.float32], levels: Levels | None) -> Image.Image:
    """Scale deep values to bytes. Without levels from its dataset, an image is scaled by its own values."""
    black, white = levels or levels_for([_extremes(values)])
    scaled = np.nan_to_num((values.clip(black, white) - black) / (white - black) * 255)
    if values.ndim == 3:
        scaled[..., 3:] = values[..., 3:] / 257  # opacity always fills its range
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _on_a_background(image: Image.Image) -> Image.Image:
    """Composite a transparent image onto white, or onto black if most of its visible pixels are nearly white."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    counts = image.convert("L").histogram(image.getchannel("A"))
    colour = "black" if sum(counts[_LIGHT:]) > sum(counts[:_LIGHT]) else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def _as_in_the_first_version(image: Image.Image) -> Image.Image:
    """Return the image opaque and in 8 bits, as version 1 of the data preparation made it."""
    if _is_deep_grey(image):
        values = np.asarray(image, np.float32)
        top = 65535
        if image.mode == "F":
            top = 1 if values.max() <= 1 else 255
        return Image.fromarray((values / top * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _raw_mode(tile: Any) -> str:
    """Return how the file lays out the pixels of one of Pillow's tiles, as in `RGB;16B`."""
    return str(tile[3] if isinstance(tile[3], str) else tile[3][0])


def _with_other_byte(tile: Any) -> Any:
    mode = _raw_mode(tile)[:-1] + _OTHER_BYTE[_raw_mode(tile)[-1]]
    parts = (*tile[:3], mode if isinstance(tile[3], str) else (mode, *tile[3][1:]))
    return tuple.__new__(type(tile), parts)  # a named tuple since Pillow 11, and a plain one before
