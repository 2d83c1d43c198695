"""Several tasks side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vega.config.dotted import flatten
from vega.report.records import passed_on
from vega.report.server import ReportServer
from vega.report.status import task_state
from vega.report.text import shown_metrics
from vega.results.answer import Answer
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder
from vega.storage.lock import is_held
from vega.storage.plain_data import to_json

_NAMING_KEYS = ("general.task.task_id", "general.task.local_base_path")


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
        facts, answer, steps = reports.store.task(), Answer.of(reports), reports.store.steps()
        ran = (step.name for step in steps if not passed_on(step.message))
        trials = sum(sum(reports.store.trial_counts(name).values()) for name in ran)
        config = reports.store.last_run().get("config", {})
    return {
        "task_id": folder.root.name,
        "task_dir": str(folder.root),
        "status": task_state(facts, has_driver),
        "seconds": facts.get("seconds", 0.0),
        "trials": trials,
        "step": answer and answer.step.name,
        "model": answer and answer.model.id,
        "metric": answer and answer.main_metric,
        "performance": shown_metrics(answer.model.performance) if answer else {},
        "hps": shown_metrics(answer.model.hps) if answer else {},
        "settings": _flat(config) | {"general.seed": facts.get("seed", 0)},
    }


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """Each hyperparameter of a space is a setting of its own, under its key."""
    found: dict[str, Any] = {}
    for key, value in flatten(config).items():
        if isinstance(value, list) and value and all(isinstance(item, dict) and "key" in item for item in value):
            found |= {
                f"{key}[{item['key']}].{name}": part for item in value for name, part in item.items() if name != "key"
            }
        else:
            found[key] = value
    return found
