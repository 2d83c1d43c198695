"""Made-up results for simulated trials. A scheduler needs something to rank, and only real training could tell."""

import math
from random import Random
from typing import Any

from vega.costs.timing import Timing, Workload
from vega.report.records import Metrics, Objectives

_MOST_SIZE_ADVANTAGE = 1.5  # in standard deviations of luck, for a trial that costs e times as much
_CURVE_NOISE = 0.4


class Scenario:
    """One way in which a search may go: how much a costlier trial is favoured, and each trial's luck."""

    def __init__(self, number: int, objectives: Objectives) -> None:
        self._rng, self._objectives = Random(number), objectives
        # Spread evenly over successive numbers, and beginning in the middle.
        self._advantage = _MOST_SIZE_ADVANTAGE * ((0.5 + number * 0.618) % 1)
        self._luck: dict[tuple[int, str], float] = {}
        self._usual: float | None = None

    def metrics(self, trial: int, epoch: int, workload: Workload, timing: Timing) -> Metrics:
        size = math.log(workload.macs or timing.train or timing.setup or 1)
        self._usual = size if self._usual is None else self._usual
        known: dict[str, Any] = {"latency": timing.valid * 1e3 / max(workload.valid_batches, 1)}
        if workload.parameters:
            known |= {"parameters": workload.parameters, "params": workload.parameters / 1e3}
            known |= {"macs": workload.macs, "flops": workload.macs / 1e9}
        for name, way in self._objectives.items():
            if not known.get(name):
                luck = self._luck.setdefault((trial, name), self._rng.gauss(0, 1))
                merit = self._advantage * (size - self._usual) + luck + math.log1p(epoch)
                merit += self._rng.gauss(0, _CURVE_NOISE / math.sqrt(epoch + 1))
                known[name] = 1 / (1 + math.exp(merit / 4 if way == "min" else -merit / 4))
        return known
