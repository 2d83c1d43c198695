"""Greedy ensemble selection (Caruana and others, 2004) on held-out outputs, with calibration and a threshold."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vega.models.base import Array

Fits = Callable[[Collection[int]], bool]  # whether these candidates are small enough together

_ROUNDS = 25
_MOST_VALUES = 150_000  # of one candidate's outputs, on which the choice is made
_FEW_ITEMS, _RESAMPLES = 3000, 10  # on so few, chance decides much, so several choices on resamples are averaged
_LEAST_WEIGHT = 0.045  # a member with less is not worth its bytes
_SCALES = torch.logspace(math.log10(0.4), math.log10(2.5), 25)
_THRESHOLDS = 50


@dataclass(frozen=True)
class Blend:
    """A weighted sum of candidates' outputs, plus a bias. The weights hold the calibration too."""

    weights: Array
    bias: Array
    shares: Array  # of the candidates in the choice, which add up to 1
    threshold: float | None = None  # the calibrated probability of the second class that the bias moves to one half

    @property
    def members(self) -> list[int]:
        """The candidates that take part, the one with the largest share first."""
        return [int(number) for number in np.argsort(-self.shares, kind="stable") if self.shares[number]]

    def applied(self, outputs: Array) -> Array:
        """Return the blend of outputs of (candidate, item, output)."""
        blended: Array = np.tensordot(self.weights, outputs, 1) + self.bias
        return blended


@dataclass(frozen=True)
class Selector:
    """Chooses blends for a metric. It minimizes a smooth loss that suits the metric, which chance moves less."""

    target: str  # a value of `ProblemType.target`
    metric: str

    def loss(self, outputs: Array, targets: Array) -> float:
        """Return the smooth loss of outputs of (item, output)."""
        return float(self._losses(*self._tensors(outputs[None], targets)))

    def choose(self, outputs: Array, targets: Array, fits: Fits | None = None) -> Blend:
        """Return the best blend of outputs of (candidate, item, output). At least one candidate must fit alone."""
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(targets))[: max(_MOST_VALUES // outputs.shape[2], _FEW_ITEMS)]
        own, wanted = self._tensors(outputs[:, rows], targets[rows])
        scales = torch.stack([self._scale(each, wanted) for each in own])
        own = own * scales[:, None, None]
        if fits is None and len(rows) < _FEW_ITEMS:
            samples = torch.from_numpy(rng.integers(len(rows), size=(_RESAMPLES, len(rows))))
            shares = torch.stack([self._greedy(own[..., sample], wanted[..., sample], fits) for sample in samples])
            shares = shares.mean(0)
        else:
            shares = self._greedy(own, wanted, fits)
        shares = shares * (shares >= min(_LEAST_WEIGHT, float(shares.max())))
        shares /= shares.sum()
        weights = (shares * scales * self._scale(torch.tensordot(shares, own, 1), wanted)).numpy()
        bias, threshold = self._decision(np.tensordot(weights, outputs, 1), targets)
        return Blend(weights, bias.astype(np.float32), shares.numpy(), threshold)

    def cross_fitted(self, outputs: Array, targets: Array, fits: Fits | None = None) -> Array:
        """Return each item's blend as chosen on other items, so that the choice does not flatter a score."""
        count = 2 if outputs[0].size > _FEW_ITEMS * 4 else 4
        parts = np.random.default_rng(0).permutation(len(targets)) % count
        blended: Array = np.empty_like(outputs[0])
        for own in (parts == part for part in range(min(count, len(targets)))):
            others = ~own if len(targets) > 1 else own
            blended[own] = self.choose(outputs[:, others], targets[others], fits).applied(outputs[:, own])
        return blended

    def _greedy(self, outputs: Tensor, targets: Tensor, fits: Fits | None) -> Tensor:
        counts, total, best, least = torch.zeros(len(outputs)), torch.zeros_like(outputs[0]), None, math.inf
        for size in range(1, _ROUNDS + 1):
            chosen = counts.nonzero()[:, 0].tolist()
            allowed = [number for number in range(len(outputs)) if fits is None or fits({*chosen, number})]
            losses = self._losses((outputs[allowed] + total).div_(size), targets).nan_to_num(math.inf)
            counts[pick := allowed[int(losses.argmin())]] += 1
            total += outputs[pick]
            if best is None or losses.min() < least:
                best, least = counts / size, float(losses.min())
        assert best is not None
        return best

    def _scale(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the inverse of the temperature that calibrates some logits."""
        if self.target == "quantity":
            return torch.ones(())
        coarse = int(self._losses(outputs * _SCALES[2::5, None, None], targets).argmin()) * 5
        near = _SCALES[coarse : coarse + 5]
        return near[self._losses(outputs * near[:, None, None], targets).argmin()]

    def _tensors(self, outputs: Array, targets: Array) -> tuple[Tensor, Tensor]:
        """Return the outputs as (candidate, output, item), over which sums are fast, and the targets likewise."""
        own = torch.tensor(outputs, dtype=torch.float32).transpose(1, 2).contiguous()
        wanted = torch.tensor(targets).reshape(len(targets), -1).T
        if self.target == "class" and own.shape[1] <= 2:  # one logit says all
            return (own.diff(dim=1) if own.shape[1] == 2 else own), wanted.float()
        return own, wanted

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.target == "quantity":
            errors = outputs - targets
            return (errors.abs_() if self.metric == "mae" else errors.square_()).mean((1, 2))
        if targets.is_floating_point():
            return functional.softplus(outputs * (1 - 2 * targets)).mean((1, 2))
        true = outputs.gather(1, targets.expand(len(outputs), 1, -1))[:, 0]
        return (outputs.logsumexp(1) - true).mean(1)

    def _decision(self, outputs: Array, targets: Array) -> tuple[Array, float | None]:
        """Return the bias after which the likeliest class is the best answer for the metric, and any threshold."""
        width = outputs.shape[1]
        bias = np.zeros(width)
        if self.target != "class" or self.metric not in ("balanced_accuracy", "f1"):
            return bias, None
        if self.metric == "balanced_accuracy":
            bias = -np.log(np.bincount(targets, minlength=max(width, 2)) + 0.5)
        elif width <= 2:
            bias = np.array([0, -_best_cut(np.diff(outputs)[:, 0] if width == 2 else outputs[:, 0], targets == 1)])
        bias -= bias[0]
        return bias[-width:], float(1 / (1 + np.exp(bias[1]))) if width <= 2 else None


def _best_cut(logits: Array, is_positive: Array) -> float:
    """Return the logit above which to answer yes for the best F1."""
    positives = max(int(is_positive.sum()), 1)

    def f1(cut: float) -> float:
        return float(2 * (is_positive & (logits > cut)).sum() / (positives + (logits > cut).sum()))

    peak = float(max(np.quantile(logits, 1 - np.geomspace(positives / len(logits) / 10, 0.99, _THRESHOLDS)), key=f1))
    # For calibrated probabilities the best cut is at half of the best F1, which chance moves less than the peak.
    steady = math.log(max(f1(peak), 1e-6) / (2 - f1(peak)))
    return steady if f1(steady) > f1(peak) - 0.5 / math.sqrt(positives) else peak
