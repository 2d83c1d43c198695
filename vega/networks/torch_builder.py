"""Building a description of layers as torch modules, and the modules that this needs beyond torch's own."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, assert_never

import torch
from torch import Tensor, nn

from vega.networks import layers, torch_tokens
from vega.networks.layers import Layer, Leaf, Shape
from vega.networks.measure import chain_inputs, kernel_size, measure_vertices, padding
from vega.networks.quantization import QuantizedConv, QuantizedLinear

_LeafBuilder = Callable[[Leaf, Shape], nn.Module]

ACTIVATION_CLASSES = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid)
_ACTIVATIONS: dict[str, type[nn.Module]] = {kind.__name__.lower(): kind for kind in ACTIVATION_CLASSES}


def build_leaf(layer: Leaf, shape: Shape) -> nn.Module:
    """Build a layer that has no children, for inputs of this shape."""
    match layer:
        case layers.Conv():
            geometry = kernel_size(layer), layer.stride, padding(layer), layer.dilation
            arguments: Any = shape[0], layer.channels, *geometry, layer.group_count(shape[0]), layer.bias
            conv: nn.Conv2d = QuantizedConv(layer.bits, *arguments) if layer.bits else nn.Conv2d(*arguments)
            if layer.keeps_variance:
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
            return conv
        case layers.Norm():
            return nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0])
        case layers.Activation():
            return _ACTIVATIONS[layer.name]()
        case layers.MaxPool():
            return nn.MaxPool2d(layer.kernel, layer.stride, layer.padding)
        case layers.MeanPool():
            return nn.AvgPool2d(layer.kernel, layer.stride, layer.padding, count_include_pad=False)
        case layers.GlobalPool():
            return GlobalPool()
        case layers.AveragePool():
            return AveragePool(layer.side)
        case layers.TwoViews():
            return TwoViews(layer)
        case layers.MeanOfViews():
            return MeanOfViews()
        case layers.Upsample():
            return nn.Upsample(scale_factor=layer.factor, mode="bilinear")
        case layers.PixelShuffle():
            return nn.PixelShuffle(layer.factor)
        case layers.Embedding():
            return Embedding(layer)
        case layers.Interactions():
            return Interactions(layer)
        case layers.Flatten():
            return nn.Flatten()
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.DropPath():
            return DropPath(layer.rate)
        case layers.Linear():
            sizes = shape[0], layer.features
            return QuantizedLinear(layer.bits, *sizes) if layer.bits else nn.Linear(*sizes)
        case layers.Tokens():
            return torch_tokens.Tokens(shape)
        case layers.LayerNorm():
            return torch_tokens.LayerNorm(shape[0])
        case layers.Attention():
            return torch_tokens.Attention(layer.heads)
        case layers.ClassToken():
            return torch_tokens.ClassToken()
        case _:
            assert_never(layer)


def build_layer(layer: Layer, shape: Shape, make_leaf: _LeafBuilder = build_leaf) -> nn.Module:
    """Build a description for inputs of this shape, with fresh weights unless `make_leaf` supplies other leaves."""

    def optional(part: Layer | None) -> nn.Module | None:
        return build_layer(part, shape, make_leaf) if part else None

    match layer:
        case layers.Chain():
            return nn.Sequential(_build_chain(layer, shape, make_leaf))
        case layers.Residual():
            body = _build_chain(layer.body, shape, make_leaf)
            shortcut, after = optional(layer.shortcut), optional(layer.after)
            return Residual(body, shortcut, None if after is None else _in_place(after))
        case layers.Gate():
            return Gate(_build_chain(layer.body, shape, make_leaf))
        case layers.Sum():
            return Sum({name: build_layer(branch, shape, make_leaf) for name, branch in layer.branches})
        case layers.Graph():
            sizes = measure_vertices(layer, shape)
            built = {name: build_layer(v.layer, sizes[name][0], make_leaf) for name, v in layer.vertices if v.layer}
            return Graph(layer, built)
        case layers.Choice():
            return Mixture(layer.key, {name: optional(option) for name, option in layer.options})
        case _:
            return make_leaf(layer, shape)


def _build_chain(chain: layers.Chain, shape: Shape, make_leaf: _LeafBuilder) -> OrderedDict[str, nn.Module]:
    modules = OrderedDict()
    may_overwrite_input = False
    for name, layer, incoming in chain_inputs(chain, shape):
        module = build_layer(layer, incoming, make_leaf)
        modules[name] = _in_place(module) if may_overwrite_input else module
        may_overwrite_input = isinstance(layer, layers.Conv | layers.Norm | layers.Linear)
    return modules


def _in_place(module: nn.Module) -> nn.Module:
    """Return a form of the module that overwrites its input, if there is one. Nothing else may read that input."""
    return nn.ReLU(inplace=True) if isinstance(module, nn.ReLU) else module


class GlobalPool(nn.Module):
    """Averages each channel of an image. Vectors pass unchanged."""

    def forward(self, features: Tensor) -> Tensor:
        if features.dim() < 4:
            return features
        return _channel_means(features, self.training).flatten(1)


class AveragePool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling, which trains faster where it leaves one pixel."""

    def forward(self, features: Tensor) -> Tensor:
        if self.output_size == 1:
            return _channel_means(features, self.training)
        return nn.functional.adaptive_avg_pool2d(features, self.output_size)


def _channel_means(images: Tensor, is_training: bool) -> Tensor:
    if is_training and images.stride(1) == 1:
        # torch's pooling lays its gradient out channel by channel. Beside tensors in channels_last, that makes a gate
        # three times as slow, and the layers below fall back to slow routines.
        return images.permute(0, 2, 3, 1).mean((1, 2))[..., None, None]
    return nn.functional.adaptive_avg_pool2d(images, 1)


class TwoViews(nn.Module):
    """Outside training, doubles a batch: its images moved down and right, and then the same moved up and left."""

    def __init__(self, layer: layers.TwoViews) -> None:
        super().__init__()
        self.shift, self.mirrors = layer.shift, layer.mirrors

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return images
        padded, far = nn.functional.pad(images, [self.shift] * 4, "replicate"), 2 * self.shift
        first, second = padded[:, :, : images.shape[2], : images.shape[3]], padded[:, :, far:, far:]
        return torch.cat([first, second.flip(3) if self.mirrors else second])


class MeanOfViews(nn.Module):
    """Outside training, averages the two halves of a batch that `TwoViews` has doubled."""

    def forward(self, features: Tensor) -> Tensor:
        return features if self.training else features.unflatten(0, (2, -1)).mean(0)


class Residual(nn.Module):
    """Adds a shortcut to its body. The body's layers are its own children, as in torchvision's weight names."""

    def __init__(self, body: dict[str, nn.Module], downsample: nn.Module | None, after: nn.Module | None) -> None:
        super().__init__()
        self._body = tuple(body)
        for name, module in body.items():
            self.add_module(name, module)
        self.downsample, self.after = downsample, after

    def forward(self, features: Tensor) -> Tensor:
        shortcut = features if self.downsample is None else self.downsample(features)
        for name in self._body:
            features = getattr(self, name)(features)
        features = features + shortcut
        return features if self.after is None else self.after(features)


class Gate(nn.Sequential):
    """Multiplies its input by its layers' output for that input, as in squeeze-and-excitation."""

    def forward(self, features: Tensor) -> Tensor:
        scales: Tensor = super().forward(features)
        return features * scales


class Sum(nn.ModuleDict):
    """Adds up the outputs of its branches."""

    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = torch.stack([branch(features) for branch in self.values()]).sum(0)
        return total


class Embedding(nn.Module):
    """Looks up the codes of all categorical columns in one table, in which each column has an offset."""

    offsets: Tensor

    def __init__(self, layer: layers.Embedding) -> None:
        super().__init__()
        self._summed = layer.summed
        # Small, so that a category which training never saw has almost no effect.
        self.weight = nn.Parameter(torch.randn(sum(layer.categories), layer.width) * (0.0 if layer.summed else 0.05))
        self.register_buffer("offsets", torch.tensor([0, *layer.categories[:-1]]).cumsum(0), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        numbers = rows.shape[1] - len(self.offsets)
        vectors = nn.functional.embedding(rows[:, numbers:].long() + self.offsets, self.weight)
        return torch.cat([rows[:, :numbers], vectors.sum(1) if self._summed else vectors.flatten(1)], 1)


class Interactions(nn.Module):
    """The second-order term of a factorization machine, before it is summed over the embedding's width."""

    def __init__(self, layer: layers.Interactions) -> None:
        super().__init__()
        self._fields, self._width = layer.fields, layer.width

    def forward(self, rows: Tensor) -> Tensor:
        vectors = rows[:, -self._fields * self._width :].reshape(-1, self._fields, self._width)
        return (vectors.sum(1).square() - vectors.square().sum(1)) / 2


class DropPath(nn.Module):
    """Stochastic depth: zeroes whole items in training. A callback may lower `rate` from `full_rate` for a time."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = self.full_rate = rate

    def forward(self, features: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return features
        kept = features.new_empty(len(features), *[1] * (features.dim() - 1)).bernoulli_(1 - self.rate)
        return features * (kept / (1 - self.rate))


class Graph(nn.ModuleDict):
    """Runs the vertices of a graph in order, and frees each value after its last reader."""

    def __init__(self, graph: layers.Graph, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(modules)
        self._graph = graph
        self._last_readers = {source: name for name, vertex in graph.vertices for source in vertex.inputs}

    def forward(self, features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        values, auxiliary = {layers.INPUT: features}, self._graph.auxiliary
        for name, vertex in self._graph.vertices:
            if name == auxiliary and not self.training:
                continue
            inputs = [values[source] for source in vertex.inputs]
            combine = torch.mul if vertex.multiplies else torch.add
            features = torch.cat(inputs, 1) if vertex.concatenates else reduce(combine, inputs)
            values[name] = features = self[name](features) if vertex.layer else features
            for source in vertex.inputs:
                if self._last_readers[source] == name:
                    values.pop(source, None)
        return (features, values[auxiliary]) if auxiliary and self.training else features


class Mixture(nn.Module):
    """A weighted sum of candidate operations, as in DARTS. The search sets the weights, `shares`, before each pass."""

    def __init__(self, key: str, options: Mapping[str, nn.Module | None]) -> None:
        super().__init__()
        self.key, self.names = key, list(options)
        self.shares: Tensor | None = None
        self.bypass = 0.0  # the weight of a shortcut around all options
        for name, option in options.items():
            if option is not None:
                self.add_module(name, option)

    def forward(self, features: Tensor) -> Tensor:
        shares = features.new_full([len(self.names)], 1 / len(self.names)) if self.shares is None else self.shares
        outputs = (shares[self.names.index(name)] * option(features) for name, option in self.named_children())
        total: Tensor = reduce(torch.add, outputs)
        return total + self.bypass * features if self.bypass and total.shape == features.shape else total
