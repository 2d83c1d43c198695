"""A task as `vega status` shows it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from vega.report.gain import comparison_of
from vega.report.ranking import rank_key
from vega.report.records import PROBE, STAGE_KEY, Status, StepRecord, TimeLeft, TrialRecord
from vega.report.server import ReportServer
from vega.storage.files import is_held
from vega.storage.layout import TaskFolder

_TRIAL_FIELDS = ("id", "status", "hps", "desc", "epochs", "performance", "seconds", "error", "traceback")


def effective_status(status: Status, has_driver: bool) -> str:
    """Return the status to show: "running" becomes "interrupted" if the driver died without recording that."""
    return (Status.INTERRUPTED if status is Status.RUNNING and not has_driver else status).value


def task_state(facts: dict[str, Any], has_driver: bool) -> str:
    """Return the status of a whole task from its stored facts, as users see it."""
    return effective_status(Status(facts.get("status", Status.RUNNING)), has_driver)


def task_status(task_dir: Path, only_best: bool = False) -> dict[str, Any]:
    """Return a task's state, steps and trials as plain data. With `only_best`, only the chosen trials are listed."""
    folder = TaskFolder(task_dir.expanduser().absolute())
    alive = is_held(folder.lock)  # asked first: a driver that ends in between has recorded how it ended

    def trial_status(trial: TrialRecord) -> dict[str, object]:
        status = effective_status(trial.status, alive)
        stage = {STAGE_KEY: trial.extras[STAGE_KEY]} if STAGE_KEY in trial.extras else {}
        return {name: getattr(trial, name) for name in _TRIAL_FIELDS} | {"status": status} | stage

    def step_status(step: StepRecord) -> dict[str, object]:
        best = filter(None, (server.store.trial(step.name, trial) for trial in step.best))
        return {
            "name": step.name,
            "type": step.type,
            "status": effective_status(step.status, alive),
            "message": step.message,
            "seconds": step.seconds,
            "objectives": step.objectives,
            "samples": step.samples,
            "planned_trials": step.planned_trials,
            "best": step.best,
            "comparison": asdict(comparison) if (comparison := comparison_of(server.store, step)) else None,
            "decisions": task.get("decisions", {}).get(step.name, []),
            "trials": [trial_status(trial) for trial in (best if only_best else server.store.trials(step.name))],
        }

    with ReportServer(folder.root) as server, server.store.reading():
        task = server.store.task()
        left = TimeLeft(**task["left"]).now() if alive and task.get("left") else None
        return {
            "task_id": folder.root.name,
            "task_dir": str(folder.root),
            "status": task_state(task, alive),
            "message": task.get("message"),
            "seed": task.get("seed"),
            "seconds": task.get("seconds"),
            "budget_seconds": task.get("budget"),
            "seconds_left": left.run if left else None,
            "step_seconds_left": left.step if left else None,
            "seconds_left_is_whole": left.whole if left else None,
            "steps": [step_status(step) for step in server.store.steps()],
        }


def status_rows(step: dict[str, Any], most: int) -> tuple[str, list[dict[str, Any]]]:
    """Return a title and at most `most` trials to list for a step of `task_status`.

    These are the last ones, unless a search has scored its candidates in stages and recorded them all at once. Then
    they are the best, with the fine-tuned before the probed, and each one's status names its stage.
    """
    trials = step["trials"]
    if not any(STAGE_KEY in trial for trial in trials):
        return f"The last {most} trials; --json has them all" if len(trials) > most else "", trials[-most:]

    def place(trial: dict[str, Any]) -> tuple[float, ...]:
        is_probed = trial.get(STAGE_KEY) == PROBE
        return trial["id"] not in step["best"], is_probed, *rank_key(trial["performance"], step["objectives"])

    best = sorted(trials, key=place)[:most]
    rows = [trial | {"status": ", ".join(filter(None, (trial["status"], trial.get(STAGE_KEY))))} for trial in best]
    return f"The best {most} trials; --json has them all" if len(trials) > most else "", rows
