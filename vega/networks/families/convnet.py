"""Plain convolutional networks: ConvNet, in which everything can be searched, Vega's SimpleCnn, and VGG."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Index
from vega.config.dialect import Treatment, vega_keys
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.families import IMAGENET, DropRate, Views, add_preset, classifier, conv_unit, require_odd, with_views
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, chain
from vega.networks.measure import measure, require_image

_PerStage = Count | Annotated[list[Count], Field(min_length=1)]
_DEFAULT_STAGES = 3
_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_GROWTH = (1, 2, 4, 8, 8)


@dataclass(frozen=True, kw_only=True)
class ConvNet(Family):
    """A network of stages of blocks. `widths`, `depths` and `kernels` take a list or one number (a width doubles)."""

    stages: Annotated[int, Field(ge=1, le=10)] | None = None
    widths: _PerStage = 16
    depths: _PerStage = 2
    kernels: _PerStage = 3
    block: Literal["plain", "residual", "separable", "inverted"] = "plain"
    expansion: Count = 3
    pooling: Literal["after_norm", "before_norm"] = "after_norm"
    activation: nn.ActivationName = "relu"
    head: Literal["average", "flatten"] = "average"
    dropout: DropRate = 0.0
    views: Views = "single"
    num_classes: Count | None = None

    def __post_init__(self) -> None:
        for key in ("widths", "depths", "kernels"):
            if isinstance(values := getattr(self, key), list) and len(values) < self._stage_count:
                raise SettingError(key, f"has {len(values)} values, but there are {self._stage_count} stages")
        require_odd(self._each(self.kernels))
        if self.pooling == "before_norm" and self.block != "plain":
            raise SettingError("pooling", f"before_norm needs plain blocks, but they are {self.block}")

    @property
    def _stage_count(self) -> int:
        lengths = [len(values) for values in (self.widths, self.depths, self.kernels) if isinstance(values, list)]
        return self.stages or max(lengths, default=_DEFAULT_STAGES)

    def _each(self, values: int | list[int], growth: int = 1) -> list[int]:
        stages = self._stage_count
        return values[:stages] if isinstance(values, list) else [values * growth**stage for stage in range(stages)]

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "ConvNet")
        image = shape
        stages: dict[str, Layer] = {}
        settings = zip(self._each(self.widths, 2), self._each(self.depths), self._each(self.kernels), strict=True)
        for number, (width, depth, kernel) in enumerate(settings, start=1):
            # A stage opens by changing the width and, after the first, halving the image while that is possible.
            pool = nn.MaxPool() if min(shape[1:]) > 1 else None
            light = number > 1 and self.block in ("separable", "inverted")
            opening = self._separable(shape[0], width, kernel) if light else self._unit(nn.Conv(width, kernel))
            blocks = [opening, *[self._block(width, kernel)] * (depth - 1)]
            if self.pooling == "before_norm":  # the stage before halves it, so its last norm has a quarter of the work
                blocks[-1] = self._unit(nn.Conv(width, kernel), pool=pool if number < self._stage_count else None)
            opens_with = pool if number > 1 and self.pooling == "after_norm" else None
            stages[f"stage{number}"] = stage = chain(pool=opens_with, blocks=chain(*blocks))
            shape = measure(stage, shape).shape
        pooled = nn.GlobalPool() if self.head == "average" else nn.Flatten()
        dropout = nn.Dropout(self.dropout) if self.dropout else None
        features = with_views(self.views, chain(**stages, pool=pooled), image)
        return Chain(features.layers + chain(dropout=dropout, fc=classifier(self.num_classes, data)).layers)

    def _unit(self, conv: nn.Conv, pool: nn.MaxPool | None = None) -> Chain:
        return chain(conv=conv, pool=pool, bn=nn.Norm(), act=nn.Activation(self.activation))

    def _separable(self, incoming: int, width: int, kernel: int) -> Chain:
        depthwise = self._unit(nn.Conv(incoming, kernel, depthwise=True))
        return chain(depthwise=depthwise, pointwise=self._unit(nn.Conv(width, 1)))

    def _block(self, width: int, kernel: int) -> Layer:
        conv = nn.Conv(width, kernel)
        if self.block == "plain":
            return self._unit(conv)
        if self.block == "separable":
            return self._separable(width, width, kernel)
        if self.block == "residual":
            body = chain(first=self._unit(conv), second=conv_unit(conv, None))
            return nn.Residual(body, after=nn.Activation(self.activation))
        wide = width * self.expansion
        expand, depthwise = self._unit(nn.Conv(wide, 1)), self._unit(nn.Conv(wide, kernel, depthwise=True))
        return nn.Residual(chain(expand=expand, depthwise=depthwise, project=conv_unit(nn.Conv(width, 1), None)))


@dataclass(frozen=True, kw_only=True)
class SimpleCnn(Family):
    """Vega's smallest network: a convolution, `blocks` more between two pools, and a head that spans the rest."""

    num_class: Count | None = None
    blocks: Index = 2
    channels: Count = 32

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="fp16")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "SimpleCnn")
        block = conv_unit(nn.Conv(self.channels))
        return chain(
            conv1=nn.Conv(32),
            pool1=nn.MaxPool(),
            blocks=chain(*[block] * self.blocks),
            pool2=nn.MaxPool(),
            conv2=nn.Conv(64),
            global_conv=nn.Conv(64, (shape[1] // 4, shape[2] // 4), padded=False),
            flatten=nn.Flatten(),
            fc=classifier(self.num_class, data, "num_class"),
        )


@dataclass(frozen=True, kw_only=True)
class VGG(Family):
    """VGG (Simonyan and Zisserman, 2014) with torchvision's weight names, and two layers of `hidden` units."""

    depth: Literal[11, 13, 16, 19] = 16
    batch_norm: bool = False
    base_channel: Count = 64
    pooled_side: Count = 7
    hidden: Count = 4096
    dropout: DropRate = 0.5
    num_classes: Count | None = None

    usual_data = IMAGENET

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "VGG")
        features: list[Layer] = []
        for stage, (count, growth) in enumerate(zip(_CONVOLUTIONS[self.depth], _GROWTH, strict=True)):
            conv = nn.Conv(self.base_channel * growth, bias=True, keeps_variance=not self.batch_norm)
            unit: list[Layer] = [conv, nn.Norm(), nn.Activation()] if self.batch_norm else [conv, nn.Activation()]
            features += unit * count
            features.append(nn.MaxPool() if min(shape[1:]) >> stage > 1 else nn.MaxPool(1, 1))  # a small image runs out
        hidden = (nn.Linear(self.hidden), nn.Activation(), nn.Dropout(self.dropout))
        pool, head = nn.AveragePool(self.pooled_side), chain(*hidden, *hidden, classifier(self.num_classes, data))
        return chain(features=chain(*features), avgpool=pool, flatten=nn.Flatten(), classifier=head)


for _depth in _CONVOLUTIONS:
    add_preset(VGG, f"vgg{_depth}", f"VGG-{_depth}.", depth=_depth, batch_norm=False)
    add_preset(VGG, f"vgg{_depth}_bn", f"VGG-{_depth} with batch norm.", depth=_depth, batch_norm=True)
