"""Zero-cost proxies, which score an untrained network. Higher is better, and each may modify the network."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vega.errors import InputError
from vega.networks.assembly import call, main_tensor

Batches = Sequence[tuple[object, object]]  # inputs and targets
Loss = Callable[[object, object], Tensor]

_ACTIVATIONS = {"relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "tanh"}
_TINY = 1e-30


def synflow(network: nn.Module, batches: Batches, loss: Loss) -> float:
    """Score by the log of the summed products of absolute weights on all paths (Tanaka and others, 2020)."""
    if not isinstance(inputs := batches[0][0], Tensor) or not inputs.is_floating_point():
        raise InputError("synflow needs a network whose input is one tensor of floats")
    network.double().eval()
    for parameter in network.parameters():
        parameter.data.abs_()
    with _AtActivations(lambda features, activate: features):
        output = network(torch.ones_like(inputs[:1], dtype=torch.float64))
    main_tensor(output).sum().backward()
    return math.log(sum(float((weight * grad).abs().sum()) for weight, grad in _gradients(network)) + _TINY)


def naswot(network: nn.Module, batches: Batches, loss: Loss) -> float:
    """Score how much the items of a batch differ in which activations they switch on (Mellor and others, 2021)."""
    agreements: list[Tensor] = []

    def note(features: Tensor, activate: Callable[[], Tensor]) -> Tensor:
        signs = features.flatten(1).sign()
        agreements.append((signs @ signs.T + signs.shape[1]).double() / 2)
        return activate()

    with torch.no_grad(), _AtActivations(note):
        call(network.train(), batches[0][0])
    if not (whole := [each for each in agreements if each.shape == agreements[0].shape]):
        raise InputError("naswot needs a network with activations such as ReLU")
    return float((torch.stack(whole).sum(0) + torch.eye(len(whole[0]), device=whole[0].device)).slogdet()[1])


def grad_norm(network: nn.Module, batches: Batches, loss: Loss) -> float:
    """The summed norms of the layers' gradients (Abdelfattah, Mehrotra, Dudziak and Lane, 2021)."""
    inputs, target = batches[0]
    loss(call(network.train(), inputs), target).backward()
    return sum(float(grad.norm()) for _, grad in _gradients(network))


def zico(network: nn.Module, batches: Batches, loss: Loss) -> float:
    """Score the gradients' mean size relative to their standard deviation over batches (Li and others, 2023)."""
    each = []
    for inputs, target in batches:
        network.train().zero_grad()
        loss(call(network, inputs), target).backward()
        each.append([grad for _, grad in _gradients(network)])
    total = 0.0
    for grads in map(torch.stack, zip(*each, strict=True)):
        spread = (grads - grads.mean(0)).square().mean(0).sqrt()
        ratio = float((grads.abs().mean(0) / spread)[spread > 0].sum())
        total += math.log(ratio) if ratio else 0.0
    return total


def _gradients(network: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return the weights of the convolutions and linear layers, each with its gradient."""
    return [(p.detach(), p.grad) for p in network.parameters() if p.grad is not None and p.dim() > 1]


class _AtActivations(TorchFunctionMode):
    """Calls `instead` in place of each activation, whether that is a module or a plain function."""

    def __init__(self, instead: Callable[[Tensor, Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._instead = instead

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").rstrip("_") in _ACTIVATIONS and args:
            return self._instead(args[0], lambda: func(*args, **kwargs or {}))
        return func(*args, **kwargs or {})
