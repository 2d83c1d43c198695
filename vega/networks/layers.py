"""Immutable descriptions of layers.

A layer states only its output, since its input follows from what comes before. Code that goes through a description
names every kind of layer and ends in `assert_never`. So a new kind stops mypy, and the program, until it has a case
everywhere, and is never counted as free.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

Shape = tuple[int, ...]  # of one item, without the batch
ActivationName = Literal["relu", "relu6", "silu", "gelu", "hardswish", "sigmoid", "hardsigmoid"]
INPUT = "input"  # by which a graph's vertices name its input
LAYER_NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class DataShape:
    """What a network must know of its data: the shape of one input, and how many values to put out."""

    input_shape: Shape | None = None
    num_classes: int | None = None  # or the number of values to predict
    categories: tuple[int, ...] = ()  # a table's last columns hold codes, and these say how many each has

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataShape":
        """Read the shape from a trial's stored `fitted_to`, whose other keys are ignored."""
        shape, categories = (tuple(stored.get(key) or ()) for key in ("input_shape", "categories"))
        return cls(input_shape=shape or None, num_classes=stored.get("num_classes"), categories=categories)

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored in a trial's `fitted_to`."""
        stored = {"input_shape": self.input_shape and list(self.input_shape), "num_classes": self.num_classes}
        return stored | ({"categories": list(self.categories)} if self.categories else {})

    def after(self, shape: Shape | None) -> "DataShape":
        """Return the `DataShape` for a later module of a chain, whose input has this shape."""
        return DataShape(input_shape=shape, num_classes=self.num_classes)


@dataclass(frozen=True)
class Bits:
    """The bit widths to which a layer's weights and inputs are quantized. None leaves them as floats."""

    weights: int | None
    inputs: int | None


@dataclass(frozen=True)
class Conv:
    """A two-dimensional convolution that puts out `channels` channels."""

    channels: int
    kernel: int | tuple[int, int] = 3
    stride: int = 1
    depthwise: bool = False
    padded: bool = True  # by half the kernel
    groups: int = 1
    bias: bool = False
    keeps_variance: bool = False  # He's initialization, without which a deep stack that has no norms never learns
    dilation: int = 1
    bits: Bits | None = None
    was_grouped: bool = False  # before it was pruned, perhaps to one group

    def group_count(self, incoming: int) -> int:
        """Return torch's `groups` argument for this number of input channels."""
        return incoming if self.depthwise else self.groups


@dataclass(frozen=True)
class Norm:
    """Batch normalization, of images or of vectors."""


@dataclass(frozen=True)
class Activation:
    """An activation function, applied to each value."""

    name: ActivationName = "relu"


@dataclass(frozen=True)
class MaxPool:
    """Max pooling over a square window."""

    kernel: int = 2
    stride: int = 2
    padding: int = 0


@dataclass(frozen=True)
class MeanPool:
    """Average pooling over a square window. The padding does not count in the mean."""

    kernel: int = 3
    stride: int = 1
    padding: int = 1


@dataclass(frozen=True)
class GlobalPool:
    """Global average pooling, which reduces an image to one value for each channel."""


@dataclass(frozen=True)
class AveragePool:
    """Adaptive average pooling to a square image with this side."""

    side: int


@dataclass(frozen=True)
class Upsample:
    """Bilinear enlargement of an image by a whole factor."""

    factor: int


@dataclass(frozen=True)
class PixelShuffle:
    """Enlarges an image by laying each run of `factor` squared channels out as a square of pixels."""

    factor: int


@dataclass(frozen=True)
class Embedding:
    """Replaces the category codes at the end of a row by learned vectors: concatenated, or `summed` to one."""

    categories: tuple[int, ...]
    width: int
    summed: bool = False


@dataclass(frozen=True)
class Interactions:
    """The sum of the elementwise products of all pairs among the last `fields` vectors of a row, each of `width`."""

    fields: int
    width: int


@dataclass(frozen=True)
class Flatten:
    """Reshapes each item to a vector."""


@dataclass(frozen=True)
class Dropout:
    """Zeroes this fraction of the values during training."""

    rate: float


@dataclass(frozen=True)
class DropPath:
    """Zeroes this fraction of whole items during training (stochastic depth)."""

    rate: float


@dataclass(frozen=True)
class TwoViews:
    """Test-time augmentation. Outside training, each image goes on twice, shifted so many pixels in opposite ways."""

    shift: int
    mirrors: bool = False  # the second view, from left to right


@dataclass(frozen=True)
class MeanOfViews:
    """Averages what has become of the two views of each item, outside training."""


@dataclass(frozen=True)
class Linear:
    """A fully connected layer, with a bias, that puts out `features` values."""

    features: int
    bits: Bits | None = None


@dataclass(frozen=True)
class Tokens:
    """Turns an image into one column of tokens, a class token and then its pixels, and adds a vector for each place."""


@dataclass(frozen=True)
class LayerNorm:
    """Layer normalization, over the channels of each pixel or token."""


@dataclass(frozen=True)
class Attention:
    """Self-attention among pixels or tokens. The thirds of its channels are the queries, keys and values."""

    heads: int


@dataclass(frozen=True)
class ClassToken:
    """Keeps only the first token, as a transformer's pooling."""


@dataclass(frozen=True)
class Chain:
    """Layers that run in order, as in `nn.Sequential`. Their names become the names of the weights."""

    layers: tuple[tuple[str, "Layer"], ...]


@dataclass(frozen=True)
class Residual:
    """A residual block, which computes after(body(x) + shortcut(x)). No shortcut means x itself."""

    body: Chain
    shortcut: Chain | None = None
    after: Activation | None = None


@dataclass(frozen=True)
class Gate:
    """Computes x * body(x), in which the body gives one value for each channel, as in squeeze-and-excitation."""

    body: Chain


@dataclass(frozen=True)
class Sum:
    """Gives one input to each of its branches, and adds up their outputs."""

    branches: tuple[tuple[str, "Layer"], ...]


@dataclass(frozen=True)
class Vertex:
    """A node of a `Graph`, which joins the vertices that it names, by default as a sum, and then applies its layer."""

    inputs: tuple[str, ...]
    layer: "Layer | None" = None
    concatenates: bool = False
    multiplies: bool = False  # two vectors of one length


@dataclass(frozen=True)
class Graph:
    """A DAG of layers in topological order. The last vertex is the output, and weights are named by their vertex.

    In training the output is a pair if there is an `auxiliary` vertex, which otherwise neither runs nor counts.
    """

    vertices: tuple[tuple[str, Vertex], ...]
    auxiliary: str | None = None


@dataclass(frozen=True)
class Choice:
    """A weighted sum of candidate operations, as in DARTS. None gives zeros. Choices with one key share a weighting."""

    key: str
    options: tuple[tuple[str, "Layer | None"], ...]


Enlarging = Upsample | PixelShuffle
Viewing = TwoViews | MeanOfViews
_Pooling = MaxPool | MeanPool | GlobalPool | AveragePool
Weightless = Activation | _Pooling | Enlarging | Viewing | Flatten | Dropout | DropPath
TransformerLayer = Tokens | LayerNorm | Attention | ClassToken  # these are neither pruned nor quantized
TableLayer = Embedding | Interactions  # these know a row's columns by their places
Leaf = Conv | Norm | TableLayer | Linear | Weightless | TransformerLayer
Container = Chain | Residual | Gate | Sum | Graph | Choice
Layer = Leaf | Container


def chain(*numbered: Layer, **named: Layer | None) -> Chain:
    """Return a `Chain` whose layers are named by their positions or their keywords. None is left out."""
    layers = {str(position): layer for position, layer in enumerate(numbered)} | named
    return Chain(tuple((name, layer) for name, layer in layers.items() if layer is not None))


class Family(ABC):
    """Base of the built-in networks, which describe themselves as layers. The fields are the keys of a `model_desc`."""

    usual_data: ClassVar[DataShape] = DataShape(input_shape=(3, 32, 32), num_classes=10)  # when it is built alone

    @abstractmethod
    def layers(self, shape: Shape, data: DataShape) -> Layer:
        """Describe the network for inputs of this shape."""
