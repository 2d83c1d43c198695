"""Residual networks (He, Zhang, Ren and Sun, 2015), with the weight names that torch users know."""

import itertools
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Fraction, Index
from vega.config.dialect import Treatment, vega_keys
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.families import IMAGENET, add_preset, classifier
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, chain
from vega.networks.measure import measure

Depth = Literal[18, 20, 34, 50, 101, 152]
Stages = Annotated[int, Field(ge=1, le=4)]
_Flags = list[Literal[0, 1]] | Index | None
_Places = list[Fraction] | None

_BLOCKS = {
    18: (2, 2, 2, 2),
    20: (3, 3, 3, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_EXPANSION = 4


def flags_for(depth: int, stages: int, given: _Flags = None, places: _Places = None) -> list[int]:
    """Return a flag for each block that says if it widens or downsamples, from a list, a count or depth fractions.

    A count of ones is spread evenly. If it equals the number of stage boundaries, those boundaries get the ones.
    """
    counts = _BLOCKS[depth][:stages]
    if isinstance(given, list):
        return list(given)
    if places is None and given in (None, len(counts) - 1):
        return [int(stage > 0 and block == 0) for stage, count in enumerate(counts) for block in range(count)]
    free = list(range(sum(counts)))
    if places is None:
        places = [(n + 1) / (given + 1) for n in range(given)] if given else []
    for place in sorted(places):
        free.remove(min(free, key=lambda block: abs(block + 0.5 - place * sum(counts))))
    return [int(block not in free) for block in range(sum(counts))]


@dataclass(frozen=True, kw_only=True)
class _Changes:
    """The settings that say at which blocks a ResNet doubles its width and halves the image."""

    doublechannel: _Flags = None
    downsample: _Flags = None
    widen_at: _Places = None
    shrink_at: _Places = None


@dataclass(frozen=True, kw_only=True)
class ResNetGeneral(_Changes, Family):
    """A ResNet without its head. `doublechannel` and `downsample` hold a 0 or 1 for each block, or a count of ones.

    `widen_at` and `shrink_at` say the same in fractions of the depth. `chn` and `chn_node` set the width inside each
    block, and that of each stage.
    """

    base_depth: Depth = 50
    base_channel: Count = 64
    stage: Stages = 4
    small_input: bool = True
    chn: list[Count] | None = None
    chn_node: list[Count] | None = None

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys("encoding chn_mask chn_node_mask base_chn base_chn_node")

    def __post_init__(self) -> None:
        blocks = sum(_BLOCKS[self.base_depth][: self.stage])
        for key, other in (("doublechannel", "widen_at"), ("downsample", "shrink_at")):
            flags, places = getattr(self, key), getattr(self, other)
            if isinstance(flags, list) and len(flags) != blocks:
                raise SettingError(key, f"needs a 0 or 1 for each of the {blocks} blocks, but has {len(flags)}")
            if flags is not None and places is not None:
                raise SettingError(other, f"says the same as `{key}`; keep one")
            if (flags if isinstance(flags, int) else len(places or ())) > blocks:
                raise SettingError(other if places else key, f"asks for more changes than the {blocks} blocks can make")
        for key, count, what in (("chn", blocks, "blocks"), ("chn_node", self.stage, "stages")):
            if (widths := getattr(self, key)) is not None and len(widths) != count:
                raise SettingError(key, f"needs a width for each of the {count} {what}, but has {len(widths)}")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        doubles = flags_for(self.base_depth, self.stage, self.doublechannel, self.widen_at)
        shrinks = flags_for(self.base_depth, self.stage, self.downsample, self.shrink_at)
        width = channels = self.base_channel
        expansion = 1 if self.base_depth < 50 else _EXPANSION
        stages: dict[str, Layer] = {}
        numbers = itertools.count()
        for stage, count in enumerate(_BLOCKS[self.base_depth][: self.stage]):
            blocks = []
            for number in itertools.islice(numbers, count):
                width *= 2 if doubles[number] else 1
                inner = self.chn[number] if self.chn else width
                outgoing = self.chn_node[stage] if self.chn_node else width * expansion
                blocks.append(self._block(channels, inner, outgoing, 1 + shrinks[number]))
                channels = outgoing
            stages[f"layer{stage + 1}"] = chain(*blocks)
        conv = nn.Conv(self.base_channel) if self.small_input else nn.Conv(self.base_channel, 7, 2)
        pool = None if self.small_input else nn.MaxPool(3, 2, 1)
        return chain(conv1=conv, bn1=nn.Norm(), act1=nn.Activation(), maxpool=pool, **stages)

    def _block(self, incoming: int, width: int, outgoing: int, stride: int) -> nn.Residual:
        if self.base_depth < 50:
            convs = [nn.Conv(width, 3, stride), nn.Conv(outgoing)]
        else:
            convs = [nn.Conv(width, 1), nn.Conv(width, 3, stride), nn.Conv(outgoing, 1)]
        body: dict[str, Layer | None] = {}
        for number, conv in enumerate(convs, start=1):
            body |= {f"conv{number}": conv, f"bn{number}": nn.Norm()}
            body[f"act{number}"] = nn.Activation() if number < len(convs) else None
        shortcut = chain(nn.Conv(outgoing, 1, stride), nn.Norm()) if stride > 1 or incoming != outgoing else None
        return nn.Residual(chain(**body), shortcut, nn.Activation())


@dataclass(frozen=True, kw_only=True)
class LinearClassificationHead(Family):
    """A classifier for a backbone: global average pooling, then a linear layer."""

    base_channel: Count | None = None
    num_classes: Count | None = None

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        _require_channels("base_channel", self.base_channel, shape)
        return chain(pool=nn.GlobalPool(), linear=classifier(self.num_classes, data))


@dataclass(frozen=True, kw_only=True)
class ResNet(_Changes, Family):
    """A ResNet classifier. `small_input` keeps the stem from shrinking the image."""

    depth: Depth = 18
    base_channel: Count = 64
    stages: Stages = 4
    num_class: Count | None = None
    small_input: bool = True
    out_plane: Count | None = None

    def __post_init__(self) -> None:
        self._backbone()  # which checks the settings

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        backbone = self._backbone().layers(shape, data)
        _require_channels("out_plane", self.out_plane, measure(backbone, shape).shape)
        head = chain(pool=nn.GlobalPool(), fc=classifier(self.num_class, data, "num_class"))
        return Chain(backbone.layers + head.layers)

    def _backbone(self) -> ResNetGeneral:
        same = {key: getattr(self, key) for key in ("base_channel", "small_input", *_Changes.__annotations__)}
        return ResNetGeneral(base_depth=self.depth, stage=self.stages, **same)


def _require_channels(key: str, given: int | None, shape: Shape) -> None:
    if given is not None and given != shape[0]:
        raise SettingError(key, f"is {given}, but {shape[0]} channels arrive here; leave it out to follow them")


@dataclass(frozen=True, kw_only=True)
class _ImageNetResNet(Family):
    """A ResNet with torchvision's defaults and its spelling of `num_classes`."""

    depth: Depth = 18
    base_channel: Count = 64
    small_input: bool = False
    num_classes: Count | None = None

    usual_data = IMAGENET

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        classes = classifier(self.num_classes, data).features
        same = ResNet(depth=self.depth, base_channel=self.base_channel, small_input=self.small_input, num_class=classes)
        return same.layers(shape, data)


for _depth in (18, 34, 50, 101, 152):
    add_preset(_ImageNetResNet, f"resnet{_depth}", f"ResNet-{_depth} in its ImageNet form.", depth=_depth)
