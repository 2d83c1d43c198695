"""Folding a torch module's batch norms into its convolutions, wherever those norms do not train."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vega.networks.torch_builder import Gate, Residual

_IN_PLACE = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Hardsigmoid)


class _Pair(NamedTuple):
    """Two layers of a container, of which the second is the only reader of the first."""

    container: nn.Module
    first: Any
    second: Any
    second_name: str


def folded(module: nn.Module, channels_last: bool = True) -> nn.Module:
    """Return a copy of a module that is only for inference: with batch norms folded, and activations in place."""
    module = copy.deepcopy(module).eval().requires_grad_(False)
    for container, first, second, name in _pairs(module):
        if _can_fold(first, second):
            vars(first).pop("forward", None)  # in a copy made within `folding_frozen_norms`, it would fold again
            first.weight, first.bias = (nn.Parameter(each, False) for each in _folded_weights(first, second))
            setattr(container, name, nn.Identity())
        elif type(first) in (nn.Conv2d, nn.BatchNorm2d, nn.Linear) and type(second) in _IN_PLACE:
            setattr(container, name, type(second)(inplace=True))
    if channels_last:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


@contextmanager
def folding_frozen_norms(module: nn.Module) -> Iterator[None]:
    """Within the block, run each frozen convolution and its frozen batch norm as one convolution.

    The state dict stays as it is and may be loaded at any time, and a layer that is unfrozen trains as usual.
    """
    pairs = [(conv, norm) for _, conv, norm, _ in _pairs(module) if _can_fold(conv, norm) and _is_frozen(conv, norm)]
    for conv, norm in pairs:
        pair = _FrozenPair(conv, norm)
        vars(conv)["forward"], vars(norm)["forward"] = pair.convolve, pair.normalize
    try:
        yield
    finally:
        for layer in itertools.chain(*pairs):
            del vars(layer)["forward"]


class _FrozenPair:
    """The `forward` methods of a convolution and its batch norm, which fold the weights again when those change."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        self._conv, self._norm = conv, norm
        self._versions: list[tuple[int, int]] = []  # of the tensors that `_folded` was made from
        self._folded: tuple[Tensor, Tensor | None] = conv.weight, conv.bias

    def convolve(self, features: Tensor) -> Tensor:
        conv, norm = self._conv, self._norm
        if not _is_frozen(conv, norm):
            self._versions = []
            return nn.Conv2d.forward(conv, features)
        tensors = conv.weight, conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var
        if (versions := [(each.data_ptr(), each._version) for each in tensors if each is not None]) != self._versions:
            with torch.inference_mode(False):  # so that training can use them too
                self._versions, self._folded = versions, _folded_weights(conv, norm)
        outputs: Tensor = conv._conv_forward(features, *self._folded)
        return outputs

    def normalize(self, features: Tensor) -> Tensor:
        is_folded = _is_frozen(self._conv, self._norm)
        outputs: Tensor = features if is_folded else nn.BatchNorm2d.forward(self._norm, features)
        return outputs


def _is_frozen(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    """Tell whether neither layer trains. `freeze` keeps such a norm's statistics too, in any mode."""
    return not any(each is not None and each.requires_grad for each in (conv.weight, conv.bias, norm.weight, norm.bias))


def _can_fold(first: nn.Module, second: nn.Module) -> bool:
    is_pair = type(first) is nn.Conv2d and type(second) is nn.BatchNorm2d  # a subclass may compute anything
    return is_pair and bool(second.affine and second.track_running_stats)


def _folded_weights(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    return conv.weight * scale.view(-1, 1, 1, 1), norm.bias - mean * scale


def _pairs(module: nn.Module) -> list[_Pair]:
    """Return the neighboring layers in the containers that are known to run theirs in turn, unless one is reused."""
    uses = Counter(part for _, part in module.named_modules(remove_duplicate=False))
    pairs = []
    for container in module.modules():
        if type(container) in (nn.Sequential, Gate, Residual):
            names = container._body if isinstance(container, Residual) else container._modules
            for (first, _), (second, name) in itertools.pairwise((getattr(container, name), name) for name in names):
                if uses[first] == uses[second] == 1:
                    pairs.append(_Pair(container, first, second, name))
    return pairs
