"""`Backbone`: a public pretrained network, whole or as a subnetwork with fewer blocks and channels."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

from vega.config.binding import Count
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.channels import ChannelMap, Group
from vega.networks.families import IMAGENET, DropRate, Views, classifier, with_views
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, chain
from vega.networks.measure import measure, require_image
from vega.networks.published import PUBLISHED, BackboneName, Block, Named, Published, multiple_of_8

Pooling = Literal["average", "max", "token"]
FEATURE_NORM, HEAD = "feature_norm", "head_fc"  # the layers after the pooling of a network that is cut
_NARROW = 48  # layers of up to so many channels are never pruned, since they hold few weights and much information
_GATE_PART = 1 / 8  # of `max_channels`, for the middle of a squeeze-and-excitation


@dataclass(frozen=True, kw_only=True)
class Backbone(Family):
    """A public network by its name in timm, perhaps cut after `depth` blocks, with blocks skipped, or pruned.

    With `model.pretrained: true`, every part that is kept starts from the public weights.
    """

    name: BackboneName
    depth: Count | None = None
    skip: list[Count] = field(default_factory=list)  # blocks are counted from 1
    width: Annotated[float, Field(gt=0, le=1)] = 1.0  # the fraction of channels that the wide layers keep
    max_channels: Annotated[int, Field(ge=8, multiple_of=8)] | None = None
    pooling: Pooling = "average"
    dropout: DropRate = 0.0
    views: Views = "single"
    num_classes: Count | None = None

    usual_data = IMAGENET

    def __post_init__(self) -> None:
        blocks = self.published.blocks
        if self.depth and self.depth > len(blocks):
            raise SettingError("depth", f"is {self.depth}, but {self.name} has {len(blocks)} blocks")
        if self.is_transformer and (self.width != 1 or self.max_channels):
            raise SettingError("width" if self.width != 1 else "max_channels", "a transformer is cut only by `depth`")
        if self.pooling == "token" and not self.is_transformer:
            raise SettingError("pooling", f"is token, but {self.name} is no transformer, and so has no class token")
        if self.pooling == "max" and self.is_transformer:
            raise SettingError("pooling", "is max, but a transformer takes average or token")
        allowed = self.skippable()
        if wrong := [number for number in self.skip if number not in allowed]:
            raise SettingError("skip", f"block {wrong[0]} cannot be skipped; at this depth these can: {allowed}")

    @property
    def published(self) -> Published:
        """The whole network's architecture, and the source of its weights."""
        return PUBLISHED[self.name]

    @property
    def is_transformer(self) -> bool:
        """Whether it is a vision transformer, and not a convolutional network."""
        return self.published.patch is not None

    @property
    def unpruned(self) -> "Backbone":
        """The network of the same depth with all its blocks and channels, whose weights are the public ones."""
        return replace(self, skip=[], width=1.0, max_channels=None)

    def skippable(self) -> list[int]:
        """Return the numbers of the blocks that only add to their input, and so can be left out."""
        blocks = enumerate(self.published.blocks[: self.depth], start=1)
        return [number for number, block in blocks if block.can_be_skipped]

    def last_layer(self) -> str:
        """Return the dotted name of the module whose output is pooled. Deeper cuts have that module too."""
        depth, published = self.depth or len(self.published.blocks), self.published
        following = published.blocks[depth : depth + 1]
        if following and following[0].opening:
            return f"{path_of(following[0])}.{following[0].opening.layers[-1][0]}"
        return published.ending[-1][0] if published.ending and not following else path_of(published.blocks[depth - 1])

    def layers(self, shape: Shape, data: DataShape) -> Layer:
        require_image(shape, "Backbone")
        features, last = self.features(), classifier(self.num_classes, data)
        dropout = nn.Dropout(self.dropout) if self.dropout else None
        pool: Layer = nn.ClassToken() if self.pooling == "token" else nn.AveragePool(1)
        if self.pooling == "max":
            pool = nn.MaxPool(max(measure(features, shape).shape[1:]), 1)
        if self.depth:
            # The features in the middle of a network differ widely in scale, which a norm evens out for the new head.
            head = chain(flatten=nn.Flatten(), **{FEATURE_NORM: nn.Norm()}, dropout=dropout, **{HEAD: last}).layers
        else:
            closing = chain(flatten=nn.Flatten(), dropout=dropout).layers
            head = self.published.hidden + closing + nested([(self.published.classifier, last)])
        pooled = with_views(self.views, Chain((*features.layers, ("pool", pool))), shape)
        whole = Chain(pooled.layers + head)
        if self.width == 1 and not self.max_channels:
            return whole
        channels = ChannelMap(whole, shape)
        return channels.narrowed([self._kept(group) for group in channels.groups])

    def features(self) -> Chain:
        """Return the unpruned layers up to the pooling. A cut ends with the layer that widens the next block."""
        published = self.published
        depth = self.depth or len(published.blocks)
        kept = [block for number, block in enumerate(published.blocks[:depth], start=1) if number not in self.skip]
        following = published.blocks[depth : depth + 1]
        kept += [replace(block, layer=block.opening) for block in following if block.opening]
        blocks = nested((path_of(block), block.layer) for block in kept)
        return Chain(published.stem + blocks + (() if following else published.ending))

    def _kept(self, group: Group) -> int:
        """Return how many channels a group keeps: a multiple of 8, since other counts run no faster."""
        is_gate = group.name.endswith(("se.conv_reduce", "se.fc1"))
        wanted = group.width * self.width if is_gate else max(group.width * self.width, _NARROW)
        if self.max_channels:
            wanted = min(wanted, self.max_channels * (_GATE_PART if is_gate else 1))
        return group.width if wanted >= group.width else min(group.width, multiple_of_8(wanted, at_least=0))


def path_of(block: Block) -> str:
    """Return the dotted name of a block's module."""
    return f"{block.stage}.{block.name}"


def nested(layers: Iterable[tuple[str, Layer]]) -> Named:
    """Turn layers with dotted names into chains within chains, whose weights then have those names."""
    outer: list[tuple[str, Layer]] = []
    for top, members in itertools.groupby(layers, lambda member: member[0].partition(".")[0]):
        inner = [(name.partition(".")[2], layer) for name, layer in members]
        outer.append((top, Chain(nested(inner)) if inner[0][0] else inner[0][1]))
    return tuple(outer)
