"""Gathering a dense model's results on its test images, and drawing the worst of them for the report."""

import base64
import colorsys
import heapq
import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from vega.datasets.boxes import CLASS, IS_UNSURE, NOTHING
from vega.datasets.dense.source import DenseSource
from vega.datasets.dense.whole_images import picture_of
from vega.datasets.splits import Part
from vega.problems.base import ProblemType, Target
from vega.problems.dense import BOX_OUTPUTS, SuperResolution, detections, overlaps
from vega.report.item_results import ClassFigures, ImageResults, Picture, item_results_name
from vega.trainer.batches import main_output
from vega.trainer.dense.detection import average_precisions
from vega.trainer.dense.segmentation import class_ious, confusions, predicted_classes
from vega.trainer.dense.super_resolution import Psnr

Array = NDArray[Any]
_MOST_PICTURES, _SIDE, _GAP = 12, 280, 4
_PICTURE_BYTES = 24_000
_SHOWN_PROBABILITY = 0.4
_DETAIL_SIDE = 64  # of the part of an enlarged image that is shown
_GOLDEN_RATIO = 0.618034  # as a step of hue, it keeps any number of colors apart


def class_color(number: int) -> tuple[int, int, int]:
    """Return the color in which a class is drawn."""
    red, green, blue = colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.85, 0.7 if number % 2 else 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


class PictureRecorder(ABC):
    """Watches the images of a split as they are scored, singly and in their order, and stores `ImageResults`."""

    _panels: ClassVar[str]  # says what a picture shows

    def __init__(self, part: Part) -> None:
        assert isinstance(part.source, DenseSource)
        self._source, self._positions = part.source, part.indices
        self._worst: list[tuple[float, int, str, Array]] = []  # a heap by the score negated
        self._items = 0

    def __call__(self, output: object, target: Tensor) -> None:
        score, caption, prediction = self._judge(main_output(output).cpu(), target.cpu())
        heapq.heappush(self._worst, (-score, self._items, caption, prediction))
        if len(self._worst) > _MOST_PICTURES:
            heapq.heappop(self._worst)
        self._items += 1

    def likely_bytes(self) -> float:
        """Return the rough size of the file, once the first image has been seen."""
        return min(len(self._positions), _MOST_PICTURES) * _PICTURE_BYTES if self._items else 0.0

    def store(self, weights: Path, fitted_to: Mapping[str, Any]) -> None:
        """Write the results beside a file of weights, if every image of the split has been seen."""
        if self._items != len(self._positions):
            return
        pictures = []
        for _, place, caption, prediction in sorted(self._worst, key=lambda entry: (-entry[0], entry[1])):
            position = int(self._positions[place])
            panels = self._draw(*self._source.raw(position), prediction)
            pictures.append(Picture(self._source.name(position), caption, _side_by_side(panels)))
        columns, names = self._class_figures(), Target.of(fitted_to).classes
        classes = [
            ClassFigures(
                name, "#{:02x}{:02x}{:02x}".format(*class_color(number)), [None if np.isnan(f) else f for f in own]
            )
            for number, (name, *own) in enumerate(zip(names, *columns.values(), strict=False))
        ]
        results = ImageResults(
            items=self._items, columns=[*columns], classes=classes, panels=self._panels, worst=pictures
        )
        results.write(weights.with_name(item_results_name(weights.stem.removeprefix("model_"))))

    @abstractmethod
    def _judge(self, outputs: Tensor, target: Tensor) -> tuple[float, str, Array]:
        """Return an image's score, of which lower is worse, that as text, and its prediction."""

    @abstractmethod
    def _draw(self, image: Array, target: Array, prediction: Array) -> list[Image.Image]:
        """Return the panels of an image's picture. The target is as the source has it."""

    def _class_figures(self) -> dict[str, list[float]]:
        """Return a share from 0 to 1, or NaN, for each class, by the heading of the column."""
        return {}


class _Masks(PictureRecorder):
    """Ranks images by the mean IoU of the classes that they have."""

    _panels = "Each image has its true classes on the left, and the predicted ones on the right."
    _counts: Any = 0

    def _judge(self, outputs: Tensor, target: Tensor) -> tuple[float, str, Array]:
        predicted = predicted_classes(outputs, target)
        counts = confusions(predicted, target, outputs.shape[1])
        self._counts = self._counts + counts
        score = float(class_ious(counts)[counts.sum(1) > 0].mean().nan_to_num(1))
        return score, f"mean IoU {score:.1%}", predicted[0].byte().numpy()

    def _draw(self, image: Array, target: Array, prediction: Array) -> list[Image.Image]:
        colors = np.array([(0, 0, 0), *map(class_color, range(len(self._counts)))], np.uint8)  # 0 is what is ignored
        small = _fitted(picture_of(image))
        masks = (Image.fromarray(mask) for mask in (target, prediction[: len(target), : target.shape[1]] + 1))
        painted = (colors[np.asarray(mask.resize(small.size, Image.Resampling.NEAREST))] for mask in masks)
        return [Image.blend(small, Image.fromarray(own), 0.5) for own in painted]

    def _class_figures(self) -> dict[str, list[float]]:
        pixels = self._counts.sum(1).double()
        return {"IoU": class_ious(self._counts).tolist(), "share of the pixels": (pixels / pixels.sum()).tolist()}


class _Objects(PictureRecorder):
    """Ranks images by how many of their objects are missed or made up."""

    _panels = f"Each image has its true boxes on the left, and those above {_SHOWN_PROBABILITY:.0%} on the right."

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self._found: list[Array] = []
        self._true: list[Array] = []

    def _judge(self, outputs: Tensor, target: Tensor) -> tuple[float, str, Array]:
        self._classes = outputs.shape[1] - BOX_OUTPUTS
        self._found.append(found := detections(outputs[0].numpy()))
        self._true.append(true := target[0, target[0, :, CLASS] != NOTHING].numpy())
        found = found[found[:, 1] > _SHOWN_PROBABILITY]
        matches = (overlaps(found[:, 2:], true[:, :4]) >= 0.5) & (found[:, :1] == true[:, CLASS])
        missed, false = int((~matches.any(0) & (true[:, IS_UNSURE] == 0)).sum()), int((~matches.any(1)).sum())
        return -missed - false, f"{missed} of {len(true)} missed, {false} false", found

    def _draw(self, image: Array, target: Array, prediction: Array) -> list[Image.Image]:
        panels = []
        for classes, boxes in ((target[:, CLASS], target[:, :4]), (prediction[:, 0], prediction[:, 2:])):
            panels.append(panel := _fitted(picture_of(image)))
            for number, corners in zip(classes, boxes * np.tile(panel.size, 2), strict=True):
                ImageDraw.Draw(panel).rectangle(corners.tolist(), outline=class_color(int(number)), width=2)
        return panels

    def _class_figures(self) -> dict[str, list[float]]:
        precisions = average_precisions(self._found, self._true, self._classes)
        return {"AP at IoU 0.5": precisions[0].tolist(), "AP from 0.5 to 0.95": precisions.mean(0).tolist()}


class _Enlargements(PictureRecorder):
    """Ranks images by their PSNR."""

    _panels = "Each shows the part with the largest error: enlarged by bicubic, by the model, and as it truly is."

    def _judge(self, outputs: Tensor, target: Tensor) -> tuple[float, str, Array]:
        score = float(Psnr(getattr(self._source.preprocessor, "enlargement", 0)).of_each(outputs, target))
        return (
            score,
            f"PSNR {score:.2f} dB",
            SuperResolution().decode(outputs.numpy(), Target(), False)["prediction"][0],
        )

    def _draw(self, image: Array, target: Array, prediction: Array) -> list[Image.Image]:
        side = min(_DETAIL_SIDE, *target.shape[:2])
        errors = torch.from_numpy(np.abs(prediction.astype(np.float32) - target).sum(2))[None]
        by_part = torch.nn.functional.avg_pool2d(errors, side, side // 2)[0]
        top, left = (place * (side // 2) for place in divmod(int(by_part.argmax()), by_part.shape[1]))
        bicubic = picture_of(image).resize(target.shape[1::-1], Image.Resampling.BICUBIC)
        parts = (
            own.crop((left, top, left + side, top + side)) for own in (bicubic, *map(picture_of, (prediction, target)))
        )
        return [part.convert("RGB").resize((3 * _DETAIL_SIDE,) * 2, Image.Resampling.NEAREST) for part in parts]


def picture_recorder(part: Part, problem: ProblemType) -> PictureRecorder:
    """Return the recorder for the images of one of our dense datasets."""
    kinds: dict[str, Any] = {"mask": _Masks, "boxes": _Objects, "image": _Enlargements}
    recorder: PictureRecorder = kinds[problem.target](part)
    return recorder


def _fitted(picture: Image.Image) -> Image.Image:
    size = [max(1, round(side * _SIDE / max(picture.size))) for side in picture.size]
    return picture.convert("RGB").resize((size[0], size[1]), Image.Resampling.BILINEAR)


def _side_by_side(panels: Sequence[Image.Image]) -> str:
    """Return equally large panels in a row, as a JPEG in base64."""
    step = panels[0].width + _GAP
    sheet = Image.new("RGB", (step * len(panels) - _GAP, panels[0].height), "white")
    for place, panel in enumerate(panels):
        sheet.paste(panel, (place * step, 0))
    sheet.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
