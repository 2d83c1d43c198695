"""The figures of `vega estimate`, with their ranges, from many simulated runs of a pipeline that has been probed."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import psutil

from vega.budget.cost_model import TIME_PARTS
from vega.budget.forecaster import Forecaster
from vega.budget.sharing import Share
from vega.budget.simulation import CannotForecast, SimulatedRun, likely_models
from vega.execution.forking import ForkServer
from vega.execution.resources import usable_cores
from vega.report.models import Model

_SCENARIOS = 41
_SIMULATING_SECONDS = 3.0
_MACHINE_NOISE = 0.15  # between runs of one job on a shared machine
_SUPERVISOR_BYTES = 16 * 2**20
_PAGE_BYTES = 4096
_MOST_LOG_PAGES = 1000  # SQLite starts its write-ahead log over at this size
_JOB_PAGES, _EPOCH_PAGES, _SECOND_PAGES = 8, 2.2, 2  # that each adds to the log
_QUANTILES = (0.1, 0.5, 0.9)


@dataclass(frozen=True, kw_only=True)
class StepEstimate:
    """The forecast of one step. If `unknown` gives a reason why there is none, the figures are None."""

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
    measured: dict[str, float] = field(default_factory=dict)  # mean seconds in the probe run, by part
    unknown: str | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The forecast of a pipeline. If a step is unknown, `seconds` and `low` cover the others, and `high` is None."""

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
        """Return what `vega estimate --json` prints."""
        return asdict(self)


@dataclass(frozen=True)
class TimeRange:
    """A forecast in seconds, with its 10th and 90th percentiles."""

    low: float
    middle: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float], error: float, middle: float | None = None) -> Self:
        """Return the range of simulated durations, widened by timing noise and the cost model's relative `error`."""
        low, median, high = (max(float(q), 1e-9) for q in np.quantile(samples, _QUANTILES))
        middle, noise = middle or median, math.hypot(_MACHINE_NOISE, error)
        below, above = max(0.0, math.log(middle / low)), max(0.0, math.log(high / middle))
        return cls(middle / math.exp(math.hypot(below, noise)), middle, middle * math.exp(math.hypot(above, noise)))


def simulate_scenarios(
    steps: Sequence[Forecaster], shares: Mapping[str, Share]
) -> dict[str, list[SimulatedRun] | CannotForecast]:
    """Simulate each step under many sets of made-up results. Return its runs, or why it cannot be forecast."""
    outputs: list[dict[str, Sequence[Model]]] = [{} for _ in range(_SCENARIOS)]
    weights = [4 if step.searches else 1 for step in steps]
    found: dict[str, list[SimulatedRun] | CannotForecast] = {}
    for step, weight in zip(steps, weights, strict=True):
        models = [step.inputs(earlier) for earlier in outputs]
        try:
            seconds = _SIMULATING_SECONDS * weight / sum(weights)
            found[step.name] = runs = _simulate_step(step, models, shares.get(step.name), seconds)
            models = [run.models for run in runs]
        except CannotForecast as reason:
            found[step.name] = reason
        for earlier, own in zip(outputs, models, strict=True):
            earlier[step.name] = own
    return found


def _simulate_step(
    step: Forecaster, all_inputs: Sequence[Sequence[Model]], share: Share | None, seconds: float
) -> list[SimulatedRun]:
    """Simulate a step for each scenario's inputs. After `seconds` of real time, earlier simulations are reused."""
    until = step.context.clock() + seconds
    limits = (share.seconds, share.counts) if share else ()
    outline, simulated = step.outline(all_inputs[0]), 0
    runs: list[SimulatedRun] = []
    by_inputs: dict[str, SimulatedRun] = {}

    def real_time_limit(simulated_seconds: float) -> float:
        return min(max(2 * seconds, simulated_seconds / 100), 60.0)

    for scenario, inputs in enumerate(all_inputs):
        key = json.dumps([(model.hps, model.desc) for model in inputs])
        if not step.searches and key in by_inputs:
            run = replace(by_inputs[key], models=list(inputs) or by_inputs[key].models)
        elif not runs or step.context.clock() < until or (not step.searches and simulated < 5):
            run = by_inputs[key] = step.simulate(inputs, scenario, real_time_limit, *limits)
            simulated = scenario + 1
        else:
            run = runs[scenario % simulated]
            if step.searches and outline:
                run = replace(run, models=likely_models(outline.plan, step.costs, run.records, scenario))
        runs.append(run)
    return runs


def model_error(step: Forecaster, runs: Sequence[SimulatedRun]) -> float:
    """Return the cost model's relative error for a whole step, in which the errors of single trials partly cancel."""
    observed = len(step.costs.probe.observations)
    return step.costs.model.error * math.sqrt(1 / observed + 1 / max(runs[0].trials, 1)) if observed else 0.0


class StepEstimator:
    """Turns each step's simulated runs into a `StepEstimate`. Add the steps in order, since disk use accumulates."""

    def __init__(self, most_workers: int, server: ForkServer | None) -> None:
        self._most_workers = most_workers  # that this machine holds
        self._driver_bytes = psutil.Process().memory_info().rss + (server.memory_bytes() if server else 0)
        self.left_on_disk = 0.0  # the bytes that the steps so far leave behind
        self._log_pages = 30.0  # of SQLite's write-ahead log, which is there only while the steps run
        self._weights: Sequence[float] = ()  # the bytes of each model that the latest step hands on
        self.worst_memory = self.worst_disk = 0.0

    def add(self, step: Forecaster, runs: Sequence[SimulatedRun], share: Share | None) -> StepEstimate:
        """Return the estimate of the next step, and add its memory and disk use to the pipeline's totals."""

        def median(name: str) -> float:
            return float(statistics.median(getattr(run, name) for run in runs))

        probe = step.costs.probe
        seconds = TimeRange.of([run.seconds for run in runs], model_error(step, runs))
        self._log_pages += _JOB_PAGES * median("jobs") + _EPOCH_PAGES * median("epochs")
        self._log_pages += _SECOND_PAGES * seconds.middle
        if runs[0].trials:
            self._weights = sorted((run.weights_bytes for run in runs), key=sum)[len(runs) // 2]
        else:
            self.left_on_disk += step.stored_bytes(runs[0].models, self._weights)
        held = self.left_on_disk + min(self._log_pages, _MOST_LOG_PAGES) * _PAGE_BYTES
        self.left_on_disk += median("kept_disk")
        memories = [self._driver_bytes + self._worker_bytes(step, run) for run in runs]
        self.worst_memory = max(self.worst_memory, *memories)
        self.worst_disk = max(self.worst_disk, *(held + run.peak_disk for run in runs))
        timings = [observation.timing for observation in probe.observations]
        data = max((timing.data for timing in timings), default=0.0)
        measured = {"startup": max(0.0, probe.startup - data), "data": data}
        for part in TIME_PARTS:
            measured[part] = statistics.mean([getattr(t, part) for t in timings if getattr(t, part)] or [0.0])
        return StepEstimate(
            name=step.name,
            seconds=seconds.middle,
            low=seconds.low,
            high=max(seconds.middle, min(seconds.high, share.seconds)) if share else seconds.high,
            epoch_seconds=median("epoch_seconds") or (measured["setup"] if timings else None),
            trials=round(median("trials")),
            epochs=round(median("longest")),
            workers=round(median("workers")),
            peak_memory_bytes=round(statistics.median(memories)),
            peak_device_bytes=round(max((timing.device_bytes for timing in timings), default=0)) or None,
            disk_bytes=round(held + median("peak_disk")),
            budget_seconds=share.seconds if share else None,
            measured=measured if timings else {},
        )

    def _worker_bytes(self, step: Forecaster, run: SimulatedRun) -> float:
        """Return the memory of the workers on one machine. A cluster's nodes are taken to be like this one."""
        workers = min(run.workers, self._most_workers) if step.assumed_workers else run.workers
        each = step.placement.processes_here if step.placement else 1
        processes = workers * each if each else min(workers, usable_cores())
        return processes * (step.costs.probe.worker_bytes(run.footprint) + _SUPERVISOR_BYTES)
