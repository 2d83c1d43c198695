"""The best model that a task has arrived at, and a comparison of those of several tasks."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vega.config.node import flatten
from vega.datasets.preprocessor import input_placeholder
from vega.errors import InputError
from vega.inference.export_folder import CARD, ONNX, Export, folder_name
from vega.inference.stored_model import StoredModel, plugin_flags, users_parts
from vega.report.gain import Comparison, comparison_of
from vega.report.models import Model
from vega.report.ranking import is_finite, main_metric
from vega.report.records import ITEM_LATENCY_KEY, Metrics, StepRecord, TrialRecord, passed_on
from vega.report.server import ReportServer
from vega.report.status import task_state
from vega.report.store import RecordStore
from vega.report.text import shown_metrics
from vega.storage.files import is_held, nearby
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json
from vega.trainer.latency import TIMED_ON_KEY

_NAMING_KEYS = ("general.task.task_id", "general.task.local_base_path")


@dataclass(frozen=True, kw_only=True)
class BestModel:
    """A task's final model, with all that the closing lines of a run and the report say about it."""

    task_dir: Path
    step: StepRecord  # the step that made the model, not one that only handed it on
    trial: TrialRecord
    model: Model
    others: int  # how many further models the last step handed on
    comparison: Comparison | None
    export: Export | None
    run: dict[str, Any]  # the record of the task's last start

    @classmethod
    def of(cls, reports: ReportServer) -> "BestModel | None":
        """Read the best model from a task's records. Returns None if no step has chosen one yet."""
        assert reports.folder is not None
        if (last := reports.final_step()) is None:
            return None
        model = reports.models(last.name)[0]
        steps = {step.name: step for step in reports.store.steps()}
        # Go back through the steps that only handed the model on. Any of them may have exported it.
        step, folders = last, [reports.folder.step_output(last.name) / folder_name(1)]
        while passed_on(step.message) and (source := steps.get(step.input_step or "")) and model.id in source.best:
            step = source
            folders.append(reports.folder.step_output(step.name) / folder_name(1))
        # A step's own export comes first, unless the step has copied it to where the model to ship is expected.
        is_copy = any(_same_cards(reports.folder.export, folder) for folder in folders)
        folders.insert(0 if is_copy else len(folders), reports.folder.export)
        trial = reports.store.trial(step.name, model.id)
        assert trial is not None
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
        """The name of the metric to show first for this model."""
        found = main_metric(self.model.performance, self.step.objectives)
        return found[0] if found else None

    @property
    def latency(self) -> tuple[float, str] | None:
        """The model's time in milliseconds, with a phrase that says what was timed. An export's figure comes first."""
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
        """The command line that predicts with this model, or None if the model cannot be loaded."""
        if not (self.model.weights and self.model.desc):
            return None
        inputs = input_placeholder(self.model.fitted_to)
        source, flags = self.export.folder if self.export else self.task_dir, []
        if any(users_parts(self.model)):  # a plug-in may import its neighbors, so its copy in an export may not do
            source, flags = self.task_dir, plugin_flags(StoredModel.of(self.model, self.run))
        return shlex.join(["vega", "predict", str(nearby(source)), *inputs.split(), *flags])


def _export_of(model: Model, folder: Path) -> Export | None:
    """Return the export in a folder, unless it is damaged or its model has been trained again since."""
    try:
        export = Export.read(folder)
    except InputError:
        return None
    is_same = (export.card["id"], to_json(export.card["performance"])) == (model.id, to_json(model.performance))
    return export if is_same else None


def _same_cards(folder: Path, other: Path) -> bool:
    try:
        return (folder / CARD).read_bytes() == (other / CARD).read_bytes()
    except OSError:
        return False


def earlier_test_scores(store: RecordStore, step: str | None, model: Model) -> dict[str, Any]:
    """Return a remark for the card of a model that has no test scores, with those that it had at an earlier step."""
    steps = {each.name: each for each in store.steps()}
    if _test_scores(model.performance):
        return {}
    while step in steps and model.id in steps[step].best:
        trial = store.trial(step, model.id)
        if trial and (scores := _test_scores(trial.performance)):
            note = f"These scores are of the model after step '{step}'. It was changed later, and not tested again."
            return {"earlier_test_scores": {"step": step, "scores": scores, "note": note}}
        step = steps[step].input_step
    return {}


def _test_scores(performance: Metrics) -> Metrics:
    return {name: value for name, value in shown_metrics(performance).items() if name.startswith("test_")}


def compare_tasks(folders: Sequence[Path]) -> dict[str, Any]:
    """Return each task's result and, of its settings, those that are not the same in all."""
    tasks = [_summary(folder) for folder in folders]
    keys = dict.fromkeys(key for task in tasks for key in task["settings"] if key not in _NAMING_KEYS)
    differing = [key for key in keys if len({to_json(task["settings"].get(key)) for task in tasks}) > 1]
    names = [task["task_id"] for task in tasks]
    for task in tasks:
        task["settings"] = {key: task["settings"].get(key) for key in differing}
        task["name"] = task["task_id"] if len(set(names)) == len(names) else str(nearby(Path(task["task_dir"])))
    return {"tasks": tasks}


def _summary(path: Path) -> dict[str, Any]:
    folder = TaskFolder(path.expanduser().absolute())
    has_driver = is_held(folder.lock)
    with ReportServer(folder.root) as reports, reports.store.reading():
        facts, best, steps = reports.store.task(), BestModel.of(reports), reports.store.steps()
        ran = (step.name for step in steps if not passed_on(step.message))
        trials = sum(sum(reports.store.trial_counts(name).values()) for name in ran)
        config = reports.store.last_run().get("config", {})
    return {
        "task_id": folder.root.name,
        "task_dir": str(folder.root),
        "status": task_state(facts, has_driver),
        "seconds": facts.get("seconds", 0.0),
        "trials": trials,
        "step": best and best.step.name,
        "model": best and best.model.id,
        "metric": best and best.main_metric,
        "performance": shown_metrics(best.model.performance) if best else {},
        "hps": shown_metrics(best.model.hps) if best else {},
        "settings": _flat(config) | {"general.seed": facts.get("seed", 0)},
    }


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """Flatten a pipeline into dotted keys, in which each hyperparameter of a search space has keys of its own."""
    found: dict[str, Any] = {}
    for key, value in flatten(config).items():
        if isinstance(value, list) and value and all(isinstance(item, dict) and "key" in item for item in value):
            for item in value:
                found |= {f"{key}[{item['key']}].{name}": part for name, part in item.items() if name != "key"}
        else:
            found[key] = value
    return found
