"""One image file to an array of a set size, upright and without transparency."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vega.errors import InputError

MAX_PIXELS = 150_000_000
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit of our own


@dataclass(frozen=True, kw_only=True)
class Sizing:
    rows: int
    columns: int
    crop: bool = False  # keep the proportions and cut off the ends, rather than squeeze

    @classmethod
    def stored(cls, preprocessing: Mapping[str, Any]) -> "Sizing | None":
        """Return the sizing in a model's preprocessing, or None if that describes no images."""
        if preprocessing.get("kind") != "images":
            return None
        return cls(rows=preprocessing["rows"], columns=preprocessing["columns"], crop=preprocessing["crop"])


def decode(path: Path, sizing: Sizing, channels: int) -> NDArray[np.uint8]:
    """Return (channel, row, column). Raises InputError, naming the file."""
    with _opened(path) as image:
        side = max(sizing.rows, sizing.columns)
        image.draft(None, (2 * side, 2 * side))  # a JPEG decodes several times faster at a fraction of its size
        picture = _opaque(ImageOps.exif_transpose(image)).convert("RGB" if channels == 3 else "L")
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


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # converting would clip these to white
        values = np.asarray(image, np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        return Image.fromarray((values / top * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
