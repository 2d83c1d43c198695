"""Channel pruning of a description: which channels can be cut, which only together, and what is left after a cut."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, assert_never

from vega.errors import InputError
from vega.networks import layers as nn
from vega.networks.layers import Layer, Leaf, Shape
from vega.networks.measure import measure
from vega.networks.traversal import Walker, rewritten


@dataclass(eq=False)
class Group:
    """Channels that several layers share, because a shortcut, a gate or a depthwise convolution ties them."""

    name: str  # of the first layer that puts them out
    width: int
    unit: int = 1  # they can be pruned only in blocks of this size
    is_fixed: bool = False
    _joined: "Group | None" = None

    @property
    def root(self) -> "Group":
        """The representative of this group and of all groups tied to it, as in union-find."""
        return self._joined.root if self._joined else self


Channels = tuple[tuple[Group, int], ...]  # concatenated groups, each with the features a channel has after a Flatten


class _Flow(NamedTuple):
    """The channel groups and the shape of the tensor that passes from one layer to the next."""

    channels: Channels
    shape: Shape


@dataclass(frozen=True)
class Wiring:
    """A layer with weights, and the groups of channels that it reads and writes."""

    layer: nn.Conv | nn.Norm | nn.Linear
    inputs: Channels
    outputs: Channels

    @property
    def mixes_channels(self) -> bool:
        """Whether an output reads all inputs, and not only its own channel or its own block of channels."""
        if isinstance(self.layer, nn.Conv) and (self.layer.groups != 1 or self.layer.depthwise):
            return False
        return self.inputs is not self.outputs


class ChannelMap(Walker[_Flow]):
    """Finds a description's prunable channel `groups`, and in `wirings` the groups that each layer reads and writes."""

    def __init__(self, layer: Layer, shape: Shape) -> None:
        self._layer = layer
        self._made: list[Group] = []
        self.wirings: dict[str, Wiring] = {}
        _fix(self.walk(layer, _Flow(self._new("", shape[0], is_fixed=True), shape)).channels)
        self.groups = [group for group in self._made if group.root is group and not group.is_fixed]

    def narrowed(self, kept: Sequence[int]) -> Layer:
        """Return the pruned description, in which each of `groups` has as many channels as `kept` gives for it."""
        if len(kept) != (needed := len(self.groups)):
            raise InputError(f"needs a count for each of the {needed} groups of channels, but has {len(kept)}")
        counts = dict(zip(self.groups, kept, strict=True))
        for group, count in counts.items():
            if count > group.width or count % group.unit:
                blocks = f", in blocks of {group.unit}" if group.unit > 1 else ""
                raise InputError(f"keeps {count} channels of {group.name}, which has {group.width}{blocks}")

        def narrow(path: str, layer: Layer) -> Layer:
            if not isinstance(layer, nn.Conv | nn.Linear):
                return layer  # its width follows from its input
            width = sum(counts.get(group.root, group.width) * each for group, each in self.wirings[path].outputs)
            if isinstance(layer, nn.Linear):
                return replace(layer, features=width)
            groups = max(1, layer.groups * width // layer.channels)
            return replace(layer, channels=width, groups=groups, was_grouped=layer.groups > 1)

        return rewritten(self._layer, narrow)

    def leaf(self, layer: Leaf, value: _Flow, path: str) -> _Flow:
        inputs, shape = value.channels, measure(layer, value.shape, path).shape
        if isinstance(layer, nn.Flatten):
            return _Flow(tuple((group, each * math.prod(value.shape[1:])) for group, each in inputs), shape)
        if isinstance(layer, nn.PixelShuffle):  # each channel has its own place in the image
            _fix(inputs)
            return _Flow(self._new(path, shape[0], is_fixed=True), shape)
        if isinstance(layer, nn.Weightless):
            return _Flow(inputs, shape)
        match layer:
            case nn.Embedding() | nn.Interactions() | nn.Tokens() | nn.LayerNorm() | nn.Attention() | nn.ClassToken():
                _fix(inputs)
                return _Flow(self._new(path, shape[0], is_fixed=True), shape)
            case nn.Linear():
                outputs = self._new(path, layer.features)
            case nn.Conv():
                outputs = self._conv_outputs(layer, inputs, value.shape[0], path)
            case nn.Norm():
                outputs = inputs
            case _:
                assert_never(layer)
        self.wirings[path] = Wiring(layer, inputs, outputs)
        return _Flow(outputs, shape)

    def add(self, values: Sequence[_Flow], path: str) -> _Flow:
        return reduce(self._tie, values)

    def concatenate(self, values: Sequence[_Flow], path: str) -> _Flow:
        shape = (sum(flow.shape[0] for flow in values), *values[0].shape[1:])
        return _Flow(tuple(part for flow in values for part in flow.channels), shape)

    def scale(self, value: _Flow, factors: _Flow) -> _Flow:
        return self._tie(value, factors)

    def walk_auxiliary(self, layer: Layer | None, value: _Flow, path: str) -> _Flow:
        scores = self.walk(layer, value, path)
        _fix(scores.channels)
        return scores

    def _conv_outputs(self, conv: nn.Conv, inputs: Channels, incoming: int, path: str) -> Channels:
        if conv.groups == 1 and not (conv.depthwise or conv.was_grouped):
            return self._new(path, conv.channels)
        if conv.channels != incoming or (len(inputs) > 1 and not conv.depthwise):
            _fix(inputs)
            return self._new(path, conv.channels, is_fixed=True)
        if not conv.depthwise:  # a grouped convolution loses whole groups
            root = inputs[0][0].root
            root.unit = math.lcm(root.unit, conv.channels // conv.groups)
        return inputs

    def _new(self, name: str, width: int, is_fixed: bool = False) -> Channels:
        self._made.append(Group(name, width, is_fixed=is_fixed))
        return ((self._made[-1], 1),)

    def _tie(self, ours: _Flow, theirs: _Flow) -> _Flow:
        """Tie two tensors' groups so that they are pruned alike, or keep both unpruned if the groups do not line up."""
        if [(g.width, each) for g, each in ours.channels] != [(g.width, each) for g, each in theirs.channels]:
            _fix(ours.channels + theirs.channels)
            return ours
        for (one, _), (other, _) in zip(ours.channels, theirs.channels, strict=True):
            if one.root is not other.root:
                first, second = sorted([one.root, other.root], key=self._made.index)
                first.unit = math.lcm(first.unit, second.unit)
                first.is_fixed |= second.is_fixed
                second._joined = first
        return ours


def _fix(channels: Channels) -> None:
    for group, _ in channels:
        group.root.is_fixed = True
