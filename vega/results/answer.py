"""What a task has arrived at: its best model, and how to use it."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vega.errors import InputError
from vega.report.gain import Comparison, comparison_of
from vega.report.models import Model
from vega.report.ranking import is_finite, main_metric
from vega.report.records import ITEM_LATENCY_KEY, StepRecord, TrialRecord, passed_on
from vega.report.server import ReportServer
from vega.results.export_folder import ONNX, Export, folder_name
from vega.results.own_code import plugin_flags, users_parts
from vega.results.saved import Saved
from vega.storage.files import nearby
from vega.storage.plain_data import to_json
from vega.trainer.latency import TIMED_ON_KEY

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
    run: dict[str, Any]  # the record of the task's last start

    @classmethod
    def of(cls, reports: ReportServer) -> "Answer | None":
        assert reports.folder is not None
        if (last := reports.final_step()) is None:
            return None
        model, steps, way = reports.models(last.name)[0], {step.name: step for step in reports.store.steps()}, [last]
        while (
            passed_on(way[-1].message) and (source := steps.get(way[-1].input_step or "")) and model.id in source.best
        ):
            way.append(source)
        trial = reports.store.trial((step := way[-1]).name, model.id)
        assert trial is not None
        folders = [*(reports.folder.step_output(each.name) / folder_name(1) for each in way), reports.folder.export]
        exports = filter(None, (_export_of(model, folder) for folder in folders))
        return cls(
            task_dir=reports.folder.root,
            step=step,
            trial=trial,
            model=model,
            others=len(last.best) - 1,
            comparison=comparison_of(reports.store, step),
            export=next(exports, None),
            run=reports.store.last_run(),
        )

    @property
    def main_metric(self) -> str | None:
        found = main_metric(self.model.performance, self.step.objectives)
        return found and found[0]

    @property
    def latency(self) -> tuple[float, str] | None:
        """Milliseconds, and of what."""
        if self.export and (onnx := self.export.card["files"].get(ONNX)):
            return onnx["latency"], "one item, ONNX, one CPU thread"
        for device, milliseconds in self.trial.extras.get(ITEM_LATENCY_KEY, {}).items():
            return milliseconds, "one item, one CPU thread" if device == "cpu" else f"one item, {device.upper()}"
        measured = self.model.performance.get("latency")
        timed_on = self.trial.extras.get(TIMED_ON_KEY)
        of_what = f"one batch, {timed_on}" if timed_on else "one batch"
        return (float(measured or 0), of_what) if is_finite(measured) else None

    @property
    def command(self) -> str | None:
        if not (self.model.weights and self.model.desc):
            return None
        kind = self.model.fitted_to.get("preprocessing", {}).get("kind")
        inputs = _INPUTS.get(kind, "INPUTS.npy")
        if any(users_parts(self.model)):  # a plug-in may import its neighbours, so its copy in an export may not do
            flags = plugin_flags(Saved.of(self.model, self.run))
            return shlex.join(["vega", "predict", str(nearby(self.task_dir)), inputs, *flags])
        source = nearby(self.export.folder if self.export else self.task_dir)
        return shlex.join(["vega", "predict", str(source), inputs])


def _export_of(model: Model, folder: Path) -> Export | None:
    """A folder that is damaged, or of a model that has been trained again since, does not count."""
    try:
        export = Export.read(folder)
    except InputError:
        return None
    is_same = (export.card["id"], to_json(export.card["performance"])) == (model.id, to_json(model.performance))
    return export if is_same else None
