"""VGG (Simonyan and Zisserman, 2014), with torchvision's weight names."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vega.config.values import Count
from vega.networks.layers import (
    IMAGENET,
    Activation,
    AveragePool,
    Chain,
    Conv,
    DataShape,
    Dropout,
    Family,
    Flatten,
    Layer,
    Linear,
    MaxPool,
    Norm,
    Shape,
    chain,
    class_count,
    preset,
)
from vega.networks.measure import require_image

_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_GROWTH = (1, 2, 4, 8, 8)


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
