"""A Gaussian process with a mean of zero, a Matérn-5/2 kernel and a weight for each parameter."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular
from scipy.optimize import minimize

from vega.search.model.coding import Array

_FIT_ITERATIONS = 15
_JITTER = 1e-6
# Priors, as mean and deviation of a logarithm. Weights shrink with their number, so that typical distances stay alike.
_WEIGHTS_SUM, _WEIGHT_DEVIATION = 6.0, 1.4
_SIGNAL_PRIOR = (0.0, 1.0)
_NOISE_PRIOR = (math.log(0.05), 1.2)


@dataclass(frozen=True)
class Kernel:
    scales: Array  # of each column of the embedding
    signal: float
    noise: float
    rim: Array  # for each column, its part in a trend from the middle of the space to its edges

    def __call__(self, left: Array, right: Array) -> Array:
        distances = _distances(left * self.scales, right * self.scales)
        local = self.signal * (1 + distances + distances**2 / 3) * np.exp(-distances)
        return np.asarray(local + np.outer(_outwardness(left, self.rim), _outwardness(right, self.rim)))


def fit_kernel(points: Array, targets: Array, owners: NDArray[np.int64], trend: float) -> Kernel:
    """Return the most probable kernel for standardised targets. It depends on nothing but its arguments.

    `trend` is how much better or worse the edges of all ranges together may be, which few trials suffice to learn.
    """
    count, size = owners[-1] + 1, len(targets)
    weight_prior = (math.log(_WEIGHTS_SUM / count), _WEIGHT_DEVIATION)
    means, deviations = np.array([*[weight_prior] * count, _SIGNAL_PRIOR, _NOISE_PRIOR]).T
    on_a_line = np.bincount(owners)[owners] == 1
    rim = on_a_line * trend / math.sqrt(max(on_a_line.sum(), 1))
    squares, outward = points**2, _outwardness(points, rim)
    shared = np.outer(outward, outward)

    def kernel_at(logs: Array) -> Kernel:
        return Kernel(np.exp(logs[owners] / 2), math.exp(logs[-2]), math.exp(logs[-1]) + _JITTER, rim)

    def surprise(logs: Array) -> tuple[float, Array]:
        kernel = kernel_at(logs)
        scaled = points * kernel.scales
        distances = _distances(scaled, scaled)
        decay = kernel.signal * np.exp(-distances)
        slope = (1 + distances) * decay
        covariance = slope + distances**2 / 3 * decay
        lower = _cholesky(covariance + shared, kernel.noise)
        root = lapack.dtrtri(lower, lower=1)[0]
        inverse = root.T @ root
        alpha = inverse @ targets
        residual = inverse - np.outer(alpha, alpha)
        pull = residual * slope
        by_column = (squares.T @ pull.sum(1) - (points * (pull @ points)).sum(0)) * kernel.scales**2 * (-5 / 6)
        gradient = [
            *np.bincount(owners, by_column),
            (residual * covariance).sum() / 2,
            residual.trace() * kernel.noise / 2,
        ]
        offsets = (logs - means) / deviations
        value = targets @ alpha / 2 + np.log(lower.diagonal()).sum() + offsets @ offsets / 2
        return value / size, (np.array(gradient) + offsets / deviations) / size

    bounds = list(zip(means - 6 * deviations, means + 4 * deviations, strict=True))
    options = {"maxiter": _FIT_ITERATIONS, "ftol": 1e-4}
    return kernel_at(minimize(surprise, means, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)


class Posterior:
    def __init__(self, kernel: Kernel, points: Array, targets: Array) -> None:
        self.kernel, self.points, self.targets = kernel, points, targets
        lower = _cholesky(kernel(points, points), kernel.noise)
        self._root = solve_triangular(lower, np.eye(len(points)), lower=True, check_finite=False)
        self._alpha = self._root.T @ (self._root @ targets)

    def predict(self, points: Array, noise_share: float = 1.0) -> tuple[Array, Array]:
        """Return the mean and deviation of a new result, with so much of the noise counted in."""
        covariance = self.kernel(points, self.points)
        explained = np.square(covariance @ self._root.T).sum(1)
        prior = self.kernel.signal + _outwardness(points, self.kernel.rim) ** 2
        variance = np.maximum(prior - explained, 0) + self.kernel.noise * noise_share + _JITTER**2
        return covariance @ self._alpha, np.sqrt(variance)

    def assuming(self, points: Array, targets: Array) -> "Posterior":
        return Posterior(self.kernel, np.vstack([self.points, points]), np.concatenate([self.targets, targets]))


def _outwardness(points: Array, rim: Array) -> Array:
    """For uniform points, each column's term has mean 0 and variance about 1."""
    return np.asarray((12 * (points - 0.5) ** 2 - 1) @ rim)


def _distances(left: Array, right: Array) -> Array:
    """Return distances times the square root of 5, as the kernel takes them."""
    squares = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
    distances: Array = np.sqrt(5 * np.maximum(squares, 0))
    return distances


def _cholesky(covariance: Array, noise: float) -> Array:
    while True:
        lower, failed = lapack.dpotrf(covariance + noise * np.eye(len(covariance)), lower=1, clean=1)
        if not failed:
            return np.asarray(lower)
        noise *= 10
