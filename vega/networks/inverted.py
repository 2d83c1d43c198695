"""A chain of inverted residuals, as in MobileNets and EfficientNets, whose every stage can be searched."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from vega.config.values import Count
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
)
from vega.networks.measure import require_image, require_odd
from vega.networks.stem import stem

Block = Literal["inverted", "inverted_se", "fused", "separable"]
_PER_STAGE = ("operations", "kernels", "expansions", "depths", "strides")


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
            first = self._block(kind, incoming * expansion, incoming, width, kernel, stride or (2 if number else 1))
            rest = [Residual(self._block(kind, width * expansion, width, width, kernel, 1))] * (depth - 1)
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

    def _block(self, kind: Block, wide: int, incoming: int, width: int, kernel: int, stride: int) -> Chain:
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
