"""Writing a model's preprocessing as ONNX nodes, so that its file takes raw data.

To support another kind of data, register its `Preprocessor` with `write_preprocessor`. To support another transform,
register it with `write_transform`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch

import numpy as np
import onnx

from vega.datasets.dense.whole_images import WholeImages
from vega.datasets.images.decoding import ImagePreprocessor
from vega.datasets.tables.encoding import TablePreprocessor
from vega.datasets.transforms import CenterCrop, Grayscale, Normalize, Resize, ResizedCenterCrop, ToTensor, pair
from vega.datasets.transforms import with_margin as side_with_margin
from vega.errors import InputError
from vega.inference.onnx_tables import write_table
from vega.networks.onnx_graph import OnnxGraph, batch_of
from vega.users_code import is_built_in

IMAGE = "image"
_LUMA = np.reshape([0.299, 0.587, 0.114], (1, 3, 1, 1))
# With these, ONNX resizes as Pillow does.
_AS_PILLOW = {"antialias": 1, "exclude_outside": 1}


@dataclass(frozen=True)
class Images:
    """A batch of images in a graph, as floats of (item, channel, row, column)."""

    name: str
    channels: int
    size: tuple[int, int]
    are_bytes: bool = True  # whole numbers from 0 to 255, as they are before ToTensor
    may_be_gray: bool = False  # then it may have one channel in place of three equal ones


@singledispatch
def write_preprocessor(
    preprocessor: object, transforms: Sequence[object], graph: OnnxGraph
) -> tuple[list[onnx.ValueInfoProto], str]:
    """Write the nodes from raw data to a model's inputs. Return the file's inputs, and the name of the model's."""
    raise InputError("only a model of a Table, or of images that vega-nas decodes itself, can take raw input")


@write_preprocessor.register
def _(
    preprocessor: ImagePreprocessor, transforms: Sequence[object], graph: OnnxGraph
) -> tuple[list[onnx.ValueInfoProto], str]:
    _require_built_in(preprocessor)
    size = preprocessor.sizing.rows, preprocessor.sizing.columns
    if preprocessor.sizing.crop:
        name = _fit_the_middle(graph, size)
    else:  # resizing comes first and in bytes, so that nothing else touches every pixel of a large photograph
        resized = graph.add("Resize", IMAGE, "", "", graph.integers(*size), axes=[1, 2], mode="linear", **_AS_PILLOW)
        name = graph.cast(graph.add("Transpose", resized, perm=[0, 3, 1, 2]), np.float32)
    return _transformed(
        _with_channels(Images(name, 3, size, may_be_gray=True), preprocessor.channels, graph), transforms, graph
    )


@write_preprocessor.register
def _(
    preprocessor: WholeImages, transforms: Sequence[object], graph: OnnxGraph
) -> tuple[list[onnx.ValueInfoProto], str]:
    _require_built_in(preprocessor)
    name, step = graph.cast(graph.add("Transpose", IMAGE, perm=[0, 3, 1, 2]), np.float32), preprocessor.reduction
    images = _with_channels(Images(name, 3, preprocessor.typical_size, may_be_gray=True), preprocessor.channels, graph)
    name = images.name
    if (multiple := preprocessor.multiple * step) > 1:
        missing = graph.add("Mod", graph.add("Neg", graph.add("Shape", name, start=2)), graph.integers(multiple))
        margins = graph.add("Concat", graph.integers(0, 0, 0, 0, 0, 0), missing, axis=0)
        name = graph.add("Pad", name, margins, mode="edge")
    if step > 1:
        name = graph.add("Round", graph.add("AveragePool", name, kernel_shape=[step] * 2, strides=[step] * 2))
    return _transformed(replace(images, name=name), transforms, graph)


def _with_channels(images: Images, channels: int, graph: OnnxGraph) -> Images:
    return write_transform(Grayscale(), images, graph) if channels == 1 else images


def _transformed(
    images: Images, transforms: Sequence[object], graph: OnnxGraph
) -> tuple[list[onnx.ValueInfoProto], str]:
    """Write the transforms of decoded images, and return what `write_preprocessor` does."""
    for transform in transforms:
        _require_built_in(transform)
        images = write_transform(transform, images, graph)
    images = write_transform(ToTensor(), images, graph)
    name = graph.add("Expand", images.name, graph.integers(1, 3, 1, 1)) if images.may_be_gray else images.name
    return [batch_of(IMAGE, ["height", "width", "channels"], np.uint8)], name


@write_preprocessor.register
def _(
    preprocessor: TablePreprocessor, transforms: Sequence[object], graph: OnnxGraph
) -> tuple[list[onnx.ValueInfoProto], str]:
    _require_built_in(preprocessor)
    if transforms:
        raise _cannot_write(transforms[0])
    return write_table(preprocessor, graph)


def _require_built_in(part: object) -> None:
    """Refuse a user's subclass of one of our parts, which would otherwise be written as its base class."""
    if not is_built_in(type(part)):
        raise _cannot_write(part)


def _cannot_write(part: object) -> InputError:
    name = getattr(getattr(part, "func", part), "__name__", type(part).__name__)
    return InputError(f"{name} prepares the model's input, and has no ONNX form")


def _fit_the_middle(graph: OnnxGraph, size: tuple[int, int]) -> str:
    """Scale the middle of each image to a size, as `ImageOps.fit` does.

    Its edges fall between pixels, which Resize cannot express, so the filter is computed as a matrix for each side.
    """
    add, number = graph.add, graph.constant
    sides = [graph.cast(add("Squeeze", add("Shape", IMAGE, start=axis, end=axis + 1)), np.float32) for axis in (1, 2)]
    scale = add("Min", *(add("Div", side, number(wanted)) for side, wanted in zip(sides, size, strict=True)))
    reach, filters = add("Max", scale, number(1)), []
    for side, wanted in zip(sides, size, strict=True):
        from_middle = add("Sub", add("Range", number(0.5), number(wanted), number(1)), number(wanted / 2))
        centers = add("Add", add("Mul", from_middle, scale), add("Mul", side, number(0.5)))
        offsets = add("Sub", add("Unsqueeze", centers, graph.integers(1)), add("Range", number(0.5), side, number(1)))
        triangle = add("Relu", add("Sub", reach, add("Abs", offsets)))
        filters.append(add("Div", triangle, add("ReduceSum", triangle, graph.integers(1))))
    pixels = graph.cast(add("Transpose", IMAGE, perm=[0, 3, 1, 2]), np.float32)
    narrowed = _rounded_up(graph, add("MatMul", pixels, add("Transpose", filters[1])))
    return _rounded_up(graph, add("MatMul", filters[0], narrowed))


def _rounded_up(graph: OnnxGraph, value: str) -> str:
    return graph.add("Floor", graph.add("Add", value, graph.constant(0.5)))


@singledispatch
def write_transform(transform: object, images: Images, graph: OnnxGraph) -> Images:
    """Write the nodes of a transform that needs no randomness, and return its output."""
    raise _cannot_write(transform)


@write_transform.register
def _(transform: ToTensor, images: Images, graph: OnnxGraph) -> Images:
    if not images.are_bytes:
        return images
    return replace(images, name=graph.add("Div", images.name, graph.constant(255)), are_bytes=False)


@write_transform.register
def _(transform: Normalize, images: Images, graph: OnnxGraph) -> Images:
    images = write_transform(ToTensor(), images, graph)
    # A value for every channel also turns one gray channel into three.
    mean, std = (np.broadcast_to(each, images.channels).reshape(-1, 1, 1) for each in (transform.mean, transform.std))
    name = graph.add("Div", graph.add("Sub", images.name, graph.constant(mean)), graph.constant(std))
    return replace(images, name=name, may_be_gray=False)


@write_transform.register
def _(transform: Grayscale, images: Images, graph: OnnxGraph) -> Images:
    name = images.name
    if images.channels == 3:
        name = graph.add("ReduceSum", graph.add("Mul", name, graph.constant(_LUMA)), graph.integers(1))
        name = graph.add("Round", name) if images.are_bytes else name
    channels = transform.num_output_channels
    return replace(images, name=name, channels=channels, may_be_gray=channels == 3)


@write_transform.register
def _(transform: Resize, images: Images, graph: OnnxGraph) -> Images:
    size = pair(transform.size)
    if isinstance(transform.size, int) or len(transform.size) == 1:
        size = size[0] * images.size[0] // min(images.size), size[0] * images.size[1] // min(images.size)
    if size == images.size:
        return images
    how: dict[str, object] = {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    if transform.interpolation != "nearest":
        how = {"mode": transform.interpolation.removeprefix("bi")}
        how |= _AS_PILLOW | {"cubic_coeff_a": -0.5} if transform.antialias else {}
    name = graph.add("Resize", images.name, "", "", graph.integers(*size), axes=[2, 3], **how)
    if images.are_bytes:
        name = graph.add("Clip", graph.add("Round", name), graph.constant(0), graph.constant(255))
    return replace(images, name=name, size=size)


@write_transform.register
def _(transform: CenterCrop, images: Images, graph: OnnxGraph) -> Images:
    if (size := pair(transform.size)) == images.size:
        return images
    growth = [wanted - side for side, wanted in zip(images.size, size, strict=True)]
    before = [more // 2 if more > 0 else -round(-more / 2) for more in growth]
    after = [more - first for more, first in zip(growth, before, strict=True)]
    return replace(images, name=graph.add("Pad", images.name, graph.integers(0, 0, *before, 0, 0, *after)), size=size)


@write_transform.register
def _(transform: ResizedCenterCrop, images: Images, graph: OnnxGraph) -> Images:
    larger = write_transform(Resize(size=side_with_margin(max(pair(transform.size)))), images, graph)
    return write_transform(CenterCrop(size=transform.size), larger, graph)
