"""A task as Vega's `vega-progress` shows it."""

import time
from pathlib import Path
from typing import Any

from vega.report.records import Status
from vega.report.server import ReportServer
from vega.report.status import task_status
from vega.report.vega_record import vega_status, vega_time
from vega.report.views import step_info


def task_progress(task_dir: Path) -> dict[str, Any]:
    task = task_status(task_dir)
    with ReportServer(task_dir) as reports:
        infos = {step.name: step_info(reports.store, step) for step in reports.store.steps()}
        lengths = {name: [trial.total_epochs or trial.epochs for trial in reports.store.trials(name)] for name in infos}
    steps = []
    for step in task["steps"]:
        info, left = infos[step["name"]], task["step_seconds_left"] if step["status"] == Status.RUNNING else None
        models = max(step["planned_trials"] or 0, len(step["trials"]))
        own = {
            "status": vega_status(Status(step["status"])),
            "models": models,
            "finished_models": sum(
                t["status"] in (Status.FINISHED, Status.STOPPED, Status.FAILED) for t in step["trials"]
            ),
            "finished_epochs": info["num_epochs"],
            "estimated_end_time": info["end_time"] if left is None else vega_time(time.time() + left),
        }
        if step["status"] != Status.FINISHED:  # what is planned, so that `finished_epochs` is a part of it
            own["num_epochs"] = max(info["num_epochs"], models * max(lengths[step["name"]], default=0))
        steps.append(info | own)
    return {"status": vega_status(Status(task["status"])), "message": task["message"], "steps": steps}
