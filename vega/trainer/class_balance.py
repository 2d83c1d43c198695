"""Learning classes of unequal size by logit adjustment (Menon et al., 2021; Ren et al., 2020)."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vega.config.binding import Fraction
from vega.datasets.splits import Split
from vega.networks.assembly import main_tensor


class BalancedSoftmaxLoss(nn.Module):
    """Cross-entropy of the scores plus the log of the class frequencies, so that every class counts equally."""

    counts: Tensor  # of each class among the items that are trained on; `build_loss` sets it

    def __init__(self, label_smoothing: Fraction = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing
        self.register_buffer("counts", torch.ones(0), persistent=False)

    def prior(self, classes: int) -> Tensor:
        """Return the frequency of each class. One without items counts as one item, so that its score is trained."""
        counts = nn.functional.pad(self.counts, (0, classes - len(self.counts))).clamp(min=1)
        return counts / counts.sum()

    def forward(self, output: object, target: Tensor) -> Tensor:
        scores = main_tensor(output).float()
        if scores.numel() == len(scores):  # the logit of the second of two classes
            scores = nn.functional.pad(scores.reshape(-1, 1), (1, 0))
        prior = self.prior(scores.shape[1])
        log_probabilities = (scores + prior.log()).log_softmax(1)
        loss = nn.functional.nll_loss(log_probabilities, target.reshape(-1).long())
        # Spread evenly, the smoothed mass would outweigh a rare class's own items, and that class would win everywhere.
        # Spread by the prior, it adds the same to every class's unadjusted probability.
        return torch.lerp(loss, -(log_probabilities * prior).sum(1).mean(), self.label_smoothing)


def balanced_softmax_in(loss: object) -> BalancedSoftmaxLoss | None:
    """Return the BalancedSoftmaxLoss that a loss is or wraps, as MixAuxiliaryLoss may."""
    parts = loss.modules() if isinstance(loss, nn.Module) else ()
    return next((part for part in parts if isinstance(part, BalancedSoftmaxLoss)), None)


def labels_of(split: Split) -> NDArray[Any] | None:
    """Return the class of each of a split's items, if the data has classes."""
    labels = [part.source.labels[part.indices] for part in split.parts if part.source.labels is not None]
    return np.concatenate(labels) if len(labels) == len(split.parts) else None
