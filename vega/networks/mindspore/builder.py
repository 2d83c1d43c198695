"""Layer descriptions to MindSpore cells. Their weights are zero until some are loaded.

A blueprint to a MindSpore cell, whether its parts are built in or a user's own.
"""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, assert_never

import torch
from mindspore import nn

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.errors import InputError
from vega.networks import layers
from vega.networks.assembly import build_module, item_shape
from vega.networks.layers import DataShape, Layer, Shape
from vega.networks.measure import kernel_size, measure, measure_vertices, padding
from vega.networks.mindspore import cells
from vega.networks.mindspore.cells import Chain, named_by_path
from vega.networks.mindspore.exchange import CellWeights, call_cell, to_mindspore, to_torch
from vega.networks.mindspore.limits import check_network, unbuildable
from vega.networks.spec import (
    Custom,
    Modules,
    NetworkSpec,
    describe_layers,
    is_described,
    plan_network,
)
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


def build_cell(spec: NetworkSpec, data: DataShape, inputs: Any = None) -> Any:
    """A built-in network starts with the weights that torch draws. `inputs` is a batch of torch's, as there."""
    if is_described(spec):
        cell = build_layers(describe_layers(spec, data)[0], data.input_shape or ())
        CellWeights(cell).load_state_dict(build_module(spec, data).state_dict())
        return cell
    if isinstance(spec, Custom):
        return _build_custom(spec, data)
    assert isinstance(spec, Modules)
    members: dict[str, Any] = {}
    if inputs is None and data.input_shape:
        inputs = torch.zeros(2, *data.input_shape)
    for position, (name, member) in enumerate(spec.members.items(), start=1):
        members[name] = build_cell(member, data.after(item_shape(inputs)) if members else data, inputs)
        if inputs is not None and position < len(spec.members):
            inputs = to_torch(call_cell(members[name].set_train(False), to_mindspore(inputs)))
    return named_by_path(Chain(members))


def load_cell(desc: Node, fitted_to: Mapping[str, Any], path: Path) -> Any:
    with raising() as diagnostics:
        if spec := plan_network(desc, diagnostics):
            check_network(spec, diagnostics)
    assert spec is not None
    weights = CellWeights(cell := build_cell(spec, DataShape.from_json(fitted_to)))
    load_weights(mirror := weights.mirror(), path)
    weights.follow(mirror)
    return cell.set_train(False)


def _build_custom(spec: Custom, data: DataShape) -> Any:
    cell = spec.component(**spec.filled_from(data) | spec.arguments)
    require_cell(cell)
    names = [parameter.name for parameter in cell.get_parameters()]
    return cell if len(set(names)) == len(names) else named_by_path(cell)


def require_cell(network: Any) -> None:
    if not isinstance(network, nn.Cell):
        raise TypeError(f"on MindSpore a network must be a mindspore.nn.Cell, and {type(network).__name__} is not")


def trace_macs(cell: Any, inputs: Any, items: int) -> int:
    """Count one item's MACs in PyNative mode, under the rules of `measure`. Raises if they cannot be counted."""
    counted = [part for _, part in cell.cells_and_names() if type(part) in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Dense)]
    seen = {id(part.weight) for part in counted}
    seen |= {id(own) for _, part in cell.cells_and_names() if _looks_up(part) for own in part.get_parameters()}
    if unseen := [own.name for own in cell.get_parameters() if own.ndim > 1 and id(own) not in seen]:
        raise NotImplementedError(f"{unseen[0]} belongs to no convolution or Dense layer")
    counts = []

    def count(part: Any, _: Any, output: Any) -> None:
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


def _looks_up(part: Any) -> bool:
    return type(part).__name__ in ("Embedding", "Drop")
