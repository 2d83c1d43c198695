"""torch's losses as cells. They are translated from the built module, so names, options and defaults are the same.

The cells that a trainer calls. In graph mode each is compiled once for each shape of batch.
"""

# mypy: allow-subclassing-any
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import torch
from mindspore import nn, ops

from vega.networks.mindspore.exchange import to_mindspore
from vega.trainer.engines.mindspore.optimizers import flattened
from vega.trainer.parts import MixAuxiliaryLoss

_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000


def translate_loss(loss: Any) -> Any:
    if isinstance(loss, MixAuxiliaryLoss):
        return _WithAuxiliary(translate_loss(loss.base), loss.aux_weight)
    if isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss):
        return _CrossEntropy(loss)
    return loss if isinstance(loss, nn.Cell) else _Elementwise(loss)


class FunctionLoss(nn.Cell):
    def __init__(self, function: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments

    def construct(self, output: Any, target: Any) -> Any:
        return self.function(output, target, **self.arguments)


class _WithAuxiliary(nn.Cell):
    def __init__(self, base: Any, weight: float) -> None:
        super().__init__()
        self.base, self.weight = base, weight

    def construct(self, output: Any, target: Any) -> Any:
        if isinstance(output, (tuple, list)):
            return self.base(output[0], target) + self.weight * self.base(output[1], target)
        return self.base(output, target)


class _CrossEntropy(nn.Cell):
    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.takes_logits = isinstance(loss, torch.nn.CrossEntropyLoss)
        self.smoothing = float(getattr(loss, "label_smoothing", 0))
        self.reduction, self.ignored = loss.reduction, loss.ignore_index
        self.weight = ms.Tensor(1.0, ms.float32) if loss.weight is None else to_mindspore(loss.weight)

    def construct(self, output: Any, target: Any) -> Any:
        classes = output.shape[1]
        logarithms = self._in_rows(output)
        if self.takes_logits:
            logarithms = ops.log_softmax(logarithms, 1)
        if target.ndim == output.ndim:
            chances = self._in_rows(target)
            counted, total = 1.0, chances.shape[0]
        else:
            labels = target.reshape(-1, 1).astype(ms.int32)
            counted = (labels != self.ignored).astype(ms.float32)
            chances = (labels == ops.arange(classes, dtype=ms.int32)).astype(ms.float32) * counted
            total = (chances * self.weight).sum()
        if self.smoothing:
            chances = chances * (1 - self.smoothing) + counted * (self.smoothing / classes)
        loss = -(chances * self.weight * logarithms).sum()
        return loss / total if self.reduction == "mean" else loss

    def _in_rows(self, values: Any) -> Any:
        if values.ndim > 2:
            values = ops.movedim(values, 1, -1)
        return values.reshape(-1, values.shape[-1]).astype(ms.float32)


class _Elementwise(nn.Cell):
    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.kind, self.reduction = type(loss).__name__, loss.reduction
        self.bend = float(getattr(loss, "beta", getattr(loss, "delta", 0)))
        self.weight, self.positive_weight = (
            ms.Tensor(1.0, ms.float32) if given is None else to_mindspore(given)
            for given in (getattr(loss, "weight", None), getattr(loss, "pos_weight", None))
        )

    def construct(self, output: Any, target: Any) -> Any:
        # (n, 1) against (n,) would silently broadcast to (n, n).
        losses = self._each(output.astype(ms.float32), target.astype(ms.float32).reshape(output.shape)) * self.weight
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def _each(self, output: Any, target: Any) -> Any:
        if self.kind == "BCEWithLogitsLoss":
            return self.positive_weight * target * ops.softplus(-output) + (1 - target) * ops.softplus(output)
        if self.kind == "BCELoss":
            return ops.binary_cross_entropy(output, target, reduction="none")
        if self.kind == "MSELoss":
            return ops.square(output - target)
        distance = ops.abs(output - target)
        if not self.bend:
            return distance
        huber = ops.where(distance < self.bend, 0.5 * ops.square(distance), self.bend * (distance - 0.5 * self.bend))
        return huber if self.kind == "HuberLoss" else huber / self.bend


class Forward(nn.Cell):
    def __init__(self, network: Any) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, inputs: Any) -> Any:
        return self.network(**inputs) if isinstance(inputs, dict) else self.network(inputs)


class _WithLoss(nn.Cell):
    def __init__(self, network: Any, loss: Any, mixes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.loss, self.mixes = Forward(network), loss, mixes

    def construct(self, inputs: Any, target: Any, numbers: Any) -> Any:
        factor, share = ops.unstack(numbers)
        if self.mixes:
            inputs = share * inputs + (1 - share) * _rolled(inputs)
        output = self.network(inputs)
        loss = self.loss(output, target)
        if self.mixes:
            loss = share * loss + (1 - share) * self.loss(output, _rolled(target))
        return loss * factor, loss, output


def _rolled(items: Any) -> Any:
    return ops.cat((items[-1:], items[:-1])) if items.shape[0] > 1 else items


class Backward(nn.Cell):
    """Gives the loss, the output and the `flattened` gradients. `numbers` are the loss's factor and mixup's share."""

    def __init__(self, network: Any, loss: Any, parameters: Sequence[Any], mixes: bool) -> None:
        super().__init__(auto_prefix=False)
        self.with_loss = _WithLoss(network, loss, mixes)
        self.weights = ms.ParameterTuple(parameters)
        self.differentiated = ms.value_and_grad(self.with_loss, None, self.weights, has_aux=True)

    def construct(self, inputs: Any, target: Any, numbers: Any) -> Any:
        results, gradients = self.differentiated(inputs, target, numbers)
        return results[1], results[2], flattened(gradients)


class LossScale:
    """Keeps half-precision gradients from vanishing: it halves on overflow, and doubles after a long calm."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._calm = enabled, 0
        self.value = _FIRST_SCALE if enabled else 1.0

    def accepts(self, gradient: Any) -> bool:
        if not self._enabled:
            return True
        finite = bool(ops.isfinite(gradient).all())
        self._calm = self._calm + 1 if finite else 0
        self.value *= 0.5 if not finite else 2.0 if self._calm % _STEPS_TO_GROW == 0 else 1.0
        return finite

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "calm": self._calm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._calm = state["value"], state["calm"]
