"""How promising a candidate is. Lower values of a target are better; higher scores are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import erfcx, ndtr

from vega.search.model.coding import Array

_WARP_OFFSET = 0.2
_EARLY_RESULTS = 12
_DIRECTIONS, _DRAWS = 48, 6
_REFERENCE_MARGIN = 0.2


@dataclass(frozen=True)
class Warp:
    """A logarithm that spreads out the good results and squeezes the disasters, then standardises."""

    floor: float
    unit: float
    zero: float
    deviation: float

    @classmethod
    def of(cls, values: Array, caution: float) -> "Warp":
        """Zero, which the model expects of the unknown, is the average, or with `caution` the upper quartile."""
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
        logs = np.minimum(targets * self.deviation + self.zero, 50)
        return np.asarray((np.exp(logs) - _WARP_OFFSET) * self.unit + self.floor)


def log_expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    gain = np.maximum((best - mean) / deviation, -1e3)
    # Far below the best, the two terms of the usual formula cancel; this form keeps their difference.
    low = np.minimum(gain, 0)
    unlikely = -(low**2) / 2 + np.log(1 / math.sqrt(2 * math.pi) + low / 2 * erfcx(-low / math.sqrt(2)))
    high = np.maximum(gain, 0)
    likely = np.log(high * ndtr(high) + np.exp(-(high**2) / 2) / math.sqrt(2 * math.pi))
    score: Array = np.log(deviation) + np.where(gain < 0, unlikely, likely)
    return score


class HypervolumeGain:
    """The expected growth of the volume that the front dominates, measured along random rays from its far corner."""

    def __init__(self, front: Array, everything: Array, rng: Generator) -> None:
        ideal, nadir = front.min(0), np.maximum(front.max(0), np.median(everything, 0))
        self._span = np.where(nadir > ideal, nadir - ideal, 1.0)
        self._corner = nadir + _REFERENCE_MARGIN * self._span
        rays = np.abs(rng.standard_normal((_DIRECTIONS, front.shape[1]))) + 1e-9
        self._rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        half = rng.standard_normal((front.shape[1], _DRAWS // 2))
        self._luck = np.hstack([half, -half]) * 1.3
        self._reached = self._reach(list(front.T)).max(0)

    def __call__(self, predictions: Sequence[tuple[Array, Array]], warps: Sequence[Warp]) -> Array:
        outcomes = [
            warp.undo(mean[:, None] + deviation[:, None] * luck)
            for (mean, deviation), warp, luck in zip(predictions, warps, self._luck, strict=True)
        ]
        excess = self._reach(outcomes) - self._reached
        # The second term ranks candidates of which no draw gains anything.
        score: Array = np.log(np.maximum(excess, 0).mean((1, 2)) + 1e-9 * np.exp(np.minimum(excess.max((1, 2)), 0)))
        return score

    def _reach(self, costs: Sequence[Array]) -> Array:
        lengths = [
            (np.clip((self._corner[k] - cost) / self._span[k], 0, 3)[..., None] / self._rays[:, k])
            for k, cost in enumerate(costs)
        ]
        reach: Array = np.minimum.reduce(lengths) ** len(costs)
        return reach
