"""Turning images in memory into the bytes of PNG files. The shipped file takes bytes, so the model must learn those."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vega.errors import InputError

_WHITE = 255
_CHANNELS = (1, 3, 4)
_ROUNDING_NOISE = 0.01  # of a level, which float32 and a division by 255 stay well within
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class PixelScale:
    """The values that become 0 and 255 in the saved images, with a remark for the user unless that changes nothing."""

    black: float = 0
    white: float = _WHITE
    remark: str | None = None

    @classmethod
    def of(cls, collections: Sequence[Iterable[object]]) -> Self:
        """Choose one scale for all images, so that their brightness stays comparable."""
        low, high, are_whole, are_bytes_over_255, are_integers = math.inf, -math.inf, True, True, True
        for images in collections:
            for number, image in enumerate(images):
                if _is_in_bytes(image):
                    break  # as all of them then are, which `save_image` verifies
                pixels = _channels_last(image, f"image {number}")
                if not np.isfinite(pixels).all():
                    raise InputError(f"image {number} has a pixel that is not a finite number")
                low, high = min(low, float(pixels.min())), max(high, float(pixels.max()))
                are_integers &= pixels.dtype.kind in "iu"
                are_whole = are_whole and _are_whole(pixels)
                are_bytes_over_255 = are_bytes_over_255 and _are_whole(pixels * float(_WHITE))
        if low > high:
            return cls()
        takes = "The shipped file takes bytes, so give it"
        if low >= 0 and high <= 1 + _ROUNDING_NOISE / _WHITE and not are_integers:
            done = "multiplied by 255" if are_bytes_over_255 else "multiplied by 255 and rounded to 8 bits"
            return cls(0, 1, f"the pixels lie between 0 and 1, and are {done}. {takes} round(255 * x)")
        if low >= 0 and high <= _WHITE:
            return cls(remark=None if are_whole else f"the pixels are rounded to whole numbers. {takes} round(x)")
        if low == high:
            raise InputError(f"every pixel of every image is {low:g}")
        formula = f"round(255 * (x {'+' if low < 0 else '-'} {abs(low):.7g}) / {high - low:.7g})"
        found = f"the pixels lie between {low:.7g} and {high:.7g}, and that range is reduced to 8 bits"
        advice = ". If the images were normalized, it is better to give them as they were before" if low < 0 else ""
        return cls(low, high, f"{found}. {takes} {formula}{advice}")


def is_image(item: Any) -> bool:
    """Tell whether one input is an image, as opposed to a row of a table."""
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) in (2, 3)


def as_array(values: Any) -> NDArray[Any]:
    """Return a NumPy array of anything like one, including a tensor on a GPU or in bfloat16."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(values)


def save_image(image: Any, scale: PixelScale, path: Path, name: str) -> None:
    """Write an array, a tensor or a Pillow image as a PNG file. `name` is what an error calls it."""
    if isinstance(image, Image.Image) and _is_in_bytes(image):
        picture = image if image.mode in _PNG_MODES else image.convert("RGB")
        picture.save(path, compress_level=1, exif=image.getexif())  # which may say that it lies on its side
        return
    pixels = _channels_last(image, name)
    if pixels.dtype != np.uint8:
        levels = (pixels.astype(np.float64) - scale.black) * (_WHITE / (scale.white - scale.black))
        # A dataset that augments gives other values on each reading, so a few may lie outside the range.
        if scale == PixelScale() and not (_are_whole(levels) and 0 <= levels.min() <= levels.max() <= _WHITE):
            raise InputError(f"{name} holds {pixels.dtype}, unlike the first image; give all images in the same way")
        pixels = levels.round().clip(0, _WHITE).astype(np.uint8)
    Image.fromarray(pixels).save(path, compress_level=1)


def _is_in_bytes(image: Any) -> bool:
    if isinstance(image, Image.Image):
        return image.mode != "F" and not image.mode.startswith("I")
    return bool(as_array(image).dtype == np.uint8)


def _are_whole(values: NDArray[Any]) -> bool:
    return values.dtype.kind != "f" or bool(np.abs(values - values.round()).max() < _ROUNDING_NOISE)


def _channels_last(image: Any, name: str) -> NDArray[Any]:
    """Return an image as rows x columns if it is gray, and else as rows x columns x channels."""
    pixels = as_array(image)
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    has_channels = pixels.ndim == 3 and pixels.shape[2] in _CHANNELS
    if not (pixels.ndim == 2 or has_channels) or not pixels.size or pixels.dtype.kind not in "biuf":
        forms = "H x W, H x W x C or C x H x W numbers, with 1, 3 or 4 channels"
        raise InputError(f"{name} holds {pixels.dtype} in the shape {list(pixels.shape)}, and must be {forms}")
    return pixels[..., 0] if has_channels and pixels.shape[2] == 1 else pixels
