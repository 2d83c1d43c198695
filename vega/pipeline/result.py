"""What a run returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.report.gain import Comparison, comparison_of
from vega.report.models import Model
from vega.report.records import Objectives, TrialRecord
from vega.report.server import ReportServer

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class StepResult:
    name: str
    objectives: Objectives
    models: list[Model]  # what it handed on, best first
    trials: list[TrialRecord]
    seconds: float
    comparison: Comparison | None = None  # with its baselines, or over its seeds


@dataclass(frozen=True)
class RunResult:
    task_dir: Path | None
    steps: dict[str, StepResult]

    @classmethod
    def of(cls, reports: ReportServer) -> "RunResult":
        store = reports.store
        steps = {
            step.name: StepResult(
                step.name,
                step.objectives,
                reports.models(step.name),
                list(store.trials(step.name)),
                step.seconds,
                comparison_of(store, step),
            )
            for step in store.steps()
        }
        return cls(reports.folder.root if reports.folder else None, steps)

    @property
    def _last(self) -> StepResult:
        for step in reversed(self.steps.values()):
            if step.models:
                return step
        raise LookupError("no step handed on a model")

    @property
    def models(self) -> list[Model]:
        """The last step's models, best first; after a search with several objectives, the Pareto front."""
        return self._last.models

    @property
    def trials(self) -> list[TrialRecord]:
        return self._last.trials

    @property
    def best(self) -> Model:
        return self.models[0]

    @property
    def best_hps(self) -> dict[str, Any]:
        return self.best.hps

    @property
    def best_value(self) -> float | None:
        """The best model's first objective."""
        return self.best.performance.get(next(iter(self._last.objectives), ""))

    @property
    def comparison(self) -> Comparison | None:
        """Whether the search was worth it, from the last step that trained baselines or used several seeds."""
        return next((step.comparison for step in reversed(self.steps.values()) if step.comparison), None)

    def to_frame(self) -> "pl.DataFrame":
        """Return a row for each trial of every step."""
        from vega.report.frames import trials_frame

        return trials_frame((name, [m.id for m in step.models], step.trials) for name, step in self.steps.items())

    def __repr__(self) -> str:
        return f"RunResult(task_dir={self.task_dir!r}, steps={list(self.steps)})"
