"""The linear probe: ridge regression on a network's pooled features, cross-validated in closed form."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from vega.problems.base import TargetKind

Kind = TargetKind
NORM_EPSILON = 1e-5  # as in the batch norm that will standardize the features
_SCALES = [1.3**power for power in range(-5, 19)]  # by which a ridge's outputs may be multiplied to make logits
_LABEL_SCALES = [0.0, *(1.5**power for power in range(-13, 6))]
_LEAST_LOSS = 1e-6


@dataclass(frozen=True)
class Task:
    """The targets of some images, and how outputs for them are scored."""

    kind: Kind
    targets: Tensor
    outputs: int
    class_shares: Tensor | None = None  # how much each class counts; by default all count alike

    @cached_property
    def values(self) -> Tensor:
        """The targets as the numbers that the ridge predicts: a row for each image."""
        if self.kind == "class":
            return functional.one_hot(self.targets.long(), self.outputs).float()
        return self.targets.float().reshape(len(self.targets), -1)

    @cached_property
    def even_weights(self) -> Tensor:
        """A weight for each image, under which all classes count alike. They add up to 1."""
        weights = torch.ones(len(self.targets))
        if self.kind == "class":
            weights = 1 / self.values.sum(0)[self.targets]
        return weights / weights.sum()

    def losses(self, outputs: Tensor) -> Tensor:
        """Return each image's cross-entropy, or its squared error in a regression."""
        if self.kind == "class":
            return functional.cross_entropy(outputs, self.targets.long(), reduction="none")
        if self.kind == "labels":
            return functional.binary_cross_entropy_with_logits(outputs, self.values, reduction="none").mean(1)
        return (outputs - self.values).square().mean(1)

    def loss(self, outputs: Tensor) -> float:
        """Return the mean loss, in which each class counts by its share."""
        weights = (
            self.even_weights if self.class_shares is None else self.even_weights * self.class_shares[self.targets]
        )
        return max(float(self.losses(outputs) @ weights / weights.sum()), _LEAST_LOSS)

    @cached_property
    def guesses(self) -> Tensor:
        """The best outputs that are the same for every image."""
        nothing = torch.zeros_like(self.values)
        return nothing + self.as_logits(nothing)[1]

    @property
    def guessing_loss(self) -> float:
        """The loss of those outputs."""
        return self.loss(self.guesses)

    def calibrated_loss(self, outputs: Tensor) -> float:
        """Return the loss at the best temperature, so that a network is not blamed for what calibration will mend."""
        scales = [1.0] if self.kind == "quantity" else [1.15**power for power in range(-6, 9)]
        return min(self.loss(outputs * scale) for scale in scales)

    def as_logits(self, centered: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors and the offsets that turn a ridge's outputs, less their mean, into a network's."""
        mean = self.even_weights @ self.values
        if self.kind == "quantity":
            return torch.ones_like(mean), mean
        if self.kind == "labels":  # the tangent of the logit at each label's frequency
            mean = mean.clamp(0.5 / len(centered), 1 - 0.5 / len(centered))
            factors, offsets = 1 / (mean * (1 - mean)), mean.logit()
            return factors * self._label_scales(centered * factors, offsets), offsets
        factors = torch.ones_like(mean)
        offsets = torch.zeros_like(mean) if self.class_shares is None else self.class_shares.clamp(min=1e-6).log()
        # Where every image is right, an ever larger factor would always seem better.
        floor = 1 / len(centered)
        scale = min(_SCALES, key=lambda each: max(self.loss(centered * each + offsets), floor))
        return factors * scale, offsets

    def _label_scales(self, slopes: Tensor, offsets: Tensor) -> Tensor:
        """Return the best scale for each label. One scale for all would be ruled by the rarest, which is most wrong."""
        losses = [
            functional.binary_cross_entropy_with_logits(slopes * scale + offsets, self.values, reduction="none").mean(0)
            for scale in _LABEL_SCALES
        ]
        return torch.tensor(_LABEL_SCALES)[torch.stack(losses).argmin(0)]


@dataclass(frozen=True)
class Head:
    """A batch norm's statistics and a linear layer, which together turn pooled features into outputs."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor

    def outputs(self, features: Tensor) -> Tensor:
        """Return what the two layers make of these features."""
        return _standardized(features, self.mean, self.variance) @ self.weight.T + self.bias


class Probe:
    """A ridge regression from features to targets, with the `outputs` that each image gets while its fold is left out.

    Leaving out a fold changes a ridge's solution by a term of low rank, so all folds together cost about one fit.
    """

    def __init__(self, features: Tensor, task: Task, folds: list[Tensor], strength: float) -> None:
        self._folds, self._weights = folds, task.even_weights
        self._mean = self._weights @ features
        self._variance = self._weights @ (features - self._mean).square()
        standard = _standardized(features, self._mean, self._variance)
        count, width = standard.shape
        gram = standard.T @ (standard * self._weights[:, None])
        gram.diagonal().add_(strength * width / count + 1e-4 * width)
        self._factor = torch.linalg.cholesky(gram)
        self._whitened = self._whiten(standard)
        centered = task.values - self._weights @ task.values
        self._solution = self._whitened.T @ (centered * self._weights[:, None])
        self._residuals = centered - self._whitened @ self._solution
        for fold in folds:
            kept = torch.eye(len(fold)) - self._influence(self._whitened, fold)
            self._residuals[fold] = torch.linalg.solve(kept, self._residuals[fold])
        self._factors, self._offsets = task.as_logits(centered - self._residuals)
        self.outputs = (centered - self._residuals) * self._factors + self._offsets
        self.loss = task.loss(self.outputs)

    def _whiten(self, standard: Tensor) -> Tensor:
        whitened: Tensor = torch.linalg.solve_triangular(self._factor, standard.T, upper=False).T
        return whitened

    def _influence(self, whitened: Tensor, fold: Tensor) -> Tensor:
        """Return how much each target of a fold adds to the predictions for that fold's rows of `whitened`."""
        return (whitened[fold] @ self._whitened[fold].T + 1) * self._weights[fold]

    def outputs_for(self, features: Tensor) -> Tensor:
        """Return the cross-validated outputs for other views of the same images, such as their mirror images."""
        whitened = self._whiten(_standardized(features, self._mean, self._variance))
        centered = whitened @ self._solution
        for fold in self._folds:
            centered[fold] -= self._influence(whitened, fold) @ self._residuals[fold]
        return centered * self._factors + self._offsets

    def head(self, without: Tensor | None = None) -> Head:
        """Return the regression as a network's head. `without` is one of the folds, which it then has not learnt."""
        solution, shift = self._solution, torch.zeros_like(self._offsets)
        if without is not None:
            weighted = self._residuals[without] * self._weights[without, None]
            solution, shift = solution - self._whitened[without].T @ weighted, -weighted.sum(0)
        weight = torch.linalg.solve_triangular(self._factor.T, solution, upper=True) * self._factors
        return Head(self._mean, self._variance, weight.T, self._offsets + shift * self._factors)


def _standardized(features: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return (features - mean) / (variance + NORM_EPSILON).sqrt()
