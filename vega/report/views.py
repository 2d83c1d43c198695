"""The files of Vega's layout. They are written from the records and never read back on resume."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vega.report.models import FITTED_KEY, TABLE_NAME, Model
from vega.report.records import StepRecord
from vega.report.spreadsheet import as_csv
from vega.report.store import RecordStore
from vega.report.vega_record import nested_hps, vega_fields, vega_status, vega_time
from vega.storage.files import atomic_write, copy_file, sync, write_json, write_text
from vega.storage.layout import TaskFolder, weights_name
from vega.storage.plain_data import to_json

_MODEL_FILE = re.compile(r"(?:desc|hps|performance|model)_([0-9]+)\.(?:json|pth)")


def write_model_files(folder: Path, model: Model, name: str | None = None) -> None:
    """The files are named by the model's id, unless it has a name."""
    folder.mkdir(parents=True, exist_ok=True)
    fitted, suffix = {FITTED_KEY: model.fitted_to} if model.desc and model.fitted_to else {}, name or model.id
    write_json(folder / f"desc_{suffix}.json", model.desc | fitted)
    write_json(folder / f"hps_{suffix}.json", nested_hps(model.hps, model.desc))
    write_json(folder / f"performance_{suffix}.json", model.performance)


def has_model_files(folder: Path, trial: int) -> bool:
    return (folder / f"performance_{trial}.json").exists()  # the last to be written


def publish(folder: Path, models: Sequence[Model]) -> None:
    """Write a step's chosen models to its output folder, and withdraw those that lost their place."""
    folder.mkdir(parents=True, exist_ok=True)
    for model in models:
        if model.weights is not None and model.weights != (target := folder / weights_name(model.id)):
            copy_file(model.weights, target)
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
    """Write every record, one a line, so that memory does not grow with their number."""
    steps = store.steps()
    task.output.mkdir(exist_ok=True)
    with atomic_write(task.output / "reports.json") as file:
        file.write(f'{{"_steps_": {to_json([step_info(store, step) for step in steps], indent=1)}'.encode())
        for step in steps:
            file.write(f",\n{to_json(step.name)}: [".encode())
            for index, trial in enumerate(store.trials(step.name)):
                fields = vega_fields(step.name, trial, step.objectives, task)
                file.write(f"{',' if index else ''}\n {to_json(fields)}".encode())
            file.write(b"]")
        file.write(b"}\n")


def step_info(store: RecordStore, step: StepRecord) -> dict[str, Any]:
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
