"""Layer descriptions to MindSpore cells. Their weights are zero until some are loaded."""

from functools import partial
from typing import Any, assert_never

from mindspore import nn

from vega.errors import InputError
from vega.networks import layers
from vega.networks.layers import Layer, Shape
from vega.networks.measure import kernel_size, measure, measure_vertices, padding
from vega.networks.mindspore import cells
from vega.networks.mindspore.limits import unbuildable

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


def build_layers(layer: Layer, shape: Shape) -> Any:
    if reason := unbuildable(layer):
        raise InputError(f"the network {reason}")
    return cells.named_by_path(_build(layer, shape))


def _build(layer: Layer | None, shape: Shape) -> Any:
    match layer:
        case None:
            return nn.Identity()
        case layers.Conv():
            rows, columns = padding(layer)
            return nn.Conv2d(
                shape[0],
                layer.channels,
                kernel_size(layer),
                layer.stride,
                "pad",
                (rows, rows, columns, columns),
                layer.dilation,
                group=layer.group_count(shape[0]),
                has_bias=layer.bias,
                **_ZEROS,
            )
        case layers.Norm():
            return nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0])
        case layers.Activation():
            return _ACTIVATIONS[layer.name]()
        case layers.MaxPool():
            return cells.MaxPool(layer)
        case layers.MeanPool():
            return cells.MeanPool(layer, shape)
        case layers.GlobalPool():
            return cells.GlobalPool() if len(shape) == 3 else nn.Identity()
        case layers.AveragePool():
            return nn.Identity() if set(shape[1:]) == {layer.side} else nn.AdaptiveAvgPool2d(layer.side)
        case layers.Embedding():
            return cells.Embedding(layer, shape[0])
        case layers.Flatten():
            return nn.Flatten()
        case layers.Dropout():
            return cells.Drop(layer.rate, shape) if layer.rate else nn.Identity()
        case layers.DropPath():
            return cells.Drop(layer.rate, (1,) * len(shape)) if layer.rate else nn.Identity()
        case layers.Linear():
            return nn.Dense(shape[0], layer.features, **_ZEROS)
        case layers.Chain():
            return cells.Chain(_children(layer, shape))
        case layers.Residual():
            return cells.Residual(
                _children(layer.body, shape), _build(layer.shortcut, shape), _build(layer.after, shape)
            )
        case layers.Gate():
            return cells.Gate(_children(layer.body, shape))
        case layers.Sum():
            return cells.Sum({name: _build(branch, shape) for name, branch in layer.branches})
        case layers.Graph():
            sizes = measure_vertices(layer, shape)
            return cells.Graph(layer, {name: _build(vertex.layer, sizes[name][0]) for name, vertex in layer.vertices})
        case layers.Choice():
            raise AssertionError("a choice is refused before anything is built")
        case _:
            assert_never(layer)


def _children(chain: layers.Chain, shape: Shape) -> dict[str, Any]:
    children = {}
    for name, layer in chain.layers:
        children[name] = _build(layer, shape)
        shape = measure(layer, shape).shape
    return children
