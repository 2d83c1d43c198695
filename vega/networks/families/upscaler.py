"""`Upscaler`: a small residual network for super-resolution."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from vega.config.binding import Count, Index
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.layers import ActivationName, DataShape, Family, Layer, Shape, Vertex, chain
from vega.networks.measure import require_image

Block = Literal["single", "double", "wide"]


@dataclass(frozen=True, kw_only=True)
class Upscaler(Family):
    """Residual blocks at the small size and a pixel shuffle (Shi and others, 2016), added to a bilinear enlargement."""

    width: Count = 24
    depth: Index = 4  # the number of blocks
    block: Block = "single"  # one convolution; two, as in EDSR; or a pointwise widening and then one
    activation: ActivationName = "relu"
    scale: Annotated[int, Field(ge=2, le=8)] | None = None  # by default that of the data

    usual_data = DataShape(input_shape=(3, 32, 32), num_classes=12)

    def layers(self, shape: Shape, data: DataShape) -> Layer:
        require_image(shape, "Upscaler")
        # Data for super-resolution counts the values that each pixel turns into.
        scale = self.scale or math.isqrt((data.num_classes or 0) // shape[0])
        if not self.scale and (scale < 2 or shape[0] * scale**2 != data.num_classes):
            raise SettingError("scale", "is required here, since the data is no SuperResolutionDataset")
        body = chain(
            stem=self._conv(self.width),
            blocks=chain(*[self._block()] * self.depth),
            act=None if self.depth else nn.Activation(self.activation),
            head=self._conv(shape[0] * scale**2),
            shuffle=nn.PixelShuffle(scale),
        )
        details, smooth = Vertex((nn.INPUT,), body), Vertex((nn.INPUT,), nn.Upsample(scale))
        return nn.Graph((("details", details), ("smooth", smooth), ("sum", Vertex(("details", "smooth")))))

    def _block(self) -> nn.Residual:
        activation, conv = nn.Activation(self.activation), self._conv(self.width)
        if self.block == "single":
            return nn.Residual(chain(conv=conv, act=activation))
        first = conv if self.block == "double" else self._conv(2 * self.width, 1)
        return nn.Residual(chain(first=first, act=activation, second=conv))

    @staticmethod
    def _conv(channels: int, kernel: int = 3) -> nn.Conv:
        return nn.Conv(channels, kernel, bias=True)
