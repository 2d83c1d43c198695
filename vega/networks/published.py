"""The architectures of public pretrained networks as lists of blocks, and where timm keeps their weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vega.networks import layers as nn
from vega.networks.families.transformer import patches, transformer_block
from vega.networks.layers import ActivationName, Chain, Layer, chain

BackboneName = Literal[
    "mobilenetv3_small_050",
    "mobilenetv3_small_100",
    "mobilenetv3_large_100",
    "mobilenetv2_100",
    "mobilenetv4_conv_small",
    "efficientnet_b0",
    "regnety_002",
    "resnet18",
    "resnet50",
    "vit_small_patch14_dinov2",
]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET_SIDE = 224
Named = tuple[tuple[str, Layer], ...]


@dataclass(frozen=True)
class Block:
    """One block of a network. `opening` is the part that widens its input, after which the network may be cut."""

    name: str
    layer: Layer
    opening: Chain | None = None
    stage: str = ""

    @property
    def can_be_skipped(self) -> bool:
        """Whether the block only adds to its input, so that the next block can take that input instead."""
        return isinstance(self.layer, nn.Residual) and self.layer.shortcut is None


@dataclass(frozen=True, kw_only=True)
class Published:
    """A public network, and where its weights are. The revision is pinned, so every run starts from the same ones."""

    repository: str
    revision: str
    license: str
    stem: Named
    blocks: tuple[Block, ...]
    ending: Named = ()  # between the last block and the pooling
    hidden: Named = ()  # between the pooling and the classifier
    classifier: str = "classifier"
    trained_on: str = "ImageNet-1k"
    patch: int | None = None  # the side of the squares that a transformer takes as tokens


def multiple_of_8(width: float, at_least: float = 0.9) -> int:
    """Round to the nearest multiple of 8, but not below `at_least` times the width."""
    nearest = max(8, int(width / 8 + 0.5) * 8)
    return nearest + 8 if nearest < at_least * width else nearest


def _normed(conv_name: str, norm_name: str, conv: nn.Conv, activation: ActivationName | None) -> Named:
    layers: Named = ((conv_name, conv), (norm_name, nn.Norm()))
    return (*layers, (f"{norm_name}_act", nn.Activation(activation))) if activation else layers


def _unit(conv: nn.Conv, activation: ActivationName | None = "relu") -> Chain:
    return Chain(_normed("conv", "bn", conv, activation))


def _staged(stages: Sequence[Sequence[Block]], stage_name: str = "blocks.{}", first: int = 0) -> tuple[Block, ...]:
    numbered = enumerate(stages, first)
    return tuple(replace(block, stage=stage_name.format(number)) for number, stage in numbered for block in stage)


@dataclass(frozen=True)
class _Row:
    """One inverted residual block: its kernel, its width before and after the projection, and its stride."""

    kernel: int
    wide: int
    channels: int
    stride: int = 1
    squeezed: int = 0  # the width of its squeeze-and-excitation, if it has one
    activation: ActivationName = "relu"


def _inverted(name: str, incoming: int, row: _Row) -> Block:
    depthwise, project = nn.Conv(row.wide, row.kernel, row.stride, depthwise=True), nn.Conv(row.channels, 1)
    gate: Named = ()
    if row.squeezed:
        inner: ActivationName = "silu" if row.activation == "silu" else "relu"
        squeeze = chain(
            pool=nn.AveragePool(1),
            conv_reduce=nn.Conv(row.squeezed, 1, bias=True),
            act=nn.Activation(inner),
            conv_expand=nn.Conv(row.wide, 1, bias=True),
            gate=nn.Activation("sigmoid" if inner == "silu" else "hardsigmoid"),
        )
        gate = (("se", nn.Gate(squeeze)),)
    if row.wide == incoming:
        opening: Named = ()
        rest = _normed("conv_dw", "bn1", depthwise, row.activation) + gate + _normed("conv_pw", "bn2", project, None)
    else:
        opening = _normed("conv_pw", "bn1", nn.Conv(row.wide, 1), row.activation)
        rest = _normed("conv_dw", "bn2", depthwise, row.activation) + gate + _normed("conv_pwl", "bn3", project, None)
    body = Chain(opening + rest)
    adds_to_input = row.stride == 1 and incoming == row.channels
    return Block(name, nn.Residual(body) if adds_to_input else body, Chain(opening) if opening else None)


def _inverted_stages(incoming: int, stages: Sequence[Sequence[_Row]]) -> list[list[Block]]:
    built: list[list[Block]] = []
    for rows in stages:
        built.append([])
        for number, row in enumerate(rows):
            built[-1].append(_inverted(str(number), incoming, row))
            incoming = row.channels
    return built


def _plain(name: str, conv: nn.Conv, activation: ActivationName = "relu") -> Block:
    return Block(name, Chain(_normed("conv", "bn1", conv, activation)))


# For each block of each stage: kernel, expansion, channels, stride, squeeze-and-excitation, and hard swish.
_V3_SMALL = (
    ((3, 1, 16, 2, 1, 0),),
    ((3, 4.5, 24, 2, 0, 0), (3, 3.67, 24, 1, 0, 0)),
    ((5, 4, 40, 2, 1, 1), (5, 6, 40, 1, 1, 1), (5, 6, 40, 1, 1, 1)),
    ((5, 3, 48, 1, 1, 1), (5, 3, 48, 1, 1, 1)),
    ((5, 6, 96, 2, 1, 1), (5, 6, 96, 1, 1, 1), (5, 6, 96, 1, 1, 1)),
)
_V3_LARGE = (
    ((3, 1, 16, 1, 0, 0),),
    ((3, 4, 24, 2, 0, 0), (3, 3, 24, 1, 0, 0)),
    ((5, 3, 40, 2, 1, 0), (5, 3, 40, 1, 1, 0), (5, 3, 40, 1, 1, 0)),
    ((3, 6, 80, 2, 0, 1), (3, 2.5, 80, 1, 0, 1), (3, 2.3, 80, 1, 0, 1), (3, 2.3, 80, 1, 0, 1)),
    ((3, 6, 112, 1, 1, 1), (3, 6, 112, 1, 1, 1)),
    ((5, 6, 160, 2, 1, 1), (5, 6, 160, 1, 1, 1), (5, 6, 160, 1, 1, 1)),
)


def _mobilenet_v3(repository: str, revision: str, is_large: bool, scale: float = 1.0) -> Published:
    stages: list[list[_Row]] = []
    incoming = 16
    for rows in _V3_LARGE if is_large else _V3_SMALL:
        stages.append([])
        for kernel, expansion, channels, stride, squeezes, is_hard in rows:
            wide, incoming = multiple_of_8(incoming * expansion), multiple_of_8(channels * scale)
            squeezed = multiple_of_8(wide / 4) if squeezes else 0
            stages[-1].append(_Row(kernel, wide, incoming, stride, squeezed, "hardswish" if is_hard else "relu"))
    last = _plain("0", nn.Conv(6 * incoming, 1), "hardswish")
    hidden = nn.Conv(1280 if is_large else 1024, 1, bias=True)
    return Published(
        repository=repository,
        revision=revision,
        license="apache-2.0",
        stem=_normed("conv_stem", "bn1", nn.Conv(16, 3, 2), "hardswish"),
        blocks=_staged([*_inverted_stages(16, stages), [last]]),
        hidden=(("conv_head", hidden), ("head_act", nn.Activation("hardswish"))),
    )


# For each stage: expansion, channels and stride.
_V2_STAGES = ((1, 16, 1), (6, 24, 2), (6, 32, 2), (6, 64, 2), (6, 96, 1), (6, 160, 2), (6, 320, 1))
_B0_STAGES = ((1, 16, 1), (6, 24, 2), (6, 40, 2), (6, 80, 2), (6, 112, 1), (6, 192, 2), (6, 320, 1))


def _mobilenet_v2(repository: str, revision: str, is_efficientnet: bool) -> Published:
    """Describe MobileNetV2, or EfficientNet-B0, which has the same plan with other sizes and with gates."""
    activation: ActivationName = "silu" if is_efficientnet else "relu6"
    depths = (1, 2, 2, 3, 3, 4, 1) if is_efficientnet else (1, 2, 3, 4, 3, 3, 1)
    kernels = (3, 3, 5, 3, 5, 5, 3) if is_efficientnet else (3,) * 7
    stages: list[list[_Row]] = []
    incoming = 32
    for number, (expansion, channels, stride) in enumerate(_B0_STAGES if is_efficientnet else _V2_STAGES):
        stages.append([])
        for block in range(depths[number]):
            squeezed = incoming // 4 if is_efficientnet else 0
            own_stride = 1 if block else stride
            stages[-1].append(_Row(kernels[number], incoming * expansion, channels, own_stride, squeezed, activation))
            incoming = channels
    return Published(
        repository=repository,
        revision=revision,
        license="apache-2.0",
        stem=_normed("conv_stem", "bn1", nn.Conv(32, 3, 2), activation),
        blocks=_staged(_inverted_stages(32, stages)),
        ending=_normed("conv_head", "bn2", nn.Conv(1280, 1), activation),
    )


# For each block of a stage: the kernels of its depthwise convolutions before and after widening, and its expansion.
_V4_STAGES = {
    96: ((5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4)),
    128: ((3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)),
}


def _mobilenet_v4(repository: str, revision: str) -> Published:
    stages = [
        [_plain("0", nn.Conv(32, 3, 2)), _plain("1", nn.Conv(32, 1))],
        [_plain("0", nn.Conv(96, 3, 2)), _plain("1", nn.Conv(64, 1))],
    ]
    incoming = 64
    for channels, rows in _V4_STAGES.items():
        stages.append([])
        for number, (before, after, expansion) in enumerate(rows):
            wide = incoming * expansion
            start = _unit(nn.Conv(incoming, before, depthwise=True), None) if before else None
            middle = _unit(nn.Conv(wide, after, 1 if number else 2, depthwise=True)) if after else None
            opening = chain(dw_start=start, pw_exp=_unit(nn.Conv(wide, 1)))
            body = Chain(opening.layers + chain(dw_mid=middle, pw_proj=_unit(nn.Conv(channels, 1), None)).layers)
            stages[-1].append(Block(str(number), nn.Residual(body) if number else body, opening))
            incoming = channels
    return Published(
        repository=repository,
        revision=revision,
        license="apache-2.0",
        stem=_normed("conv_stem", "bn1", nn.Conv(32, 3, 2), "relu"),
        blocks=_staged([*stages, [_plain("0", nn.Conv(960, 1))]]),
        hidden=_normed("conv_head", "norm_head", nn.Conv(1280, 1), "relu"),
    )


def _regnet_y(repository: str, revision: str) -> Published:
    stages: list[list[Block]] = []
    incoming = 32
    for width, depth in ((24, 1), (56, 1), (152, 4), (368, 7)):
        stages.append([])
        for number in range(depth):
            squeeze = chain(
                pool=nn.AveragePool(1),
                fc1=nn.Conv(round(incoming / 4), 1, bias=True),
                act=nn.Activation(),
                fc2=nn.Conv(width, 1, bias=True),
                gate=nn.Activation("sigmoid"),
            )
            body = chain(
                conv1=_unit(nn.Conv(width, 1)),
                conv2=_unit(nn.Conv(width, 3, 1 if number else 2, groups=width // 8)),
                se=nn.Gate(squeeze),
                conv3=_unit(nn.Conv(width, 1), None),
            )
            shortcut = None if number else _unit(nn.Conv(width, 1, 2), None)
            stages[-1].append(Block(f"b{number + 1}", nn.Residual(body, shortcut, nn.Activation())))
            incoming = width
    return Published(
        repository=repository,
        revision=revision,
        license="mit",
        stem=(("stem", _unit(nn.Conv(32, 3, 2))),),
        blocks=_staged(stages, "s{}", first=1),
        classifier="head.fc",
    )


def _resnet(repository: str, revision: str, depths: Sequence[int], has_bottlenecks: bool) -> Published:
    stages: list[list[Block]] = []
    incoming = 64
    for stage, depth in enumerate(depths):
        stages.append([])
        for number in range(depth):
            width, stride = 64 << stage, 2 if stage and not number else 1
            convs = [nn.Conv(width, 3, stride), nn.Conv(width, 3)]
            if has_bottlenecks:
                convs = [nn.Conv(width, 1), nn.Conv(width, 3, stride), nn.Conv(4 * width, 1)]
            body: Named = ()
            for place, conv in enumerate(convs, start=1):
                body += _normed(f"conv{place}", f"bn{place}", conv, "relu" if place < len(convs) else None)
            channels = convs[-1].channels
            shortcut = chain(nn.Conv(channels, 1, stride), nn.Norm()) if channels != incoming else None
            stages[-1].append(Block(str(number), nn.Residual(Chain(body), shortcut, nn.Activation())))
            incoming = channels
    return Published(
        repository=repository,
        revision=revision,
        license="apache-2.0",
        stem=(*_normed("conv1", "bn1", nn.Conv(64, 7, 2), "relu"), ("maxpool", nn.MaxPool(3, 2, 1))),
        blocks=_staged(stages, "layer{}", first=1),
        classifier="fc",
    )


def _vision_transformer(repository: str, revision: str) -> Published:
    """Describe DINOv2's small transformer (Oquab and others, 2023)."""
    width, patch = 384, 14
    block = transformer_block(width, 6, 4 * width)
    return Published(
        repository=repository,
        revision=revision,
        license="apache-2.0",
        stem=(("patch_embed", patches(width, patch)), ("tokens", nn.Tokens())),
        blocks=tuple(Block(str(number), block, stage="blocks") for number in range(12)),
        ending=(("norm", nn.LayerNorm()),),
        classifier="head",
        trained_on="LVD-142M",
        patch=patch,
    )


PUBLISHED: dict[BackboneName, Published] = {
    "mobilenetv3_small_050": _mobilenet_v3(
        "timm/mobilenetv3_small_050.lamb_in1k", "5188129022623c1fd7e36401459eda145a81d7e9", is_large=False, scale=0.5
    ),
    "mobilenetv3_small_100": _mobilenet_v3(
        "timm/mobilenetv3_small_100.lamb_in1k", "76b303ec28c466e9df37f4745dfb7aef20ab87ae", is_large=False
    ),
    "mobilenetv3_large_100": _mobilenet_v3(
        "timm/mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7", is_large=True
    ),
    "mobilenetv2_100": _mobilenet_v2(
        "timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481", is_efficientnet=False
    ),
    "mobilenetv4_conv_small": _mobilenet_v4(
        "timm/mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb"
    ),
    "efficientnet_b0": _mobilenet_v2(
        "timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a", is_efficientnet=True
    ),
    "regnety_002": _regnet_y("timm/regnety_002.pycls_in1k", "3c4d5882de76610654d238ecd8f265519505aa51"),
    "resnet18": _resnet(
        "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", (2, 2, 2, 2), has_bottlenecks=False
    ),
    "resnet50": _resnet(
        "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", (3, 4, 6, 3), has_bottlenecks=True
    ),
    "vit_small_patch14_dinov2": _vision_transformer(
        "timm/vit_small_patch14_dinov2.lvd142m", "4610ca143709d58a633b6397a74412c2c3842454"
    ),
}
