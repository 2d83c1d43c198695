"""What `vega estimate` gives.

From many simulated runs of a probed pipeline to figures with a range.
"""

import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import psutil

from vega.budget.chain import Slice, inputs_of
from vega.budget.forecaster import Forecaster, Unknown
from vega.budget.simulation import Outcome, likely_models, log_bytes
from vega.report.models import Model

_SCENARIOS = 41
_SIMULATING_SECONDS = 3.0
_MACHINE_NOISE = 0.15  # between runs of one job on a shared machine
_KEEPER_BYTES = 16 * 2**20
_QUANTILES = (0.1, 0.5, 0.9)


@dataclass(frozen=True, kw_only=True)
class StepEstimate:
    """If `unknown` gives a reason, the figures are None."""

    name: str
    seconds: float | None = None
    low: float | None = None
    high: float | None = None
    epoch_seconds: float | None = None
    trials: int | None = None
    epochs: int | None = None  # of its longest trial
    workers: int | None = None
    peak_memory_bytes: int | None = None  # of the driver and one machine's workers
    peak_device_bytes: int | None = None  # of one worker's GPU
    disk_bytes: int | None = None  # the most that the task folder holds while the step runs
    budget_seconds: float | None = None
    measured: dict[str, float] = field(default_factory=dict)  # mean seconds in the tiny run, by part
    unknown: str | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """If a step is unknown, `seconds` and `low` cover the others, and `high` is None."""

    seconds: float
    low: float
    high: float | None
    steps: list[StepEstimate]
    peak_memory_bytes: int
    disk_bytes: int
    budget_seconds: float | None
    assumptions: list[str]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Span:
    low: float
    middle: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float], error: float, middle: float | None = None) -> "Span":
        """Widen the scenarios' spread by the machine's noise and the cost model's error."""
        low, median, high = (max(float(q), 1e-9) for q in np.quantile(samples, _QUANTILES))
        middle, noise = middle or median, math.hypot(_MACHINE_NOISE, error)
        below, above = max(0.0, math.log(middle / low)), max(0.0, math.log(high / middle))
        return cls(middle / math.exp(math.hypot(below, noise)), middle, middle * math.exp(math.hypot(above, noise)))


def play(steps: Sequence[Forecaster], slices: Mapping[str, Slice]) -> dict[str, list[Outcome] | Unknown]:
    """Return each step's outcome in each scenario. When a step's time is up, its runs are used again with new luck."""
    handed: list[dict[str, Sequence[Model]]] = [{} for _ in range(_SCENARIOS)]
    played: dict[str, list[Outcome] | Unknown] = {}
    for step in steps:
        try:
            played[step.name] = _play_step(
                step, handed, slices.get(step.name), _SIMULATING_SECONDS * _weight(step) / sum(map(_weight, steps))
            )
        except Unknown as unknown:
            played[step.name] = unknown
        for number, models in enumerate(handed):
            outcomes = played[step.name]
            models[step.name] = inputs_of(step, models) if isinstance(outcomes, Unknown) else outcomes[number].models
    return played


def _weight(step: Forecaster) -> int:
    return 4 if step.searches else 1


def _play_step(
    step: Forecaster, handed: Sequence[Mapping[str, Sequence[Model]]], part: Slice | None, seconds: float
) -> list[Outcome]:
    until, outcomes, by_inputs = time.monotonic() + seconds, list[Outcome](), dict[str, Outcome]()
    limits = (part.seconds, part.allotment) if part else ()
    sketch, simulated = step.sketch(inputs_of(step, handed[0])), 0

    def patience(clock: float) -> float:
        return min(max(2 * seconds, clock / 100), 60.0)

    for number, models in enumerate(handed):
        inputs = inputs_of(step, models)
        key = json.dumps([(model.hps, model.desc) for model in inputs])
        if not step.searches and key in by_inputs:
            outcome = replace(by_inputs[key], models=list(inputs) or by_inputs[key].models)
        elif not outcomes or time.monotonic() < until or (not step.searches and simulated < 5):
            outcome = by_inputs[key] = step.simulate(inputs, number, patience, *limits)
            simulated = number + 1
        else:
            outcome = outcomes[number % simulated]
            if step.searches and sketch:
                outcome = replace(outcome, models=likely_models(sketch.step_plan, step.costs, outcome.records, number))
        outcomes.append(outcome)
    return outcomes


def model_error(step: Forecaster, outcomes: Sequence[Outcome]) -> float:
    """Errors for single trials partly cancel in their sum."""
    observed = len(step.costs.probed.observations)
    return step.costs.model.error * math.sqrt(1 / observed + 1 / max(outcomes[0].trials, 1)) if observed else 0.0


class Summary:
    """Takes the steps in order, since each finds on the disk what the earlier ones left."""

    def __init__(self, workers_here: Callable[[Forecaster, int], int]) -> None:
        self._workers_here = workers_here
        self._driver_bytes = psutil.Process().memory_info().rss
        self._kept = self._jobs = self._epochs = self._seconds = 0.0
        self.worst_memory = self.worst_disk = 0.0

    @property
    def left_on_disk(self) -> float:
        """What the steps so far leave behind, while the records are still open."""
        return self._kept + log_bytes(self._jobs, self._epochs, self._seconds)

    def of(self, step: Forecaster, outcomes: Sequence[Outcome], part: Slice | None) -> StepEstimate:
        def median(name: str) -> float:
            return float(statistics.median(getattr(outcome, name) for outcome in outcomes))

        probed = step.costs.probed
        span = Span.of([outcome.seconds for outcome in outcomes], model_error(step, outcomes))
        self._jobs, self._epochs = self._jobs + median("jobs"), self._epochs + median("epochs")
        self._seconds += span.middle
        held = self.left_on_disk
        self._kept += median("kept_disk")
        memories = [
            self._driver_bytes
            + self._workers_here(step, o.workers) * (probed.worker_bytes(o.footprint) + _KEEPER_BYTES)
            for o in outcomes
        ]
        self.worst_memory = max(self.worst_memory, *memories)
        self.worst_disk = max(self.worst_disk, *(held + outcome.peak_disk for outcome in outcomes))
        timings = [observation.timing for observation in probed.observations]
        parts = {
            name: [getattr(t, name) for t in timings] for name in ("setup", "train", "valid", "checkpoint", "ending")
        }
        measured = {name: statistics.mean([v for v in values if v] or [0.0]) for name, values in parts.items()}
        data = max((timing.data for timing in timings), default=0.0)
        return StepEstimate(
            name=step.name,
            seconds=span.middle,
            low=span.low,
            high=max(span.middle, min(span.high, part.seconds)) if part else span.high,
            epoch_seconds=median("epoch_seconds") or (measured["setup"] if timings else None),
            trials=round(median("trials")),
            epochs=round(median("longest")),
            workers=round(median("workers")),
            peak_memory_bytes=round(statistics.median(memories)),
            peak_device_bytes=round(max((timing.device_bytes for timing in timings), default=0)) or None,
            disk_bytes=round(held + median("peak_disk")),
            budget_seconds=part.seconds if part else None,
            measured={"startup": max(0.0, probed.startup - data), "data": data, **measured} if timings else {},
        )
