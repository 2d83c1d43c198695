"""torch's losses as cells. They are translated from the built module, so names, options and defaults are the same."""

# mypy: allow-subclassing-any

from typing import Any

import mindspore as ms
import torch
from mindspore import nn, ops

from vega.networks.mindspore.exchange import to_mindspore
from vega.trainer.torch.losses import MixAuxiliaryLoss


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
