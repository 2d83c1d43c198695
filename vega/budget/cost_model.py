"""A step's cost model, which predicts a trial's times and file sizes from its workload and hyperparameters.

It is fitted to a handful of measurements. Errors are relative, so the fitting is done on logarithms.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vega.config.diagnostics import Diagnostics
from vega.errors import VegaError
from vega.execution.context import StepPlan
from vega.search.space import Sample
from vega.search.strategy import TrialRequest
from vega.trainer.cache import Cache
from vega.trainer.planning import plan_trial
from vega.trainer.timing import Timing, Workload
from vega.trainer.trial_config import Candidate, resolve

Array = NDArray[np.float64]
Values = Mapping[str, object]  # a trial's hyperparameters
Feature = Callable[[Values], float]
_Terms = Callable[[Values, Workload], list[float]]

TIME_PARTS = ("setup", "train", "valid", "checkpoint", "ending")  # these and the next are fields of Timing
_PARTS = (*TIME_PARTS, "checkpoint_bytes", "weights_bytes", "results_bytes")
_NOISE = 0.08  # of one measurement
_RATE_DOUBT = 1.0  # how far a term's rate may be from the usual one
_RIDGE = 0.01
_MOST_FEATURES = 5
_MOST_CHOICES = 12
_WORTH_A_FEATURE = 0.7  # it must bring the squared error on unseen measurements down to this share
_UNINFORMED_ERROR = 0.3
_LEAST = 1e-6
_BASE_KEY = " base"  # no hyperparameter's name
_SHAPING = ("network", "dataset", "trainer.", "model.")
_NOT_SHAPING = ("trainer.optimizer.params", "trainer.lr_scheduler.params", "trainer.loss.params", "trainer.all_configs")
_MOST_OBSERVATIONS = 80
_THREAD_SCALING = 0.6  # a guess, for a step that has no timing of its own yet


@dataclass(frozen=True)
class Observation:
    """One data point of the cost model: a trial's hyperparameters, its workload and its measured timing."""

    hps: Sample
    workload: Workload
    timing: Timing


@dataclass(kw_only=True)
class ProbeResult:
    """The measurements of a step's short timing run (the probe run). They are stored, so a resume reuses them."""

    observations: list[Observation] = field(default_factory=list)
    requests: list[TrialRequest] = field(default_factory=list)  # some that a user's algorithm made
    planned_trials: int | None = None
    startup: float = 0.0  # the seconds until a worker is ready, with its data
    between_jobs: float = 0.0
    closing: float = 0.0  # from the last trial's end to the step's
    memory: list[tuple[float, float]] = field(default_factory=list)  # a worker's largest footprint, and its bytes
    unknown: str | None = None  # why the step cannot be forecast

    @property
    def overhead(self) -> float:
        """The seconds that the step takes before its first trial and after its last."""
        return self.startup + self.closing

    def worker_bytes(self, footprint: float) -> float:
        """Return a worker's memory in bytes, interpolated from the `Workload.footprint` of its largest trial."""
        if not self.memory:
            return 0.0
        footprints, sizes = zip(*dict(sorted(self.memory)).items(), strict=True)
        return float(np.interp(footprint, footprints, np.maximum.accumulate(sizes)))

    def to_json(self) -> dict[str, object]:
        """Return the measurements as JSON data, for storing in the step's record."""
        stored = asdict(self)
        stored["orders"] = stored.pop("requests")
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild the measurements from the output of `to_json`."""
        fields = dict(stored)
        fields["requests"] = [TrialRequest(**entry) for entry in fields.pop("orders")]
        fields["observations"] = [
            Observation(entry["hps"], Workload(**entry["workload"]), Timing(**entry["timing"]))
            for entry in stored["observations"]
        ]
        return cls(**fields)


class StepCosts:
    """Predicts the cost of a step's trials, from a model fitted to the timings of its probe run and real trials."""

    def __init__(self, base: "StepCosts | None") -> None:
        self.probe = ProbeResult()
        self.model: CostModel = CostModel(base.model if base else None)
        self._base = base
        self._threads: int | None = None
        self._real: dict[int, Observation] = {}
        self._workloads: dict[str, Workload | None] = {}
        self._predictions: dict[tuple[str, Workload], Timing] = {}

    def set_threads(self, threads: int) -> None:
        """Set each worker's thread count, which scales an earlier step's timings until this step has its own."""
        self._threads = threads
        if self._base and self._base._threads:
            self.model.slowdown = (self._base._threads / threads) ** _THREAD_SCALING

    def workload(self, plan: StepPlan, hps: Values, desc: Values | None) -> Workload | None:
        """Count a trial's batches, MACs and so on without running it. Return None if it cannot run."""
        shaping = {k: v for k, v in hps.items() if k.startswith(_SHAPING) and not k.startswith(_NOT_SHAPING)}
        inherited = plan.context.inputs[0].desc if plan.context.inherited_hps else None
        if (key := json.dumps([shaping, desc, inherited], sort_keys=True)) not in self._workloads:
            try:
                config = resolve(plan.section, Candidate.of("forecast", hps, desc or {}), plan.role)
                trial = plan_trial(config, Diagnostics())
                self._workloads[key] = trial.workload(Cache(plan.context.info.data.facts)) if trial else None
            except VegaError:
                self._workloads[key] = None
        return self._workloads[key]

    def predict(self, plan: StepPlan, hps: Values, desc: Values | None) -> tuple[Workload, Timing]:
        """Return a trial's workload, and the forecast time of its setup, epochs and other phases."""
        if (workload := self.workload(plan, hps, desc)) is None:
            return Workload(epochs=0), Timing()
        if (key := (json.dumps(hps, sort_keys=True), workload)) not in self._predictions:
            self._predictions[key] = self.model.predict(hps, workload)
        return workload, self._predictions[key]

    def observe(self, trial: int, observation: Observation) -> None:
        """Store a real trial's timing, for the next `refit` to use."""
        self._real.pop(trial, None)
        self._real[trial] = observation
        if len(self._real) > _MOST_OBSERVATIONS:
            del self._real[next(iter(self._real))]

    def refit(self) -> None:
        """Fit the model to the probe run and the latest real trials."""
        self.model.fit([*self.probe.observations, *self._real.values()])
        self.forget_predictions()

    def forget_predictions(self) -> None:
        """Empty the cache of predictions, after a change to the model or its base."""
        self._predictions.clear()


class CostModel:
    """Predicts a trial's seconds (setup, training, validation and so on) and file sizes from measured trials.

    `base` is the model of an earlier step with the same trainer, which has usually seen many more networks. Then only
    the difference is fitted, and later refits of the base carry over. Until there are measurements, that
    difference is `slowdown`.
    """

    def __init__(self, base: "CostModel | None" = None) -> None:
        self._base = base
        self.slowdown = 1.0
        self._parts: dict[str, _PartModel] = {}
        self.pace = 1.0  # how much slower than the fit the machine has been of late

    @property
    def is_fitted(self) -> bool:
        """Whether anything has been measured, here or by the base."""
        return bool(self._parts) or (self._base is not None and self._base.is_fitted)

    @property
    def error(self) -> float:
        """The usual relative error for a trial that was not measured."""
        main = self._parts.get("train") or self._parts.get("setup")
        return main.error if main else _UNINFORMED_ERROR

    def fit(self, observations: Sequence[Observation]) -> None:
        """Replace the fit with one to these measurements."""
        parts = {}
        for name in _PARTS:
            if measured := [seen for seen in observations if getattr(seen.timing, name) > 0]:
                parts[name] = _PartModel(self._terms(name), measured, name)
        self._parts, self.pace = parts, 1.0

    def predict(self, hps: Values, workload: Workload) -> Timing:
        """Forecast the seconds of each phase of a trial, and the sizes of its files."""
        return Timing(**{name: self._part(name, hps, workload) for name in _PARTS})

    def _part(self, name: str, hps: Values, workload: Workload) -> float:
        is_time = name in TIME_PARTS
        if name in self._parts:
            value = self._parts[name](hps, workload)
        elif self._base and "ending" not in self._parts:  # once a trial has ended, what is absent is free
            value = self._base._part(name, hps, workload) * (self.slowdown if is_time else 1.0)
        elif name == "ending" and "valid" in self._parts:
            value = self._parts["valid"](hps, workload) * workload.ending_items / max(workload.valid_items, 1)
        else:
            value = 0.0
        return value * self.pace if is_time else value

    def _terms(self, name: str) -> _Terms:
        base = self._base
        if base is not None and base._has(name):
            return lambda hps, workload: [max(base._part(name, hps, workload), _LEAST)]
        return lambda hps, workload: _TERMS[name](workload)

    def _has(self, name: str) -> bool:
        return name in self._parts or (self._base is not None and self._base._has(name))


def _passes(batches: int, items: int, workload: Workload, effort: float) -> list[float]:
    """Return the seconds of a pass for its batches, layers, items, MACs and activations, on one usual CPU core."""
    terms = [batches * 1e-4, batches * workload.layers * 2e-5, items * 1e-6]
    return [effort * term for term in (*terms, items * workload.macs * 2e-11, items * workload.activations * 4e-10)]


# For each part, what it is likely to grow with. The fit finds each term's factor.
_TERMS: dict[str, Callable[[Workload], list[float]]] = {
    "setup": lambda w: [5e-3, w.layers * 5e-4, w.parameters * 2e-8, w.footprint * 1e-9],
    "train": lambda w: [
        1e-3,
        w.train_batches * (w.ranks > 1) * (1e-3 + w.parameters * 4e-9),
        w.train_batches * w.parameters * 2e-9,
        *_passes(w.train_batches, w.train_items, w, 3 - 2 * w.frozen_part),
    ],
    "valid": lambda w: [1e-3, *_passes(w.valid_batches, w.valid_items, w, 1)],
    "checkpoint": lambda w: [3e-3, w.layers * 1e-4, w.parameters * 2e-8],
    "ending": lambda w: [5e-3, w.parameters * 1e-8, *_passes(w.ending_items // 256, w.ending_items, w, 1)],
    "checkpoint_bytes": lambda w: [1e4, w.layers * 2e3, w.parameters * 16.0],
    "weights_bytes": lambda w: [1e3, w.layers * 7e2, w.parameters * 4.0],
    "results_bytes": lambda _: [1e5],
}


class _PartModel:
    """The model of one part of a trial, such as validation.

    It has rates for the workload's terms, a trend in the hyperparameters for the rest, and then a correction for each
    workload that has itself been measured.
    """

    def __init__(self, terms: _Terms, observations: Sequence[Observation], part: str) -> None:
        self._terms = terms
        rows = np.array([terms(seen.hps, seen.workload) for seen in observations])
        measured = np.array([getattr(seen.timing, part) for seen in observations])
        self._rates = _fit_rates(rows, measured)
        errors = np.log(measured / (rows @ self._rates))
        samples = [{**seen.hps, _BASE_KEY: float(row.sum())} for seen, row in zip(observations, rows, strict=True)]
        self._trend = _Trend(samples, errors)
        self.error = self._trend.error
        self._residuals: dict[Workload, list[float]] = {}
        for seen, sample, error in zip(observations, samples, errors, strict=True):
            self._residuals.setdefault(seen.workload, []).append(error - self._trend(sample))

    def __call__(self, hps: Values, workload: Workload) -> float:
        terms, residuals = self._terms(hps, workload), self._residuals.get(workload, [])
        own = sum(residuals) / (len(residuals) + 0.5)
        return float(self._rates @ terms) * math.exp(self._trend({**hps, _BASE_KEY: sum(terms)}) + own)


def _fit_rates(terms: Array, measured: Array) -> Array:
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


class _Trend:
    """A linear regression on a few hyperparameters, chosen by forward selection on the leave-one-out error."""

    def __init__(self, samples: Sequence[Values], values: Array) -> None:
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

    def __call__(self, sample: Values) -> float:
        return float(self._weights @ [1.0, *(feature(sample) for feature in self._features)])


def _least_squares(columns: list[Array], values: Array) -> tuple[Array, float]:
    """Return the weights of a ridge regression, and its leave-one-out mean squared error."""
    if len(values) == 1:
        return values, _UNINFORMED_ERROR**2
    design = np.column_stack([np.ones(len(values)), *columns])
    solver = np.linalg.solve(design.T @ design + _RIDGE * np.diag(design.var(0)), design.T)
    weights, leverage = solver @ values, np.einsum("ij,ji->i", design, solver)
    return weights, float(np.mean(((values - design @ weights) / np.maximum(1 - leverage, 1e-6)) ** 2))


def _features(samples: Sequence[Values]) -> list[Feature]:
    found: list[Feature] = []
    for key in dict.fromkeys(key for sample in samples for key in sample):
        values = [sample.get(key) for sample in samples]
        if all(_size(value) is not None for value in values):
            sizes = [_size(value) or 0.0 for value in values]
            low, high = min(sizes), max(sizes)
            found += [partial(_numeric, key, low, high, log) for log in (True, False) if not log or low > 0]
        if len(choices := dict.fromkeys(map(json.dumps, values))) <= min(_MOST_CHOICES, len(samples) - 1):
            found += [partial(_is_choice, key, choice) for choice in choices]
    return found


def _size(value: object) -> float | None:
    """Return a value as a number, if it is one. A list of numbers, such as widths or bits, counts by its sum."""
    items = value if isinstance(value, list) else [value]
    numbers = [item for item in items if isinstance(item, int | float) and math.isfinite(item)]
    return float(sum(numbers)) if len(numbers) == len(items) else None


def _numeric(key: str, low: float, high: float, log: bool, sample: Values) -> float:
    if (size := _size(sample.get(key))) is None:
        size = (low + high) / 2
    # A power law may be carried some way past what was seen; an exponential may not.
    return math.log(min(max(size, low / 10), high * 10)) if log else min(max(size, low), high) / (high - low or 1)


def _is_choice(key: str, choice: str, sample: Values) -> float:
    return float(json.dumps(sample.get(key)) == choice)
