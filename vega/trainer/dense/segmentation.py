"""The loss and the metric of segmentation."""

from typing import Any

import torch
from torch import Tensor, nn

from vega.config.binding import NonNegative
from vega.networks.assembly import main_tensor
from vega.problems.dense import IGNORED
from vega.trainer.batches import main_output
from vega.trainer.metrics import MetricBase


def at_size(scores: Tensor, size: torch.Size | tuple[int, ...]) -> Tensor:
    """Return maps of scores at a mask's size. They are smaller if the network has seen a reduced image."""
    return scores if scores.shape[2:] == size else nn.functional.interpolate(scores, tuple(size), mode="bilinear")


class DiceCrossEntropyLoss(nn.Module):
    """Cross-entropy plus `dice_weight` times the Dice loss, in which each class of a batch counts alike."""

    def __init__(self, dice_weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.dice_weight = dice_weight

    def forward(self, output: object, target: Tensor) -> Tensor:
        scores = at_size(main_tensor(output).float(), target.shape[1:])
        classes, counted = scores.shape[1], (target != IGNORED).flatten().float()
        # A row for each class, since a CPU is ten times slower on a softmax over a few neighboring values.
        logs = scores.transpose(0, 1).reshape(classes, -1).contiguous().log_softmax(0)
        true = target.flatten().clamp_min(0)
        of_true = logs.gather(0, true[None])[0]
        entropy = -(of_true * counted).sum() / counted.sum().clamp_min(1)
        shared, sizes = (logs.new_zeros(classes).index_add(0, true, own) for own in (of_true.exp() * counted, counted))
        dice, occurs = 2 * shared / (logs.exp() @ counted + sizes).clamp_min(1), sizes > 0
        return entropy + self.dice_weight * ((1 - dice) * occurs).sum() / occurs.sum().clamp_min(1)


def confusions(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """Return how many pixels of each true class, by row, got each answer."""
    pairs = torch.where(target == IGNORED, classes**2, target * classes + predicted).flatten()
    counts = pairs.new_zeros(classes**2 + 1).index_add_(0, pairs, torch.ones_like(pairs))
    return counts[:-1].view(classes, classes)


def class_ious(counts: Tensor) -> Tensor:
    """Return each class's intersection over union, which is NaN if it is neither true nor predicted anywhere."""
    return counts.diag().double() / (counts.sum(0) + counts.sum(1) - counts.diag())


def predicted_classes(output: object, target: Tensor) -> Tensor:
    """Return the likeliest class of each pixel of a mask."""
    return at_size(main_output(output), target.shape[1:]).max(1).indices  # `argmax` is several times slower


class MeanIoU(MetricBase):
    """The intersection over union of all pixels of a split: `miou` is the mean, and `iou_N` that of class number N."""

    __metric_name__ = "miou"
    objective = "MAX"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._counts: Any = 0

    def __call__(self, output: object, target: Tensor) -> None:
        if target.dim() != 3 or main_tensor(output).dim() != 4:
            raise ValueError(f"miou needs a mask for each item, and got targets {list(target.shape)}")
        self._counts += confusions(predicted_classes(output, target), target.long(), main_tensor(output).shape[1])

    def summary(self) -> dict[str, float]:
        ious = class_ious(self._counts.cpu())
        each = {f"iou_{number}": float(iou) for number, iou in enumerate(ious) if not iou.isnan()}
        return {"miou": float(ious.nanmean()), **each}
