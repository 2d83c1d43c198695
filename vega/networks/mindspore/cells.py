"""The cells that layer descriptions need beyond MindSpore's own. Graph mode compiles each `construct`."""

# mypy: allow-subclassing-any

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from vega.networks import layers
from vega.networks.layers import Shape

_ESCAPE = "__"  # after a child's name that a Cell uses for something else, such as `cells`
_LOWEST_HALF = -65504.0


def named_by_path(cell: Any) -> Any:
    for path, parameter in cell.parameters_and_names():
        parameter.name = path.replace(f"{_ESCAPE}.", ".")
    return cell


class Chain(nn.SequentialCell):
    """The base of every cell with children, since mixed precision can replace those of a SequentialCell only."""

    def __init__(self, children: Mapping[str, Any]) -> None:
        named = OrderedDict((name + _ESCAPE * hasattr(nn.Cell, name), child) for name, child in children.items())
        super().__init__(named or [nn.Identity()])


class Residual(Chain):
    def __init__(self, body: Mapping[str, Any], downsample: Any, after: Any) -> None:
        super().__init__({**body, "downsample": downsample, "after": after})

    def construct(self, features: Any) -> Any:
        shortcut = self.cell_list[-2](features)
        for index in range(len(self.cell_list) - 2):
            features = self.cell_list[index](features)
        return self.cell_list[-1](features + shortcut)


class Gate(Chain):
    def construct(self, features: Any) -> Any:
        scales = features
        for cell in self.cell_list:
            scales = cell(scales)
        return features * scales


class Sum(Chain):
    def construct(self, features: Any) -> Any:
        total = self.cell_list[0](features)
        for index in range(1, len(self.cell_list)):
            total = total + self.cell_list[index](features)
        return total


class Graph(Chain):
    """Has a child for each vertex. `sources` count from the input, which is 0."""

    def __init__(self, graph: layers.Graph, children: Mapping[str, Any]) -> None:
        super().__init__(children)
        places = {name: place for place, name in enumerate([layers.INPUT, *children])}
        self.sources = tuple(tuple(places[name] for name in vertex.inputs) for _, vertex in graph.vertices)
        self.concatenates = tuple(vertex.concatenates for _, vertex in graph.vertices)
        self.auxiliary = places[graph.auxiliary] if graph.auxiliary else 0

    def construct(self, features: Any) -> Any:
        values: Any = (features,)
        for index in range(len(self.cell_list)):
            if index + 1 == self.auxiliary and not self.training:
                values += (features,)
            else:
                values += (self.cell_list[index](self._joined(values, index)),)
        return (values[-1], values[self.auxiliary]) if self.auxiliary and self.training else values[-1]

    def _joined(self, values: Any, index: int) -> Any:
        parts = [values[source] for source in self.sources[index]]
        if self.concatenates[index]:
            return ops.cat(parts, 1)
        total = parts[0]
        for part in parts[1:]:
            total = total + part
        return total


def _padded(images: Any, margin: int, value: float) -> Any:
    """On the CPU, `ops.pad` gives wrong gradients from a compiled graph's second run on (MindSpore 2.10)."""
    if not margin:
        return images
    items, channels, rows, columns = images.shape
    side = ops.full((items, channels, rows, margin), value, dtype=images.dtype)
    top = ops.full((items, channels, margin, columns + 2 * margin), value, dtype=images.dtype)
    return ops.cat((top, ops.cat((side, images, side), 3), top), 2)


class MeanPool(nn.Cell):
    """MindSpore's plain pool counts the padding, which `correction` makes up for."""

    def __init__(self, layer: layers.MeanPool, shape: Shape) -> None:
        super().__init__()
        self.margin = layer.padding
        self.pool = ops.AvgPool(layer.kernel, layer.stride, "valid")
        inside = np.pad(np.ones(shape[1:], np.float32), layer.padding)
        windows = np.lib.stride_tricks.sliding_window_view(inside, (layer.kernel,) * 2)[
            :: layer.stride, :: layer.stride
        ]
        self.correction = ms.Tensor(1 / windows.mean((2, 3)))

    def construct(self, features: Any) -> Any:
        return self.pool(_padded(features, self.margin, 0.0)) * self.correction.astype(features.dtype)


class GlobalPool(nn.Cell):
    def construct(self, features: Any) -> Any:
        return ops.mean(features, (2, 3))


class MaxPool(nn.Cell):
    def __init__(self, layer: layers.MaxPool) -> None:
        super().__init__()
        self.margin = layer.padding
        self.pool = ops.MaxPool(layer.kernel, layer.stride, "valid")

    def construct(self, features: Any) -> Any:
        return self.pool(_padded(features, self.margin, _LOWEST_HALF))


class Embedding(nn.Cell):
    def __init__(self, layer: layers.Embedding, columns: int) -> None:
        super().__init__()
        self.summed, self.numbers = layer.summed, columns - len(layer.categories)
        self.weight = ms.Parameter(ms.Tensor(np.zeros((sum(layer.categories), layer.width), np.float32)), "weight")
        self.offsets = ms.Tensor(np.cumsum([0, *layer.categories[:-1]]), ms.int32)

    def to_float(self, dst_type: Any) -> Any:
        """Half precision would round the codes."""
        return self

    def construct(self, rows: Any) -> Any:
        vectors = ops.gather(self.weight, rows[:, self.numbers :].astype(ms.int32) + self.offsets, 0)
        vectors = vectors.sum(1) if self.summed else ops.flatten(vectors, start_dim=1)
        return ops.cat((rows[:, : self.numbers], vectors), 1) if self.numbers else vectors


class Drop(nn.Cell):
    """Zeroes single values, or with a `shape` of ones whole items.

    MindSpore's generators cannot be reseeded in a compiled graph, so a trainer may draw the masks instead.
    """

    def __init__(self, rate: float, shape: Shape) -> None:
        super().__init__()
        self.rate, self.item_shape, self.rows = rate, shape, 0
        self.dropout = nn.Dropout(p=float(rate))

    def reserve(self, rows: int, name: str) -> None:
        self.rows = rows
        self.masks = ms.Parameter(ms.Tensor(np.ones((rows, *self.item_shape), np.float32)), name, requires_grad=False)
        self.masks.name = name

    def draw(self, generator: np.random.Generator) -> None:
        kept = generator.random((self.rows, *self.item_shape), np.float32) >= self.rate
        self.masks.set_data(ms.Tensor(kept * np.float32(1 / (1 - self.rate))))

    def construct(self, features: Any) -> Any:
        if not self.training:
            return features
        items = features.shape[0]
        if items <= self.rows:
            return features * self.masks[:items].astype(features.dtype)
        return features * self.dropout(ops.ones((items,) + self.item_shape, features.dtype))  # noqa: RUF005
