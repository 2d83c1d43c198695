"""The results that `vega.fit`, `vega.run` and `vega.optimize` return."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.errors import RunFailed
from vega.html_report.summary import summary_html
from vega.inference.best_model import BestModel
from vega.report.answer import answer_of, show_cost
from vega.report.gain import Comparison, comparison_of
from vega.report.models import Model
from vega.report.ranking import rank_key
from vega.report.records import Objectives, Status, TrialRecord
from vega.report.server import ReportServer
from vega.report.text import show_value, shown_hps
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder

if TYPE_CHECKING:
    import polars as pl

_TRIALS_SHOWN = 5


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

    def _repr_html_(self) -> str:
        """Show the best trials of the last step that made models, as a notebook displays a result."""
        made = [step for step in self.steps.values() if step.models]
        step = next((step for step in reversed(made) if step.trials[1:]), made[-1] if made else None)
        if step is None:
            return summary_html("No step has handed on a model", [], [], self._places)
        best = {model.id: place for place, model in enumerate(step.models)}
        finished = (trial for trial in step.trials if trial.status is Status.FINISHED)
        shown = sorted(finished, key=lambda t: (best.get(t.id, len(best)), rank_key(t.performance, step.objectives)))
        del shown[_TRIALS_SHOWN:]
        keys = list(dict.fromkeys(key for trial in shown for key in shown_hps(trial.hps)))
        rows = [[t.id, *map(t.performance.get, step.objectives), *map(t.hps.get, keys)] for t in shown]
        counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in step.trials).items())
        title = f"The best trials of {step.name} ({counts})"
        return summary_html(title, ["trial", *step.objectives, *keys], rows, self._places)

    @property
    def _places(self) -> list[str]:
        return [f"Report: {nearby(TaskFolder(self.task_dir).page)}"] if self.task_dir else []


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
        score = f"metric={self.metric!r}, score={show_value(self.score)}"
        return f"{type(self).__name__}(onnx={str(self.onnx)!r}, {figures}, {score})"

    def _repr_html_(self) -> str:
        headers = [self.metric or "score", "parameters", "size", "latency"]
        row = [self.score, self.parameters, show_cost("size", self.size), show_cost("latency", self.latency)]
        return summary_html(f"Ship this file: {nearby(self.onnx)}", headers, [row], self._places)
