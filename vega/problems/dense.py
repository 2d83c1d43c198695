"""Segmentation, detection and super-resolution, in which a model gives a map of (channel, row, column) for an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.problems.base import Columns, ProblemType, Target
from vega.problems.builtin import listed

IGNORED = -100  # the class of a pixel that counts for nothing, as torch's losses have it

# A detector's first channels give the distances from a cell's middle to its box's left, top, right and bottom. Each is
# BOX_REACH times the exponential of the output, in cells. The other channels are the classes' logits plus PRIOR, so
# that an untrained network finds next to nothing.
BOX_OUTPUTS, BOX_REACH, LARGEST_EXPONENT, PRIOR = 4, 2.0, 6.0, 4.0
LEAST_PROBABILITY, MOST_OVERLAP, MOST_BOXES_A_CLASS = 0.05, 0.5, 300

_REARRANGING = ("RandomHorizontalFlip", "RandomVerticalFlip", "RandomTranspose", "ToTensor")


class DenseProblem(ProblemType):
    """What the three have in common. Their `decode` gives one array for each item, in the column `prediction`."""

    def check_outputs(self, shape: Sequence[int], size: int) -> None:
        if len(shape) != 3:
            given = " x ".join(map(str, shape))
            raise ValueError(f"the network gives {given} values an item, and not a map of channels x rows x columns")
        if (needed := self._channels(size)) is not None and shape[0] != needed:
            raise ValueError(f"the network gives {shape[0]} channels, but {size} classes need {needed}")

    def panel(self, target: Target) -> dict[str, str]:
        return {f"{len(target.classes):,} classes": listed(target.classes)} if target.classes else {}

    def _channels(self, classes: int) -> int | None:
        return None


class Segmentation(DenseProblem):
    """Each pixel belongs to one class, or is ignored as class -100. A model gives a map of logits for each class."""

    target = "mask"
    loss = "DiceCrossEntropyLoss"
    metrics = ("miou",)

    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        return {"prediction": list(outputs.argmax(1))}

    def agreement(self, outputs: NDArray[Any], reference: NDArray[Any]) -> dict[str, float]:
        return {"same_class": float((outputs.argmax(1) == reference.argmax(1)).mean())}

    def _channels(self, classes: int) -> int:
        return classes


class Detection(DenseProblem):
    """An image has any number of objects, each with a class and a box. Each cell of a model's map proposes one."""

    target = "boxes"
    loss = "DetectionLoss"
    metrics = ("map",)

    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        return {"prediction": [detections(own) for own in outputs]}

    def _channels(self, classes: int) -> int:
        return BOX_OUTPUTS + classes


class SuperResolution(DenseProblem):
    """The target is the image at a larger size. A model takes and gives values from 0 to 1."""

    target = "image"
    loss = "L1Loss"
    metrics = ("psnr", "ssim")

    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        return {"prediction": list((outputs * 255).round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1))}

    def keeps_label(self, transform: object) -> bool:
        # Any other would recolor or resample the small image in a way that its target does not share.
        return type(transform).__name__ in _REARRANGING


def detections(outputs: NDArray[Any]) -> NDArray[np.float32]:
    """Return what one image's map finds, by class and then by falling probability.

    A row holds the class, the probability, and the left, top, right and bottom as fractions of the image's sides.
    """
    rows, columns = outputs.shape[1:]
    middles = np.tile(np.stack(np.meshgrid(np.arange(columns), np.arange(rows))) + 0.5, (2, 1, 1))
    reach = BOX_REACH * np.exp(np.minimum(outputs[:BOX_OUTPUTS], LARGEST_EXPONENT))
    corners = (middles + reach * np.reshape([-1, -1, 1, 1], (4, 1, 1))).reshape(4, -1).T
    boxes = (corners / [columns, rows, columns, rows]).clip(0, 1)
    logits = outputs[BOX_OUTPUTS:].reshape(-1, len(boxes)) - PRIOR
    found = [
        [number, probabilities[cell], *boxes[cell]]
        for number, probabilities in enumerate(np.exp(-np.logaddexp(0, -np.nan_to_num(logits, nan=-np.inf))))
        for cell in _unsuppressed(boxes, probabilities)
    ]
    return np.array(found, np.float32).reshape(-1, 6)


def _unsuppressed(boxes: NDArray[Any], probabilities: NDArray[Any]) -> list[int]:
    """Return the boxes that greedy non-maximum suppression keeps."""
    likely = np.flatnonzero(probabilities > LEAST_PROBABILITY)
    waiting, kept = likely[np.argsort(-probabilities[likely], kind="stable")], list[int]()
    while len(waiting) and len(kept) < MOST_BOXES_A_CLASS:
        kept.append(waiting[0])
        waiting = waiting[1:][overlaps(boxes[waiting[:1]], boxes[waiting[1:]])[0] <= MOST_OVERLAP]
    return kept


def overlaps(boxes: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """Return the intersection over union of each box with each of the others."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clip(0).prod(2)
    areas = [(own[:, 2:] - own[:, :2]).prod(1) for own in (boxes, others)]
    ratios: NDArray[Any] = shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12)
    return ratios
