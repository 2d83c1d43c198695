"""Telling from the flags, or else from a folder's layout, whether it is data for a dense problem. Needs no torch."""

import re
from collections.abc import Sequence

from vega.datasets.dense.box_labels import find_labels
from vega.datasets.dense.layout import File, files_below
from vega.datasets.dense.masks import has_masks
from vega.datasets.images.decoding import upright_size
from vega.datasets.images.listing import SUFFIXES
from vega.errors import InputError
from vega.presets import Request

DENSE_PROBLEMS = ("segmentation", "detection", "superresolution")


def dense_problem(request: Request) -> str | None:
    """Return one of `DENSE_PROBLEMS`, or None for any other data. Raises InputError if the flags disagree."""
    problem = re.sub(r"[\s_-]", "", request.problem.lower()) if request.problem else None
    flags = {"segmentation": ("--ignore-value", request.ignore_value), "superresolution": ("--scale", request.scale)}
    for own, (flag, value) in flags.items():
        if value is not None and (problem := problem or own) != own:
            raise InputError(f"{flag} has no meaning for {request.problem or 'segmentation'}")
    if problem in DENSE_PROBLEMS and request.targets:
        raise InputError("--target names a column, but this problem takes a folder of images and no table")
    if problem or request.targets or not request.data.is_dir():
        return problem if problem in DENSE_PROBLEMS else None
    images, labels = files_below(request.data, SUFFIXES), find_labels(request.data)
    has_boxes = labels is not None and not labels.may_be_classes
    if has_masks(images):
        if has_boxes:
            raise InputError(f"{request.data} has both masks and boxes; give --problem segmentation or detection")
        return "segmentation"
    if _are_pairs(images):
        return "superresolution"
    return "detection" if has_boxes else None


def unused_boxes(request: Request) -> list[str]:
    """Return a warning if folders that are taken for classes come with boxes."""
    if request.problem or (labels := find_labels(request.data)) is None:
        return []
    boxes = f"the boxes in files such as {labels.files[0].name}"
    return [f"the folders are taken for classes, and {boxes} are not used; --problem detection learns those"]


def _are_pairs(images: Sequence[File]) -> bool:
    """Tell the folders `lr` and `hr` of small and large images from two classes with those names."""
    small, large = (next((image for image in images if image.lies_in({word})), None) for word in ("lr", "hr"))
    if not (small and large and small.stem.startswith(large.stem)):
        return False
    return any(upright_size(small.path) == tuple(side // n for side in upright_size(large.path)) for n in (2, 3, 4))
