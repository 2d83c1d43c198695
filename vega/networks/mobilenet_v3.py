"""MobileNetV3 (Howard et al., 2019)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from vega.config.values import Count, Positive
from vega.errors import SettingError
from vega.networks.layers import (
    Activation,
    AveragePool,
    Chain,
    Conv,
    DataShape,
    Dropout,
    Family,
    Gate,
    GlobalPool,
    Layer,
    Linear,
    Norm,
    Residual,
    Shape,
    chain,
    class_count,
)
from vega.networks.measure import require_image
from vega.networks.mobilenet import rounded_width

Row = tuple[Count, Positive, Count, Annotated[int, Field(ge=0, le=1)], Annotated[int, Field(ge=0, le=1)], Count]
_HARD = Activation("hardswish")


@dataclass(frozen=True, kw_only=True)
class _MobileNetV3(Family):
    num_classes: Count | None = None
    width_mult: Positive = 1.0
    input_channel: Count | None = None
    feat_channels: Count = 16
    special_stride: Count = 1
    cfgs: Annotated[list[Row], Field(min_length=1)] | None = None

    # kernel, expansion, channels, squeeze-and-excite, hard swish and stride
    _ROWS: ClassVar[tuple[Row, ...]]
    _HIDDEN: ClassVar[int]

    def __post_init__(self) -> None:
        if any(row[0] % 2 == 0 for row in self.cfgs or ()):
            raise SettingError("cfgs", "a row starts with its kernel, which must be odd")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "MobileNetV3")
        if self.input_channel not in (None, shape[0]):
            raise SettingError("input_channel", f"is {self.input_channel}, but the images have {shape[0]}")
        incoming = rounded_width(self.feat_channels * self.width_mult)
        features: list[Layer] = [chain(Conv(incoming, 3, self.special_stride), Norm(), _HARD)]
        for row in self.cfgs or self._ROWS:
            width = rounded_width(row[2] * self.width_mult)
            features.append(_block(incoming, width, row))
            incoming = width
        features.append(chain(Conv(6 * incoming, 1), Norm(), _HARD))
        hidden = rounded_width(self._HIDDEN * max(1.0, self.width_mult))
        head = chain(Linear(hidden), _HARD, Dropout(0.2), Linear(class_count("num_classes", self.num_classes, data)))
        return chain(features=chain(*features), pool=GlobalPool(), classifier=head)


def _block(incoming: int, width: int, row: Row) -> Layer:
    kernel, expansion, _, squeezes, is_hard, stride = row
    wide, activation = rounded_width(incoming * expansion), _HARD if is_hard else Activation()
    squeeze = (Conv(rounded_width(wide // 4), 1, bias=True), Activation(), Conv(wide, 1, bias=True))
    body = chain(
        expand=chain(Conv(wide, 1), Norm(), activation) if wide != incoming else None,
        depthwise=chain(Conv(wide, kernel, stride, depthwise=True), Norm(), activation),
        se=Gate(chain(AveragePool(1), *squeeze, Activation("hardsigmoid"))) if squeezes else None,
        project=chain(Conv(width, 1), Norm()),
    )
    return Residual(body) if stride == 1 and incoming == width else body


@dataclass(frozen=True, kw_only=True)
class MobileNetV3Small(_MobileNetV3):
    """Eleven inverted residuals. `special_stride` is 1 for small images, and 2 in the ImageNet form."""

    _HIDDEN = 1024
    _ROWS = (
        (3, 1, 16, 1, 0, 2), (3, 4.5, 24, 0, 0, 2), (3, 3.67, 24, 0, 0, 1), (5, 4, 40, 1, 1, 2), (5, 6, 40, 1, 1, 1),
        (5, 6, 40, 1, 1, 1), (5, 3, 48, 1, 1, 1), (5, 3, 48, 1, 1, 1), (5, 6, 96, 1, 1, 2), (5, 6, 96, 1, 1, 1),
        (5, 6, 96, 1, 1, 1),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class MobileNetV3Large(_MobileNetV3):
    """Fifteen inverted residuals, with the keys of MobileNetV3Small."""

    _HIDDEN = 1280
    _ROWS = (
        (3, 1, 16, 0, 0, 1), (3, 4, 24, 0, 0, 2), (3, 3, 24, 0, 0, 1), (5, 3, 40, 1, 0, 2), (5, 3, 40, 1, 0, 1),
        (5, 3, 40, 1, 0, 1), (3, 6, 80, 0, 1, 2), (3, 2.5, 80, 0, 1, 1), (3, 2.3, 80, 0, 1, 1), (3, 2.3, 80, 0, 1, 1),
        (3, 6, 112, 1, 1, 1), (3, 6, 112, 1, 1, 1), (5, 6, 160, 1, 1, 2), (5, 6, 160, 1, 1, 1), (5, 6, 160, 1, 1, 1),
    )  # fmt: skip
