"""Frozen descriptions of layers. A layer states only its output; its input follows from what comes before."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from vega.errors import SettingError

Shape = tuple[int, ...]  # of one item, without the batch
ActivationName = Literal["relu", "relu6", "silu", "gelu", "hardswish"]


@dataclass(frozen=True)
class Conv:
    channels: int
    kernel: int | tuple[int, int] = 3
    stride: int = 1
    depthwise: bool = False
    padded: bool = True  # by half the kernel


@dataclass(frozen=True)
class Norm:
    pass


@dataclass(frozen=True)
class Activation:
    name: ActivationName = "relu"


@dataclass(frozen=True)
class MaxPool:
    kernel: int = 2
    stride: int = 2
    padding: int = 0


@dataclass(frozen=True)
class GlobalPool:
    """Averages each channel, giving a vector."""


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Linear:
    features: int


@dataclass(frozen=True)
class Chain:
    """Layers in order. Their names become the names of the weights."""

    layers: tuple[tuple[str, "Layer"], ...]


@dataclass(frozen=True)
class Residual:
    """after(body(x) + shortcut(x)); no shortcut means x itself."""

    body: Chain
    shortcut: Chain | None = None
    after: Activation | None = None


Layer = Conv | Norm | Activation | MaxPool | GlobalPool | Flatten | Dropout | Linear | Chain | Residual


def chain(*numbered: Layer, **named: Layer | None) -> Chain:
    """Join layers under their positions or their keywords, leaving out None."""
    layers = {str(position): layer for position, layer in enumerate(numbered)} | named
    return Chain(tuple((name, layer) for name, layer in layers.items() if layer is not None))


class Family(ABC):
    """A built-in network. Its fields are its keys in a description."""

    @abstractmethod
    def layers(self, shape: Shape, classes: int | None) -> Layer:
        """Describe the network for inputs of this shape, and data with so many classes if that is known."""


def class_count(key: str, given: int | None, classes: int | None) -> int:
    """Return the width of a classifier: as given, or else as the data has it."""
    if given is None and classes is None:
        raise SettingError(key, "is required here, since the data has no class labels to count")
    if given is not None and classes is not None and 1 < given < classes:
        raise SettingError(key, f"is {given}, but the data has {classes} classes; leave it out to follow the data")
    return given or classes or 0
