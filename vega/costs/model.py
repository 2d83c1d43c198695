"""A step's cost model: from a trial's workload and hyperparameters to each part of its time and its files."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vega.costs.regression import UNINFORMED_ERROR, Trend, fit_rates
from vega.costs.timing import BYTES, SECONDS, Observation, Timing, Workload

_LEAST = 1e-6
_BASE_KEY = " base"  # no hyperparameter's name


def _passes(batches: int, items: int, work: Workload, effort: float) -> list[float]:
    """Per batch, layer, item, MAC and activation, at the rates of one CPU core."""
    terms = [batches * 1e-4, batches * work.layers * 2e-5, items * 1e-6]
    return [effort * term for term in (*terms, items * work.macs * 2e-11, items * work.activations * 4e-10)]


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
        rows, measured = np.array([terms(hps, work) for hps, work, _ in seen]), np.array([value for *_, value in seen])
        self._rates = fit_rates(rows, measured)
        errors = np.log(measured / (rows @ self._rates))
        samples = [{**hps, _BASE_KEY: float(row.sum())} for (hps, _, _), row in zip(seen, rows, strict=True)]
        self._trend = Trend(samples, errors)
        self.error = self._trend.error
        self._left: dict[Workload, list[float]] = {}
        for (_, work, _), sample, error in zip(seen, samples, errors, strict=True):
            self._left.setdefault(work, []).append(error - self._trend(sample))

    def __call__(self, hps: Mapping[str, Any], work: Workload) -> float:
        terms, left = self._terms(hps, work), self._left.get(work, [])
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

    def _part(self, name: str, hps: Mapping[str, Any], work: Workload) -> float:
        is_time = name in SECONDS
        if name in self._parts:
            value = self._parts[name](hps, work)
        elif self._base and not self._parts.keys() >= {"ending"}:  # once a trial has ended, what is absent is free
            value = self._base._part(name, hps, work) * (self.slowdown if is_time else 1.0)
        elif name == "ending" and "valid" in self._parts:
            value = self._parts["valid"](hps, work) * work.ending_items / max(work.valid_items, 1)
        else:
            value = 0.0
        return value * self.pace if is_time else value

    def _terms(self, name: str) -> Callable[[Mapping[str, Any], Workload], list[float]]:
        base = self._base
        if base is not None and base._has(name):
            return lambda hps, work: [max(base._part(name, hps, work), _LEAST)]
        return lambda hps, work: _TERMS[name](work)

    def _has(self, name: str) -> bool:
        return name in self._parts or (self._base is not None and self._base._has(name))
