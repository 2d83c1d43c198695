"""Bringing deep and transparent images to the opaque 8-bit form in which a viewer would show them."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Levels = tuple[float, float]  # the values that are shown as black and as white

_USUAL_WHITES = (1, 255, 65535)
_OVERSHOOT = 1.1  # resampling and noise carry a few values past the ends of their range
_NO_DATA, _HUGE = (-9999, -99999, -32767, -32768), 1e30  # as maps and scanners mark what they have not measured
_STRAY_SHARE = 1e-4  # of an image's pixels, such as a sensor's hot ones
_FAR_OUT = 8  # times the range that nine in ten images keep to
_LIGHT = 200  # a brightness that is hard to tell from a white ground
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep(image: Image.Image) -> bool:
    """Tell from its header whether an image has more than 8 bits for each value."""
    return _is_deep_grey(image) or _is_deep_colour(image)


def deep_values(image: Image.Image, again: Image.Image) -> NDArray[np.float32]:
    """Return a deep image's values, upright. `again` is the same file, opened a second time."""
    if _is_deep_grey(image):
        return np.asarray(ImageOps.exif_transpose(image), np.float32)
    # Pillow keeps only the high byte of 16-bit colour. Told that the byte order is the other one, it keeps the low.
    again.tile = [_with_other_byte(tile) for tile in again.tile]  # type: ignore[attr-defined]
    high, low = (np.asarray(ImageOps.exif_transpose(half), np.float32) for half in (image, again))
    return high * 256 + low


def extremes(values: NDArray[np.float32]) -> tuple[float, float]:
    """Return the smallest and the largest value, leaving out opacity, a few stray pixels and marks for "no data"."""
    colours = values[..., :3] if values.ndim == 3 else values
    measured = colours[(np.abs(colours) < _HUGE) & ~np.isin(colours, _NO_DATA)]
    if not measured.size:
        return 0.0, 0.0
    smallest, largest = np.quantile(measured, [_STRAY_SHARE, 1 - _STRAY_SHARE], method="nearest")
    return min(float(smallest), 0.0), max(float(largest), 0.0)


def levels_for(found: Iterable[tuple[float, float]]) -> Levels:
    """Choose black and white for images with these extremes. Cameras often fill only 10 or 12 of the 16 bits."""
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


def in_eight_bits(values: NDArray[np.float32], levels: Levels | None) -> Image.Image:
    """Without levels from its data set, an image is judged by its own values."""
    black, white = levels or levels_for([extremes(values)])
    scaled = np.nan_to_num((values.clip(black, white) - black) / (white - black) * 255)
    if values.ndim == 3:
        scaled[..., 3:] = values[..., 3:] / 257  # opacity always fills its range
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def on_a_ground(image: Image.Image) -> Image.Image:
    """Lay a transparent image on white, or on black if most of what it shows is nearly white itself."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    counts = image.convert("L").histogram(image.getchannel("A"))
    ground = "black" if sum(counts[_LIGHT:]) > sum(counts[:_LIGHT]) else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def as_in_the_first_version(image: Image.Image) -> Image.Image:
    """Return the image as the models of version 1 were trained on it."""
    if _is_deep_grey(image):
        values = np.asarray(image, np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        return Image.fromarray((values / top * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_deep_colour(image: Any) -> bool:
    return image.format in ("PNG", "TIFF") and _raw_mode(image.tile[0])[:-1] in ("RGB;16", "RGBA;16")


def _raw_mode(tile: Any) -> str:
    """Return how the file lays out the pixels of one of Pillow's tiles, as in `RGB;16B`."""
    return str(tile[3] if isinstance(tile[3], str) else tile[3][0])


def _with_other_byte(tile: Any) -> Any:
    mode = _raw_mode(tile)[:-1] + _OTHER_BYTE[_raw_mode(tile)[-1]]
    parts = (*tile[:3], mode if isinstance(tile[3], str) else (mode, *tile[3][1:]))
    return tuple.__new__(type(tile), parts)  # a named tuple since Pillow 11, and a plain one before
