"""Vega's losses beyond torch's own."""

from typing import Any

from torch import Tensor, nn

from vega.config.values import Fraction, NonNegative
from vega.networks.outputs import auxiliary_tensor, main_tensor
from vega.registry import ClassFactory, ClassType


class CrossEntropyLabelSmooth(nn.CrossEntropyLoss):
    """Cross-entropy against labels smoothed by `epsilon`."""

    def __init__(self, num_classes: int | None = None, epsilon: Fraction = 0.1) -> None:
        super().__init__(label_smoothing=epsilon)


class LabelSmoothingCrossEntropy(nn.CrossEntropyLoss):
    """The same, as timm names it."""

    def __init__(self, smoothing: Fraction = 0.1) -> None:
        super().__init__(label_smoothing=smoothing)


class MixAuxiliaryLoss(nn.Module):
    """A base loss on a network's first output, plus `aux_weight` times that on its second."""

    def __init__(self, loss_base: str | dict[str, Any] = "CrossEntropyLoss", aux_weight: NonNegative = 0.4) -> None:
        super().__init__()
        section: dict[str, Any] = {"type": loss_base} if isinstance(loss_base, str) else dict(loss_base)
        self.base = ClassFactory.get_instance(ClassType.LOSS, section, **section.pop("params", None) or {})
        self.aux_weight = aux_weight

    def forward(self, output: Any, target: Tensor) -> Any:
        loss, auxiliary = self.base(main_tensor(output), target), auxiliary_tensor(output)
        return loss if auxiliary is None else loss + self.aux_weight * self.base(auxiliary, target)
