"""Made-up results for simulated trials. A scheduler needs something to rank, and only real training could tell."""

import math
from collections.abc import Mapping
from random import Random
from typing import Any

from vega.costs.timing import Timing, Workload
from vega.report.records import Metrics
from vega.search.parameters import Choice, Interval, position
from vega.steps.context import Outlook

# All in units of the usual effect of a hyperparameter.
_MOST_SIZE_ADVANTAGE = 0.8  # of a trial that costs e times as much
_NETWORK_EFFECT = 0.6  # of a key of the network, beside what it costs
_LUCK, _SLOPE, _CURVE_NOISE = 0.25, 0.15, 0.25


class Scenario:
    """One way in which a search may go: how much a costlier trial is favoured, where the best values lie, and luck."""

    def __init__(self, number: int, outlook: Outlook) -> None:
        self._number, self._rng, self._objectives = number, Random(number), outlook.objectives
        self._parameters = outlook.search.space.parameters if outlook.search else {}
        # Spread evenly over successive numbers, and beginning in the middle.
        self._advantage = _MOST_SIZE_ADVANTAGE * ((0.5 + number * 0.618) % 1)
        self._curves: dict[tuple[int, str], tuple[float, float]] = {}
        self._usual: float | None = None

    def metrics(self, trial: int, hps: Mapping[str, Any], epoch: int, workload: Workload, timing: Timing) -> Metrics:
        size = math.log(timing.train or timing.setup or 1)
        self._usual = size if self._usual is None else self._usual
        known: dict[str, Any] = {"latency": timing.valid * 1e3 / max(workload.valid_batches, 1)}
        known["device_latency"] = known["latency"]
        if workload.parameters:
            known |= {"parameters": workload.parameters, "params": workload.parameters / 1e3}
            known |= {"macs": workload.macs, "flops": workload.macs / 1e9}
        for name, way in self._objectives.items():
            if not known.get(name):
                if (trial, name) not in self._curves:
                    effects = sum(self._effect(name, key, value) for key, value in hps.items())
                    self._curves[trial, name] = effects + self._rng.gauss(0, _LUCK), self._rng.gauss(1, _SLOPE)
                level, slope = self._curves[trial, name]
                merit = self._advantage * (size - self._usual) + level + slope * math.log1p(epoch)
                merit += self._rng.gauss(0, _CURVE_NOISE / math.sqrt(epoch + 1))
                known[name] = (1 + math.tanh(-merit / 8 if way == "min" else merit / 8)) / 2
        return known

    def _effect(self, objective: str, key: str, value: Any) -> float:
        """A hill somewhere along an ordered parameter, and else a draw for each value."""
        parameter, rng = self._parameters.get(key), Random(f"{self._number} {objective} {key}")
        weight = rng.uniform(0.5, 1.5) * (_NETWORK_EFFECT if key.startswith("network.") else 1.0)
        if isinstance(parameter, Interval) and parameter.low < parameter.high and parameter.contains(value):
            low, own, high = map(math.log if parameter.log else float, (parameter.low, value, parameter.high))
            place = (own - low) / (high - low)
        elif isinstance(parameter, Choice) and parameter.ordered and parameter.contains(value):
            place = (position(value, parameter.choices) + 0.5) / len(parameter.choices)
        else:
            return weight * Random(f"{rng.random()} {value}").gauss(0, 0.7) if parameter else 0.0
        return -4 * weight * (place - rng.uniform(0.15, 0.85)) ** 2
