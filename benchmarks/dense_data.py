"""Reading the tasks of `arena_dense.py`, without the product."""

from xml.etree import ElementTree

import numpy as np
from PIL import Image


def images_of(part):
    folder = next((part / name for name in ("images", "JPEGImages") if (part / name).is_dir()), part)
    return sorted(folder.iterdir())


def pixels(path):
    return np.array(Image.open(path).convert("RGB"))


def mask_of(image):
    return np.array(Image.open(image.parent.with_name("masks") / f"{image.stem}.png"))


def boxes_of(image):
    """Return (name, left, top, right, bottom) for each object."""
    tree = ElementTree.parse(image.parent.with_name("Annotations") / f"{image.stem}.xml")
    return [
        (entry.findtext("name"), *(float(entry.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")))
        for entry in tree.iter("object")
    ]


def reduced(image, scale):
    """Return an image reduced by antialiased bicubic, and the part of the image that this covers."""
    rows, columns = (side // scale for side in image.shape[:2])
    large = image[: rows * scale, : columns * scale]
    return np.array(Image.fromarray(large).resize((columns, rows), Image.BICUBIC)), large
