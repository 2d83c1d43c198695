"""Networks of inverted residual blocks: MobileNetV2 and V3, and a chain of them whose every stage can be searched."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Positive
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.families import DropRate, Halvings, classifier, conv_unit, require_odd, stem
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, chain
from vega.networks.measure import require_image

# expansion, channels, repetitions and stride
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
_STEM = 32
_Row = tuple[Count, Positive, Count, Annotated[int, Field(ge=0, le=1)], Annotated[int, Field(ge=0, le=1)], Count]
_HARDSWISH = nn.Activation("hardswish")
Block = Literal["inverted", "inverted_se", "fused", "separable"]
_PER_STAGE = ("operations", "kernels", "expansions", "depths", "strides")


@dataclass(frozen=True, kw_only=True)
class StageChange:
    """Another width or depth for one stage of a MobileNetV2."""

    channels: Count | None = None
    repetitions: Count | None = None


@dataclass(frozen=True, kw_only=True)
class StageChanges:
    """The changes to each stage of a MobileNetV2, under the keys that Vega's files use."""

    layer_0: StageChange = StageChange()
    layer_1: StageChange = StageChange()
    layer_2: StageChange = StageChange()
    layer_3: StageChange = StageChange()
    layer_4: StageChange = StageChange()
    layer_5: StageChange = StageChange()
    layer_6: StageChange = StageChange()


@dataclass(frozen=True, kw_only=True)
class MobileNetV2(StageChanges, Family):
    """MobileNetV2 (Sandler and others, 2018) with torchvision's weight names. `first_stride` is 2 for ImageNet."""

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
        rounded = partial(_rounded_width, step=self.round_nearest)
        incoming = rounded(_STEM * self.width_mult)
        features: list[Layer] = [_v2_unit(nn.Conv(incoming, 3, self.first_stride))]
        for number, (expansion, channels, repetitions, stride) in enumerate(_STAGES):
            own, listed = (getattr(owner, f"layer_{number}") for owner in (self, self.desc))
            width = rounded((own.channels or listed.channels or channels) * self.width_mult)
            for block in range(own.repetitions or listed.repetitions or repetitions):
                features.append(_v2_block(incoming, width, expansion, self.kernels[number], 1 if block else stride))
                incoming = width
        features.append(_v2_unit(nn.Conv(rounded(self.last_channel * max(1.0, self.width_mult)), 1)))
        head = chain(nn.Dropout(0.2), classifier(self.num_classes or self.num_class, data))
        return chain(features=chain(*features), pool=nn.GlobalPool(), classifier=head)


def _rounded_width(width: float, step: int = 8) -> int:
    """Round to the nearest multiple of the step, but never down by more than a tenth."""
    nearest = max(step, int(width / step + 0.5) * step)
    return nearest + step if nearest < 0.9 * width else nearest


def _squeeze_excite(width: int, squeezed: int, gate: nn.ActivationName) -> nn.Gate:
    convs = nn.Conv(squeezed, 1, bias=True), nn.Activation(), nn.Conv(width, 1, bias=True)
    return nn.Gate(chain(nn.AveragePool(1), *convs, nn.Activation(gate)))


def _v2_unit(conv: nn.Conv) -> Chain:
    return chain(conv, nn.Norm(), nn.Activation("relu6"))


def _v2_block(incoming: int, width: int, expansion: int, kernel: int, stride: int) -> Layer:
    wide = incoming * expansion
    expand = [_v2_unit(nn.Conv(wide, 1))] if expansion > 1 else []
    depthwise = _v2_unit(nn.Conv(wide, kernel, stride, depthwise=True))
    body = chain(conv=chain(*expand, depthwise, nn.Conv(width, 1), nn.Norm()))
    return nn.Residual(body) if stride == 1 and incoming == width else body


@dataclass(frozen=True, kw_only=True)
class _MobileNetV3(Family):
    """MobileNetV3 (Howard and others, 2019). A subclass lists its blocks, which `cfgs` may replace."""

    num_classes: Count | None = None
    width_mult: Positive = 1.0
    input_channel: Count | None = None
    feat_channels: Count = 16
    special_stride: Count = 1
    cfgs: Annotated[list[_Row], Field(min_length=1)] | None = None

    # kernel, expansion, channels, squeeze-and-excite, hard swish and stride
    _ROWS: ClassVar[tuple[_Row, ...]]
    _HIDDEN: ClassVar[int]

    def __post_init__(self) -> None:
        if any(row[0] % 2 == 0 for row in self.cfgs or ()):
            raise SettingError("cfgs", "a row starts with its kernel, which must be odd")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "MobileNetV3")
        if self.input_channel not in (None, shape[0]):
            raise SettingError("input_channel", f"is {self.input_channel}, but the images have {shape[0]}")
        incoming = _rounded_width(self.feat_channels * self.width_mult)
        features: list[Layer] = [chain(nn.Conv(incoming, 3, self.special_stride), nn.Norm(), _HARDSWISH)]
        for row in self.cfgs or self._ROWS:
            width = _rounded_width(row[2] * self.width_mult)
            features.append(_v3_block(incoming, width, row))
            incoming = width
        features.append(chain(nn.Conv(6 * incoming, 1), nn.Norm(), _HARDSWISH))
        hidden = _rounded_width(self._HIDDEN * max(1.0, self.width_mult))
        head = chain(nn.Linear(hidden), _HARDSWISH, nn.Dropout(0.2), classifier(self.num_classes, data))
        return chain(features=chain(*features), pool=nn.GlobalPool(), classifier=head)


def _v3_block(incoming: int, width: int, row: _Row) -> Layer:
    kernel, expansion, _, squeezes, is_hard, stride = row
    wide = _rounded_width(incoming * expansion)
    activation = _HARDSWISH if is_hard else nn.Activation()
    body = chain(
        expand=chain(nn.Conv(wide, 1), nn.Norm(), activation) if wide != incoming else None,
        depthwise=chain(nn.Conv(wide, kernel, stride, depthwise=True), nn.Norm(), activation),
        se=_squeeze_excite(wide, _rounded_width(wide // 4), "hardsigmoid") if squeezes else None,
        project=chain(nn.Conv(width, 1), nn.Norm()),
    )
    return nn.Residual(body) if stride == 1 and incoming == width else body


@dataclass(frozen=True, kw_only=True)
class MobileNetV3Small(_MobileNetV3):
    """MobileNetV3 with eleven blocks. `special_stride` is 1 for small images, and 2 in the ImageNet form."""

    _HIDDEN = 1024
    _ROWS = (
        (3, 1, 16, 1, 0, 2), (3, 4.5, 24, 0, 0, 2), (3, 3.67, 24, 0, 0, 1), (5, 4, 40, 1, 1, 2), (5, 6, 40, 1, 1, 1),
        (5, 6, 40, 1, 1, 1), (5, 3, 48, 1, 1, 1), (5, 3, 48, 1, 1, 1), (5, 6, 96, 1, 1, 2), (5, 6, 96, 1, 1, 1),
        (5, 6, 96, 1, 1, 1),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class MobileNetV3Large(_MobileNetV3):
    """MobileNetV3 with fifteen blocks, and the keys of MobileNetV3Small."""

    _HIDDEN = 1280
    _ROWS = (
        (3, 1, 16, 0, 0, 1), (3, 4, 24, 0, 0, 2), (3, 3, 24, 0, 0, 1), (5, 3, 40, 1, 0, 2), (5, 3, 40, 1, 0, 1),
        (5, 3, 40, 1, 0, 1), (3, 6, 80, 0, 1, 2), (3, 2.5, 80, 0, 1, 1), (3, 2.3, 80, 0, 1, 1), (3, 2.3, 80, 0, 1, 1),
        (3, 6, 112, 1, 1, 1), (3, 6, 112, 1, 1, 1), (5, 6, 160, 1, 1, 2), (5, 6, 160, 1, 1, 1), (5, 6, 160, 1, 1, 1),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class InvertedResidualNet(Family):
    """Inverted residuals, in one stage for each of `widths`. Other plural keys take a list, or one value for all."""

    widths: Annotated[list[Count], Field(min_length=1, max_length=12)] = field(default_factory=lambda: [16, 32, 64])
    operations: Block | list[Block] = "inverted"
    kernels: Count | list[Count] = 3
    expansions: Count | list[Count] = 3
    depths: Count | list[Count] = 2
    strides: Count | list[Count] | None = None  # without it, every stage but the first halves the image
    stem_width: Count = 16
    stem_halvings: Halvings | None = None
    head_width: Count = 128
    activation: nn.ActivationName = "relu"
    dropout: DropRate = 0.0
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
            first = self._block(kind, incoming, width, expansion, kernel, stride or (2 if number else 1))
            rest = [nn.Residual(self._block(kind, width, width, expansion, kernel, 1))] * (depth - 1)
            stages[f"stage{number + 1}"] = chain(first, *rest)
            incoming = width
        return chain(
            stem=stem(self.stem_width, shape, self.stem_halvings),
            act=nn.Activation(self.activation),
            **stages,
            head=conv_unit(nn.Conv(self.head_width, 1), self.activation),
            pool=nn.GlobalPool(),
            dropout=nn.Dropout(self.dropout) if self.dropout else None,
            fc=classifier(self.num_classes, data),
        )

    def _block(self, kind: Block, incoming: int, width: int, expansion: int, kernel: int, stride: int) -> Chain:
        """Return a block that is named by its kind, so that a supernet shares weights only within one kind."""
        wide = incoming if kind == "separable" else incoming * expansion
        project = conv_unit(nn.Conv(width, 1), None)
        if kind == "fused":
            return chain(fused=chain(expand=conv_unit(nn.Conv(wide, kernel, stride), self.activation), project=project))
        body = chain(
            expand=conv_unit(nn.Conv(wide, 1), self.activation) if wide > incoming else None,
            depthwise=conv_unit(nn.Conv(wide, kernel, stride, depthwise=True), self.activation),
            se=_squeeze_excite(wide, max(1, wide // 4), "sigmoid") if kind == "inverted_se" else None,
            project=project,
        )
        return chain(**{kind: body})
