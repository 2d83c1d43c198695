"""`Segmenter` and `Detector`: the first part of a public network, and a light top-down decoder on its levels."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from vega.config.binding import Count
from vega.errors import InputError, SettingError
from vega.networks import layers as nn
from vega.networks.families import classifier, conv_unit
from vega.networks.families.backbone import Backbone, nested, path_of
from vega.networks.layers import Chain, DataShape, Family, Layer, Shape, Vertex, chain
from vega.networks.measure import measure, require_image, show
from vega.networks.published import PUBLISHED, BackboneName, Named, multiple_of_8
from vega.networks.traversal import all_layers
from vega.problems.dense import BOX_OUTPUTS

Operation = Literal["pointwise", "separable", "separable5", "conv"]
Level = Literal[1, 2, 4, 8, 16]
Stride = Literal[4, 8, 16, 32]
ENCODER = "encoder"  # with which the names of the encoder's weights begin
_PROBE_SIDE = 64
_FULL_WIDTH_FROM = 8  # the stride below which a level has fewer channels, as it has many more pixels


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Family):
    """What `Segmenter` and `Detector` share. A level is a map of features, and is named by its stride in pixels."""

    encoder: BackboneName = "mobilenetv3_large_100"
    stride: Stride = 16  # of the deepest level, at which the encoder is cut
    blocks: Count | None = None  # the most that are kept at that level
    max_channels: Annotated[int, Field(ge=8, multiple_of=8)] | None = None  # to which the encoder is pruned
    levels: list[Level] = field(default_factory=lambda: [8])  # that the decoder adds to the deepest
    width: Count = 64
    operation: Operation = "separable"
    num_classes: Count | None = None

    usual_data = DataShape(input_shape=(3, 256, 256), num_classes=21)

    def __post_init__(self) -> None:
        if PUBLISHED[self.encoder].patch:
            raise SettingError("encoder", f"{self.encoder} is a transformer, which has only one level")

    @property
    def backbone(self) -> Backbone:
        """The part of the public network that the encoder has."""
        published = PUBLISHED[self.encoder]
        pieces = (*published.stem, *((path_of(block), block.layer) for block in published.blocks))
        strides = _strides(pieces, 3)[len(published.stem) :]
        deepest = strides.count(self.stride)
        depth = sum(stride < self.stride for stride in strides) + min(deepest, self.blocks or deepest)
        return Backbone(name=self.encoder, depth=depth, max_channels=self.max_channels, num_classes=1)

    def _vertices(self, shape: Shape, least_width: int) -> tuple[dict[str, Vertex], int]:
        """Return the vertices of the encoder and the decoder, and the stride of the last."""
        require_image(shape, type(self).__name__)
        if shape[1] % self.stride or shape[2] % self.stride:
            raise InputError(f"the sides of the images must be multiples of {self.stride}, but are {show(shape[1:])}")
        vertices, names = dict[str, Vertex](), {1: nn.INPUT}
        for stride, layers in self._encoder_levels(shape[0]).items():
            vertices[f"{ENCODER}{stride}"] = Vertex((names[max(names)],), layers)
            names[stride] = f"{ENCODER}{stride}"

        def channels(stride: int) -> int:
            return multiple_of_8(max(self.width * min(stride / _FULL_WIDTH_FROM, 1), min(least_width, self.width)))

        top = conv_unit(nn.Conv(channels(self.stride), 1))
        vertices[f"decoder{self.stride}"] = Vertex((names[self.stride],), chain(top, self._mix(channels(self.stride))))
        used = [self.stride, *sorted({level for level in self.levels if level < self.stride}, reverse=True)]
        for coarse, fine in itertools.pairwise(used):
            width = channels(fine)
            narrowing = conv_unit(nn.Conv(width, 1), None) if width != channels(coarse) else None
            up = chain(narrowing=narrowing, upsample=nn.Upsample(coarse // fine))
            lateral = conv_unit(nn.Conv(width, 3 if fine == 1 else 1), None)
            vertices[f"up{fine}"] = Vertex((f"decoder{coarse}",), up)
            vertices[f"lateral{fine}"] = Vertex((names[fine],), lateral)
            merged = chain(nn.Activation(), self._mix(width))
            vertices[f"decoder{fine}"] = Vertex((f"up{fine}", f"lateral{fine}"), merged)
        return vertices, used[-1]

    def _encoder_levels(self, channels: int) -> dict[int, Chain]:
        """Return the encoder's layers by the stride of their output, under the names that the backbone has for them."""
        backbone = self.backbone
        pruned = dict(all_layers(backbone.layers((channels, _PROBE_SIDE, _PROBE_SIDE), DataShape())))
        paths = [*dict(backbone.published.stem), *map(path_of, backbone.published.blocks[: backbone.depth])]
        pieces = tuple((path, pruned[path]) for path in paths)
        by_stride = itertools.groupby(zip(_strides(pieces, channels), pieces, strict=True), lambda pair: pair[0])
        return {stride: Chain(nested(piece for _, piece in own)) for stride, own in by_stride}

    def _mix(self, width: int) -> Chain:
        if self.operation in ("pointwise", "conv"):
            return conv_unit(nn.Conv(width, 1 if self.operation == "pointwise" else 3))
        depthwise = nn.Conv(width, 5 if self.operation == "separable5" else 3, depthwise=True)
        return chain(depthwise=conv_unit(depthwise, None), pointwise=conv_unit(nn.Conv(width, 1)))


def _strides(pieces: Named, channels: int) -> list[int]:
    """Return the stride after each of some layers that run in order."""
    shape: Shape = (channels, _PROBE_SIDE, _PROBE_SIDE)
    return [_PROBE_SIDE // (shape := measure(layer, shape).shape)[1] for _, layer in pieces]


@dataclass(frozen=True, kw_only=True)
class Segmenter(EncoderDecoder):
    """Gives each pixel a score for each class. With `model.pretrained: true`, the encoder has the public weights."""

    levels: list[Level] = field(default_factory=lambda: [2, 4, 8])

    def layers(self, shape: Shape, data: DataShape) -> Layer:
        classes = classifier(self.num_classes, data).features
        vertices, stride = self._vertices(shape, max(16, 2 * classes))
        head = chain(
            scores=nn.Conv(classes, 1, bias=True, keeps_variance=True),
            upsample=nn.Upsample(stride) if stride > 1 else None,
        )
        return nn.Graph((*vertices.items(), ("head", Vertex((f"decoder{stride}",), head))))


@dataclass(frozen=True, kw_only=True)
class Detector(EncoderDecoder):
    """A one-stage detector without anchors. Each cell of its finest level gives a box, and a score for each class."""

    def layers(self, shape: Shape, data: DataShape) -> Layer:
        outputs = BOX_OUTPUTS + classifier(self.num_classes, data).features
        vertices, stride = self._vertices(shape, self.width // 2)
        width = measure(nn.Graph(tuple(vertices.items())), shape).shape[0]
        head = chain(tower=self._mix(width), outputs=nn.Conv(outputs, 1, bias=True))
        return nn.Graph((*vertices.items(), ("head", Vertex((f"decoder{stride}",), head))))
