"""A small convolutional network in which everything can be searched.

Vega's SimpleCnn, for any input size.
VGG (Simonyan and Zisserman, 2014), with torchvision's weight names.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Index
from vega.config.dialect import Treatment, vega_keys
from vega.errors import SettingError
from vega.networks.layers import (
    IMAGENET,
    Activation,
    ActivationName,
    AveragePool,
    Chain,
    Conv,
    DataShape,
    Dropout,
    Family,
    Flatten,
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
from vega.networks.measure import measure, require_image, require_odd

PerStage = Count | Annotated[list[Count], Field(min_length=1)]
_DEFAULT_STAGES = 3
_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_GROWTH = (1, 2, 4, 8, 8)


@dataclass(frozen=True, kw_only=True)
class ConvNet(Family):
    """Stages of blocks. `widths`, `depths` and `kernels` take a list, or one number (which, for widths, doubles)."""

    stages: Annotated[int, Field(ge=1, le=10)] | None = None
    widths: PerStage = 16
    depths: PerStage = 2
    kernels: PerStage = 3
    block: Literal["plain", "residual", "separable", "inverted"] = "plain"
    expansion: Count = 3
    pooling: Literal["after_norm", "before_norm"] = "after_norm"
    activation: ActivationName = "relu"
    head: Literal["average", "flatten"] = "average"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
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
        stages: dict[str, Layer] = {}
        settings = zip(self._each(self.widths, 2), self._each(self.depths), self._each(self.kernels), strict=True)
        for number, (width, depth, kernel) in enumerate(settings, start=1):
            # A stage opens by changing the width and, after the first, halving the image while that is possible.
            pool = MaxPool() if min(shape[1:]) > 1 else None
            light = number > 1 and self.block in ("separable", "inverted")
            opening = self._separable(shape[0], width, kernel) if light else self._unit(Conv(width, kernel))
            blocks = [opening, *[self._block(width, kernel)] * (depth - 1)]
            if self.pooling == "before_norm":  # the stage before halves it, so its last norm has a quarter of the work
                blocks[-1] = self._unit(Conv(width, kernel), pool=pool if number < self._stage_count else None)
            opens_with = pool if number > 1 and self.pooling == "after_norm" else None
            stages[f"stage{number}"] = stage = chain(pool=opens_with, blocks=chain(*blocks))
            shape = measure(stage, shape).shape
        return chain(
            **stages,
            pool=GlobalPool() if self.head == "average" else Flatten(),
            dropout=Dropout(self.dropout) if self.dropout else None,
            fc=Linear(class_count("num_classes", self.num_classes, data)),
        )

    def _unit(self, conv: Conv, activated: bool = True, pool: MaxPool | None = None) -> Chain:
        return chain(conv=conv, pool=pool, bn=Norm(), act=Activation(self.activation) if activated else None)

    def _separable(self, incoming: int, width: int, kernel: int) -> Chain:
        return chain(depthwise=self._unit(Conv(incoming, kernel, depthwise=True)), pointwise=self._unit(Conv(width, 1)))

    def _block(self, width: int, kernel: int) -> Layer:
        if self.block == "plain":
            return self._unit(Conv(width, kernel))
        if self.block == "separable":
            return self._separable(width, width, kernel)
        if self.block == "residual":
            body = chain(first=self._unit(Conv(width, kernel)), second=self._unit(Conv(width, kernel), activated=False))
            return Residual(body, after=Activation(self.activation))
        wide = width * self.expansion
        return Residual(
            chain(
                expand=self._unit(Conv(wide, 1)),
                depthwise=self._unit(Conv(wide, kernel, depthwise=True)),
                project=self._unit(Conv(width, 1), activated=False),
            )
        )


@dataclass(frozen=True, kw_only=True)
class SimpleCnn(Family):
    """A convolution, `blocks` more with batch norm between two pools, and a head that spans what is left."""

    num_class: Count | None = None
    blocks: Index = 2
    channels: Count = 32

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="fp16")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "SimpleCnn")
        block = chain(conv=Conv(self.channels), bn=Norm(), act=Activation())
        return chain(
            conv1=Conv(32),
            pool1=MaxPool(),
            blocks=chain(*[block] * self.blocks),
            pool2=MaxPool(),
            conv2=Conv(64),
            global_conv=Conv(64, (shape[1] // 4, shape[2] // 4), padded=False),
            flatten=Flatten(),
            fc=Linear(class_count("num_class", self.num_class, data)),
        )


@dataclass(frozen=True, kw_only=True)
class VGG(Family):
    """Five stages of plain convolutions, pooled to `pooled_side`, and two layers of `hidden` units."""

    depth: Literal[11, 13, 16, 19] = 16
    batch_norm: bool = False
    base_channel: Count = 64
    pooled_side: Count = 7
    hidden: Count = 4096
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    num_classes: Count | None = None

    usual_data = IMAGENET

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "VGG")
        features: list[Layer] = []
        for stage, (count, growth) in enumerate(zip(_CONVOLUTIONS[self.depth], _GROWTH, strict=True)):
            conv = Conv(self.base_channel * growth, bias=True, keeps_variance=not self.batch_norm)
            features += [conv, *[Norm()] * self.batch_norm, Activation()] * count
            features.append(MaxPool() if min(shape[1:]) >> stage > 1 else MaxPool(1, 1))  # a small image runs out
        hidden = (Linear(self.hidden), Activation(), Dropout(self.dropout))
        return chain(
            features=chain(*features),
            avgpool=AveragePool(self.pooled_side),
            flatten=Flatten(),
            classifier=chain(*hidden, *hidden, Linear(class_count("num_classes", self.num_classes, data))),
        )


PRESETS = {
    name: preset(VGG, name, f"VGG-{depth}{' with batch norm' * normed}.", depth=depth, batch_norm=normed)
    for depth in _CONVOLUTIONS
    for name, normed in ((f"vgg{depth}", False), (f"vgg{depth}_bn", True))
}
globals().update(PRESETS)
