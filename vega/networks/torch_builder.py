"""Layer descriptions to torch modules."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, assert_never

from torch import nn

from vega.networks import layers
from vega.networks.layers import Layer, Leaf, Shape
from vega.networks.measure import kernel_size, measure, measure_vertices, padding
from vega.networks.rounding import RoundedConv, RoundedLinear
from vega.networks.torch_modules import DropPath, Embedding, Gate, GlobalPool, Graph, Mixture, Residual, Sum

LeafMaker = Callable[[Leaf, Shape], nn.Module]

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "sigmoid": nn.Sigmoid,
}


def build_leaf(layer: Leaf, shape: Shape) -> nn.Module:
    match layer:
        case layers.Conv():
            geometry = kernel_size(layer), layer.stride, padding(layer), layer.dilation
            arguments: Any = shape[0], layer.channels, *geometry, layer.group_count(shape[0]), layer.bias
            conv: nn.Conv2d = RoundedConv(layer.bits, *arguments) if layer.bits else nn.Conv2d(*arguments)
            if layer.keeps_variance:
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
            return conv
        case layers.Norm():
            return nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0])
        case layers.Activation():
            return _ACTIVATIONS[layer.name]()
        case layers.MaxPool():
            return nn.MaxPool2d(layer.kernel, layer.stride, layer.padding)
        case layers.MeanPool():
            return nn.AvgPool2d(layer.kernel, layer.stride, layer.padding, count_include_pad=False)
        case layers.GlobalPool():
            return GlobalPool()
        case layers.AveragePool():
            return nn.AdaptiveAvgPool2d(layer.side)
        case layers.Embedding():
            return Embedding(layer)
        case layers.Flatten():
            return nn.Flatten()
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.DropPath():
            return DropPath(layer.rate)
        case layers.Linear():
            sizes = shape[0], layer.features
            return RoundedLinear(layer.bits, *sizes) if layer.bits else nn.Linear(*sizes)
        case _:
            assert_never(layer)


def build_layer(layer: Layer, shape: Shape, make_leaf: LeafMaker = build_leaf) -> nn.Module:
    match layer:
        case layers.Chain():
            return nn.Sequential(_build_chain(layer, shape, make_leaf))
        case layers.Residual():
            body = _build_chain(layer.body, shape, make_leaf)
            shortcut, after = (
                build_layer(part, shape, make_leaf) if part else None for part in (layer.shortcut, layer.after)
            )
            return Residual(body, shortcut, after and _in_place(after))
        case layers.Gate():
            return Gate(_build_chain(layer.body, shape, make_leaf))
        case layers.Sum():
            return Sum({name: build_layer(branch, shape, make_leaf) for name, branch in layer.branches})
        case layers.Graph():
            sizes_by_name = measure_vertices(layer, shape)
            built = {
                name: build_layer(v.layer, sizes_by_name[name][0], make_leaf) for name, v in layer.vertices if v.layer
            }
            return Graph(layer, built)
        case layers.Choice():
            options = {
                name: build_layer(option, shape, make_leaf) if option else None for name, option in layer.options
            }
            return Mixture(layer.key, options)
        case _:
            return make_leaf(layer, shape)


def _build_chain(chain: layers.Chain, shape: Shape, make_leaf: LeafMaker) -> OrderedDict[str, nn.Module]:
    modules, is_private = OrderedDict(), False
    for name, layer in chain.layers:
        module = build_layer(layer, shape, make_leaf)
        modules[name] = _in_place(module) if is_private else module
        shape, is_private = measure(layer, shape).shape, isinstance(layer, layers.Conv | layers.Norm | layers.Linear)
    return modules


def _in_place(module: nn.Module) -> nn.Module:
    """For a module whose input nothing else reads."""
    return nn.ReLU(inplace=True) if isinstance(module, nn.ReLU) else module
