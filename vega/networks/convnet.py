"""A small convolutional network in which everything can be searched."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vega.config.values import Count
from vega.errors import SettingError
from vega.networks.layers import (
    Activation,
    ActivationName,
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
)
from vega.networks.measure import measure, require_image, require_odd

PerStage = Count | Annotated[list[Count], Field(min_length=1)]
_DEFAULT_STAGES = 3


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
