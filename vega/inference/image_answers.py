"""Turning a model's map into a mask, boxes or an enlarged image for a raw image, in an ONNX graph and in NumPy."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx
import torch
from PIL import Image

from vega.datasets.dense.masks import COLORED, color_of
from vega.datasets.dense.whole_images import TILE_SIDE, WholeImages, picture_of, resized, with_channels
from vega.datasets.images.decoding import ImagePreprocessor
from vega.errors import InputError
from vega.inference.onnx_inputs import IMAGE
from vega.models.base import Array
from vega.networks.onnx_graph import OnnxGraph, batch_of
from vega.networks.onnx_layers import enlarged
from vega.problems import dense
from vega.problems.base import ProblemType, Target
from vega.trainer.dense.segmentation import at_size

_OVERLAP = 64  # in the network's pixels, on each side of a tile, so that what is kept has its surroundings
_CHECKED_SIZE = 301, 427  # of no round number, so that padding is needed


class ImageAnswer(ABC):
    """The last layers of an end-to-end file for a dense problem. Images here are bytes of (row, column, channel)."""

    name: ClassVar[str]
    """The name of the file's output."""
    preprocessor: WholeImages | ImagePreprocessor

    @abstractmethod
    def append(self, graph: OnnxGraph, outputs: str) -> onnx.ValueInfoProto:
        """Write the nodes from the model's outputs to the answer, and return the declaration of that."""

    @abstractmethod
    def computed(self, predict: Callable[[Array], Array], image: Array) -> Array:
        """Return what the file gives for an image. `predict` takes that at the network's size, and transforms it."""

    @abstractmethod
    def item_to_check(self, image: Array) -> Array:
        """Return a form of an image on which the file and `computed` must agree."""

    @abstractmethod
    def fault(self, found: Array, wanted: Array) -> str | None:
        """Say how two answers for one image differ, if that is by more than rounding explains."""


@dataclass(frozen=True)
class PictureAnswer(ImageAnswer):
    """An answer that is itself an image."""

    preprocessor: WholeImages

    def in_tiles(self, answer: Callable[[Array], Array], image: Array) -> Array:
        """Return the answer for an image of any size, from overlapping parts if it is large. `answer` gives a batch."""
        side, overlap = (pixels * self.preprocessor.reduction for pixels in (TILE_SIDE, _OVERLAP))
        scale, starts = self.preprocessor.enlargement, (range(0, length, side) for length in image.shape[:2])
        whole = None
        for top, left in itertools.product(*starts):
            above, before = min(top, overlap), min(left, overlap)
            part = answer(image[top - above : top + side + overlap, left - before : left + side + overlap])[0]
            part = part[above * scale : (above + side) * scale, before * scale : (before + side) * scale]
            if whole is None:
                whole = np.empty((len(image) * scale, image.shape[1] * scale, *part.shape[2:]), part.dtype)
            whole[top * scale : (top + side) * scale, left * scale : (left + side) * scale] = part
        assert whole is not None
        return whole

    def picture(self, answer: Array) -> Image.Image:
        """Return an image's answer as it is saved."""
        return picture_of(answer)

    def item_to_check(self, image: Array) -> Array:
        return image[: _CHECKED_SIZE[0], : _CHECKED_SIZE[1]]


class _Mask(PictureAnswer):
    """Each pixel's likeliest class, as the value or the color that the training masks have for it."""

    name = "mask"

    @property
    def _values(self) -> Array:
        codes = self.preprocessor.mask_values or []
        if max(codes) >= COLORED:
            return np.array([color_of(code) for code in codes], np.uint8)
        return np.array(codes, np.min_scalar_type(max(codes)))

    def append(self, graph: OnnxGraph, outputs: str) -> onnx.ValueInfoProto:
        values, reduction = self._values, self.preprocessor.reduction
        classes = graph.add(
            "ArgMax", enlarged(graph, outputs, reduction) if reduction > 1 else outputs, axis=1, keepdims=0
        )
        size = graph.add("Shape", IMAGE, start=1, end=3)
        unpadded = graph.add("Slice", classes, graph.integers(0, 0), size, graph.integers(1, 2))
        graph.name_output(graph.add("Gather", graph.constant(values, values.dtype), unpadded), self.name)
        return batch_of(self.name, ["height", "width", *values.shape[1:]], values.dtype)

    def computed(self, predict: Callable[[Array], Array], image: Array) -> Array:
        prepared = self.preprocessor.prepared(image)
        size = tuple(side * self.preprocessor.reduction for side in prepared.shape[:2])
        classes = at_size(torch.from_numpy(predict(prepared)), size).max(1).indices
        masks: Array = self._values[classes[:, : image.shape[0], : image.shape[1]].numpy()]
        return masks

    def picture(self, answer: Array) -> Image.Image:
        picture = picture_of(answer)
        if palette := self.preprocessor.palette:
            colors = np.zeros((256, 3), np.uint8)
            colors[self._values] = [color_of(code) for code in palette]
            picture.putpalette(colors.tobytes())
        return picture

    def fault(self, found: Array, wanted: Array) -> str | None:
        differing = float(np.mean(found != wanted))
        return f"{differing:.0%} of a mask's pixels differ" if differing > 0.02 else None


class _Enlarged(PictureAnswer):
    """The image at the larger size, in bytes."""

    name = "enlarged"

    def append(self, graph: OnnxGraph, outputs: str) -> onnx.ValueInfoProto:
        levels = graph.add("Round", graph.add("Mul", outputs, graph.constant(255)))
        pixels = graph.cast(graph.add("Clip", levels, graph.constant(0), graph.constant(255)), np.uint8)
        graph.name_output(graph.add("Transpose", pixels, perm=[0, 2, 3, 1]), self.name)
        return batch_of(self.name, ["new_height", "new_width", self.preprocessor.channels], np.uint8)

    def computed(self, predict: Callable[[Array], Array], image: Array) -> Array:
        outputs = predict(self.preprocessor.prepared(image))
        return np.stack(dense.SuperResolution().decode(outputs, Target(), False)["prediction"])

    def fault(self, found: Array, wanted: Array) -> str | None:
        levels = float(np.abs(found.astype(int) - wanted).mean())
        return f"its pixels differ by {levels:.2g} of 255 on average" if levels > 0.5 else None


@dataclass(frozen=True)
class _Detections(ImageAnswer):
    """A row for each object: its image in the batch, its class, its probability, and left, top, right and bottom."""

    preprocessor: ImagePreprocessor

    name = "detections"

    def append(self, graph: OnnxGraph, outputs: str) -> onnx.ValueInfoProto:
        add, number, integers = graph.add, graph.constant, graph.integers
        flat = add("Reshape", outputs, integers(0, 0, -1))
        logits = add("Sub", graph.columns(flat, dense.BOX_OUTPUTS, 2**31), number(dense.PRIOR))
        probabilities, boxes = add("Sigmoid", logits), self._boxes(graph, outputs)
        settings = integers(dense.MOST_BOXES_A_CLASS), number([dense.MOST_OVERLAP]), number([dense.LEAST_PROBABILITY])
        kept = add("NonMaxSuppression", boxes, probabilities, *settings)  # a row of image, class and cell for each
        size = graph.cast(add("Gather", add("Shape", IMAGE), integers(2, 1, 2, 1)), np.float32)
        corners = add("Mul", add("GatherND", boxes, add("Gather", kept, integers(0, 2), axis=1)), size)
        probability = add("Unsqueeze", add("GatherND", probabilities, kept), integers(1))
        numbers = graph.cast(graph.columns(kept, 0, 2), np.float32)
        graph.name_output(graph.joined([numbers, probability, corners]), self.name)
        return onnx.helper.make_tensor_value_info(self.name, onnx.TensorProto.FLOAT, ["objects", 7])

    def _boxes(self, graph: OnnxGraph, outputs: str) -> str:
        """Write each cell's box, as (image, cell, corner) in fractions of the sides."""
        add, number, integers = graph.add, graph.constant, graph.integers
        sides, middles = graph.cast(add("Shape", outputs), np.float32), []
        for axis, corners, shape in ((3, [1, 0, 1, 0], (1, -1, 1)), (2, [0, 1, 0, 1], (-1, 1, 1))):
            places = add("Range", number(0.5), add("Gather", sides, number(axis, np.int64)), number(1))
            middles.append(add("Mul", add("Reshape", places, integers(*shape)), number(corners)))
        exponents = add("Transpose", graph.columns(outputs, 0, dense.BOX_OUTPUTS), perm=[0, 2, 3, 1])
        reach = add("Exp", add("Min", exponents, number(dense.LARGEST_EXPONENT)))
        cells = add("Add", add("Mul", reach, number(dense.BOX_REACH * np.array([-1, -1, 1, 1]))), add("Add", *middles))
        fractions = add("Div", cells, add("Gather", sides, integers(3, 2, 3, 2)))
        return add("Reshape", add("Clip", fractions, number(0), number(1)), integers(0, -1, 4))

    def computed(self, predict: Callable[[Array], Array], image: Array) -> Array:
        found = dense.detections(predict(self.item_to_check(image))[0])
        found[:, 2:] *= np.tile(image.shape[1::-1], 2)
        return np.pad(found, [(0, 0), (1, 0)])

    def item_to_check(self, image: Array) -> Array:
        sizing, pixels = self.preprocessor.sizing, with_channels(image, self.preprocessor.channels)
        return resized(pixels, sizing.rows, sizing.columns, Image.Resampling.BILINEAR)

    def fault(self, found: Array, wanted: Array) -> str | None:
        # Rounding may decide between two boxes of equal probability, but hardly changes the probabilities in all.
        totals = [float(own[:, 2].sum()) for own in (found, wanted)]
        is_near = abs(totals[0] - totals[1]) <= 1 + totals[1] / 10
        return None if is_near else f"it finds {len(found)} objects in an image, and the model {len(wanted)}"


def image_answer(problem: ProblemType, preprocessor: object) -> ImageAnswer:
    """Return the last layers for a dense problem. Raises InputError unless one of our readers has made its data."""
    if isinstance(preprocessor, WholeImages) and problem.target != "boxes":
        return _Mask(preprocessor) if problem.target == "mask" else _Enlarged(preprocessor)
    if isinstance(preprocessor, ImagePreprocessor) and problem.target == "boxes":
        return _Detections(preprocessor)
    name = type(problem).__name__
    raise InputError(f"only a model of a {name}Dataset can answer for raw images; `vega.load_model` gives any other")
