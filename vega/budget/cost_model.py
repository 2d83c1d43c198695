"""A step's cost model: from a trial's workload and hyperparameters to each part of its time and its files.

Fitting a cost to a handful of measurements. Errors are relative, so everything is done on logarithms.
All that is known of what one step's trials cost.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.config.diagnostics import Diagnostics
from vega.errors import VegaError
from vega.execution.context import StepPlan
from vega.search.strategy import TrialRequest
from vega.trainer.cache import Cache
from vega.trainer.planning import plan_trial
from vega.trainer.timing import BYTES, SECONDS, Observation, Timing, Workload
from vega.trainer.trial_config import Candidate, resolve

Array = NDArray[np.float64]
Feature = Callable[[Mapping[str, Any]], float]

_NOISE = 0.08  # of one measurement
_RATE_DOUBT = 1.0  # how far a term's rate may be from the usual one
_RIDGE = 0.01
_MOST_FEATURES = 5
_MOST_CHOICES = 12
_WORTH_A_FEATURE = 0.7  # it must bring the squared error on unseen measurements down to this share
UNINFORMED_ERROR = 0.3
_LEAST = 1e-6
_BASE_KEY = " base"  # no hyperparameter's name
_SHAPING = ("network", "dataset", "trainer.", "model.")
_NOT_SHAPING = ("trainer.optimizer.params", "trainer.lr_scheduler.params", "trainer.loss.params", "trainer.all_configs")
_MOST_OBSERVATIONS = 80
_THREAD_SCALING = 0.6  # a guess, for a step that has no timing of its own yet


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


def _passes(batches: int, items: int, step_plan: Workload, effort: float) -> list[float]:
    """Per batch, layer, item, MAC and activation, at the rates of one CPU core."""
    terms = [batches * 1e-4, batches * step_plan.layers * 2e-5, items * 1e-6]
    return [effort * term for term in (*terms, items * step_plan.macs * 2e-11, items * step_plan.activations * 4e-10)]


_TERMS: dict[str, Callable[[Workload], list[float]]] = {
    "setup": lambda w: [5e-3, w.layers * 5e-4, w.parameters * 2e-8, w.footprint * 1e-9],
    "train": lambda w: [
        1e-3,
        w.train_batches * (w.ranks > 1) * (1e-3 + w.parameters * 4e-9),
        w.train_batches * w.parameters * 2e-9,
        *_passes(w.train_batches, w.train_items, w, 3),
    ],
    "valid": lambda w: [1e-3, *_passes(w.valid_batches, w.valid_items, w, 1)],
    "checkpoint": lambda w: [3e-3, w.layers * 1e-4, w.parameters * 2e-8],
    "ending": lambda w: [5e-3, w.parameters * 1e-8, *_passes(w.ending_items // 256, w.ending_items, w, 1)],
    "checkpoint_bytes": lambda w: [1e4, w.layers * 2e3, w.parameters * 16.0],
    "weights_bytes": lambda w: [1e3, w.layers * 7e2, w.parameters * 4.0],
}


class _Part:
    """Rates for the workload's terms, a trend in the hyperparameters for the rest, and then like trials' own errors."""

    def __init__(self, terms: Callable[[Mapping[str, Any], Workload], list[float]], seen: Sequence[Any]) -> None:
        self._terms = terms
        rows, measured = (
            np.array([terms(hps, step_plan) for hps, step_plan, _ in seen]),
            np.array([value for *_, value in seen]),
        )
        self._rates = fit_rates(rows, measured)
        errors = np.log(measured / (rows @ self._rates))
        samples = [{**hps, _BASE_KEY: float(row.sum())} for (hps, _, _), row in zip(seen, rows, strict=True)]
        self._trend = Trend(samples, errors)
        self.error = self._trend.error
        self._left: dict[Workload, list[float]] = {}
        for (_, step_plan, _), sample, error in zip(seen, samples, errors, strict=True):
            self._left.setdefault(step_plan, []).append(error - self._trend(sample))

    def __call__(self, hps: Mapping[str, Any], step_plan: Workload) -> float:
        terms, left = self._terms(hps, step_plan), self._left.get(step_plan, [])
        own = sum(left) / (len(left) + 0.5)
        return float(self._rates @ terms) * math.exp(self._trend({**hps, _BASE_KEY: sum(terms)}) + own)


class CostModel:
    """`base` is the model of an earlier step with the same trainer, which has usually seen many more networks.

    Then only the difference is fitted, and whatever the base learns later carries over. Until there are measurements,
    that difference is `slowdown`.
    """

    def __init__(self, base: "CostModel | None" = None) -> None:
        self._base = base
        self.slowdown = 1.0
        self._parts: dict[str, _Part] = {}
        self.pace = 1.0  # how much slower than the fit the machine has been of late

    @property
    def knows(self) -> bool:
        return bool(self._parts) or (self._base is not None and self._base.knows)

    @property
    def error(self) -> float:
        """The usual relative error for a trial that was not measured."""
        main = self._parts.get("train") or self._parts.get("setup")
        return main.error if main else UNINFORMED_ERROR

    def fit(self, observations: Sequence[Observation]) -> None:
        parts = {}
        for name in (*SECONDS, *BYTES):
            if seen := [(o.hps, o.workload, value) for o in observations if (value := getattr(o.timing, name)) > 0]:
                parts[name] = _Part(self._terms(name), seen)
        self._parts, self.pace = parts, 1.0

    def predict(self, hps: Mapping[str, Any], workload: Workload) -> Timing:
        return Timing(**{name: self._part(name, hps, workload) for name in (*SECONDS, *BYTES)})

    def _part(self, name: str, hps: Mapping[str, Any], step_plan: Workload) -> float:
        is_time = name in SECONDS
        if name in self._parts:
            value = self._parts[name](hps, step_plan)
        elif self._base and not self._parts.keys() >= {"ending"}:  # once a trial has ended, what is absent is free
            value = self._base._part(name, hps, step_plan) * (self.slowdown if is_time else 1.0)
        elif name == "ending" and "valid" in self._parts:
            value = self._parts["valid"](hps, step_plan) * step_plan.ending_items / max(step_plan.valid_items, 1)
        else:
            value = 0.0
        return value * self.pace if is_time else value

    def _terms(self, name: str) -> Callable[[Mapping[str, Any], Workload], list[float]]:
        base = self._base
        if base is not None and base._has(name):
            return lambda hps, step_plan: [max(base._part(name, hps, step_plan), _LEAST)]
        return lambda hps, step_plan: _TERMS[name](step_plan)

    def _has(self, name: str) -> bool:
        return name in self._parts or (self._base is not None and self._base._has(name))


@dataclass(kw_only=True)
class Probed:
    """What a tiny run of a step measured."""

    observations: list[Observation] = field(default_factory=list)
    orders: list[TrialRequest] = field(default_factory=list)  # some that a user's algorithm gave
    planned_trials: int | None = None
    startup: float = 0.0  # of a worker, with its data
    between_jobs: float = 0.0
    closing: float = 0.0
    memory: list[tuple[float, float]] = field(default_factory=list)  # a worker's largest footprint, and its bytes
    unknown: str | None = None  # why the step cannot be forecast

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Probed":
        observations: Any = [Observation.from_json(entry) for entry in stored["observations"]]
        requests: Any = [TrialRequest(**entry) for entry in stored["orders"]]
        return cls(**stored | {"observations": observations, "orders": requests})

    def worker_bytes(self, footprint: float) -> float:
        if not self.memory:
            return 0.0
        footprints, sizes = zip(*sorted(dict(sorted(self.memory)).items()), strict=True)
        return float(np.interp(footprint, footprints, np.maximum.accumulate(sizes)))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class StepCosts:
    def __init__(self, base: "StepCosts | None") -> None:
        self.probed = Probed()
        self.model: CostModel = CostModel(base.model if base else None)
        self._base = base
        self._threads: int | None = None
        self._real: dict[int, Observation] = {}
        self._workloads: dict[str, Workload | None] = {}
        self._predictions: dict[tuple[str, Workload], Timing] = {}

    def set_threads(self, threads: int) -> None:
        self._threads = threads
        if self._base and self._base._threads:
            self.model.slowdown = (self._base._threads / threads) ** _THREAD_SCALING

    def workload(self, step_plan: StepPlan, hps: Mapping[str, Any], desc: Mapping[str, Any] | None) -> Workload | None:
        """Return None for a trial that cannot run."""
        shaping = {k: v for k, v in hps.items() if k.startswith(_SHAPING) and not k.startswith(_NOT_SHAPING)}
        inherited = step_plan.context.inputs[0].desc if step_plan.context.inherited_hps else None
        if (key := json.dumps([shaping, desc, inherited], sort_keys=True)) not in self._workloads:
            try:
                plan = plan_trial(
                    resolve(step_plan.section, Candidate.of("forecast", hps, desc or {}), step_plan.role), Diagnostics()
                )
                self._workloads[key] = plan.workload(Cache(step_plan.context.info.data_facts)) if plan else None
            except VegaError:
                self._workloads[key] = None
        return self._workloads[key]

    def predict(
        self, step_plan: StepPlan, hps: Mapping[str, Any], desc: Mapping[str, Any] | None
    ) -> tuple[Workload, Timing]:
        if (workload := self.workload(step_plan, hps, desc)) is None:
            return Workload(epochs=0), Timing()
        if (key := (json.dumps(hps, sort_keys=True), workload)) not in self._predictions:
            self._predictions[key] = self.model.predict(hps, workload)
        return workload, self._predictions[key]

    def observe(self, trial: int, observation: Observation) -> None:
        """Take in a real trial's timing, which counts from the next `refit`."""
        self._real.pop(trial, None)
        self._real[trial] = observation
        if len(self._real) > _MOST_OBSERVATIONS:
            del self._real[next(iter(self._real))]

    def refit(self) -> None:
        self.model.fit([*self.probed.observations, *self._real.values()])
        self.forget_predictions()

    def forget_predictions(self) -> None:
        self._predictions.clear()
