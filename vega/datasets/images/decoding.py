"""One image file to an array of a set size, upright and without transparency."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vega.datasets.images import tones
from vega.datasets.preparation import FIRST, data_preparation
from vega.errors import InputError

MAX_PIXELS = 150_000_000
_MOST_THREADS = 16  # more gain little, since each needs Python's lock between Pillow's calls
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit of our own


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """How files become arrays. A model stores this, so that new images are decoded as its own were."""

    rows: int
    columns: int
    crop: bool = False  # keep the proportions and cut off the ends, rather than squeeze
    version: int = field(default_factory=data_preparation)
    levels: tones.Levels | None = None  # of the data set's deep images

    @classmethod
    def stored(cls, preprocessing: Mapping[str, Any]) -> "Sizing | None":
        """Return the sizing in a model's preprocessing, or None if that gives no size of images."""
        if preprocessing.get("kind") != "images" or "rows" not in preprocessing:
            return None
        size = {key: preprocessing[key] for key in ("rows", "columns", "crop")}
        return cls(**size, version=FIRST).with_tones_of(preprocessing)

    def with_tones_of(self, preprocessing: Mapping[str, Any]) -> "Sizing":
        """Return this size with the version and the levels that a preprocessing names, if it does."""
        levels = preprocessing.get("levels")
        version = preprocessing.get("version", self.version)
        return replace(self, version=version, levels=(levels[0], levels[1]) if levels else self.levels)

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"rows": self.rows, "columns": self.columns, "crop": self.crop}
        if self.version != FIRST:
            stored["version"] = self.version
        return stored | ({"levels": list(self.levels)} if self.levels else {})


def decode(path: Path, sizing: Sizing, channels: int) -> NDArray[np.uint8]:
    """Return (channel, row, column). Raises InputError, naming the file."""
    with _opened(path) as image:
        side = max(sizing.rows, sizing.columns)
        image.draft(None, (2 * side, 2 * side))  # a JPEG decodes several times faster at a fraction of its size
        if sizing.version == FIRST:
            picture = tones.as_in_the_first_version(ImageOps.exif_transpose(image))
        elif tones.is_deep(image):
            picture = tones.on_a_ground(tones.in_eight_bits(_deep_values(path, image), sizing.levels))
        else:
            picture = tones.on_a_ground(ImageOps.exif_transpose(image))
        picture = picture.convert("RGB" if channels == 3 else "L")
        if picture.size != (size := (sizing.columns, sizing.rows)):
            fit = ImageOps.fit if sizing.crop else Image.Image.resize
            picture = fit(picture, size, Image.Resampling.BILINEAR)
        return np.asarray(picture).reshape(sizing.rows, sizing.columns, channels).transpose(2, 0, 1)


def describe_image(path: Path) -> tuple[int, int, bool]:
    """Return rows, columns and whether it is grey, from the header alone."""
    with _opened(path) as image:
        sideways = image.format != "PNG" and image.getexif().get(_ORIENTATION) in _SIDEWAYS
        columns, rows = image.size[::-1] if sideways else image.size
        return rows, columns, Image.getmodebase(image.mode) == "L" and image.mode != "P"


def deep_extremes(path: Path) -> tuple[float, float] | None:
    """Return the smallest and largest value of an image of more than 8 bits. Of any other, only the header is read."""
    with _opened(path) as image:
        return tones.extremes(_deep_values(path, image)) if tones.is_deep(image) else None


def decoding_threads() -> int:
    """Return a thread for each core that this process may use.

    Torch's own count will not do: `torchrun` and `srun` set OMP_NUM_THREADS=1, and one thread cannot feed a GPU.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def _deep_values(path: Path, image: Image.Image) -> NDArray[np.float32]:
    with Image.open(path) as again:
        return tones.deep_values(image, again)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except Exception as error:  # a damaged file can raise anything
        unknown = isinstance(error, UnidentifiedImageError)
        cause = (
            "it is not an image in a format that Pillow reads" if unknown else getattr(error, "strerror", None) or error
        )
        raise InputError(f"{path}: {cause}") from error
