"""Replaying a network's training passes as CUDA graphs, since launching a small kernel takes longer than running it.

`torch.cuda.make_graphed_callables` will not do. Its warm-up moves the running statistics, its outputs and gradients are
overwritten by the next step, and it goes on replaying after the network has changed.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vega.trainer.engines.torch.plain_layers import hooks_of, is_plain

_STEPS_TO_WARM_UP = 3  # in which cuDNN chooses its kernels, which it cannot do during a capture
_SPARE_MEMORY = 3  # times the peak so far. The graphs keep their activations, and passes of other shapes need theirs


class GraphedTraining:
    """Runs training passes, and replays them once the network and the batch have stayed alike for a few steps.

    A replay launches the kernels that the pass itself would, so it changes no result. Each pass must have its backward
    pass before the next one begins.
    """

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._layers: list[nn.Module] = []  # none if the model cannot be replayed
        self._members: list[object] = []
        self._tensors: list[tuple[int, bool]] = []
        self._batch: object = None  # what the batches that are replayed have in common
        self._steps_alike = 0
        self._passes: _CapturedPasses | None = None

    def run(self, model: nn.Module, inputs: Tensor) -> object:
        """Return the model's output for a batch."""
        batch = inputs.shape, inputs.stride(), inputs.dtype, inputs.requires_grad, torch.is_autocast_enabled("cuda")
        if model is not self._model or (self._layers and self._has_changed()):
            layers = list(model.modules())
            self._model, self._layers = model, layers if all(map(is_plain, layers)) else []
            self._members, self._tensors = _state_of(self._layers)
            self._passes, self._steps_alike = None, 0
        if self._layers and self._passes is None:
            self._steps_alike = self._steps_alike + 1 if batch == self._batch else 1
            self._batch = batch
            if self._steps_alike == _STEPS_TO_WARM_UP + 1 and not inputs.requires_grad and _has_room(inputs.device):
                self._passes = _CapturedPasses(model, inputs)
        # Another shape, such as that of an epoch's last batch, would not repay graphs of its own.
        return self._passes(inputs) if self._passes and batch == self._batch else model(inputs)

    def _has_changed(self) -> bool:
        """Tell whether a callback has frozen a layer, replaced one, changed a dropout's rate or done the like."""
        members, tensors = _state_of(self._layers)
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        return not is_same or tensors != self._tensors


def _state_of(layers: Sequence[nn.Module]) -> tuple[list[object], list[tuple[int, bool]]]:
    """Return the layers' attributes, children and hooks, and where their tensors lie and whether those are trained."""
    members: list[object] = []
    tensors: list[Tensor | None] = []
    for layer in layers:
        members += vars(layer).values()
        members += layer._modules.values()
        members += hooks_of(layer)
        tensors += layer._parameters.values()
        tensors += layer._buffers.values()
    return members, [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors if tensor is not None]


def _has_room(device: torch.device) -> bool:
    return torch.cuda.mem_get_info(device)[0] > _SPARE_MEMORY * torch.cuda.max_memory_allocated(device)


class _CapturedPasses:
    """The graphs of a forward and a backward pass, with the tensors that they use. Capturing runs nothing."""

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # Autograd ties a weight to the stream that first used it, and a capture must not touch another stream.
        aliases = {name: weight.detach().requires_grad_() for name, weight in trained.items()}
        self.inputs, self.forward, self.backward = inputs.clone(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward, capture_error_mode="thread_local"):  # a loader's thread may pin memory
            output = torch.func.functional_call(model, aliases, self.inputs)
        self._is_single = isinstance(output, Tensor)
        outputs = [output] if self._is_single else list(output)
        self.outputs = [each.detach() for each in outputs]
        self.output_gradients = [torch.empty_like(each) for each in self.outputs]
        with (
            torch.autocast("cuda", enabled=False),
            torch.cuda.graph(self.backward, self.forward.pool(), capture_error_mode="thread_local"),
        ):
            gradients = torch.autograd.grad(outputs, list(aliases.values()), self.output_gradients, allow_unused=True)
        self._weights = [weight for weight, own in zip(trained.values(), gradients, strict=True) if own is not None]
        self.gradients = [own for own in gradients if own is not None]

    def __call__(self, inputs: Tensor) -> object:
        outputs = _Replay.apply(self, inputs, *self._weights)
        return outputs[0] if self._is_single else outputs


class _Replay(torch.autograd.Function):
    """Gives autograd the captured passes as one operation. It hands out copies, which the next replay leaves alone."""

    @staticmethod
    def forward(context: Any, passes: _CapturedPasses, inputs: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        context.passes = passes
        passes.inputs.copy_(inputs)
        passes.forward.replay()
        return tuple(each.clone() for each in passes.outputs)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        passes: _CapturedPasses = context.passes
        del context.passes  # an output that a callback keeps must not keep the graphs
        torch._foreach_copy_(passes.output_gradients, output_gradients)
        passes.backward.replay()
        return None, None, *torch._foreach_mul(passes.gradients, 1)
