"""Reading images with the boxes of their objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vega.config.binding import Positive
from vega.config.diagnostics import suggestion
from vega.datasets.boxes import CLASS, NOTHING, Boxes, clipped
from vega.datasets.dense.box_labels import Labeled, Labels, find_labels
from vega.datasets.dense.source import (
    DenseDataset,
    DenseSource,
    Item,
    PixelCache,
    Pixels,
    cut_out,
    files_key,
    for_each,
    random_window,
)
from vega.datasets.images.decoding import ImagePreprocessor, decode, upright_size
from vega.datasets.images.files import ImageFiles
from vega.datasets.images.listing import class_finder, folded_name
from vega.datasets.sources import ReadRequest, Source
from vega.datasets.tensors import digest_of, send
from vega.datasets.transforms import Size, pair
from vega.errors import InputError

Rows = NDArray[np.float32]  # one image's boxes, as `Boxes` has them
_USUAL_SIDE = 320
_SLACK_PIXELS, _SLACK = 2, 0.01  # by which tools let a box pass the edge, through rounding or counting from 1


@dataclass(frozen=True, kw_only=True)
class DetectionDataset(DenseDataset):
    """Images with boxes in the form of Pascal VOC, COCO or YOLO. Networks see them squeezed to `image_size`."""

    image_size: Size | None = None  # by default 320, or that of a trained model
    zoom: tuple[Positive, Positive] = (0.7, 1.4)  # the least and the most by which a training image is magnified

    preprocessor_type = ImagePreprocessor
    targets = ("boxes",)
    problem_name = "Detection"

    def splits(self) -> Sequence[str]:
        return self._labels().splits()

    def defaults(self, split: str) -> dict[str, object]:
        return {"batch_size": 8, "transforms": self._usual_transforms()} if split == "train" else {}

    def open(self, request: ReadRequest[ImagePreprocessor]) -> Source:
        labels = self._labels()
        if not (labeled := labels.read(request.split)):
            raise InputError(f"the labels below {self.path} list no image for the {request.split} split")
        files = self._scanned([each.image for each in labeled], request)
        known = request.training.preprocessor if request.training else request.trained
        if not isinstance(known, ImagePreprocessor):
            assert files.survey is not None
            sizing = replace(files.preprocessor.sizing, rows=_USUAL_SIDE, columns=_USUAL_SIDE)
            classes = self._classes(labeled, labels.names)
            known = ImagePreprocessor(sizing, self.channels, classes, files.survey.typical_size)
        rows, columns = pair(self.image_size or [known.sizing.rows, known.sizing.columns])
        known = replace(known, sizing=replace(known.sizing, rows=rows, columns=columns))
        boxes = list(for_each(labeled, lambda each: _rows(each, known.classes or []), "not every label can be used"))
        source = BoxedImages(self, files, labeled, boxes, known)
        source.warnings = [*source.warnings, *labels.warnings, *_flaws(labeled, boxes)]
        return source

    def _labels(self) -> Labels:
        if (labels := find_labels(self.path)) is None:
            raise InputError(f"{self.path} has no images with labels in the form of Pascal VOC, COCO or YOLO")
        return labels

    def _classes(self, labeled: Sequence[Labeled], listed: Sequence[str]) -> list[str]:
        """Return the classes that the labels list, or else those that occur. Letter case does not part them."""
        used = {box.name for each in labeled for box in each.boxes}
        if not used:
            raise InputError(f"no training image below {self.path} has an object")
        names = listed or sorted(used, key=lambda name: (len(name) if name.isdecimal() else 0, name))
        return list({folded_name(name): name for name in reversed(names)}.values())[::-1]


def _rows(labeled: Labeled, classes: Sequence[str]) -> Rows:
    """Check an image's boxes against the image, and return those that have an area."""
    if not labeled.boxes:
        return np.zeros((0, 6), np.float32)
    size, find_class = np.array(upright_size(labeled.image.path)[::-1]), class_finder(classes)
    shown = f"{labeled.image.name} is {size[0]} wide and {size[1]} high"
    if labeled.size and all(labeled.size) and labeled.size != tuple(size):
        stated = "{:g} wide and {:g} high".format(*labeled.size)
        raise InputError(
            f"{labeled.source}: its boxes are for an image {stated}, but {shown}; was that resized or turned?"
        )
    sides, rows = np.tile(size, 2), []
    slack = np.maximum(_SLACK_PIXELS / sides, _SLACK)
    for box in labeled.boxes:
        corners = np.array(box.corners) / (1 if labeled.are_fractions else sides)
        written = "the box from ({:g}, {:g}) to ({:g}, {:g})".format(*box.corners)
        if (corners < -slack).any() or (corners > 1 + slack).any():
            limit = "this form counts from 0 to 1" if labeled.are_fractions else shown
            raise InputError(f"{box.place}: {written} lies outside its image; {limit}")
        if (corners[2:] < corners[:2]).any():
            raise InputError(f"{box.place}: {written} ends before it begins")
        if (number := find_class(box.name)) is None:
            raise InputError(
                f"{box.place}: '{box.name}' is no class of the training data{suggestion(box.name, classes)}"
            )
        if ((inside := corners.clip(0, 1))[2:] > inside[:2]).all():
            rows.append([*inside, number, box.is_unsure])
    return np.array(rows, np.float32).reshape(-1, 6)


def _flaws(labeled: Sequence[Labeled], boxes: Sequence[Rows]) -> list[str]:
    flaws = []
    if unlabeled := [each.image.name for each in labeled if each.source is None]:
        flaws.append(f"{len(unlabeled)} image(s), such as {unlabeled[0]}, have no file of labels, and count as empty")
    if flat := [each.image.name for each, own in zip(labeled, boxes, strict=True) if len(own) < len(each.boxes)]:
        flaws.append(f"{len(flat)} image(s), such as {flat[0]}, have a box without area, which is left out")
    return flaws


class BoxedImages(DenseSource):
    """Images at the network's size, and their boxes."""

    preprocessor: ImagePreprocessor

    def __init__(
        self,
        dataset: DetectionDataset,
        files: ImageFiles,
        labeled: Sequence[Labeled],
        boxes: Sequence[Rows],
        known: ImagePreprocessor,
    ) -> None:
        super().__init__(files, digest_of(boxes))
        self.preprocessor, self.num_classes = known, len(known.classes or ())
        self.label_flags = np.array([np.isin(np.arange(self.num_classes), own[:, CLASS]) for own in boxes])
        self.boxes, self._zooms, self._size = boxes, dataset.zoom, (known.sizing.rows, known.sizing.columns)

        def image(number: int) -> Pixels:
            return decode(labeled[number].image.path, known.sizing, known.channels).transpose(1, 2, 0)

        key, shapes = (files_key([each.image for each in labeled]), known.sizing), [(*self._size, known.channels)]
        self._images = PixelCache(key, shapes * len(labeled), image, dataset.cached)
        self.is_decoded = self._images.is_decoded

    def raw(self, position: int) -> Item:
        return self._images[position], self.boxes[position]

    def crop(self, position: int, uniform: Sequence[float]) -> Item:
        image, boxes = self.raw(position)
        window, moved = random_window(image.shape, self._size, self._zooms, uniform), boxes.copy()
        for axis, (taken, placed), side in zip((1, 0), window, self._size, strict=True):
            zoom = (placed.stop - placed.start) / (taken.stop - taken.start)
            moved[:, axis:4:2] = ((boxes[:, axis:4:2] * side - taken.start) * zoom + placed.start) / side
        return cut_out(image, window, self._size), moved

    def stacked(self, targets: Sequence[NDArray[Any]], device: torch.device) -> Boxes:
        rows = np.zeros((len(targets), max(1, *map(len, targets)), 6), np.float32)
        rows[..., CLASS] = NOTHING
        for place, own in enumerate(targets):
            rows[place, : len(own)] = own
        return Boxes(send(clipped(torch.from_numpy(rows)), device))

    def finished(self, targets: Boxes) -> torch.Tensor:
        return targets.rows
