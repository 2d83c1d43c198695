"""Finding and reading masks, whichever way they name a pixel's class. Needs no torch.

Each pixel is read as one number, its code: a gray value as it is, and a color as `COLORED` plus its 24 bits. So files
of different modes agree. Only where all files have one palette is the code the index in that.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vega.datasets.dense import layout
from vega.datasets.dense.layout import IMAGE_WORDS, File
from vega.datasets.images.decoding import opened_image
from vega.datasets.images.listing import SUFFIXES
from vega.errors import InputError

COLORED = 2**24
MOST_CLASSES = 254
# The 19 classes on which Cityscapes scores, by their values in its `labelIds` files.
CITYSCAPES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
CITYSCAPES_IGNORED = sorted(set(range(34)) - CITYSCAPES.keys())

_VOC, _CITYSCAPES = {"segmentationclass"}, {"gtfine"}
_MASK_WORDS = {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "gt", "trimaps"}
_MASK_WORDS |= _VOC | _CITYSCAPES
_ROLES = _MASK_WORDS | IMAGE_WORDS
_NEITHER = {"segmentationobject", "gtcoarse", "imagesets"}
_ENDING = re.compile(r"[_.-](masks?|labels?|seg|segmentation|gt|l|image|img|sat|leftimg8bit|gtfine_labelids)$")
_SUSPICIOUSLY_MANY = 24  # values in one mask


def has_masks(files: Sequence[File]) -> bool:
    """Tell whether these images are laid out as some in a folder for masks, and others that those belong to."""
    if not (keys := {_key(file) for file in files if _is_mask(file)}):
        return False
    tops = {file.folders[0].lower() for file in files if file.folders}
    return {"images", "masks"} <= tops or any(_key(file) in keys for file in files if not _is_mask(file))


def _is_mask(file: File) -> bool:
    return file.lies_in(_MASK_WORDS) or file.stem.endswith("_mask")


def _key(file: File) -> layout.Key:
    return file.key(_ROLES, _ENDING)


class MaskFolder:
    """The images below a folder, by split, and their masks."""

    def __init__(self, root: Path) -> None:
        files = [file for file in layout.files_below(root, SUFFIXES) if not file.lies_in(_NEITHER)]
        masks = [file for file in files if _is_mask(file)]
        images = [file for file in files if not _is_mask(file)]
        images = [file for file in images if file.lies_in(IMAGE_WORDS)] or images
        if not (masks and images):
            raise InputError(f"{root} needs the folders `images` and `masks`, with a file of the same name in each")
        if is_cityscapes := any(mask.lies_in(_CITYSCAPES) for mask in masks):  # whose test masks are blank
            masks = [mask for mask in masks if mask.stem.endswith("_labelids") and mask.split != "test"]
        self.is_cityscapes, self._masks, lists = is_cityscapes, _keyed(masks), None
        if any(mask.lies_in(_VOC) for mask in masks):  # most of its images are there for detection alone
            lists = layout.listed_stems(root, "Segmentation")
            if "train" not in lists:
                images = [image for key, image in _keyed(images).items() if key in self._masks]
        splits = layout.by_split(images, lists).items()
        # A folder of test images often comes without masks, to be predicted.
        self.images = {name: own for name, own in splits if name == "train" or _keyed(own).keys() & self._masks.keys()}

    def pairs(self, split: str) -> list[tuple[File, File]]:
        """Return a split's images with their masks. A folder without that split is taken to be it."""
        return layout.paired(_keyed(self.images.get(split) or self.images["train"]), self._masks, "mask")


def _keyed(files: Sequence[File]) -> dict[layout.Key, File]:
    return layout.keyed(files, _ROLES, _ENDING)


def read_codes(path: Path, by_index: bool) -> NDArray[np.int32]:
    """Return the code of each pixel of a mask."""
    with opened_image(path) as image:
        return _codes(ImageOps.exif_transpose(image), by_index)


def _codes(image: Image.Image, by_index: bool) -> NDArray[np.int32]:
    if image.mode in ("L", "F") or image.mode.startswith("I") or (by_index and image.mode == "P"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() >= 2**16 or (values != values.astype(np.int32)).any():
            raise ValueError("a mask must hold whole numbers from 0 to 65,535")
        return np.asarray(values, np.int32)
    colors = np.asarray(image.convert("RGBA")).astype(np.int32)
    return _coded(np.where(colors[..., 3:] > 0, colors[..., :3], 0))  # what is not painted is black


def _coded(colors: NDArray[Any]) -> NDArray[np.int32]:
    red, green, blue = np.moveaxis(colors, -1, 0)
    coded = np.where((red == green) & (red == blue), red, COLORED + (red << 16 | green << 8 | blue))
    return np.asarray(coded, np.int32)


def color_of(code: int) -> tuple[int, int, int]:
    """Return the color that a code stands for."""
    return (code >> 16 & 255, code >> 8 & 255, code & 255) if code >= COLORED else (code, code, code)


def name_of(code: int) -> str:
    """Return a code as people write it, such as `3` or `#ff0000`."""
    return f"#{code - COLORED:06x}" if code >= COLORED else str(code)


def code_of(written: int | str) -> int:
    """Return the code of a number or of a color such as `#ff0000`. Raises ValueError for anything else."""
    if match := re.fullmatch(r"#([0-9a-fA-F]{6})", str(written).strip()):
        return int(_coded(np.frombuffer(bytes.fromhex(match[1]), np.uint8).astype(np.int32)))
    if not str(written).strip().isdecimal():
        raise ValueError(f"{written!r} is neither a whole number nor a color such as '#ff0000'")
    return int(written)


def describe_mask(path: Path) -> dict[str, Any]:
    """Return a mask's `size`, `codes` and `checksum`, and for a palette image the `indices` that have those codes."""
    with opened_image(path) as image:
        is_lossy, upright = image.format == "JPEG", ImageOps.exif_transpose(image)
        values = np.unique(codes := _codes(upright, by_index=True))
        is_blurred = len(values) > _SUSPICIOUSLY_MANY and 2 * _solid_values(codes) < len(values)
        if is_blurred or len(values) > (2 if is_lossy else MOST_CLASSES + 1):
            cause = "it is a JPEG, which blurs them" if is_lossy else "was it blurred, resized or once saved as JPEG?"
            raise ValueError(f"it has {len(values):,} different values, and a mask needs one for each class; {cause}")
        found: dict[str, Any] = {"size": list(upright.size[::-1]), "codes": values.tolist()}
        found["checksum"] = zlib.crc32(codes.tobytes())
        if upright.mode == "P":
            colors = np.array([*(upright.getpalette() or ()), *[0] * 768][:768], np.int32).reshape(-1, 3)
            found |= {"indices": found["codes"], "codes": _coded(colors[values]).tolist()}
        return found


def _solid_values(codes: NDArray[np.int32]) -> int:
    """Count the values that fill an area. Those that blur or a lossy format has added lie only along the edges."""
    inner = codes[:-1, :-1]
    return len(np.unique(inner[(inner == codes[1:, :-1]) & (inner == codes[:-1, 1:]) & (inner == codes[1:, 1:])]))


def shared_palette(masks: Sequence[Mapping[str, Any]]) -> dict[int, int] | None:
    """Return the code of each index if all masks are palette images that agree, as programs may reorder a palette."""
    if not all("indices" in mask for mask in masks):
        return None
    pairs = {pair for mask in masks for pair in zip(mask["indices"], mask["codes"], strict=True)}
    return dict(pairs) if len(dict(pairs)) == len(pairs) else None


def usually_ignored(codes: Sequence[int]) -> list[int]:
    """Return [255] where that stands apart from classes that are numbered from 0 or 1, as is the custom."""
    others = [code for code in codes if code != 255]
    return [255] if 255 in codes and len(others) > 1 and max(others) < max(4 * len(others), 40) else []
