"""The records as Huawei's Vega gives them: its output files and its `ReportRecord`. A resume never reads these."""

import copy
import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from vega.config.node import nest
from vega.report.assessment import assessment_name
from vega.report.item_results import item_results_name
from vega.report.models import FITTED_KEY, TABLE_NAME, Model
from vega.report.ranking import costs
from vega.report.records import Objectives, Status, StepRecord, TrialRecord
from vega.report.store import RecordStore
from vega.storage.files import atomic_write, copy_file, sync, write_json, write_text
from vega.storage.layout import TaskFolder, weights_name
from vega.storage.plain_data import to_json

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_FIELDS = """step_name worker_id status message start_time end_time desc hps performance objectives objective_keys
    rewards original_rewards current_epoch num_epochs epoch runtime weights_file checkpoint_path model_path
    multi_task""".split()  # noqa: SIM905
_STATUS = {Status.PENDING: "unstarted", Status.FAILED: "error", Status.INTERRUPTED: "stopped", Status.PAUSED: "stopped"}
_MODEL_FILE = re.compile(r"(?:desc|hps|performance|model|test_items|assessment)_([0-9]+)\.(?:json|pth)")


class ReportRecord:
    """A trial as Vega's plug-ins know it. It is a copy, so changing it changes nothing that is stored."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(dict.fromkeys(_FIELDS), **fields)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a record has no field {name!r}")

    def to_dict(self) -> dict[str, Any]:
        """Return a deep copy of all fields."""
        return copy.deepcopy(vars(self))

    serialize = to_dict

    def load_dict(self, fields: Mapping[str, object]) -> "ReportRecord":
        """Set fields from a mapping, and return this record."""
        vars(self).update(copy.deepcopy(dict(fields)))
        return self

    def __repr__(self) -> str:
        return f"ReportRecord({self.step_name!r}, {self.worker_id}, {self.status}, {self.performance})"


def vega_fields(step: str, trial: TrialRecord, objectives: Objectives, task: TaskFolder | None) -> dict[str, Any]:
    """Return a trial with the fields that Vega gives it, for plug-ins and `reports.json`."""
    cost = None if trial.status is Status.FAILED else costs(trial.performance, objectives)
    weights = task.weights_folder(step, trial.id) / weights_name(trial.id) if task and trial.fitted_to else None
    own = {
        "step_name": step,
        "worker_id": trial.id,
        "status": vega_status(trial.status),
        "message": trial.error,
        "start_time": vega_time(trial.started),
        "end_time": vega_time(trial.ended),
        "desc": copy.deepcopy(trial.desc),
        "hps": nested_hps(trial.hps, trial.desc),
        "performance": dict(trial.performance),
        "objectives": {name: way.upper() for name, way in objectives.items()},
        "objective_keys": list(objectives),
        "rewards": _scalar_or_list([-value for value in cost]) if cost else None,
        "original_rewards": _scalar_or_list([trial.performance[name] for name in objectives]) if cost else None,
        "current_epoch": trial.epochs,
        "epoch": trial.epochs,
        "num_epochs": trial.total_epochs,
        "runtime": trial.seconds / 3600,
        "weights_file": str(weights) if weights and weights.is_file() else None,
    }
    return dict.fromkeys(_FIELDS) | trial.extras | own


def nested_hps(hps: Mapping[str, object], desc: Mapping[str, object]) -> dict[str, Any]:
    """Return hyperparameters as Vega keeps them: nested, and without those that went into the description."""
    return nest({key: value for key, value in hps.items() if not (desc and key.startswith("network."))})


def vega_status(status: Status) -> str:
    """Return Vega's word for a status."""
    return _STATUS.get(status, status.value)


def vega_time(timestamp: float | None) -> str | None:
    """Return a timestamp in local time, as Vega writes it."""
    return None if timestamp is None else datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")


def _scalar_or_list(values: list[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else values


def write_model_files(folder: Path, model: Model, name: str | None = None) -> None:
    """Write a model's description, hyperparameters and performance as JSON files, named by `name` or else its id."""
    folder.mkdir(parents=True, exist_ok=True)
    fitted = {FITTED_KEY: model.fitted_to} if model.desc and model.fitted_to else {}
    suffix = name or model.id
    write_json(folder / f"desc_{suffix}.json", model.desc | fitted)
    write_json(folder / f"hps_{suffix}.json", nested_hps(model.hps, model.desc))
    write_json(folder / f"performance_{suffix}.json", model.performance)


def has_model_files(folder: Path, trial: int) -> bool:
    """Tell whether `write_model_files` has written all of a trial's files."""
    return (folder / f"performance_{trial}.json").exists()  # the last to be written


def publish(folder: Path, models: Sequence[Model]) -> None:
    """Write a step's chosen models to its output folder, and delete the files of models that are no longer chosen."""
    folder.mkdir(parents=True, exist_ok=True)
    for model in models:
        if model.weights is not None and model.weights != (target := folder / weights_name(model.id)):
            copy_file(model.weights, target)
            for name in (item_results_name(model.id), assessment_name(model.id)):
                if (results := model.weights.with_name(name)).is_file():
                    copy_file(results, folder / name)
                else:
                    (folder / name).unlink(missing_ok=True)
        write_model_files(folder, model)
    chosen = {model.id for model in models}
    for path in list(folder.iterdir()):
        if (match := _MODEL_FILE.fullmatch(path.name)) and int(match[1]) not in chosen:
            path.unlink()
    rows = [(model.id, to_json(model.performance), to_json(model.desc)) for model in models]
    write_text(folder / TABLE_NAME, as_csv([("worker_id", "performance", "desc"), *rows]))
    for path in [*folder.glob("*.json"), folder / TABLE_NAME, folder]:
        sync(path)


def write_reports_json(store: RecordStore, task: TaskFolder) -> None:
    """Write all records to `output/reports.json` in Vega's format, one trial a line."""
    steps = store.steps()
    task.output.mkdir(exist_ok=True)
    with atomic_write(task.output / "reports.json") as file:
        file.write(f'{{"_steps_": {to_json([vega_step_fields(store, step) for step in steps], indent=1)}'.encode())
        for step in steps:
            file.write(f",\n{to_json(step.name)}: [".encode())
            for index, trial in enumerate(store.trials(step.name)):
                fields = vega_fields(step.name, trial, step.objectives, task)
                file.write(f"{',' if index else ''}\n {to_json(fields)}".encode())
            file.write(b"]")
        file.write(b"}\n")


def vega_step_fields(store: RecordStore, step: StepRecord) -> dict[str, object]:
    """Return a step's summary with the fields that Vega gives it."""
    best = filter(None, (store.trial(step.name, trial) for trial in step.best))
    return {
        "step_name": step.name,
        "status": vega_status(step.status),
        "message": step.message,
        "start_time": vega_time(step.started),
        "end_time": vega_time(step.ended),
        "num_models": sum(store.trial_counts(step.name).values()),
        "num_epochs": sum(trial.epochs for trial in store.trials(step.name)),
        "best_models": [{"worker_id": trial.id, "performance": trial.performance} for trial in best],
    }


def as_csv(rows: Iterable[Iterable[object]], separator: str = ",") -> str:
    """Return rows as CSV, in which no text can be taken for a formula by a spreadsheet."""
    table = io.StringIO()
    csv.writer(table, delimiter=separator, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return table.getvalue()


def _as_text(value: object) -> object:
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_risky else value
