"""Fitting a cost to a handful of measurements. Errors are relative, so everything is done on logarithms."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Feature = Callable[[Mapping[str, Any]], float]

_NOISE = 0.08  # of one measurement
_RATE_DOUBT = 1.0  # how far a term's rate may be from the usual one
_RIDGE = 0.01
_MOST_FEATURES = 5
_MOST_CHOICES = 12
_WORTH_A_FEATURE = 0.7  # it must bring the squared error on unseen measurements down to this share
UNINFORMED_ERROR = 0.3


def fit_rates(terms: Array, measured: Array) -> Array:
    """Return the positive factor of each column under which the rows add up to the measurements.

    The columns come scaled by their usual rates, and the factors stay alike where the measurements say nothing.
    """
    count = terms.shape[1]
    logs = np.full(count, np.log(measured / terms.sum(1)).mean())
    spread = (np.eye(count) - 1 / count) / _RATE_DOUBT**2
    for _ in range(25):
        parts = terms * np.exp(logs)
        slopes = parts / parts.sum(1, keepdims=True) / _NOISE
        errors = np.log(measured / parts.sum(1)) / _NOISE
        step = np.linalg.solve(slopes.T @ slopes + spread, slopes.T @ errors - spread @ logs)
        logs += step / max(1.0, float(np.abs(step).max()))
        if np.abs(step).max() < 1e-3:
            break
    rates: Array = np.exp(logs)
    return rates


class Trend:
    """A linear fit to those few hyperparameters that help to predict a measurement which was left out."""

    def __init__(self, samples: Sequence[Mapping[str, Any]], values: Array) -> None:
        columns = {feature: np.array([feature(sample) for sample in samples]) for feature in _features(samples)}
        columns = {feature: column for feature, column in columns.items() if column.std() > 1e-9}
        self._features: list[Feature] = []
        self._weights, squared = _least_squares([], values)
        # Among many features, one fits a few measurements by chance.
        while len(self._features) < min(_MOST_FEATURES, (len(values) - 1) // 2) and squared > _NOISE**2 / 2:
            chosen = [columns[feature] for feature in self._features]
            fits = {f: _least_squares([*chosen, c], values) for f, c in columns.items() if f not in self._features}
            best = min(fits, key=lambda feature: fits[feature][1], default=None)
            if best is None or fits[best][1] > squared * _WORTH_A_FEATURE:
                break
            self._features.append(best)
            self._weights, squared = fits[best]
        self.error = math.sqrt(squared)

    def __call__(self, sample: Mapping[str, Any]) -> float:
        return float(self._weights @ [1.0, *(feature(sample) for feature in self._features)])


def _least_squares(columns: list[Array], values: Array) -> tuple[Array, float]:
    """Return the weights, and the mean squared error of predicting each value from the others."""
    if len(values) == 1:
        return values, UNINFORMED_ERROR**2
    design = np.column_stack([np.ones(len(values)), *columns])
    solver = np.linalg.solve(design.T @ design + _RIDGE * np.diag(design.var(0)), design.T)
    weights, leverage = solver @ values, np.einsum("ij,ji->i", design, solver)
    return weights, float(np.mean(((values - design @ weights) / np.maximum(1 - leverage, 1e-6)) ** 2))


def _features(samples: Sequence[Mapping[str, Any]]) -> list[Feature]:
    found: list[Feature] = []
    for key in dict.fromkeys(key for sample in samples for key in sample):
        values = [sample.get(key) for sample in samples]
        if all(_size(value) is not None for value in values):
            sizes = [_size(value) or 0.0 for value in values]
            found += [_numeric(key, min(sizes), max(sizes), log) for log in (True, False) if not log or min(sizes) > 0]
        if len(choices := dict.fromkeys(map(json.dumps, values))) <= min(_MOST_CHOICES, len(samples) - 1):
            found += [_is(key, choice) for choice in choices]
    return found


def _size(value: Any) -> float | None:
    """A list of numbers, such as widths or bits, counts by its sum."""
    numbers = value if isinstance(value, list) else [value]
    return float(sum(numbers)) if all(isinstance(n, int | float) and math.isfinite(n) for n in numbers) else None


def _numeric(key: str, low: float, high: float, log: bool) -> Feature:
    def feature(sample: Mapping[str, Any]) -> float:
        size = _size(sample.get(key))
        size = (low + high) / 2 if size is None else size
        # A power law may be carried some way past what was seen; an exponential may not.
        return math.log(min(max(size, low / 10), high * 10)) if log else min(max(size, low), high) / (high - low or 1)

    return feature


def _is(key: str, choice: str) -> Feature:
    return lambda sample: float(json.dumps(sample.get(key)) == choice)
