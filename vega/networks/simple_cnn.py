"""Vega's SimpleCnn, for any input size."""

from dataclasses import dataclass
from typing import ClassVar

from vega.config.dialect import Treatment, vega_keys
from vega.config.values import Count, Index
from vega.networks.layers import (
    Activation,
    Chain,
    Conv,
    DataShape,
    Family,
    Flatten,
    Linear,
    MaxPool,
    Norm,
    Shape,
    chain,
    class_count,
)
from vega.networks.measure import require_image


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
