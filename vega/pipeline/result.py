"""The results that `vega.fit`, `vega.run` and `vega.optimize` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.errors import RunFailed
from vega.inference.best_model import BestModel
from vega.report.answer import answer_of
from vega.report.gain import Comparison, comparison_of
from vega.report.models import Model
from vega.report.records import Objectives, TrialRecord
from vega.report.server import ReportServer
from vega.report.text import show_value

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class StepResult:
    """The trials and the output models of one step of a run."""

    name: str
    objectives: Objectives
    models: list[Model]  # what it handed on, best first
    trials: list[TrialRecord]
    seconds: float
    comparison: Comparison | None = None  # with its baselines, or over its seeds


@dataclass(frozen=True)
class RunResult:
    """The outcome of a run. Its properties are those of the last step that handed on a model."""

    task_dir: Path | None
    steps: dict[str, StepResult]

    @classmethod
    def of(cls, reports: ReportServer) -> "RunResult":
        """Read the result of a task from its records."""
        steps = {}
        for step in reports.store.steps():
            models, trials = reports.models(step.name), list(reports.store.trials(step.name))
            comparison = comparison_of(reports.store, step)
            steps[step.name] = StepResult(step.name, step.objectives, models, trials, step.seconds, comparison)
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
        """All trials of the last step, including those that failed or were stopped."""
        return self._last.trials

    @property
    def best(self) -> Model:
        """The best model of the last step."""
        return self.models[0]

    @property
    def best_hps(self) -> dict[str, Any]:
        """The hyperparameters of the best model, by dotted key."""
        return self.best.hps

    @property
    def best_value(self) -> float | None:
        """The best model's value of the first objective, or None if it has none."""
        return self.best.performance.get(next(iter(self._last.objectives), ""))

    @property
    def comparison(self) -> Comparison | None:
        """The comparison with baselines or across seeds, from the last step that made one, or None."""
        return next((step.comparison for step in reversed(self.steps.values()) if step.comparison), None)

    def to_frame(self) -> "pl.DataFrame":
        """Return a Polars frame with a row for each trial of every step."""
        from vega.report.frames import trials_frame

        return trials_frame((name, [m.id for m in step.models], step.trials) for name, step in self.steps.items())

    def __repr__(self) -> str:
        return f"RunResult(task_dir={self.task_dir!r}, steps={list(self.steps)})"


@dataclass(frozen=True, kw_only=True)
class FitResult(RunResult):
    """The outcome of `vega.fit`: the file to ship and its figures, besides all that a `RunResult` has."""

    onnx: Path
    report: Path
    parameters: int
    size: int  # of the file, in bytes
    latency: float  # in milliseconds, for one item on one thread
    metric: str | None
    score: float | None  # on the test split; if the last model has trained on that too, of the model before it
    interval: tuple[float, float] | None  # of the score, where one is known

    @classmethod
    def of(cls, reports: ReportServer) -> "FitResult":
        """Read the result of a task that has ended with an export."""
        run, best = RunResult.of(reports), BestModel.of(reports)
        answer = best and answer_of(reports, best)
        if not (answer and answer.file and reports.folder):
            raise RunFailed("the task has exported no ONNX file; its pipeline must end with an ExportPipeStep")
        costs, score = answer.costs, answer.score
        return cls(
            run.task_dir,
            run.steps,
            onnx=answer.file,
            report=reports.folder.page,
            parameters=int(costs["parameters"].value),
            size=int(costs["size"].value),
            latency=costs["latency"].value,
            metric=score.metric if score else None,
            score=score.value if score else None,
            interval=score.interval if score else None,
        )

    def __repr__(self) -> str:
        figures = f"parameters={self.parameters}, size={self.size}, latency={show_value(self.latency)}"
        return f"FitResult(onnx={str(self.onnx)!r}, {figures}, metric={self.metric!r}, score={show_value(self.score)})"
