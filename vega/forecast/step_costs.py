"""All that is known of what one step's trials cost."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from vega.config.findings import Findings
from vega.costs.model import CostModel
from vega.costs.timing import Observation, Timing, Workload
from vega.errors import VegaError
from vega.search.strategy import Order
from vega.steps.work import Work
from vega.trainer.plan import DATA_FACTS
from vega.trainer.planning import plan_trial
from vega.trainer.recipe import Candidate, resolve

_SHAPING = ("network", "dataset", "trainer.", "model.")
_NOT_SHAPING = ("trainer.optimizer.params", "trainer.lr_scheduler.params", "trainer.loss.params", "trainer.all_configs")
_MOST_OBSERVATIONS = 80
_THREAD_SCALING = 0.6  # a guess, for a step that has no timing of its own yet


@dataclass(kw_only=True)
class Probed:
    """What a tiny run of a step measured."""

    observations: list[Observation] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)  # some that a user's algorithm gave
    planned_trials: int | None = None
    startup: float = 0.0  # of a worker, with its data
    between_jobs: float = 0.0
    closing: float = 0.0
    memory: list[tuple[float, float]] = field(default_factory=list)  # a worker's largest footprint, and its bytes
    unknown: str | None = None  # why the step cannot be forecast

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Probed":
        observations: Any = [Observation.from_json(entry) for entry in stored["observations"]]
        orders: Any = [Order(**entry) for entry in stored["orders"]]
        return cls(**stored | {"observations": observations, "orders": orders})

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

    def workload(self, work: Work, hps: Mapping[str, Any], desc: Mapping[str, Any] | None) -> Workload | None:
        """Return None for a trial that cannot run."""
        shaping = {k: v for k, v in hps.items() if k.startswith(_SHAPING) and not k.startswith(_NOT_SHAPING)}
        inherited = work.context.inputs[0].desc if work.context.inherited_hps else None
        if (key := json.dumps([shaping, desc, inherited], sort_keys=True)) not in self._workloads:
            try:
                plan = plan_trial(
                    resolve(work.section, Candidate.of("forecast", hps, desc or {}), work.role), Findings()
                )
                self._workloads[key] = plan.workload({DATA_FACTS: work.context.outlook.data_facts}) if plan else None
            except VegaError:
                self._workloads[key] = None
        return self._workloads[key]

    def predict(self, work: Work, hps: Mapping[str, Any], desc: Mapping[str, Any] | None) -> tuple[Workload, Timing]:
        if (workload := self.workload(work, hps, desc)) is None:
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
