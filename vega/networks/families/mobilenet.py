"""MobileNetV2 (Sandler, Howard, Zhu, Zhmoginov and Chen, 2018), with torchvision's weight names.

MobileNetV3 (Howard et al., 2019).
A chain of inverted residuals, as in MobileNets and EfficientNets, whose every stage can be searched.
"""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Positive
from vega.errors import SettingError
from vega.networks.layers import (
    Activation,
    ActivationName,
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
    stem,
)
from vega.networks.measure import require_image, require_odd

# expansion, channels, repetitions and stride
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
_STEM = 32
Row = tuple[Count, Positive, Count, Annotated[int, Field(ge=0, le=1)], Annotated[int, Field(ge=0, le=1)], Count]
_HARD = Activation("hardswish")
Block = Literal["inverted", "inverted_se", "fused", "separable"]
_PER_STAGE = ("operations", "kernels", "expansions", "depths", "strides")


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
            features.append(_v3_block(incoming, width, row))
            incoming = width
        features.append(chain(Conv(6 * incoming, 1), Norm(), _HARD))
        hidden = rounded_width(self._HIDDEN * max(1.0, self.width_mult))
        head = chain(Linear(hidden), _HARD, Dropout(0.2), Linear(class_count("num_classes", self.num_classes, data)))
        return chain(features=chain(*features), pool=GlobalPool(), classifier=head)


def _v3_block(incoming: int, width: int, row: Row) -> Layer:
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


@dataclass(frozen=True, kw_only=True)
class InvertedResidualNet(Family):
    """One stage for each of `widths`. The other plural keys take a list, or one value for all stages."""

    widths: Annotated[list[Count], Field(min_length=1, max_length=12)] = field(default_factory=lambda: [16, 32, 64])
    operations: Block | list[Block] = "inverted"
    kernels: Count | list[Count] = 3
    expansions: Count | list[Count] = 3
    depths: Count | list[Count] = 2
    strides: Count | list[Count] | None = None  # without it, every stage but the first halves the image
    stem_width: Count = 16
    stem_halvings: Annotated[int, Field(ge=0, le=10)] | None = None
    head_width: Count = 128
    activation: ActivationName = "relu"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    num_classes: Count | None = None

    def __post_init__(self) -> None:
        for key in _PER_STAGE:
            if isinstance(values := getattr(self, key), list) and len(values) != len(self.widths):
                raise SettingError(key, f"has {len(values)} values, but `widths` has {len(self.widths)}")
        require_odd(self.kernels)

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "InvertedResidualNet")
        stages: dict[str, Layer] = {}
        incoming = self.stem_width
        for number, width in enumerate(self.widths):
            given = (getattr(self, key) for key in _PER_STAGE)
            kind, kernel, expansion, depth, stride = (own[number] if isinstance(own, list) else own for own in given)
            first = self._searched_block(
                kind, incoming * expansion, incoming, width, kernel, stride or (2 if number else 1)
            )
            rest = [Residual(self._searched_block(kind, width * expansion, width, width, kernel, 1))] * (depth - 1)
            stages[f"stage{number + 1}"], incoming = chain(first, *rest), width
        return chain(
            stem=stem(self.stem_width, shape, self.stem_halvings),
            act=Activation(self.activation),
            **stages,
            head=self._unit(Conv(self.head_width, 1)),
            pool=GlobalPool(),
            dropout=Dropout(self.dropout) if self.dropout else None,
            fc=Linear(class_count("num_classes", self.num_classes, data)),
        )

    def _searched_block(self, kind: Block, wide: int, incoming: int, width: int, kernel: int, stride: int) -> Chain:
        """Named by its kind, so that a supernet shares weights only between blocks of one kind."""
        body: dict[str, Layer | None]
        if kind == "fused":
            body = {"expand": self._unit(Conv(wide, kernel, stride))}
        else:
            wide = incoming if kind == "separable" else wide
            squeeze = (Conv(max(1, wide // 4), 1, bias=True), Activation(), Conv(wide, 1, bias=True))
            body = {
                "expand": self._unit(Conv(wide, 1)) if wide > incoming else None,
                "depthwise": self._unit(Conv(wide, kernel, stride, depthwise=True)),
                "se": Gate(chain(AveragePool(1), *squeeze, Activation("sigmoid"))) if kind == "inverted_se" else None,
            }
        return chain(**{kind: chain(**body, project=chain(conv=Conv(width, 1), bn=Norm()))})

    def _unit(self, conv: Conv) -> Chain:
        return chain(conv=conv, bn=Norm(), act=Activation(self.activation))
