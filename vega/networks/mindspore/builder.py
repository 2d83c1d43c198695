"""Building a `NetworkSpec` as a MindSpore cell, and the cells that this needs beyond MindSpore's own.

Graph mode compiles each `construct`, so those keep to the Python that it knows.
"""

# mypy: allow-subclassing-any

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, assert_never

import mindspore as ms
import numpy as np
import torch
from mindspore import Tensor, nn, ops

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.errors import InputError
from vega.networks import layers
from vega.networks.assembly import build_module, item_shape
from vega.networks.layers import DataShape, Layer, Shape
from vega.networks.measure import chain_inputs, kernel_size, measure_vertices, padding
from vega.networks.mindspore.exchange import CellWeights, call_cell, to_mindspore, to_torch
from vega.networks.mindspore.limits import check_network, unbuildable
from vega.networks.spec import Custom, Modules, NetworkSpec, describe_layers, is_described, plan_network
from vega.networks.weights import load_weights

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": partial(nn.GELU, approximate=False),
    "hardswish": nn.HSwish,
    "hardsigmoid": nn.HSigmoid,
    "sigmoid": nn.Sigmoid,
}
_ZEROS = {"weight_init": "zeros", "bias_init": "zeros"}
_ESCAPE = "__"  # after a child's name that a Cell uses for something else, such as `cells`
_LOWEST_HALF = -65504.0


def build_cell(spec: NetworkSpec, data: DataShape, inputs: object = None) -> nn.Cell:
    """Build a network as a MindSpore cell. A built-in one starts with the weights that torch would initialize."""
    if is_described(spec):
        cell: nn.Cell = build_layers(describe_layers(spec, data)[0], data.input_shape or ())
        CellWeights(cell).load_state_dict(build_module(spec, data).state_dict())
        return cell
    if isinstance(spec, Custom):
        cell = spec.construct(data)
        require_cell(cell)
        names = [parameter.name for parameter in cell.get_parameters()]
        return cell if len(set(names)) == len(names) else _named_by_path(cell)
    assert isinstance(spec, Modules)
    members: dict[str, nn.Cell] = {}
    if inputs is None and data.input_shape:
        inputs = torch.zeros(2, *data.input_shape)
    for position, (name, member) in enumerate(spec.members.items(), start=1):
        members[name] = build_cell(member, data.after(item_shape(inputs)) if members else data, inputs)
        if inputs is not None and position < len(spec.members):
            inputs = to_torch(call_cell(members[name].set_train(False), to_mindspore(inputs)))
    return _named_by_path(Chain(members))


def load_cell(desc: Node, fitted_to: Mapping[str, Any], path: Path) -> nn.Cell:
    """Build a stored model as a cell in evaluation mode, with the weights in this file."""
    with raising() as diagnostics:
        if spec := plan_network(desc, diagnostics):
            check_network(spec, diagnostics)
    assert spec is not None
    cell = build_cell(spec, DataShape.from_json(fitted_to))
    weights = CellWeights(cell)
    mirror = weights.mirror()
    load_weights(mirror, path)
    weights.follow(mirror)
    return cell.set_train(False)


def require_cell(network: object) -> None:
    """Raise TypeError unless the network is a MindSpore cell."""
    if not isinstance(network, nn.Cell):
        raise TypeError(f"on MindSpore a network must be a mindspore.nn.Cell, and {type(network).__name__} is not")


def trace_macs(cell: nn.Cell, inputs: object, items: int) -> int:
    """Count one item's MACs in PyNative mode, under the rules of `measure`. Raises if they cannot be counted."""
    counted = [part for _, part in cell.cells_and_names() if type(part) in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Dense)]
    seen = {id(part.weight) for part in counted}
    free = [part for _, part in cell.cells_and_names() if type(part).__name__ in ("Embedding", "Drop")]
    seen |= {id(own) for part in free for own in part.get_parameters()}
    if unseen := [own.name for own in cell.get_parameters() if own.ndim > 1 and id(own) not in seen]:
        raise NotImplementedError(f"{unseen[0]} belongs to no convolution or Dense layer")
    counts = []

    def count(part: nn.Cell, _: object, output: Tensor) -> None:
        counts.append(output.size * (math.prod(part.weight.shape[1:]) + part.has_bias))

    hooks = [part.register_forward_hook(count) for part in counted]
    try:
        call_cell(cell, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not counts:
        raise NotImplementedError("the network ran no convolution or Dense layer")
    return int(sum(counts)) // items


def build_layers(layer: Layer, shape: Shape) -> nn.Cell:
    """Build a description for inputs of this shape. The weights are zero until some are loaded."""
    if reason := unbuildable(layer):
        raise InputError(f"the network {reason}")
    return _named_by_path(_build(layer, shape))


def _build(layer: Layer | None, shape: Shape) -> nn.Cell:
    match layer:
        case None:
            return nn.Identity()
        case layers.Conv():
            rows, columns = padding(layer)
            geometry = kernel_size(layer), layer.stride, "pad", (rows, rows, columns, columns), layer.dilation
            groups = layer.group_count(shape[0])
            return nn.Conv2d(shape[0], layer.channels, *geometry, group=groups, has_bias=layer.bias, **_ZEROS)
        case layers.Norm():
            return nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0])
        case layers.Activation():
            return _ACTIVATIONS[layer.name]()
        case layers.MaxPool():
            return MaxPool(layer)
        case layers.MeanPool():
            return MeanPool(layer, shape)
        case layers.GlobalPool():
            return GlobalPool() if len(shape) == 3 else nn.Identity()
        case layers.AveragePool():
            return nn.Identity() if set(shape[1:]) == {layer.side} else nn.AdaptiveAvgPool2d(layer.side)
        case layers.Embedding():
            return Embedding(layer, shape[0])
        case layers.Interactions():
            return Interactions(layer)
        case layers.TwoViews():
            return TwoViews(layer, shape)
        case layers.MeanOfViews():
            return MeanOfViews()
        case layers.Flatten():
            return nn.Flatten()
        case layers.Dropout():
            return Drop(layer.rate, shape) if layer.rate else nn.Identity()
        case layers.DropPath():
            return Drop(layer.rate, (1,) * len(shape)) if layer.rate else nn.Identity()
        case layers.Linear():
            return nn.Dense(shape[0], layer.features, **_ZEROS)
        case layers.Chain():
            return Chain(_children(layer, shape))
        case layers.Residual():
            return Residual(_children(layer.body, shape), _build(layer.shortcut, shape), _build(layer.after, shape))
        case layers.Gate():
            return Gate(_children(layer.body, shape))
        case layers.Sum():
            return Sum({name: _build(branch, shape) for name, branch in layer.branches})
        case layers.Graph():
            sizes = measure_vertices(layer, shape)
            return Graph(layer, {name: _build(vertex.layer, sizes[name][0]) for name, vertex in layer.vertices})
        case layers.Upsample() | layers.PixelShuffle():
            raise AssertionError("these are refused before anything is built")
        case layers.Choice() | layers.Tokens() | layers.LayerNorm() | layers.Attention() | layers.ClassToken():
            raise AssertionError("these are refused before anything is built")
        case _:
            assert_never(layer)


def _children(chain: layers.Chain, shape: Shape) -> dict[str, nn.Cell]:
    return {name: _build(layer, incoming) for name, layer, incoming in chain_inputs(chain, shape)}


def _named_by_path(cell: nn.Cell) -> nn.Cell:
    """Name each parameter of a cell by its dotted path, as torch does, and return the cell."""
    for path, parameter in cell.parameters_and_names():
        parameter.name = path.replace(f"{_ESCAPE}.", ".")
    return cell


class Chain(nn.SequentialCell):
    """The base of every cell with children, since mixed precision can replace those of a SequentialCell only."""

    def __init__(self, children: Mapping[str, nn.Cell]) -> None:
        named = OrderedDict((key + _ESCAPE if hasattr(nn.Cell, key) else key, child) for key, child in children.items())
        super().__init__(named or [nn.Identity()])


class Residual(Chain):
    """Adds a shortcut to its body. The shortcut and the final activation are its last two children."""

    def __init__(self, body: Mapping[str, nn.Cell], downsample: nn.Cell, after: nn.Cell) -> None:
        super().__init__({**body, "downsample": downsample, "after": after})

    def construct(self, features: Tensor) -> Tensor:
        shortcut = self.cell_list[-2](features)
        for index in range(len(self.cell_list) - 2):
            features = self.cell_list[index](features)
        return self.cell_list[-1](features + shortcut)


class Gate(Chain):
    """Multiplies its input by its children's output for that input, as in squeeze-and-excitation."""

    def construct(self, features: Tensor) -> Tensor:
        scales = features
        for cell in self.cell_list:
            scales = cell(scales)
        return features * scales


class Sum(Chain):
    """Adds up the outputs of its children."""

    def construct(self, features: Tensor) -> Tensor:
        total = self.cell_list[0](features)
        for index in range(1, len(self.cell_list)):
            total = total + self.cell_list[index](features)
        return total


class Graph(Chain):
    """Runs a graph with a child for each vertex. `sources` number the values from the input, which is 0."""

    def __init__(self, graph: layers.Graph, children: Mapping[str, nn.Cell]) -> None:
        super().__init__(children)
        places = {name: place for place, name in enumerate([layers.INPUT, *children])}
        self.sources = tuple(tuple(places[name] for name in vertex.inputs) for _, vertex in graph.vertices)
        self.concatenates = tuple(vertex.concatenates for _, vertex in graph.vertices)
        self.multiplies = tuple(vertex.multiplies for _, vertex in graph.vertices)
        self.auxiliary = places[graph.auxiliary] if graph.auxiliary else 0

    def construct(self, features: Tensor) -> Tensor:
        values: tuple[Tensor, ...] = (features,)
        for index in range(len(self.cell_list)):
            if index + 1 == self.auxiliary and not self.training:
                values += (features,)
            else:
                values += (self.cell_list[index](self._joined(values, index)),)
        return (values[-1], values[self.auxiliary]) if self.auxiliary and self.training else values[-1]

    def _joined(self, values: Sequence[Tensor], index: int) -> Tensor:
        parts = [values[source] for source in self.sources[index]]
        if self.concatenates[index]:
            return ops.cat(parts, 1)
        if self.multiplies[index]:
            return parts[0] * parts[1]
        total = parts[0]
        for part in parts[1:]:
            total = total + part
        return total


def _padded(images: Tensor, margin: int, value: float) -> Tensor:
    """Pad by concatenation: on the CPU, `ops.pad` gives wrong gradients from a graph's second run on (2.10)."""
    if not margin:
        return images
    items, channels, rows, columns = images.shape
    side = ops.full((items, channels, rows, margin), value, dtype=images.dtype)
    top = ops.full((items, channels, margin, columns + 2 * margin), value, dtype=images.dtype)
    return ops.cat((top, ops.cat((side, images, side), 3), top), 2)


class MeanPool(nn.Cell):
    """Average pooling that leaves padding out of the mean. MindSpore's includes it, which `correction` undoes."""

    def __init__(self, layer: layers.MeanPool, shape: Shape) -> None:
        super().__init__()
        self.margin = layer.padding
        self.pool = ops.AvgPool(layer.kernel, layer.stride, "valid")
        inside = np.pad(np.ones(shape[1:], np.float32), layer.padding)
        windows = np.lib.stride_tricks.sliding_window_view(inside, (layer.kernel,) * 2)
        self.correction = Tensor(1 / windows[:: layer.stride, :: layer.stride].mean((2, 3)))

    def construct(self, features: Tensor) -> Tensor:
        return self.pool(_padded(features, self.margin, 0.0)) * self.correction.astype(features.dtype)


class GlobalPool(nn.Cell):
    """Averages each channel of an image."""

    def construct(self, features: Tensor) -> Tensor:
        return ops.mean(features, (2, 3))


class TwoViews(nn.Cell):
    """Outside training, doubles a batch with two shifted views of each image, which repeat the pixels at its edge."""

    def __init__(self, layer: layers.TwoViews, shape: Shape) -> None:
        super().__init__()

        def moved(side: int, shift: int, step: int = 1) -> Tensor:
            return Tensor((np.arange(side) + shift).clip(0, side - 1)[::step].astype(np.int32))

        self.first_rows, self.first_columns = moved(shape[1], -layer.shift), moved(shape[2], -layer.shift)
        self.second_rows = moved(shape[1], layer.shift)
        self.second_columns = moved(shape[2], layer.shift, -1 if layer.mirrors else 1)

    def construct(self, images: Tensor) -> Tensor:
        if self.training:
            return images
        first = ops.gather(ops.gather(images, self.first_rows, 2), self.first_columns, 3)
        return ops.cat((first, ops.gather(ops.gather(images, self.second_rows, 2), self.second_columns, 3)))


class MeanOfViews(nn.Cell):
    """Outside training, averages the two halves of a batch that `TwoViews` has doubled."""

    def construct(self, features: Tensor) -> Tensor:
        return features if self.training else features.reshape((2, -1, *features.shape[1:])).mean(0)


class MaxPool(nn.Cell):
    """Max pooling with torch's kind of padding."""

    def __init__(self, layer: layers.MaxPool) -> None:
        super().__init__()
        self.margin = layer.padding
        self.pool = ops.MaxPool(layer.kernel, layer.stride, "valid")

    def construct(self, features: Tensor) -> Tensor:
        return self.pool(_padded(features, self.margin, _LOWEST_HALF))


class Embedding(nn.Cell):
    """Looks up the codes of all categorical columns in one table, in which each column has an offset."""

    def __init__(self, layer: layers.Embedding, columns: int) -> None:
        super().__init__()
        self.summed, self.numbers = layer.summed, columns - len(layer.categories)
        self.weight = ms.Parameter(Tensor(np.zeros((sum(layer.categories), layer.width), np.float32)), "weight")
        self.offsets = Tensor(np.cumsum([0, *layer.categories[:-1]]), ms.int32)

    def to_float(self, dst_type: ms.Type) -> nn.Cell:
        """Stay in single precision, since half precision would corrupt the category codes."""
        return self

    def construct(self, rows: Tensor) -> Tensor:
        vectors = ops.gather(self.weight, rows[:, self.numbers :].astype(ms.int32) + self.offsets, 0)
        vectors = vectors.sum(1) if self.summed else ops.flatten(vectors, start_dim=1)
        return ops.cat((rows[:, : self.numbers], vectors), 1) if self.numbers else vectors


class Interactions(nn.Cell):
    """The second-order term of a factorization machine, before it is summed over the embedding's width."""

    def __init__(self, layer: layers.Interactions) -> None:
        super().__init__()
        self.fields, self.width = layer.fields, layer.width

    def construct(self, rows: Tensor) -> Tensor:
        vectors = rows[:, -self.fields * self.width :].reshape(-1, self.fields, self.width)
        total = vectors.sum(1)
        return (total * total - (vectors * vectors).sum(1)) * 0.5


class Drop(nn.Cell):
    """Dropout, or with a `shape` of ones DropPath, which zeroes whole items.

    MindSpore's generators cannot be reseeded in a compiled graph, so a trainer may draw the masks instead.
    """

    def __init__(self, rate: float, shape: Shape) -> None:
        super().__init__()
        self.rate, self.item_shape, self.rows = rate, shape, 0
        self.dropout = nn.Dropout(p=float(rate))

    def reserve(self, rows: int, name: str) -> None:
        """Add a parameter of this name that holds the masks for a batch of up to `rows` items."""
        self.rows = rows
        self.masks = ms.Parameter(Tensor(np.ones((rows, *self.item_shape), np.float32)), name, requires_grad=False)
        self.masks.name = name

    def draw(self, generator: np.random.Generator) -> None:
        """Draw the reserved masks afresh, for the next step."""
        kept = generator.random((self.rows, *self.item_shape), np.float32) >= self.rate
        self.masks.set_data(Tensor(kept * np.float32(1 / (1 - self.rate))))

    def construct(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        items = features.shape[0]
        if items <= self.rows:
            return features * self.masks[:items].astype(features.dtype)
        return features * self.dropout(ops.ones((items,) + self.item_shape, features.dtype))  # noqa: RUF005
