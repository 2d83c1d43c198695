"""The built-in spaces of networks for segmentation, detection and super-resolution."""

from dataclasses import dataclass

from vega.config.binding import Count, Index
from vega.config.node import Node
from vega.nas.spaces import Options
from vega.networks.families.encoder_decoder import Level, Operation, Stride
from vega.networks.families.upscaler import Block
from vega.networks.layers import ActivationName, DataShape
from vega.networks.published import BackboneName
from vega.search.space import NetworkSpace, SpaceExpansion, categories, levels


@dataclass(frozen=True, kw_only=True)
class SegmenterSpace(NetworkSpace):
    """Searches a `Segmenter`'s encoder and where that is cut, and its decoder's levels, width and operation."""

    encoders: Options[BackboneName] = ("mobilenetv3_large_100", "mobilenetv4_conv_small", "mobilenetv3_small_100")
    strides: Options[Stride] = (8, 16, 32)
    blocks: Options[Count] = (1, 2, 4, 6)
    levels: Options[tuple[Level, ...]] = ((4, 8, 16), (2, 4, 8, 16), (2, 8), (4, 16), (1, 2, 4, 8, 16))
    widths: Options[Count] = (32, 48, 64, 96)
    operations: Options[Operation] = ("pointwise", "separable", "separable5", "conv")

    networks = ("Segmenter",)

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        encoder = [categories("encoder", self.encoders), levels("stride", self.strides), levels("blocks", self.blocks)]
        decoder = [categories("levels", map(list, self.levels)), levels("width", self.widths)]
        return SpaceExpansion([*encoder, *decoder, categories("operation", self.operations)])


@dataclass(frozen=True, kw_only=True)
class DetectorSpace(SegmenterSpace):
    """Searches a `Detector`'s encoder and where that is cut, and its neck's levels, width and operation."""

    strides: Options[Stride] = (16, 32)
    levels: Options[tuple[Level, ...]] = ((16,), (8, 16), (4, 8, 16))

    networks = ("Detector",)


@dataclass(frozen=True, kw_only=True)
class UpscalerSpace(NetworkSpace):
    """Searches an `Upscaler`'s width, depth, kind of block and activation."""

    widths: Options[Count] = (8, 16, 24, 32, 48, 64)
    depths: Options[Index] = (1, 2, 3, 4, 6, 8, 12)
    blocks: Options[Block] = ("single", "double", "wide")
    activations: Options[ActivationName] = ("relu", "silu")

    networks = ("Upscaler",)

    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        sizes = [levels("width", self.widths), levels("depth", self.depths)]
        return SpaceExpansion([*sizes, categories("block", self.blocks), categories("activation", self.activations)])
