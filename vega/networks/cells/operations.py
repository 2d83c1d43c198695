"""What an edge of a cell can do."""

from collections.abc import Sequence
from typing import Literal

from vega.networks.layers import Activation, Chain, Choice, Conv, Layer, MaxPool, MeanPool, Norm, chain

Operation = Literal[
    "none", "skip_connect", "max_pool_3x3", "avg_pool_3x3", "nor_conv_1x1", "nor_conv_3x3",
    "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5",
]  # fmt: skip
NONE, SKIP = "none", "skip_connect"
IDENTITY = Chain(())


def unit(conv: Conv) -> Chain:
    return chain(act=Activation(), conv=conv, bn=Norm())


def halving(channels: int) -> Chain:
    """Has as many weights as the papers' pair of offset convolutions, and suits odd sizes too."""
    return chain(act=Activation(), pool=MeanPool(3, 2, 1), conv=Conv(channels, 1), bn=Norm())


def operation(name: str, channels: int, stride: int = 1) -> Layer | None:
    if name in (NONE, SKIP):
        return None if name == NONE else IDENTITY if stride == 1 else halving(channels)
    kind, kernel = name[:3], int(name[-1])
    if kind in ("max", "avg"):
        return (MaxPool if kind == "max" else MeanPool)(kernel, stride, kernel // 2)
    if kind == "nor":
        return unit(Conv(channels, kernel, stride))
    if kind == "dil":
        return _separable(channels, kernel, stride, dilation=2)
    return chain(_separable(channels, kernel, stride), _separable(channels, kernel, 1))


def edge(key: str, names: str | Sequence[str], channels: int, stride: int = 1) -> tuple[str, Layer | None]:
    """Return a name for the weights, and one operation or a mixture of several."""
    if isinstance(names, str):
        return names, operation(names, channels, stride)
    return "mixed", Choice(key, tuple((name, operation(name, channels, stride)) for name in names))


def _separable(channels: int, kernel: int, stride: int, dilation: int = 1) -> Chain:
    depthwise = Conv(channels, kernel, stride, depthwise=True, dilation=dilation)
    return chain(act=Activation(), depthwise=depthwise, pointwise=Conv(channels, 1), bn=Norm())
