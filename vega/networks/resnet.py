"""Residual networks (He, Zhang, Ren and Sun, 2015), with the weight names that torch users know."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.dialect import Treatment, vega_keys
from vega.config.values import Count
from vega.errors import SettingError
from vega.networks.layers import (
    IMAGENET,
    Activation,
    Chain,
    Conv,
    DataShape,
    Family,
    GlobalPool,
    Layer,
    Linear,
    MaxPool,
    Norm,
    Residual,
    Shape,
    chain,
    class_count,
    preset,
)
from vega.networks.measure import measure

Depth = Literal[18, 20, 34, 50, 101, 152]
Stages = Annotated[int, Field(ge=1, le=4)]
Flags = list[Literal[0, 1]] | None

_BLOCKS = {
    18: (2, 2, 2, 2),
    20: (3, 3, 3, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_EXPANSION = 4


@dataclass(frozen=True, kw_only=True)
class ResNetGeneral(Family):
    """A ResNet without its head. `doublechannel` and `downsample` hold a 0 or 1 for each block."""

    base_depth: Depth = 50
    base_channel: Count = 64
    stage: Stages = 4
    small_input: bool = True
    doublechannel: Flags = None
    downsample: Flags = None

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(unsupported="chn chn_node")

    def __post_init__(self) -> None:
        blocks = sum(_BLOCKS[self.base_depth][: self.stage])
        for key, flags in (("doublechannel", self.doublechannel), ("downsample", self.downsample)):
            if flags is not None and len(flags) != blocks:
                raise SettingError(key, f"needs a 0 or 1 for each of the {blocks} blocks, but has {len(flags)}")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        counts = _BLOCKS[self.base_depth][: self.stage]
        standard = [int(stage > 0 and block == 0) for stage, count in enumerate(counts) for block in range(count)]
        changes = zip(self.doublechannel or standard, self.downsample or standard, strict=True)
        width = channels = self.base_channel
        stages: dict[str, Layer] = {}
        for stage, count in enumerate(counts, start=1):
            blocks = []
            for _, (double, shrink) in zip(range(count), changes, strict=False):
                width *= 2 if double else 1
                block, channels = self._block(channels, width, 2 if shrink else 1)
                blocks.append(block)
            stages[f"layer{stage}"] = chain(*blocks)
        return chain(
            conv1=Conv(self.base_channel) if self.small_input else Conv(self.base_channel, 7, 2),
            bn1=Norm(),
            act1=Activation(),
            maxpool=None if self.small_input else MaxPool(3, 2, 1),
            **stages,
        )

    def _block(self, incoming: int, width: int, stride: int) -> tuple[Residual, int]:
        if self.base_depth < 50:
            convs = [Conv(width, 3, stride), Conv(width)]
        else:
            convs = [Conv(width, 1), Conv(width, 3, stride), Conv(width * _EXPANSION, 1)]
        body: dict[str, Layer | None] = {}
        for number, conv in enumerate(convs, start=1):
            body |= {f"conv{number}": conv, f"bn{number}": Norm()}
            body[f"act{number}"] = Activation() if number < len(convs) else None
        outgoing = convs[-1].channels
        shortcut = chain(Conv(outgoing, 1, stride), Norm()) if stride > 1 or incoming != outgoing else None
        return Residual(chain(**body), shortcut, Activation()), outgoing


@dataclass(frozen=True, kw_only=True)
class LinearClassificationHead(Family):
    """Global average pool, then a linear layer."""

    base_channel: Count | None = None
    num_classes: Count | None = None

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        _require_channels("base_channel", self.base_channel, shape)
        return chain(pool=GlobalPool(), linear=Linear(class_count("num_classes", self.num_classes, data)))


@dataclass(frozen=True, kw_only=True)
class ResNet(Family):
    """A ResNet classifier. `small_input` keeps the stem from shrinking the image."""

    depth: Depth = 18
    base_channel: Count = 64
    stages: Stages = 4
    num_class: Count | None = None
    small_input: bool = True
    doublechannel: Flags = None
    downsample: Flags = None
    out_plane: Count | None = None

    def __post_init__(self) -> None:
        self._backbone()

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        backbone = self._backbone().layers(shape, data)
        _require_channels("out_plane", self.out_plane, measure(backbone, shape).shape)
        head = chain(pool=GlobalPool(), fc=Linear(class_count("num_class", self.num_class, data)))
        return Chain(backbone.layers + head.layers)

    def _backbone(self) -> ResNetGeneral:
        return ResNetGeneral(
            base_depth=self.depth,
            base_channel=self.base_channel,
            stage=self.stages,
            small_input=self.small_input,
            doublechannel=self.doublechannel,
            downsample=self.downsample,
        )


def _require_channels(key: str, given: int | None, shape: Shape) -> None:
    if given is not None and given != shape[0]:
        raise SettingError(key, f"is {given}, but {shape[0]} channels arrive here; leave it out to follow them")


@dataclass(frozen=True, kw_only=True)
class _ImageNetResNet(Family):
    depth: Depth = 18
    base_channel: Count = 64
    small_input: bool = False
    num_classes: Count | None = None

    usual_data = IMAGENET

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        classes = class_count("num_classes", self.num_classes, data)
        same = ResNet(depth=self.depth, base_channel=self.base_channel, small_input=self.small_input, num_class=classes)
        return same.layers(shape, data)


PRESETS = {
    f"resnet{depth}": preset(_ImageNetResNet, f"resnet{depth}", f"ResNet-{depth} in its ImageNet form.", depth=depth)
    for depth in (18, 34, 50, 101, 152)
}
globals().update(PRESETS)
