"""Judging a model by its outputs on held-out items: an interval, the trivial baseline, curves, and importances."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vega.ensembles.selection import Selector
from vega.models.base import Array
from vega.problems.base import Target
from vega.report.assessment import Assessment, Points
from vega.report.ranking import is_finite

_RESAMPLES, _RESAMPLED_VALUES, _RESAMPLED_ITEMS = 60, 20_000, 2000
_DEVIATIONS = 1.96
_AT_MOST_ONE = ("accuracy", "balanced_accuracy", "auc", "f1", "mean_ap", "r2score")
_CURVE_POINTS, _BINS, _RESIDUALS = 200, 10, 1000
_SHUFFLED_ROWS, _FEWEST_SHUFFLED_ROWS = 1000, 100


@dataclass(frozen=True)
class Assessor:
    """Assesses outputs by one metric, which `score` computes from outputs and targets."""

    selector: Selector
    score: Callable[[Array, Array], float]
    target: Target

    def assess(self, outputs: Array, targets: Array, known_targets: Array, **more: Any) -> Assessment:
        """Return the assessment of some held-out items. The baseline is the best answer for the `known_targets`."""
        constant, name = self._constant_answer(known_targets, outputs.shape[1])
        baseline = self.score(np.tile(constant, (len(targets), 1)).astype(np.float32), targets)
        more |= self._curves(outputs, targets)
        return Assessment(
            items=len(targets),
            metric=self.selector.metric,
            interval=self._interval(outputs, targets),
            baseline=baseline if is_finite(baseline) else None,
            baseline_name=name,
            **more,
        )

    def importances(
        self,
        predict: Callable[[Array], Array],
        inputs: Array,
        targets: Array,
        places: Mapping[str, Sequence[int]],
        seconds: float,
    ) -> dict[str, float]:
        """Return by what part the loss rises with each column shuffled, or nothing if the time allows too few rows."""
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(inputs))[:_SHUFFLED_ROWS]
        if len(places) < 2 or seconds <= 0:
            return {}
        predict(inputs[rows[:1]])  # which loads the model
        begun = time.monotonic()
        predict(inputs[trial := rows[:_FEWEST_SHUFFLED_ROWS]])
        affordable = seconds / (len(places) + 1) * len(trial) / max(time.monotonic() - begun, 1e-6)
        if affordable < len(trial):
            return {}
        rows = rows[: int(min(affordable, len(rows)))]
        usual, found = max(self.selector.loss(predict(inputs[rows]), targets[rows]), 1e-12), {}
        for name, columns in places.items():
            shuffled = inputs[rows]
            shuffled[:, columns] = inputs[rng.permutation(rows)][:, columns]
            found[name] = round(self.selector.loss(predict(shuffled), targets[rows]) / usual - 1, 4)
        return dict(sorted(found.items(), key=lambda entry: -entry[1]))

    def _constant_answer(self, targets: Array, width: int) -> tuple[Array, str]:
        kind, metric = self.selector.target, self.selector.metric
        if kind == "quantity":
            middle, name = (np.median, "median") if metric == "mae" else (np.mean, "mean")
            return middle(targets.reshape(len(targets), -1), 0), f"Always answering the {name}"
        if kind == "labels":
            return np.zeros(width), "Always giving the same answer"
        logits = np.log(np.bincount(targets, minlength=max(width, 2)) + 0.5)
        answer = 1 if metric == "f1" and len(logits) == 2 else int(logits.argmax())
        if metric in ("accuracy", "balanced_accuracy", "f1"):
            logits, name = (
                np.eye(len(logits))[answer],
                f"Always answering '{self.target.names(len(logits))[answer][:60]}'",
            )
        else:
            name = "Guessing by the classes' frequencies"
        return (logits - float(logits[0]))[-width:], name

    def _interval(self, outputs: Array, targets: Array) -> list[float] | None:
        """Bootstrap the score on a sample of the items, and scale its deviation to them all."""
        rng, value = np.random.default_rng(0), self.score(outputs, targets)
        count = min(len(targets), _RESAMPLED_ITEMS, max(_RESAMPLED_VALUES // outputs.shape[1], 200))
        if self.selector.metric in ("rmse", "mse", "mae"):  # these are quick, and hang on a few large errors
            count = min(len(targets), _RESAMPLED_VALUES)
        samples = rng.integers(len(targets), size=(_RESAMPLES, count))
        scores = list(filter(is_finite, (self.score(outputs[rows], targets[rows]) for rows in samples)))
        if not (is_finite(value) and len(scores) > 1 and np.ptp(scores)):  # with no mistake, resampling shows nothing
            return None
        margin = _DEVIATIONS * float(np.std(scores, ddof=1)) * math.sqrt(count / len(targets))
        low = value - margin if self.selector.metric == "r2score" or value < 0 else max(value - margin, 0.0)
        return [low, min(value + margin, 1.0) if self.selector.metric in _AT_MOST_ONE else value + margin]

    def _curves(self, outputs: Array, targets: Array) -> dict[str, Points]:
        if self.selector.target == "quantity":
            step = math.ceil(len(targets) / _RESIDUALS)
            found, true = (each.reshape(len(each), -1)[::step, 0].astype(float) for each in (outputs, targets))
            return {"residuals": _points(found * self.target.std + self.target.mean, (true - found) * self.target.std)}
        if self.selector.target == "labels":
            return {"calibration": _calibration(np.exp(-np.logaddexp(0, -outputs)).ravel(), targets.ravel() > 0.5)}
        if outputs.shape[1] > 2:
            confidence = np.exp(outputs.max(1) - np.logaddexp.reduce(outputs, 1))
            return {"calibration": _calibration(confidence, outputs.argmax(1) == targets)}
        logits, is_second = np.diff(outputs)[:, 0] if outputs.shape[1] == 2 else outputs[:, 0], targets == 1
        curves = {"calibration": _calibration(np.exp(-np.logaddexp(0, -logits)), is_second)}
        if 0 < is_second.sum() < len(targets):
            cuts = np.append(np.quantile(logits, np.linspace(1, 0, _CURVE_POINTS)), -np.inf)
            rates = (
                1 - np.searchsorted(np.sort(logits[own]), cuts, "right") / own.sum() for own in (~is_second, is_second)
            )
            curves["roc"] = _points(*rates)
        return curves


def _calibration(probabilities: Array, came_true: Array) -> Points:
    bins = [rows for rows in np.array_split(np.argsort(probabilities), _BINS) if len(rows)]
    return _points([probabilities[rows].mean() for rows in bins], [came_true[rows].mean() for rows in bins])


def _points(across: Any, up: Any) -> Points:
    return [[float(f"{x:.7g}"), float(f"{y:.5g}")] for x, y in zip(across, up, strict=True)]
