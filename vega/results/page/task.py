"""A task's records, read at one instant."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vega.report.ranking import is_finite
from vega.report.records import Direction, Status, StepRecord, TrialRecord
from vega.report.store import RecordStore


@dataclass(frozen=True)
class Step:
    record: StepRecord
    trials: list[TrialRecord]

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def searches(self) -> bool:
        return self.record.searches

    @property
    def sweeps(self) -> bool:
        return self.record.sweeps

    @property
    def objective(self) -> tuple[str, Direction] | None:
        return next(iter(self.record.objectives.items()), None)

    @cached_property
    def ran(self) -> list[TrialRecord]:
        """Without the records of models that were only handed on."""
        return [trial for trial in self.trials if trial.started is not None]

    @cached_property
    def scored(self) -> list[TrialRecord]:
        """Those with a value of the first objective, best first. One that was cut short has its last epoch's."""
        if self.objective is None:
            return []
        name, way = self.objective
        usable = (t for t in self.ran if t.status is not Status.FAILED and is_finite(t.performance.get(name)))
        return sorted(usable, key=lambda trial: trial.performance[name], reverse=way == "max")


class Task:
    def __init__(self, store: RecordStore) -> None:
        self.facts: dict[str, Any] = store.task()
        self.last_run = store.last_run()
        self.steps = [Step(step, list(store.trials(step.name))) for step in store.steps()]
        runs = self.facts.get("runs") or [{"started": 0.0, "spent": 0.0}]
        self._starts, self._spent = [run["started"] for run in runs], [run["spent"] for run in runs]

    def running_time(self, moment: float) -> float:
        """Return the seconds up to a moment, without those between a stop and its resume."""
        run = max(bisect.bisect(self._starts, moment) - 1, 0)
        return float(self._spent[run] + moment - self._starts[run])
