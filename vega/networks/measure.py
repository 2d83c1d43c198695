"""Shapes, parameters and multiply-accumulates of a description, by arithmetic alone.

Going through the leaves of a description, under the names that their weights have.
The bit widths of a description's layers, and what they cost.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, assert_never

from vega.errors import InputError, SettingError
from vega.networks import layers as nn
from vega.networks.layers import (
    Bits,
    Chain,
    Choice,
    Conv,
    Embedding,
    Gate,
    Graph,
    Layer,
    Leaf,
    Linear,
    Norm,
    Residual,
    Shape,
    Sum,
    Weightless,
)

SHORTCUT = "downsample"  # the name of a residual's shortcut
FLOAT_BITS = 32
WEIGHT_BITS_KEY, INPUT_BITS_KEY = "nbit_w_list", "nbit_a_list"
PRECISION_METRICS = ("weight_bits", "bit_operations")


@dataclass(frozen=True)
class Measure:
    """Convolutions and linear layers count one MAC for each use of a weight or bias; other layers are free."""

    shape: Shape
    parameters: int = 0
    macs: int = 0
    layers: int = 0
    activations: int = 0  # values that they put out

    def then(self, other: "Measure") -> "Measure":
        return Measure(other.shape, *(ours + theirs for ours, theirs in zip(self._counts, other._counts, strict=True)))

    @property
    def _counts(self) -> tuple[int, ...]:
        return self.parameters, self.macs, self.layers, self.activations


def _leaf(shape: Shape, parameters: int = 0, macs: int = 0) -> Measure:
    return Measure(shape, parameters, macs, 1, math.prod(shape))


def measure_leaves(layer: Layer, shape: Shape) -> dict[str, Measure]:
    """Return the measure of each leaf that counts, under the name of its weights."""
    found: dict[str, Measure] = {}
    measure(layer, shape, "", found)
    return found


def measure(layer: Layer, shape: Shape, name: str = "", leaves: dict[str, Measure] | None = None) -> Measure:
    match layer:
        case nn.Chain():
            total = Measure(shape)
            for key, child in layer.layers:
                total = total.then(measure(child, total.shape, below(name, key), leaves))
            return total
        case nn.Residual():
            around = measure(layer.shortcut, shape, below(name, SHORTCUT), leaves) if layer.shortcut else Measure(shape)
            return around.then(measure(layer.body, shape, name, leaves))
        case nn.Gate():
            return measure(layer.body, shape, name, leaves).then(Measure(shape))
        case nn.Sum(branches) | nn.Choice(_, branches):
            return reduce(Measure.then, (measure(one, shape, below(name, key), leaves) for key, one in branches if one))
        case nn.Graph():
            sizes = measure_vertices(layer, shape, name, leaves)
            return reduce(Measure.then, (size for key, (_, size) in sizes.items() if key != layer.auxiliary))
    size = _measure_leaf(layer, shape, name)
    if leaves is not None:
        leaves[name] = size
    return size


def _measure_leaf(layer: nn.Leaf, shape: Shape, name: str) -> Measure:
    match layer:
        case nn.Conv():
            kernel = kernel_size(layer)
            sides = _slide(name, shape, _reach(layer), layer.stride, padding(layer))
            weights = (math.prod(kernel) * shape[0] // layer.group_count(shape[0]) + layer.bias) * layer.channels
            return _leaf((layer.channels, *sides), weights, weights * math.prod(sides))
        case nn.MaxPool() | nn.MeanPool():
            return _leaf((shape[0], *_slide(name, shape, (layer.kernel,) * 2, layer.stride, (layer.padding,) * 2)))
        case nn.Norm():
            return _leaf(shape, 2 * shape[0])
        case nn.GlobalPool():
            return _leaf(shape[:1])
        case nn.AveragePool():
            return _leaf((shape[0], layer.side, layer.side))
        case nn.Embedding():
            vectors = 1 if layer.summed else len(layer.categories)
            return _leaf(
                (shape[0] - len(layer.categories) + vectors * layer.width,), sum(layer.categories) * layer.width
            )
        case nn.Flatten():
            return _leaf((math.prod(shape),))
        case nn.Linear():
            weights = (shape[0] + 1) * layer.features
            return _leaf((layer.features,), weights, weights)
        case nn.Activation() | nn.Dropout() | nn.DropPath():
            return _leaf(shape)
        case _:
            assert_never(layer)


def measure_vertices(
    graph: nn.Graph, shape: Shape, name: str = "", leaves: dict[str, Measure] | None = None
) -> dict[str, tuple[Shape, Measure]]:
    """Return what each vertex's layer gets, and its measure."""
    shapes, found = {nn.INPUT: shape}, {}
    for key, vertex in graph.vertices:
        path, (first, *others) = below(name, key), (shapes[source] for source in vertex.inputs)
        if odd := [other for other in others if other[vertex.concatenates :] != first[vertex.concatenates :]]:
            raise InputError(f"layer {path} cannot join {show(first)} with {show(odd[0])}")
        joined = (first[0] + sum(other[0] for other in others), *first[1:]) if vertex.concatenates else first
        counted = None if key == graph.auxiliary else leaves
        size = measure(vertex.layer, joined, path, counted) if vertex.layer else Measure(joined)
        shapes[key], found[key] = size.shape, (joined, size)
    return found


def kernel_size(conv: nn.Conv) -> tuple[int, int]:
    return (conv.kernel, conv.kernel) if isinstance(conv.kernel, int) else conv.kernel


def _reach(conv: nn.Conv) -> Shape:
    return tuple((side - 1) * conv.dilation + 1 for side in kernel_size(conv))


def padding(conv: nn.Conv) -> tuple[int, int]:
    rows, columns = _reach(conv)
    return (rows // 2, columns // 2) if conv.padded else (0, 0)


def show(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def require_image(shape: Shape, name: str) -> None:
    if len(shape) != 3:
        raise InputError(f"{name} needs images of channels x rows x columns, but gets {show(shape)}")


def require_odd(kernels: int | Sequence[int]) -> None:
    if any(kernel % 2 == 0 for kernel in ([kernels] if isinstance(kernels, int) else kernels)):
        raise SettingError("kernels", "must be odd, so that a block keeps the image's size")


def _slide(name: str, shape: Shape, window: Shape, stride: int, margin: Shape) -> Shape:
    require_image(shape, f"layer {name}")
    sides = tuple((side + 2 * pad - k) // stride + 1 for side, k, pad in zip(shape[1:], window, margin, strict=True))
    if min(sides) < 1:
        raise InputError(f"layer {name} gets {show(shape[1:])} pixels, too few for its window of {show(window)}")
    return sides


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def rewritten(layer: Layer, change: Callable[[str, Leaf], Leaf], path: str = "") -> Layer:
    """Return the description with each leaf changed. A residual's body comes before its shortcut."""

    def part(inner: Layer | None, name: str | None = None) -> Any:
        return inner and rewritten(inner, change, path if name is None else below(path, name))

    match layer:
        case Chain(members) | Sum(members):
            return type(layer)(tuple((name, part(inner, name)) for name, inner in members))
        case Residual():
            return replace(layer, body=part(layer.body), shortcut=part(layer.shortcut, SHORTCUT))
        case Gate():
            return Gate(part(layer.body))
        case Graph():
            vertices = tuple((name, replace(v, layer=part(v.layer, name))) for name, v in layer.vertices)
            return replace(layer, vertices=vertices)
        case Choice():
            return replace(layer, options=tuple((name, part(inner, name)) for name, inner in layer.options))
    if not isinstance(layer, Leaf):
        assert_never(layer)
    return change(path, layer)


def leaves(layer: Layer) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}
    rewritten(layer, found.setdefault)
    return found


def weighted_layers(layer: Layer) -> dict[str, Conv | Linear]:
    """Return the layers whose weights can be rounded."""
    found = {}
    for path, leaf in leaves(layer).items():
        if isinstance(leaf, Conv | Linear):
            found[path] = leaf
        elif not isinstance(leaf, Norm | Embedding | Weightless):
            assert_never(leaf)
    return found


def with_bits(layer: Layer, weights: Sequence[int] | None, inputs: Sequence[int] | None) -> Layer:
    """Each list has a width for every convolution and linear layer, in order."""
    places = {path: place for place, path in enumerate(weighted_layers(layer))}
    for key, widths in ((WEIGHT_BITS_KEY, weights), (INPUT_BITS_KEY, inputs)):
        if widths is not None and len(widths) != len(places):
            raise SettingError(
                key, f"needs a width for each of {len(places)} layers with weights, but has {len(widths)}"
            )

    def rounded(path: str, leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Conv | Linear):
            return leaf
        own = [None if not w or w[places[path]] == FLOAT_BITS else w[places[path]] for w in (weights, inputs)]
        return replace(leaf, bits=Bits(*own) if any(own) else None)

    return rewritten(layer, rounded)


def precision_costs(layer: Layer, shape: Shape) -> dict[str, float]:
    """Return the mean bits of a weight, and the MACs each multiplied by the bits of both its factors."""
    sizes, weights, bits, operations = measure_leaves(layer, shape), 0, 0, 0
    for path, leaf in weighted_layers(layer).items():
        if size := sizes.get(path):
            own = leaf.bits or Bits(None, None)
            count = size.parameters - (leaf.features if isinstance(leaf, Linear) else leaf.channels * leaf.bias)
            weights, bits = weights + count, bits + count * (own.weights or FLOAT_BITS)
            operations += size.macs * (own.weights or FLOAT_BITS) * (own.inputs or FLOAT_BITS)
    return {"weight_bits": bits / max(weights, 1), "bit_operations": operations}
