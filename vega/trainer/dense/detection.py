"""The loss and the metric of detection. Targets are as `vega.datasets.boxes.Boxes` holds them."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vega.config.binding import NonNegative
from vega.datasets.boxes import CLASS, IS_UNSURE, NOTHING
from vega.networks.assembly import main_tensor
from vega.problems.dense import BOX_OUTPUTS, BOX_REACH, LARGEST_EXPONENT, MOST_BOXES_A_CLASS, PRIOR, detections
from vega.trainer.batches import main_output
from vega.trainer.metrics import MetricBase

_CORE, _LEAST_CORE_CELLS = 0.2, 0.75  # the half axes of the ellipse whose cells learn a box, in its sides and in cells
_TINY = 1e-9


class DetectionLoss(nn.Module):
    """The quality focal loss (Li and others, 2020) on all cells, and GIoU on those in the middle of an object."""

    def __init__(self, box_weight: NonNegative = 2.0) -> None:
        super().__init__()
        self.box_weight = box_weight

    def forward(self, output: object, target: Tensor) -> Tensor:
        outputs = main_tensor(output).float()
        rows, columns = outputs.shape[2:]
        ys, xs = (torch.arange(side, device=outputs.device) + 0.5 for side in (rows, columns))
        middles = torch.cartesian_prod(ys, xs).flip(1)
        true = torch.stack([target[..., side] * (rows if side % 2 else columns) for side in range(4)], 2)  # in cells
        owner, weight, counts = _assigned(middles, true, target)
        cells = outputs.flatten(2).mT
        reach = BOX_REACH * cells[..., :BOX_OUTPUTS].clamp(max=LARGEST_EXPONENT).exp()
        boxes = torch.cat([middles - reach[..., :2], middles + reach[..., 2:]], 2)
        iou, giou = _overlap(boxes, true.gather(1, owner[..., None].expand(-1, -1, 4)))
        logits, is_owned = cells[..., BOX_OUTPUTS:] - PRIOR, weight > 0
        classes = target[..., CLASS].gather(1, owner).long().clamp_min(0)
        # A cell's score is to say how good its box is, so that suppression keeps the best.
        wanted = torch.zeros_like(logits).scatter_(2, classes[..., None], (iou.detach() * is_owned)[..., None])
        entropy = nn.functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        focal = (entropy * (logits.sigmoid() - wanted).square()).sum(2)
        classifying = (focal * torch.where(is_owned, weight, counts)).sum()
        total: Tensor = (classifying + self.box_weight * ((1 - giou) * weight).sum()) / weight.sum().clamp_min(1)
        return total


def _assigned(middles: Tensor, true: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return for each cell its object, its weight in learning that, and whether it counts as background otherwise.

    A cell belongs to the object to whose middle it is nearest for that object's size. Large objects have many more
    cells than small ones, which the weights partly make up for.
    """
    exists, is_unsure = target[..., CLASS] != NOTHING, target[..., IS_UNSURE] > 0
    centers, sides = (true[..., :2] + true[..., 2:]) / 2, true[..., 2:] - true[..., :2]
    across, down = ((middles[:, axis, None] - centers[:, None, :, axis]).abs() for axis in (0, 1))
    axes = (_CORE * sides).clamp_min(_LEAST_CORE_CELLS)[:, None]
    distances = (across / axes[..., 0]).square() + (down / axes[..., 1]).square()
    nearest, owner = distances.masked_fill((is_unsure | ~exists)[:, None], torch.inf).min(2)
    is_owned = (nearest <= 1).float()
    shares = torch.zeros_like(sides[..., 0]).scatter_add_(1, owner, is_owned).gather(1, owner).clamp_min(1).rsqrt()
    weight = is_owned * shares * (is_owned.sum() / (is_owned * shares).sum().clamp_min(_TINY))
    is_inside = (2 * across <= sides[:, None, :, 0]) & (2 * down <= sides[:, None, :, 1])
    return owner, weight, (~(is_inside & (is_unsure & exists)[:, None]).any(2)).float()


def _overlap(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU (Rezatofighi and others, 2019) of pairs of boxes."""

    def area(first: Tensor, last: Tensor) -> Tensor:
        sides = (last - first).clamp_min(0)
        return sides[..., 0] * sides[..., 1]

    (first, last), (others_first, others_last) = boxes.chunk(2, -1), others.chunk(2, -1)
    shared = area(first.maximum(others_first), last.minimum(others_last))
    union = area(first, last) + area(others_first, others_last) - shared + _TINY
    hull = area(first.minimum(others_first), last.maximum(others_last)) + _TINY
    return shared / union, shared / union - 1 + union / hull


def average_precisions(found: Sequence[NDArray[Any]], true: Sequence[NDArray[Any]], classes: int) -> NDArray[Any]:
    """Return COCO's average precision by (IoU from 0.5 to 0.95, class), or NaN for a class without an object.

    Each image has its `detections` in `found`, and its rows of boxes in `true`.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def collection(entries: list[tuple[int, float, Sequence[float], dict[str, float]]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(true))],
            "categories": [{"id": number} for number in range(classes)],
            "annotations": [
                {"id": n, "image_id": image, "category_id": int(label), "bbox": [x, y, r - x, b - y], "area": 1, **more}
                for n, (image, label, (x, y, r, b), more) in enumerate(entries, start=1)
            ],
        }
        coco.createIndex()
        return coco

    rows = [(image, row) for image, own in enumerate(true) for row in own.tolist() if row[CLASS] != NOTHING]
    answers = [(image, row) for image, own in enumerate(found) for row in own.tolist()]
    with redirect_stdout(io.StringIO()):  # it prints each step
        truth = collection([(image, row[CLASS], row[:4], {"iscrowd": int(row[IS_UNSURE])}) for image, row in rows])
        scoring = COCOeval(truth, collection([(i, row[0], row[2:], {"score": row[1]}) for i, row in answers]), "bbox")
        scoring.params.areaRng, scoring.params.maxDets = scoring.params.areaRng[:1], [MOST_BOXES_A_CLASS]
        scoring.evaluate()
        scoring.accumulate()
    precisions = scoring.eval["precision"][..., 0, 0].mean(1)
    return np.where(precisions < 0, np.nan, precisions)


class CocoMap(MetricBase):
    """COCO's mean average precision, by pycocotools: `map` over IoUs from 0.5 to 0.95, and `map50` at 0.5."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._found: list[NDArray[Any]] = []
        self._true: list[NDArray[Any]] = []

    def __call__(self, output: object, target: Tensor) -> None:
        outputs = main_output(output).cpu().numpy()
        if target.shape[2:] != (6,) or outputs.ndim != 4:
            raise ValueError(f"map needs the boxes of a DetectionDataset, and got targets {list(target.shape)}")
        self._classes = outputs.shape[1] - BOX_OUTPUTS
        self._found += map(detections, outputs)
        self._true += list(target.cpu().numpy())

    def summary(self) -> dict[str, float]:
        precisions = torch.from_numpy(average_precisions(self._found, self._true, self._classes))
        values = {"map": float(precisions.nanmean()), "map50": float(precisions[0].nanmean())}
        return {name: values[name] for name in self.objective}

    @property
    def objective(self) -> dict[str, str]:
        return {"map": "MAX", "map50": "MAX"}


class CocoMap50(CocoMap):
    """As `map`, with `map50` as the main figure."""

    @property
    def objective(self) -> dict[str, str]:
        return {"map50": "MAX", "map": "MAX"}
