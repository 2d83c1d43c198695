"""What a task has arrived at: its best model, and how to use it."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vega.errors import InputError
from vega.report.gain import Comparison, comparison_of
from vega.report.models import Model
from vega.report.ranking import is_finite
from vega.report.records import ITEM_LATENCY_KEY, PASSED_ON, StepRecord, TrialRecord
from vega.report.server import ReportServer
from vega.results.export_folder import ONNX, Export, exports_in
from vega.storage.files import nearby

_INPUTS = {"images": "IMAGES", "table": "TABLE.csv", "criteo": "CLICKS.txt"}


@dataclass(frozen=True, kw_only=True)
class Answer:
    task_dir: Path
    step: StepRecord  # that made the model, rather than one that only handed it on
    trial: TrialRecord
    model: Model
    others: int  # that were handed on beside it
    comparison: Comparison | None
    export: Export | None

    @classmethod
    def of(cls, reports: ReportServer) -> "Answer | None":
        assert reports.folder is not None
        chosen = [step for step in reports.store.steps() if step.best]
        if not chosen:
            return None
        model = reports.models(chosen[-1].name)[0]
        step = next((s for s in reversed(chosen) if s.message != PASSED_ON and model.id in s.best), chosen[-1])
        trial = reports.store.trial(step.name, model.id)
        assert trial is not None
        exports = (e for s in reversed(chosen[chosen.index(step) :]) for e in _exports_of(reports, s))
        return cls(
            task_dir=reports.folder.root,
            step=step,
            trial=trial,
            model=model,
            others=len(chosen[-1].best) - 1,
            comparison=comparison_of(reports.store, step),
            export=next((export for export in exports if export.card["id"] == model.id), None),
        )

    @property
    def main_metric(self) -> str | None:
        """On the test split, if the model was scored there."""
        performance = self.model.performance
        first = next(iter(self.step.objectives), None) or next(iter(performance), None)
        return f"test_{first}" if f"test_{first}" in performance else first

    @property
    def latency(self) -> tuple[float, str] | None:
        """Milliseconds, and of what."""
        if self.export and (onnx := self.export.card["files"].get(ONNX)):
            return onnx["latency"], "one item, ONNX, one CPU thread"
        for device, milliseconds in self.trial.extras.get(ITEM_LATENCY_KEY, {}).items():
            return milliseconds, "one item, one CPU thread" if device == "cpu" else f"one item, {device.upper()}"
        measured = self.model.performance.get("latency")
        return (float(measured or 0), "one batch") if is_finite(measured) else None

    @property
    def command(self) -> str | None:
        if not (self.model.weights and self.model.desc):
            return None
        kind = self.model.fitted_to.get("preprocessing", {}).get("kind")
        source = nearby(self.export.folder if self.export else self.task_dir)
        return shlex.join(["vega", "predict", str(source), _INPUTS.get(kind, "INPUTS.npy")])


def _exports_of(reports: ReportServer, step: StepRecord) -> list[Export]:
    """A folder that was damaged since is no reason to show nothing."""
    assert reports.folder is not None
    with suppress(InputError):
        return exports_in(reports.folder.step_output(step.name))
    return []
