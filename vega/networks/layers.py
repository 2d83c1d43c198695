"""Frozen descriptions of layers. A layer states only its output; its input follows from what comes before.

A first stage that suits images of any size.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, ClassVar, Literal

from vega.errors import SettingError

Shape = tuple[int, ...]  # of one item, without the batch
ActivationName = Literal["relu", "relu6", "silu", "gelu", "hardswish", "sigmoid", "hardsigmoid"]
_LARGEST_SIDE = 48


@dataclass(frozen=True, kw_only=True)
class DataShape:
    """What a network takes from the data."""

    input_shape: Shape | None = None
    num_classes: int | None = None  # or the number of values to predict
    categories: tuple[int, ...] = ()  # a table's last columns hold codes, and these say how many each has

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataShape":
        return cls(
            input_shape=tuple(stored.get("input_shape") or ()) or None,
            num_classes=stored.get("num_classes"),
            categories=tuple(stored.get("categories") or ()),
        )

    def to_json(self) -> dict[str, Any]:
        found = {"input_shape": self.input_shape and list(self.input_shape), "num_classes": self.num_classes}
        return found | ({"categories": list(self.categories)} if self.categories else {})

    def after(self, shape: Shape | None) -> "DataShape":
        """Return what the next module of a chain gets."""
        return DataShape(input_shape=shape, num_classes=self.num_classes)


@dataclass(frozen=True)
class Bits:
    """The widths to which a layer's weights and inputs are rounded. None leaves them as they are."""

    weights: int | None
    inputs: int | None


@dataclass(frozen=True)
class Conv:
    channels: int
    kernel: int | tuple[int, int] = 3
    stride: int = 1
    depthwise: bool = False
    padded: bool = True  # by half the kernel
    groups: int = 1
    bias: bool = False
    keeps_variance: bool = False  # He's initialisation, without which a deep stack that has no norms never learns
    dilation: int = 1
    bits: Bits | None = None
    was_grouped: bool = False  # before it was cut, perhaps to one group

    def group_count(self, incoming: int) -> int:
        return incoming if self.depthwise else self.groups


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
class MeanPool:
    """The padding does not count in the mean."""

    kernel: int = 3
    stride: int = 1
    padding: int = 1


@dataclass(frozen=True)
class GlobalPool:
    """Averages each channel, giving a vector."""


@dataclass(frozen=True)
class AveragePool:
    """Averages or repeats, to an image with this side."""

    side: int


@dataclass(frozen=True)
class Embedding:
    """Replaces the codes at the end of a row by vectors: side by side, or `summed` to one."""

    categories: tuple[int, ...]
    width: int
    summed: bool = False


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class DropPath:
    """Dropout of whole items."""

    rate: float


@dataclass(frozen=True)
class Linear:
    features: int
    bits: Bits | None = None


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


@dataclass(frozen=True)
class Gate:
    """x * body(x), in which the body gives one value for each channel."""

    body: Chain


@dataclass(frozen=True)
class Sum:
    """Adds up what its branches make of one input."""

    branches: tuple[tuple[str, "Layer"], ...]


INPUT = "input"  # by which a graph's vertices name its input


@dataclass(frozen=True)
class Vertex:
    """layer(sum of the inputs), or of the inputs side by side in the channels. No layer leaves that as it is."""

    inputs: tuple[str, ...]
    layer: "Layer | None" = None
    concatenates: bool = False


@dataclass(frozen=True)
class Graph:
    """Vertices that each read earlier ones. The last is the output, and a layer's weights are named by its vertex.

    In training the output is a pair if there is an `auxiliary` vertex, which otherwise neither runs nor counts.
    """

    vertices: tuple[tuple[str, Vertex], ...]
    auxiliary: str | None = None


@dataclass(frozen=True)
class Choice:
    """A weighted sum of operations, of which None gives zeros. Choices with one key share their weighting."""

    key: str
    options: tuple[tuple[str, "Layer | None"], ...]


Pool = MaxPool | MeanPool | GlobalPool | AveragePool
# Walkers name the kinds of leaf that they pass over, so that a new kind stops them, and mypy, until it has a case.
Weightless = Activation | Pool | Flatten | Dropout | DropPath
Leaf = Conv | Norm | Embedding | Linear | Weightless
Layer = Leaf | Chain | Residual | Gate | Sum | Graph | Choice


def chain(*numbered: Layer, **named: Layer | None) -> Chain:
    """Join layers under their positions or their keywords, leaving out None."""
    layers = {str(position): layer for position, layer in enumerate(numbered)} | named
    return Chain(tuple((name, layer) for name, layer in layers.items() if layer is not None))


IMAGENET = DataShape(input_shape=(3, 224, 224), num_classes=1000)


class Family(ABC):
    """A built-in network. Its fields are its keys in a description."""

    usual_data: ClassVar[DataShape] = DataShape(input_shape=(3, 32, 32), num_classes=10)  # when it is built alone

    @abstractmethod
    def layers(self, shape: Shape, data: DataShape) -> Layer:
        """Describe the network for inputs of this shape."""


def class_count(key: str, given: int | None, data: DataShape) -> int:
    """Return the width of a classifier: as given, or else as the data has it."""
    classes = data.num_classes
    if given is None and classes is None:
        raise SettingError(key, "is required here, since the data has no class labels to count")
    if given is not None and classes is not None and 1 < given < classes:
        raise SettingError(key, f"is {given}, but the data has {classes} classes; leave it out to follow the data")
    return given or classes or 0


def preset(family: type[Family], name: str, summary: str, **defaults: Any) -> type[Family]:
    """Return a family under another name and with other defaults."""
    types = {known.name: known.type for known in fields(family)}  # type: ignore[arg-type]
    changed = [(key, types[key], field(default=value)) for key, value in defaults.items()]
    namespace = {"__doc__": summary, "__module__": family.__module__}
    return make_dataclass(name, changed, bases=(family,), namespace=namespace, frozen=True, kw_only=True)


def stem(channels: int, shape: Shape, halvings: int | None) -> Chain:
    """Ends in a norm. Without a count of `halvings`, the image is halved until it is small."""
    if halvings is None:
        halvings = next(count for count in range(64) if min(shape[1:]) <= _LARGEST_SIDE << count)
    layers: list[Layer] = [Conv(channels, 3, 2 if halvings else 1), Norm()]
    further: list[Layer] = [Activation(), Conv(channels, 3, 2), Norm()]
    return chain(*layers, *further * (halvings - 1))
