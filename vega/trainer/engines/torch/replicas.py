"""Data parallelism among threads: each takes a share of a batch through the whole network.

The layers of a small network are too short for torch's own threads, which wait for each other at every one.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vega.datasets.threads import use_cores
from vega.networks.torch_builder import Graph
from vega.trainer.engines.torch.plain_layers import is_plain

_Result = TypeVar("_Result")
_FEWEST_ITEMS = 16  # in a share, since a batch norm takes its statistics from them


def most_replicas(inputs: Tensor) -> int:
    """Return among how many threads a batch can be shared."""
    return max(1, min(torch.get_num_threads(), len(inputs) // _FEWEST_ITEMS)) if inputs.is_cpu else 1


class Replicas:
    """Runs a model on the shares of a batch at once. All threads use the same weights, and their gradients add up."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        layers = list(model.modules())
        self._norms = [layer for layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        has_two_outputs = any(layer.has_auxiliary_output for layer in layers if isinstance(layer, Graph))
        self.can_run = all(map(is_plain, layers)) and not has_two_outputs

    def run(self, inputs: Tensor, count: int, autocast: Callable[[], AbstractContextManager[object]]) -> Tensor:
        """Return the model's output, computed by `count` threads."""
        needs_gradients = torch.is_grad_enabled()

        def forward(share: Tensor) -> Tensor:
            with torch.set_grad_enabled(needs_gradients), autocast():  # each thread has these modes of its own
                output: Tensor = self.model(share)
                return output

        with self._sharing_momentum(count):
            outputs = _in_threads(forward, inputs.tensor_split(count))
        if not outputs[0].requires_grad:
            return torch.cat(outputs)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        joined: Tensor = _Joined.apply(outputs, *weights)
        return joined

    @contextmanager
    def _sharing_momentum(self, count: int) -> Iterator[None]:
        """Every share updates the running statistics, which must still span as many items as without replicas."""
        before: list[Any] = [norm.momentum for norm in self._norms]
        for norm, momentum in zip(self._norms, before, strict=True):
            vars(norm)["momentum"] = 1 - (1 - momentum) ** (1 / count)
        try:
            yield
        finally:
            for norm, momentum in zip(self._norms, before, strict=True):
                vars(norm)["momentum"] = momentum


class _Joined(torch.autograd.Function):
    """Gives autograd the threads' passes as one operation, which it would otherwise go back through one by one."""

    @staticmethod
    def forward(context: Any, outputs: list[Tensor], *weights: Tensor) -> Tensor:
        context.outputs, context.weights = outputs, weights
        return torch.cat(outputs)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        def backward(output: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
            return tuple(torch.autograd.grad(output, context.weights, gradient, materialize_grads=True))

        shares = output_gradients[0].split([len(output) for output in context.outputs])
        total, *others = _in_threads(backward, context.outputs, shares)
        for gradients in others:
            total = tuple(torch._foreach_add(total, gradients))
        return None, *total


def _in_threads(function: Callable[..., _Result], *arguments: Sequence[Tensor]) -> list[_Result]:
    count = len(arguments[0])
    return list(_pool(count, torch.get_num_threads() // count).map(function, *arguments))


@cache
def _pool(threads: int, cores_each: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "replica", use_cores, (cores_each,))
