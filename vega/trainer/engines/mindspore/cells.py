"""The cells (MindSpore's modules) that the engine calls: the forward and backward passes, and torch's losses.

In graph mode each is compiled once for each shape of batch. A loss is translated from the built torch module, so its
name, options and defaults are the same on both engines.
"""

# mypy: allow-subclassing-any
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import torch
from mindspore import Tensor, nn, ops

from vega.datasets.splits import Split
from vega.networks.mindspore.exchange import to_mindspore
from vega.trainer.class_balance import labels_of
from vega.trainer.engines.mindspore.optimizers import flattened
from vega.trainer.parts import BoundComponent, MixAuxiliaryLoss, build_loss

_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000


class Forward(nn.Cell):
    """Calls a network with a batch's inputs, as keywords if they are a dict."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, inputs: object) -> object:
        return self.network(**inputs) if isinstance(inputs, dict) else self.network(inputs)


class _WithLoss(nn.Cell):
    """Computes the scaled loss to differentiate, with mixup if that is on."""

    def __init__(self, network: nn.Cell, loss: nn.Cell, mixes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.loss, self.mixes = Forward(network), loss, mixes

    def construct(self, inputs: object, target: Tensor, numbers: Tensor) -> tuple[Tensor, object, object]:
        factor, share = ops.unstack(numbers)
        if self.mixes:
            inputs = share * inputs + (1 - share) * _rolled(inputs)
        output = self.network(inputs)
        loss = self.loss(output, target)
        if self.mixes:
            loss = share * loss + (1 - share) * self.loss(output, _rolled(target))
        return loss * factor, loss, output


def _rolled(items: Tensor) -> Tensor:
    return ops.cat((items[-1:], items[:-1])) if items.shape[0] > 1 else items


class Backward(nn.Cell):
    """Returns the loss, the output and the gradients as one vector. `numbers` are the loss scale and mixup's share."""

    def __init__(self, network: nn.Cell, loss: nn.Cell, parameters: Sequence[ms.Parameter], mixes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.with_loss = _WithLoss(network, loss, mixes)
        self.weights = ms.ParameterTuple(parameters)
        self.differentiated = ms.value_and_grad(self.with_loss, None, self.weights, has_aux=True)

    def construct(self, inputs: object, target: Tensor, numbers: Tensor) -> tuple[Tensor, object, object]:
        results, gradients = self.differentiated(inputs, target, numbers)
        return results[1], results[2], flattened(gradients)


class LossScale:
    """Dynamic loss scaling, as in torch's GradScaler: it halves on overflow, and doubles after many finite steps."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._finite_steps = enabled, 0
        self.value = _FIRST_SCALE if enabled else 1.0

    def accepts(self, gradient: Tensor) -> bool:
        """Tell whether a gradient is finite, so that the optimizer may step, and adjust the scale."""
        if not self._enabled:
            return True
        finite = bool(ops.isfinite(gradient).all())
        self._finite_steps = self._finite_steps + 1 if finite else 0
        if not finite:
            self.value /= 2
        elif self._finite_steps % _STEPS_TO_GROW == 0:
            self.value *= 2
        return finite

    def state_dict(self) -> dict[str, float]:
        """Return the scale and the count of finite steps, for a checkpoint."""
        return {"value": self.value, "calm": self._finite_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        self.value, self._finite_steps = state["value"], state["calm"]


def build_cell_loss(part: BoundComponent, trained: Split, classes: int | None) -> nn.Cell:
    """Build the loss that a trainer section names as a cell, be it a function, a Cell or one of torch's."""
    if not inspect.isclass(part.component):
        return _FunctionLoss(part.component, part.arguments)
    return translate_loss(build_loss(part, labels_of(trained), classes, torch.device("cpu")))


def translate_loss(loss: object) -> nn.Cell:
    """Return a cell that computes the same as a built torch loss. A Cell is returned as it is."""
    if isinstance(loss, MixAuxiliaryLoss):
        return _WithAuxiliary(translate_loss(loss.base), loss.aux_weight)
    if isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss):
        return _CrossEntropy(loss)
    return loss if isinstance(loss, nn.Cell) else _Elementwise(loss)


def is_translated(loss: nn.Cell) -> bool:
    """Tell whether a cell computes one of torch's losses, and not a user's own."""
    return isinstance(loss.base if isinstance(loss, _WithAuxiliary) else loss, _CrossEntropy | _Elementwise)


class _FunctionLoss(nn.Cell):
    """A user's loss function, with its arguments from the file."""

    def __init__(self, function: Callable[..., Tensor], arguments: dict[str, object]) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target, **self.arguments)


def _weight_of(loss: object, name: str) -> Tensor:
    given = getattr(loss, name, None)
    return ms.Tensor(1.0, ms.float32) if given is None else to_mindspore(given)


class _WithAuxiliary(nn.Cell):
    """Adds the loss of an auxiliary head, as `MixAuxiliaryLoss` does."""

    def __init__(self, base: nn.Cell, weight: float) -> None:
        super().__init__()
        self.base, self.weight = base, weight

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        if isinstance(output, (tuple, list)):
            return self.base(output[0], target) + self.weight * self.base(output[1], target)
        return self.base(output, target)


class _CrossEntropy(nn.Cell):
    """torch's `CrossEntropyLoss` or `NLLLoss` as a cell."""

    def __init__(self, loss: torch.nn.CrossEntropyLoss | torch.nn.NLLLoss) -> None:
        super().__init__()
        self.takes_logits = isinstance(loss, torch.nn.CrossEntropyLoss)
        self.smoothing = float(getattr(loss, "label_smoothing", 0))
        self.reduction, self.ignored = loss.reduction, loss.ignore_index
        self.weight = _weight_of(loss, "weight")

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        classes = output.shape[1]
        log_probabilities = self._in_rows(output)
        if self.takes_logits:
            log_probabilities = ops.log_softmax(log_probabilities, 1)
        if target.ndim == output.ndim:
            probabilities = self._in_rows(target)
            counted, total = 1.0, probabilities.shape[0]
        else:
            labels = target.reshape(-1, 1).astype(ms.int32)
            counted = (labels != self.ignored).astype(ms.float32)
            probabilities = (labels == ops.arange(classes, dtype=ms.int32)).astype(ms.float32) * counted
            total = (probabilities * self.weight).sum()
        if self.smoothing:
            probabilities = probabilities * (1 - self.smoothing) + counted * (self.smoothing / classes)
        loss = -(probabilities * self.weight * log_probabilities).sum()
        return loss / total if self.reduction == "mean" else loss

    def _in_rows(self, values: Tensor) -> Tensor:
        if values.ndim > 2:
            values = ops.movedim(values, 1, -1)
        return values.reshape(-1, values.shape[-1]).astype(ms.float32)


class _Elementwise(nn.Cell):
    """One of torch's losses that compare each output with its own target, such as `MSELoss`, as a cell."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.kind, self.reduction = type(loss).__name__, loss.reduction
        self.delta = float(getattr(loss, "beta", getattr(loss, "delta", 0)))
        self.weight = _weight_of(loss, "weight")
        self.positive_weight = _weight_of(loss, "pos_weight")

    def construct(self, output: Tensor, target: Tensor) -> Tensor:
        # (n, 1) against (n,) would silently broadcast to (n, n).
        losses = self._each(output.astype(ms.float32), target.astype(ms.float32).reshape(output.shape)) * self.weight
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def _each(self, output: Tensor, target: Tensor) -> Tensor:
        if self.kind == "BCEWithLogitsLoss":
            return self.positive_weight * target * ops.softplus(-output) + (1 - target) * ops.softplus(output)
        if self.kind == "BCELoss":
            return ops.binary_cross_entropy(output, target, reduction="none")
        if self.kind == "MSELoss":
            return ops.square(output - target)
        distance = ops.abs(output - target)
        if not self.delta:
            return distance
        huber = ops.where(distance < self.delta, 0.5 * ops.square(distance), self.delta * (distance - 0.5 * self.delta))
        return huber if self.kind == "HuberLoss" else huber / self.delta
