"""A Gaussian process with a mean of zero, and the acquisition functions that score candidates under it.

Lower values of a target are better, and higher scores are better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular
from scipy.optimize import minimize
from scipy.special import erfcx, ndtr

from vega.search.embedding import Array

_FIT_ITERATIONS = 15
_JITTER = 1e-6
# Priors, as mean and deviation of a logarithm. Weights shrink with their number, so that typical distances stay alike.
_WEIGHTS_SUM, _WEIGHT_DEVIATION = 6.0, 1.4
_SIGNAL_PRIOR = (0.0, 1.0)
_NOISE_PRIOR = (math.log(0.05), 1.2)
_ADDITIVE_PRIOR, _SHARE_DEVIATION = (-2.5, 1.7), 1.0  # of all own effects together, and of one parameter's share
_WAVES = 6
_WARP_OFFSET = 0.2
_EARLY_RESULTS = 12
_DIRECTIONS, _DRAWS = 48, 6
_REFERENCE_MARGIN = 0.2


@dataclass(frozen=True)
class Kernel:
    """A Matérn-5/2 covariance, plus an effect of each parameter alone, plus a trend toward the edges of the space.

    A parameter's own effect is learned from all trials, however far apart their other values are.
    """

    scales: Array  # the inverse length scale of each column of the embedding
    signal: float
    noise: float
    edges: Array  # each column's part in a trend from the middle of the space to its edges
    on_a_line: NDArray[np.bool_]
    amplitudes: Array  # of each of the `_own_effects`

    def features(self, points: Array) -> Array:
        """Return the vectors whose dot products are the covariance, apart from its Matérn term."""
        return np.column_stack(
            [_own_effects(points, self.on_a_line) * self.amplitudes, _edge_trend(points, self.edges)]
        )

    def __call__(self, left: Array, right: Array) -> Array:
        distances = _distances(left * self.scales, right * self.scales)
        local = self.signal * (1 + distances + distances**2 / 3) * np.exp(-distances)
        return np.asarray(local + self.features(left) @ self.features(right).T)


def fit_kernel(points: Array, targets: Array, owners: NDArray[np.int64], trend: float) -> Kernel:
    """Return the most probable kernel for standardized targets. It depends on nothing but its arguments.

    `trend` is how much better or worse the edges of all ranges together may be, which few trials suffice to learn.
    """
    count, size = owners[-1] + 1, len(targets)
    weight_prior = (math.log(_WEIGHTS_SUM / count), _WEIGHT_DEVIATION)
    share_prior = (-math.log(count), _SHARE_DEVIATION)
    priors = [*[weight_prior] * count, *[share_prior] * count, _ADDITIVE_PRIOR, _SIGNAL_PRIOR, _NOISE_PRIOR]
    means, deviations = np.array(priors).T
    on_a_line = np.bincount(owners)[owners] == 1
    effects = _own_effects(points, on_a_line)
    effect_owners = np.concatenate([np.repeat(owners[on_a_line], _WAVES), owners[~on_a_line]])
    edges = on_a_line * trend / math.sqrt(max(on_a_line.sum(), 1))
    squares, outward = points**2, _edge_trend(points, edges)
    shared = np.outer(outward, outward)

    def kernel_at(logs: Array) -> Kernel:
        scales, amplitudes = np.exp(logs[owners] / 2), np.exp((logs[count + effect_owners] + logs[-3]) / 2)
        return Kernel(scales, math.exp(logs[-2]), math.exp(logs[-1]) + _JITTER, edges, on_a_line, amplitudes)

    def objective(logs: Array) -> tuple[float, Array]:
        """Return the negative log posterior of the kernel's parameters, and its gradient, divided by the size."""
        kernel = kernel_at(logs)
        scaled = points * kernel.scales
        distances = _distances(scaled, scaled)
        decay = kernel.signal * np.exp(-distances)
        slope = (1 + distances) * decay
        covariance = slope + distances**2 / 3 * decay
        own = effects * kernel.amplitudes
        lower = _cholesky(covariance + own @ own.T + shared, kernel.noise)
        root = lapack.dtrtri(lower, lower=1)[0]
        inverse = root.T @ root
        alpha = inverse @ targets
        residual = inverse - np.outer(alpha, alpha)
        pull = residual * slope
        by_column = (squares.T @ pull.sum(1) - (points * (pull @ points)).sum(0)) * kernel.scales**2 * (-5 / 6)
        by_signal, by_noise = (residual * covariance).sum() / 2, residual.trace() * kernel.noise / 2
        by_share = np.bincount(effect_owners, (own * (residual @ own)).sum(0) / 2)
        gradient = [*np.bincount(owners, by_column), *by_share, by_share.sum(), by_signal, by_noise]
        offsets = (logs - means) / deviations
        value = targets @ alpha / 2 + np.log(lower.diagonal()).sum() + offsets @ offsets / 2
        return value / size, (np.array(gradient) + offsets / deviations) / size

    bounds = list(zip(means - 6 * deviations, means + 4 * deviations, strict=True))
    options = {"maxiter": _FIT_ITERATIONS, "ftol": 1e-4}
    return kernel_at(minimize(objective, means, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)


class Posterior:
    """A Gaussian process conditioned on the `targets` observed at `points`."""

    def __init__(self, kernel: Kernel, points: Array, targets: Array) -> None:
        self.kernel, self.points, self.targets = kernel, points, targets
        lower = _cholesky(kernel(points, points), kernel.noise)
        self._root = solve_triangular(lower, np.eye(len(points)), lower=True, check_finite=False)
        self._alpha = self._root.T @ (self._root @ targets)

    def predict(self, points: Array, noise_share: float = 1.0) -> tuple[Array, Array]:
        """Return the mean and standard deviation of a new result at each point, counting in a share of the noise."""
        covariance = self.kernel(points, self.points)
        explained = np.square(covariance @ self._root.T).sum(1)
        prior = self.kernel.signal + np.square(self.kernel.features(points)).sum(1)
        variance = np.maximum(prior - explained, 0) + self.kernel.noise * noise_share + _JITTER**2
        return covariance @ self._alpha, np.sqrt(variance)

    def assuming(self, points: Array, targets: Array) -> "Posterior":
        """Return the posterior with assumed results added, as for trials that are still running."""
        return Posterior(self.kernel, np.vstack([self.points, points]), np.concatenate([self.targets, targets]))


def _own_effects(points: Array, on_a_line: NDArray[np.bool_]) -> Array:
    """Return functions of one column each: cosines along a line, weaker as they get faster, or else the column."""
    frequencies = np.arange(1, _WAVES + 1)
    weights = 1 / frequencies
    waves = np.cos(np.pi * points[:, on_a_line, None] * frequencies) * weights / np.linalg.norm(weights)
    flat = waves.reshape(len(points), on_a_line.sum() * _WAVES)
    return np.asarray(math.sqrt(2) * np.hstack([flat, points[:, ~on_a_line]]))


def _edge_trend(points: Array, edges: Array) -> Array:
    """Return how near the edges each point is. For uniform points, a column's term has mean 0 and variance near 1."""
    return np.asarray((12 * (points - 0.5) ** 2 - 1) @ edges)


def _distances(left: Array, right: Array) -> Array:
    """Return distances times the square root of 5, as the kernel takes them."""
    squares = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
    return np.asarray(np.sqrt(5 * np.maximum(squares, 0)))


def _cholesky(covariance: Array, noise: float) -> Array:
    while True:
        lower, failed = lapack.dpotrf(covariance + noise * np.eye(len(covariance)), lower=1, clean=1)
        if not failed:
            return np.asarray(lower)
        noise *= 10


@dataclass(frozen=True)
class Warp:
    """A transform of results into targets: a logarithm that spreads out the good ones, and then standardization."""

    floor: float
    unit: float
    zero: float
    deviation: float

    @classmethod
    def of(cls, values: Array, caution: float) -> "Warp":
        """Fit the transform to results. Zero, the prior mean, is their mean, or with `caution` their upper quartile."""
        best = values.min()
        unit = float(np.median(values) - best) or float(values.max() - best) or 1.0
        # Where trials can crowd ever closer to the best, their median would have us chase ever smaller gains.
        unit = max(unit, caution * float(np.median(values[:_EARLY_RESULTS]) - best))
        logs = np.log((values - best) / unit + _WARP_OFFSET)
        return cls(best, unit, logs.mean() + caution * (np.quantile(logs, 0.75) - logs.mean()), logs.std() or 1.0)

    def __call__(self, values: Array) -> Array:
        logs: Array = np.log(np.maximum((values - self.floor) / self.unit + _WARP_OFFSET, _WARP_OFFSET / 100))
        return (logs - self.zero) / self.deviation

    def undo(self, targets: Array) -> Array:
        """Turn warped targets back into the objective's own units."""
        logs = np.minimum(targets * self.deviation + self.zero, 50)
        return np.asarray((np.exp(logs) - _WARP_OFFSET) * self.unit + self.floor)


def log_expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    """Return the logarithm of the expected amount by which a normal variable falls below `best`."""
    gain = np.maximum((best - mean) / deviation, -1e3)
    # Far below the best, the two terms of the usual formula cancel; this form keeps their difference.
    low = np.minimum(gain, 0)
    unlikely = -(low**2) / 2 + np.log(1 / math.sqrt(2 * math.pi) + low / 2 * erfcx(-low / math.sqrt(2)))
    high = np.maximum(gain, 0)
    likely = np.log(high * ndtr(high) + np.exp(-(high**2) / 2) / math.sqrt(2 * math.pi))
    return np.asarray(np.log(deviation) + np.where(gain < 0, unlikely, likely))


class HypervolumeGain:
    """Scores candidates by log expected hypervolume improvement over the Pareto front, estimated along random rays."""

    def __init__(self, front: Array, everything: Array, rng: Generator) -> None:
        ideal, nadir = front.min(0), np.maximum(front.max(0), np.median(everything, 0))
        self._span = np.where(nadir > ideal, nadir - ideal, 1.0)
        self._corner = nadir + _REFERENCE_MARGIN * self._span
        rays = np.abs(rng.standard_normal((_DIRECTIONS, front.shape[1]))) + 1e-9
        self._rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        half = rng.standard_normal((front.shape[1], _DRAWS // 2))
        self._noise = np.hstack([half, -half]) * 1.3
        self._reached = self._reach(list(front.T)).max(0)

    def __call__(self, predictions: Sequence[tuple[Array, Array]], warps: Sequence[Warp]) -> Array:
        outcomes = [
            warp.undo(mean[:, None] + deviation[:, None] * noise)
            for (mean, deviation), warp, noise in zip(predictions, warps, self._noise, strict=True)
        ]
        excess = self._reach(outcomes) - self._reached
        # The second term ranks candidates of which no draw gains anything.
        score: Array = np.log(np.maximum(excess, 0).mean((1, 2)) + 1e-9 * np.exp(np.minimum(excess.max((1, 2)), 0)))
        return score

    def _reach(self, costs: Sequence[Array]) -> Array:
        margins = (np.clip((self._corner[k] - cost) / self._span[k], 0, 3) for k, cost in enumerate(costs))
        lengths = [margin[..., None] / ray for margin, ray in zip(margins, self._rays.T, strict=True)]
        return np.asarray(np.minimum.reduce(lengths) ** len(costs))
