"""Cutting channels and blocks out of any torch module, and the record from which the cuts can be made again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from vega.errors import InputError
from vega.networks.spec import PruningRecord

OUTPUTS, INPUTS = 0, 1  # the sides of a layer. A bare parameter is cut along one of its own dimensions instead
Side = tuple[str, int]  # the name of a layer or of a parameter, and one of its sides
_SIZE_NAMES = {  # the attributes in which a layer keeps the sizes of its sides
    _ConvNd: ("out_channels", "in_channels"),
    nn.Linear: ("out_features", "in_features"),
    nn.Embedding: ("embedding_dim",),
    _NormBase: ("num_features",),
    nn.LayerNorm: ("normalized_shape",),
    nn.PReLU: ("num_parameters",),
}


class Skipped(nn.Module):
    """Takes the place of a residual block. It returns the block's first argument, in a tuple if the block did so."""

    def __init__(self, in_tuple: bool) -> None:
        super().__init__()
        self.in_tuple = in_tuple

    def forward(self, features: Tensor, *args: object, **kwargs: object) -> Tensor | tuple[Tensor]:
        return (features,) if self.in_tuple else features


def can_narrow(layer: nn.Module) -> bool:
    """Tell whether any subset of a layer's channels makes a layer of the same kind."""
    if isinstance(layer, _ConvNd) and layer.groups > 1 and not is_depthwise(layer):
        return False
    if isinstance(layer, nn.LayerNorm) and len(layer.normalized_shape) > 1:
        return False
    has_derived_weight = getattr(layer, "weight", None) is not None and "weight" not in layer._parameters
    return isinstance(layer, tuple(_SIZE_NAMES)) and not has_derived_weight


def is_depthwise(layer: object) -> bool:
    """Tell whether a layer is a convolution in which each channel is filtered alone."""
    return isinstance(layer, _ConvNd) and 1 < layer.groups == layer.in_channels == layer.out_channels


def part_of(module: nn.Module, name: str) -> Any:
    """Return the layer or the parameter that has this dotted name."""
    owner, _, leaf = name.rpartition(".")
    return getattr(module.get_submodule(owner), leaf)


def weight_axis(layer: nn.Module, side: int) -> int:
    """Return the dimension of a layer's weight that runs over one of its sides."""
    is_swapped = isinstance(layer, nn.Embedding) or (getattr(layer, "transposed", False) and not is_depthwise(layer))
    return 1 - side if is_swapped else side


def size_of(module: nn.Module, side: Side) -> int:
    """Return the number of channels on one side of a layer or a parameter."""
    part, dimension = part_of(module, side[0]), side[1]
    if isinstance(part, Tensor):
        return part.shape[dimension]
    size = getattr(part, _size_names(part)[dimension])
    return int(size[0] if isinstance(size, tuple) else size)


def narrow(module: nn.Module, side: Side, kept: Tensor) -> None:
    """Keep only these channels on one side of a layer or a parameter."""
    name, dimension = side
    if isinstance(layer := part_of(module, name), Tensor):
        owner, _, leaf = name.rpartition(".")
        _select(module.get_submodule(owner), leaf, dimension, kept)
        return
    axis, count = weight_axis(layer, dimension), len(kept)
    for leaf in ("weight",) if dimension == INPUTS else ("weight", "bias", "running_mean", "running_var"):
        if getattr(layer, leaf, None) is not None:
            _select(layer, leaf, axis if leaf == "weight" else 0, kept)
    if is_depthwise(layer):
        layer.groups = layer.in_channels = count
    setattr(layer, _size_names(layer)[dimension], (count,) if isinstance(layer, nn.LayerNorm) else count)


def skip(module: nn.Module, name: str, in_tuple: bool) -> None:
    """Take a residual block out. In an `nn.Sequential` it leaves only a class of torch's own."""
    owner, _, leaf = name.rpartition(".")
    container = module.get_submodule(owner)
    container.get_submodule(leaf)  # which raises if there is no such block
    is_plain = type(container).forward is nn.Sequential.forward and not in_tuple
    setattr(container, leaf, nn.Identity() if is_plain else Skipped(in_tuple))


def cut_as_recorded(module: nn.Module, record: PruningRecord) -> None:
    """Give a whole module the shape that a pruning has left, so that the pruned weights can be loaded into it."""
    try:
        for name, dimension, count in record.sizes:
            narrow(module, (name, dimension), torch.arange(count))
        for name, in_tuple in record.skipped:
            skip(module, name, in_tuple)
    except (AttributeError, IndexError, RuntimeError, StopIteration) as error:
        raise InputError(f"the network is not the one that was pruned: '{name}' cannot be cut as recorded") from error


def extended(record: PruningRecord, sizes: Mapping[Side, int], skipped: Sequence[tuple[str, bool]]) -> PruningRecord:
    """Return a record with further cuts in it."""
    blocks = [*record.skipped, *skipped]
    inside = tuple(f"{name}." for name, _ in blocks)
    counts = {(name, dimension): count for name, dimension, count in record.sizes} | dict(sizes)
    remaining = [(*side, count) for side, count in counts.items() if not side[0].startswith(inside)]
    return PruningRecord(sizes=remaining, skipped=blocks)


def _size_names(layer: nn.Module) -> tuple[str, ...]:
    return next(names for kind, names in _SIZE_NAMES.items() if isinstance(layer, kind))


def _select(owner: nn.Module, leaf: str, dimension: int, kept: Tensor) -> None:
    whole = getattr(owner, leaf)
    part = whole.detach().index_select(dimension, kept.to(whole.device))
    setattr(owner, leaf, nn.Parameter(part, whole.requires_grad) if isinstance(whole, nn.Parameter) else part)
