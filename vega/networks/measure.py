"""Computing a description's shapes, costs, bit widths and fingerprint without building it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from vega.errors import InputError, SettingError
from vega.networks import layers as nn
from vega.networks.layers import Layer, Leaf, Shape
from vega.networks.traversal import Walker, all_layers, rewritten

FLOAT_BITS = 32
WEIGHT_BITS_KEY, INPUT_BITS_KEY = "nbit_w_list", "nbit_a_list"
PRECISION_METRICS = ("weight_bits", "bit_operations")
_Terms = tuple[str, ...]  # a value as a sum, with a digest for each term


@dataclass(frozen=True)
class Measure:
    """The output shape and the costs of a layer or a network, for one item.

    Convolutions and linear layers count one multiply-accumulate (MAC) for each use of a weight or bias. Attention
    counts its two matrix products, and other layers count nothing. Each view of an item counts.
    """

    shape: Shape
    parameters: int = 0
    macs: int = 0
    layers: int = 0
    activations: int = 0  # values that the layers put out, for one view
    views: int = 1  # that it takes of an item outside training


def measure(layer: Layer | None, shape: Shape, path: str = "") -> Measure:
    """Return a description's output shape and costs for inputs of this shape. Raises InputError if they do not fit."""
    counter = _Counter()
    output = counter.walk(layer, shape, path)
    leaves = [size for _, _, size in counter.leaves]
    parameters, macs = sum(size.parameters for size in leaves), sum(size.macs for size in leaves)
    views = 2 if any(isinstance(leaf, nn.TwoViews) for _, leaf, _ in counter.leaves) else 1
    return Measure(output, parameters, macs, len(leaves), sum(math.prod(size.shape) for size in leaves), views)


def frozen_macs(layer: Layer, shape: Shape, prefixes: Sequence[str]) -> int:
    """Return the MACs before the first weight whose name has none of these prefixes. They need no backward pass."""
    counter, macs = _Counter(), 0
    counter.walk(layer, shape)
    for path, _, size in counter.leaves:
        if size.parameters and not path.startswith(tuple(prefixes)):
            break
        macs += size.macs
    return macs


class _Counter(Walker[Shape]):
    """Follows shapes through a description, and notes the measure of each leaf."""

    def __init__(self) -> None:
        self.leaves: list[tuple[str, Leaf, Measure]] = []
        self._views = 1  # of each item, at this place

    def leaf(self, layer: Leaf, value: Shape, path: str) -> Shape:
        size = _measure_leaf(layer, value, path)
        if isinstance(layer, nn.Viewing):
            self._views = 2 if isinstance(layer, nn.TwoViews) else 1
        size = replace(size, macs=size.macs * self._views) if self._views > 1 else size
        self.leaves.append((path, layer, size))
        return size.shape

    def add(self, values: Sequence[Shape], path: str) -> Shape:
        _require_alike(values, path, from_axis=0)
        return values[0]

    def concatenate(self, values: Sequence[Shape], path: str) -> Shape:
        _require_alike(values, path, from_axis=1)
        return sum(shape[0] for shape in values), *values[0][1:]

    def scale(self, value: Shape, factors: Shape) -> Shape:
        return value

    def walk_auxiliary(self, layer: Layer | None, value: Shape, path: str) -> Shape:
        return measure(layer, value, path).shape  # it must fit, but it does not count


def _require_alike(shapes: Sequence[Shape], path: str, from_axis: int) -> None:
    for shape in shapes[1:]:
        if shape[from_axis:] != shapes[0][from_axis:]:
            raise InputError(f"layer {path} cannot join {show(shapes[0])} with {show(shape)}")


def _measure_leaf(layer: Leaf, shape: Shape, path: str) -> Measure:
    match layer:
        case nn.Conv():
            sides = _output_sides(path, shape, _dilated_kernel(layer), layer.stride, padding(layer))
            per_channel = math.prod(kernel_size(layer)) * shape[0] // layer.group_count(shape[0]) + layer.bias
            weights = per_channel * layer.channels
            return Measure((layer.channels, *sides), weights, weights * math.prod(sides))
        case nn.MaxPool() | nn.MeanPool():
            sides = _output_sides(path, shape, (layer.kernel,) * 2, layer.stride, (layer.padding,) * 2)
            return Measure((shape[0], *sides))
        case nn.Norm() | nn.LayerNorm():
            return Measure(shape, 2 * shape[0])
        case nn.Tokens():
            tokens = shape[0], 1 + math.prod(shape[1:]), 1
            return Measure(tokens, math.prod(tokens))
        case nn.Attention():
            width = shape[0] // 3
            return Measure((width, *shape[1:]), macs=2 * width * math.prod(shape[1:]) ** 2)
        case nn.ClassToken():
            return Measure((shape[0], 1, 1))
        case nn.GlobalPool():
            return Measure(shape[:1])
        case nn.AveragePool():
            return Measure((shape[0], layer.side, layer.side))
        case nn.Upsample() | nn.PixelShuffle():
            require_image(shape, f"layer {path}")
            channels, odd = divmod(shape[0], layer.factor**2 if isinstance(layer, nn.PixelShuffle) else 1)
            if odd:
                raise InputError(f"layer {path} needs a multiple of {layer.factor**2} channels, but gets {shape[0]}")
            return Measure((channels, shape[1] * layer.factor, shape[2] * layer.factor))
        case nn.Embedding():
            vectors = 1 if layer.summed else len(layer.categories)
            width = shape[0] - len(layer.categories) + vectors * layer.width
            return Measure((width,), sum(layer.categories) * layer.width)
        case nn.Interactions():
            return Measure((layer.width,))
        case nn.Flatten():
            return Measure((math.prod(shape),))
        case nn.Linear():
            weights = (shape[0] + 1) * layer.features
            return Measure((layer.features,), weights, weights)
        case nn.TwoViews():
            require_image(shape, f"layer {path}")
            return Measure(shape)
        case nn.Activation() | nn.Dropout() | nn.DropPath() | nn.MeanOfViews():
            return Measure(shape)
        case _:
            assert_never(layer)


def measure_vertices(graph: nn.Graph, shape: Shape) -> dict[str, tuple[Shape, Measure]]:
    """Return the input shape and the measure of each vertex's layer, by the vertex's name."""
    shapes, found = {nn.INPUT: shape}, {}
    for name, vertex in graph.vertices:
        joined = _Counter().join(vertex, shapes, name)
        size = measure(vertex.layer, joined, name)
        shapes[name], found[name] = size.shape, (joined, size)
    return found


def chain_inputs(chain: nn.Chain, shape: Shape) -> Iterator[tuple[str, Layer, Shape]]:
    """Yield the name of each layer of a chain, the layer, and the shape of its input."""
    for name, layer in chain.layers:
        yield name, layer, shape
        shape = _Counter().walk(layer, shape)


def kernel_size(conv: nn.Conv) -> tuple[int, int]:
    """Return the rows and columns of a convolution's kernel."""
    return (conv.kernel, conv.kernel) if isinstance(conv.kernel, int) else conv.kernel


def padding(conv: nn.Conv) -> tuple[int, int]:
    """Return the rows and columns of zeros that a convolution adds on each side."""
    rows, columns = _dilated_kernel(conv)
    return (rows // 2, columns // 2) if conv.padded else (0, 0)


def _dilated_kernel(conv: nn.Conv) -> Shape:
    return tuple((side - 1) * conv.dilation + 1 for side in kernel_size(conv))


def _output_sides(path: str, shape: Shape, window: Shape, stride: int, margin: Shape) -> Shape:
    require_image(shape, f"layer {path}")
    sides = tuple((side + 2 * pad - k) // stride + 1 for side, k, pad in zip(shape[1:], window, margin, strict=True))
    if min(sides) < 1:
        raise InputError(f"layer {path} gets {show(shape[1:])} pixels, too few for its window of {show(window)}")
    return sides


def require_image(shape: Shape, name: str) -> None:
    """Raise InputError, naming the layer or network `name`, unless the shape is (channels, rows, columns)."""
    if len(shape) != 3:
        raise InputError(f"{name} needs images of channels x rows x columns, but gets {show(shape)}")


def show(shape: Shape) -> str:
    """Write a shape for a message, as in `3 x 32 x 32`."""
    return " x ".join(map(str, shape))


def weighted_layers(layer: Layer) -> dict[str, nn.Conv | nn.Linear]:
    """Return the layers that can be quantized, by their dotted names."""
    found = {}
    for path, part in all_layers(layer):
        if isinstance(part, nn.Conv | nn.Linear):
            found[path] = part
        elif not isinstance(part, nn.Norm | nn.TableLayer | nn.Weightless | nn.TransformerLayer | nn.Container):
            assert_never(part)
    return found


def with_bits(layer: Layer, weights: Sequence[int] | None, inputs: Sequence[int] | None) -> Layer:
    """Return the description quantized. Each list has a bit width for each of its `weighted_layers`, in order."""
    paths = list(weighted_layers(layer))
    bits = dict(zip(paths, bits_by_layer(len(paths), weights, inputs), strict=True))

    def quantized(path: str, part: Layer) -> Layer:
        return replace(part, bits=bits[path]) if isinstance(part, nn.Conv | nn.Linear) else part

    return rewritten(layer, quantized)


def bits_by_layer(count: int, weights: Sequence[int] | None, inputs: Sequence[int] | None) -> list[nn.Bits | None]:
    """Return the bit widths of each of so many layers from a description's two lists, with None for floats."""
    for key, bits in ((WEIGHT_BITS_KEY, weights), (INPUT_BITS_KEY, inputs)):
        if bits is not None and len(bits) != count:
            raise SettingError(key, f"needs a width for each of {count} layers with weights, but has {len(bits)}")
    lists = (
        [None if each == FLOAT_BITS else each for each in bits or [FLOAT_BITS] * count] for bits in (weights, inputs)
    )
    return [nn.Bits(*own) if any(own) else None for own in zip(*lists, strict=True)]


def precision_costs(layer: Layer, shape: Shape) -> dict[str, float]:
    """Return the mean bits of a weight, and the bit operations: each MAC times the bits of both its factors."""
    counter = _Counter()
    counter.walk(layer, shape)
    weights = bits = operations = 0
    for _, leaf, size in counter.leaves:
        if isinstance(leaf, nn.Conv | nn.Linear):
            own = leaf.bits or nn.Bits(None, None)
            biases = leaf.features if isinstance(leaf, nn.Linear) else leaf.channels * int(leaf.bias)
            weights += size.parameters - biases
            bits += (size.parameters - biases) * (own.weights or FLOAT_BITS)
            operations += size.macs * (own.weights or FLOAT_BITS) * (own.inputs or FLOAT_BITS)
        else:
            operations += size.macs * FLOAT_BITS**2
    return {"weight_bits": bits / max(weights, 1), "bit_operations": operations}


def fingerprint(layer: Layer) -> str:
    """Return a hash that is equal for descriptions that differ only in layer names or in the order of branches."""
    hasher = _Hasher()
    return _digest(hasher.walk(layer, (nn.INPUT,)), sorted(hasher.learnt))


class _Hasher(Walker[_Terms]):
    """Walks a description for `fingerprint`, representing each value by a hash of how it was computed."""

    def __init__(self) -> None:
        self.learnt: list[str] = []  # tells two like layers with their own weights from one that is read twice

    def leaf(self, layer: Leaf, value: _Terms, path: str) -> _Terms:
        digest = _digest(layer, value)
        if isinstance(layer, nn.Conv | nn.Linear | nn.Norm | nn.Embedding | nn.Tokens | nn.LayerNorm):
            self.learnt.append(digest)
        elif not isinstance(layer, nn.Weightless | nn.Interactions | nn.Attention | nn.ClassToken):
            assert_never(layer)
        return (digest,)

    def add(self, values: Sequence[_Terms], path: str) -> _Terms:
        terms = tuple(sorted(term for terms in values for term in terms))
        return terms if len(terms) <= 16 else (_digest(terms),)  # through many shortcuts, the count would explode

    def concatenate(self, values: Sequence[_Terms], path: str) -> _Terms:
        return (_digest("side by side", sorted(values)),)

    def scale(self, value: _Terms, factors: _Terms) -> _Terms:
        return (_digest("gate", value, factors),)

    def mix(self, choice: nn.Choice, values: Sequence[_Terms], path: str) -> _Terms:
        outputs = iter(values)
        return (_digest(choice.key, [next(outputs) if option else None for _, option in choice.options]),)

    def after_residual(self, activation: nn.Activation | None, value: _Terms) -> _Terms:
        return self.walk(activation, value)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
