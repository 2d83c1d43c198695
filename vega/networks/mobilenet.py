"""MobileNetV2 (Sandler, Howard, Zhu, Zhmoginov and Chen, 2018), with torchvision's weight names."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from vega.config.values import Count, Positive
from vega.networks.layers import (
    Activation,
    Chain,
    Conv,
    DataShape,
    Dropout,
    Family,
    GlobalPool,
    Layer,
    Linear,
    Norm,
    Residual,
    Shape,
    chain,
    class_count,
)
from vega.networks.measure import require_image, require_odd

# expansion, channels, repetitions and stride
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
_STEM = 32


@dataclass(frozen=True, kw_only=True)
class StageChange:
    channels: Count | None = None
    repetitions: Count | None = None


@dataclass(frozen=True, kw_only=True)
class StageChanges:
    layer_0: StageChange = StageChange()
    layer_1: StageChange = StageChange()
    layer_2: StageChange = StageChange()
    layer_3: StageChange = StageChange()
    layer_4: StageChange = StageChange()
    layer_5: StageChange = StageChange()
    layer_6: StageChange = StageChange()


@dataclass(frozen=True, kw_only=True)
class MobileNetV2(StageChanges, Family):
    """Seven stages of inverted residuals. `first_stride` is 1 for small images, and 2 in the ImageNet form."""

    num_classes: Count | None = None
    num_class: Count | None = None  # as some of Vega's files spell it
    width_mult: Positive = 1.0
    round_nearest: Count = 8
    kernels: Annotated[list[Count], Field(min_length=7, max_length=7)] = field(default_factory=lambda: [3] * 7)
    first_stride: Count = 1
    last_channel: Count = 1280
    desc: StageChanges = StageChanges()

    def __post_init__(self) -> None:
        require_odd(self.kernels)

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "MobileNetV2")
        incoming = self._rounded(_STEM * self.width_mult)
        features: list[Layer] = [_unit(Conv(incoming, 3, self.first_stride))]
        for number, (expansion, channels, repetitions, stride) in enumerate(_STAGES):
            own, listed = (getattr(owner, f"layer_{number}") for owner in (self, self.desc))
            width = self._rounded((own.channels or listed.channels or channels) * self.width_mult)
            for block in range(own.repetitions or listed.repetitions or repetitions):
                features.append(_block(incoming, width, expansion, self.kernels[number], 1 if block else stride))
                incoming = width
        features.append(_unit(Conv(self._rounded(self.last_channel * max(1.0, self.width_mult)), 1)))
        classes = class_count("num_classes", self.num_classes or self.num_class, data)
        return chain(features=chain(*features), pool=GlobalPool(), classifier=chain(Dropout(0.2), Linear(classes)))

    def _rounded(self, width: float) -> int:
        return rounded_width(width, self.round_nearest)


def rounded_width(width: float, step: int = 8) -> int:
    """To the nearest multiple, but never down by more than a tenth."""
    nearest = max(step, int(width / step + 0.5) * step)
    return nearest + step * (nearest < 0.9 * width)


def _unit(conv: Conv) -> Chain:
    return chain(conv, Norm(), Activation("relu6"))


def _block(incoming: int, width: int, expansion: int, kernel: int, stride: int) -> Layer:
    wide = incoming * expansion
    expand = [_unit(Conv(wide, 1))] if expansion > 1 else []
    body = chain(conv=chain(*expand, _unit(Conv(wide, kernel, stride, depthwise=True)), Conv(width, 1), Norm()))
    return Residual(body) if stride == 1 and incoming == width else body
