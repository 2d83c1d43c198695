"""Layer descriptions to torch modules."""

from collections import OrderedDict
from typing import assert_never

import torch
from torch import Tensor, nn

from vega.networks import layers
from vega.networks.layers import Layer, Shape
from vega.networks.measure import kernel_size, measure, padding

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
    "sigmoid": nn.Sigmoid,
}


class GlobalPool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        if features.dim() < 4:
            return features
        # Unlike mean(), this keeps the gradient in channels_last, which spares the layers below a copy.
        return nn.functional.adaptive_avg_pool2d(features, 1).flatten(1)


class Residual(nn.Module):
    def __init__(self, body: dict[str, nn.Module], downsample: nn.Module | None, after: nn.Module | None) -> None:
        super().__init__()
        self._body = tuple(body)
        for name, module in body.items():
            self.add_module(name, module)
        self.downsample = downsample
        self.after = after

    def forward(self, features: Tensor) -> Tensor:
        shortcut = features if self.downsample is None else self.downsample(features)
        for name in self._body:
            features = getattr(self, name)(features)
        features = features + shortcut
        return features if self.after is None else self.after(features)


class Gate(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        scales: Tensor = super().forward(features)
        return features * scales


class Sum(nn.ModuleDict):
    def forward(self, features: Tensor) -> Tensor:
        total: Tensor = torch.stack([branch(features) for branch in self.values()]).sum(0)
        return total


class Embedding(nn.Module):
    offsets: Tensor

    def __init__(self, layer: layers.Embedding) -> None:
        super().__init__()
        self._summed = layer.summed
        # Small, so that a code which training never met says next to nothing.
        self.weight = nn.Parameter(torch.randn(sum(layer.categories), layer.width) * (0.0 if layer.summed else 0.05))
        self.register_buffer("offsets", torch.tensor([0, *layer.categories[:-1]]).cumsum(0), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        numbers = rows.shape[1] - len(self.offsets)
        vectors = nn.functional.embedding(rows[:, numbers:].long() + self.offsets, self.weight)
        return torch.cat([rows[:, :numbers], vectors.sum(1) if self._summed else vectors.flatten(1)], 1)


def build_layer(layer: Layer, shape: Shape) -> nn.Module:
    match layer:
        case layers.Conv():
            groups = layer.group_count(shape[0])
            conv = nn.Conv2d(
                shape[0], layer.channels, kernel_size(layer), layer.stride, padding(layer), 1, groups, layer.bias
            )
            if layer.keeps_variance:
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
            return conv
        case layers.Norm():
            return nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0])
        case layers.Activation():
            return nn.ReLU(inplace=True) if layer.name == "relu" else _ACTIVATIONS[layer.name]()
        case layers.MaxPool():
            return nn.MaxPool2d(layer.kernel, layer.stride, layer.padding)
        case layers.GlobalPool():
            return GlobalPool()
        case layers.AveragePool():
            return nn.AdaptiveAvgPool2d(layer.side)
        case layers.Embedding():
            return Embedding(layer)
        case layers.Flatten():
            return nn.Flatten()
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.Linear():
            return nn.Linear(shape[0], layer.features)
        case layers.Chain():
            return nn.Sequential(_build_chain(layer, shape))
        case layers.Residual():
            body = _build_chain(layer.body, shape)
            shortcut, after = (build_layer(part, shape) if part else None for part in (layer.shortcut, layer.after))
            return Residual(body, shortcut, after)
        case layers.Gate():
            return Gate(_build_chain(layer.body, shape))
        case layers.Sum():
            return Sum({name: build_layer(branch, shape) for name, branch in layer.branches})
        case _:
            assert_never(layer)


def _build_chain(chain: layers.Chain, shape: Shape) -> OrderedDict[str, nn.Module]:
    modules = OrderedDict()
    for name, layer in chain.layers:
        modules[name] = build_layer(layer, shape)
        shape = measure(layer, shape).shape
    return modules
