"""Which channels of a description can be cut, and only together; and the description with fewer of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import assert_never

from vega.errors import InputError
from vega.networks import layers as nn
from vega.networks.layers import Layer, Leaf, Shape
from vega.networks.measure import SHORTCUT, below, measure, rewritten


@dataclass(eq=False)
class Group:
    """Channels that several layers share, because a shortcut, a gate or a depthwise convolution ties them."""

    name: str  # of the first layer that puts them out
    width: int
    unit: int = 1  # they go in blocks of so many
    is_fixed: bool = False
    _joined: "Group | None" = None

    @property
    def root(self) -> "Group":
        return self._joined.root if self._joined else self


Channels = tuple[tuple[Group, int], ...]  # side by side, each with the features that a channel has become
_Flow = tuple[Channels, Shape]


@dataclass(frozen=True)
class Wiring:
    layer: nn.Conv | nn.Norm | nn.Linear
    inputs: Channels
    outputs: Channels

    @property
    def mixes_channels(self) -> bool:
        """Else each output reads only its own input, or its own block of them."""
        return self.inputs is not self.outputs


class ChannelMap:
    def __init__(self, layer: Layer, shape: Shape) -> None:
        self._layer = layer
        self._made: list[Group] = []
        self.wirings: dict[str, Wiring] = {}
        _fix(self._follow(layer, (self._new("", shape[0], is_fixed=True), shape), "")[0])
        self.groups = [group for group in self._made if group.root is group and not group.is_fixed]

    def narrowed(self, kept: Sequence[int]) -> Layer:
        """Return the description in which each of `groups` has only so many channels."""
        if len(kept) != len(self.groups):
            raise InputError(
                f"needs a count for each of the {len(self.groups)} groups of channels, but has {len(kept)}"
            )
        counts = dict(zip(self.groups, kept, strict=True))
        for group, count in counts.items():
            if count > group.width or count % group.unit:
                blocks = f", in blocks of {group.unit}" * (group.unit > 1)
                raise InputError(f"keeps {count} channels of {group.name}, which has {group.width}{blocks}")

        def narrow(path: str, leaf: Leaf) -> Leaf:
            if not isinstance(leaf, nn.Conv | nn.Linear):
                return leaf
            width = sum(counts.get(group.root, group.width) * each for group, each in self.wirings[path].outputs)
            if isinstance(leaf, nn.Linear):
                return replace(leaf, features=width)
            groups = max(1, leaf.groups * width // leaf.channels)
            return replace(leaf, channels=width, groups=groups, was_grouped=leaf.groups > 1)

        return rewritten(self._layer, narrow)

    def _new(self, name: str, width: int, is_fixed: bool = False) -> Channels:
        self._made.append(Group(name, width, is_fixed=is_fixed))
        return ((self._made[-1], 1),)

    def _follow(self, layer: Layer | None, flow: _Flow, path: str) -> _Flow:
        match layer:
            case None:
                return flow
            case nn.Chain():
                for name, inner in layer.layers:
                    flow = self._follow(inner, flow, below(path, name))
                return flow
            case nn.Residual():
                body = self._follow(layer.body, flow, path)
                return self._tie(body, self._follow(layer.shortcut, flow, below(path, SHORTCUT)))
            case nn.Gate():
                return self._tie(flow, self._follow(layer.body, flow, path))
            case nn.Sum(branches) | nn.Choice(_, branches):
                return reduce(self._tie, (self._follow(one, flow, below(path, name)) for name, one in branches if one))
            case nn.Graph():
                return self._follow_graph(layer, flow, path)
        channels, shape = flow
        return self._through(layer, channels, shape, path), measure(layer, shape, path).shape

    def _follow_graph(self, graph: nn.Graph, flow: _Flow, path: str) -> _Flow:
        flows = {nn.INPUT: flow}
        for name, vertex in graph.vertices:
            inputs = [flows[source] for source in vertex.inputs]
            if vertex.concatenates:
                shape = (sum(shape[0] for _, shape in inputs), *inputs[0][1][1:])
                flow = tuple(part for channels, _ in inputs for part in channels), shape
            else:
                flow = reduce(self._tie, inputs)
            flows[name] = flow = self._follow(vertex.layer, flow, below(path, name))
            if name == graph.auxiliary:
                _fix(flow[0])
        return flow

    def _through(self, leaf: Leaf, inputs: Channels, shape: Shape, path: str) -> Channels:
        outputs = inputs
        if isinstance(leaf, nn.Flatten):
            return tuple((group, each * math.prod(shape[1:])) for group, each in inputs)
        if isinstance(leaf, nn.Embedding):
            _fix(inputs)
            return self._new(path, measure(leaf, shape).shape[0], is_fixed=True)
        if isinstance(leaf, nn.Linear):
            outputs = self._new(path, leaf.features)
        elif isinstance(leaf, nn.Conv):
            groups = leaf.group_count(shape[0])
            if groups == 1 and not (leaf.depthwise or leaf.was_grouped):
                outputs = self._new(path, leaf.channels)
            elif leaf.channels != shape[0] or (len(inputs) > 1 and not leaf.depthwise):
                _fix(inputs)
                outputs = self._new(path, leaf.channels, is_fixed=True)
            elif not leaf.depthwise:
                inputs[0][0].root.unit = math.lcm(inputs[0][0].root.unit, leaf.channels // groups)
        elif isinstance(leaf, nn.Weightless):
            return inputs
        elif not isinstance(leaf, nn.Norm):
            assert_never(leaf)
        self.wirings[path] = Wiring(leaf, inputs, outputs)
        return outputs

    def _tie(self, ours: _Flow, theirs: _Flow) -> _Flow:
        if [(g.width, each) for g, each in ours[0]] != [(g.width, each) for g, each in theirs[0]]:
            _fix(ours[0] + theirs[0])
            return ours
        for (one, _), (other, _) in zip(ours[0], theirs[0], strict=True):
            if one.root is not other.root:
                first, second = sorted([one.root, other.root], key=self._made.index)
                first.unit, first.is_fixed = math.lcm(first.unit, second.unit), first.is_fixed or second.is_fixed
                second._joined = first
        return ours


def _fix(channels: Channels) -> None:
    for group, _ in channels:
        group.root.is_fixed = True
