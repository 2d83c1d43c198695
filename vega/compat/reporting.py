"""Vega's interface to the records: the client through which a plug-in adds to them, and a task's progress."""

import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from vega.config.attributes import Config
from vega.config.node import flatten
from vega.errors import InputError
from vega.registry.scope import Scope, current_scope
from vega.report import records
from vega.report.models import Model
from vega.report.ranking import is_finite, known_direction
from vega.report.server import ReportServer
from vega.report.status import task_status
from vega.report.views import ReportRecord, vega_fields, vega_status, vega_step_fields, vega_time, write_model_files
from vega.storage.plain_data import plain
from vega.trainer.metrics import as_metrics

Status = StrEnum("Status", "unstarted initializing running finished unknown error stopped")
_WRITABLE = ("performance", "desc", "hps")
_OURS = vars(ReportRecord())  # the other fields follow from how a trial runs
_ENDINGS = {"finished": records.Status.FINISHED, "error": records.Status.FAILED, "stopped": records.Status.STOPPED}


class ReportClient:
    """Lets a plug-in update its own records. A step's update is stored at once, and a trial's with its result."""

    def update(self, step_name: str, worker_id: int, **fields: Any) -> ReportRecord:
        """Change a record and return it. `desc` is replaced; `performance`, `hps` and other mappings are merged."""
        scope = current_scope()
        given = {key: as_metrics(v) if key == "performance" else plain(v) for key, v in fields.items() if v is not None}
        fields = {key: value for key, value in given.items() if key in _WRITABLE or key not in _OURS}
        if step_name != scope.step_name or scope.trial not in (None, int(worker_id)):
            raise InputError(f"a plug-in can change only its own records, not trial {worker_id} of step '{step_name}'")
        if scope.trial is None:
            stored = ReportServer().store.trial(step_name, int(worker_id))
            record = stored or records.TrialRecord(id=int(worker_id), started=time.time())
            record = _with_status(_changed(record, fields), given)
            _save(scope, record)
            _note_objectives(scope, record, given)
        else:
            scope.reported.update(_merged(scope.reported, {k: v for k, v in fields.items() if k != "hps"}))
        return self.get_record(step_name, worker_id)

    def set_finished(self, step_name: str, worker_id: int) -> ReportRecord:
        """Mark a record that a step has made itself as finished. A trial is finished anyway when it ends."""
        return self.update(step_name, worker_id, status=Status.finished)

    def get_record(self, step_name: str, worker_id: int) -> ReportRecord:
        """Return a trial's record. The caller's own includes what it has reported so far."""
        scope = current_scope()
        if (scope.step_name, scope.trial) != (step_name, int(worker_id)):
            return ReportServer().get_record(step_name, worker_id)
        own = records.TrialRecord(id=int(worker_id))
        if scope.job:  # from the job, since a worker on another host cannot read the records
            job = scope.job.context.job
            own = replace(own, hps=job.hps, desc=job.desc, total_epochs=scope.job.total_epochs)
        return ReportRecord(**vega_fields(step_name, _changed(own, scope.reported), {}, None))


def task_progress(task_dir: Path) -> dict[str, Any]:
    """Return a task's progress in the shape that Vega's `vega-progress` prints."""
    task = task_status(task_dir)
    with ReportServer(task_dir) as reports:
        infos = {step.name: vega_step_fields(reports.store, step) for step in reports.store.steps()}
        trials = {name: list(reports.store.trials(name)) for name in infos}
    steps = []
    for step in task["steps"]:
        info = infos[step["name"]]
        left = task["step_seconds_left"] if step["status"] == records.Status.RUNNING else None
        models = max(step["planned_trials"] or 0, len(step["trials"]))
        own = {
            "status": vega_status(records.Status(step["status"])),
            "models": models,
            "finished_models": sum(t["status"] in _ENDINGS.values() for t in step["trials"]),
            "finished_epochs": info["num_epochs"],
            "estimated_end_time": info["end_time"] if left is None else vega_time(time.time() + left),
        }
        if step["status"] != records.Status.FINISHED:  # what is planned, so that `finished_epochs` is a part of it
            longest = max((trial.total_epochs or trial.epochs for trial in trials[step["name"]]), default=0)
            own["num_epochs"] = max(sum(trial.epochs for trial in trials[step["name"]]), models * longest)
        steps.append(info | own)
    return {"status": vega_status(records.Status(task["status"])), "message": task["message"], "steps": steps}


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return Config(old, new).to_dict() | {key: value for key, value in new.items() if key == "desc"}


def _with_status(record: records.TrialRecord, fields: dict[str, Any]) -> records.TrialRecord:
    if (ending := _ENDINGS.get(str(fields.get("status")))) is None:
        return record
    return replace(record, status=ending, ended=time.time(), error=fields.get("message"))


def _note_objectives(scope: Scope, record: records.TrialRecord, fields: dict[str, Any]) -> None:
    """Rank a step's own records by the objectives that it names, or else by the first metrics of a known direction."""
    store, given = scope.reports.store, fields.get("objectives", {})
    named = fields.get("objective_keys") or list(given)
    stored = store.step(scope.step_name).objectives
    if stored and not named:
        return
    reported = [name for name, value in record.performance.items() if is_finite(value) and known_direction(name)]
    objectives = {}
    for name in [named] if isinstance(named, str) else (named or reported):
        objectives[name] = str(given.get(name) or stored.get(name) or known_direction(name)).lower()
        if objectives[name] not in ("min", "max"):
            raise InputError(f"say which way '{name}' is better, with objectives={{'{name}': 'MIN'}} or 'MAX'")
    store.update_step(scope.step_name, objectives=objectives)


def _changed(record: records.TrialRecord, fields: dict[str, Any]) -> records.TrialRecord:
    return replace(
        record,
        desc=fields.get("desc", record.desc),
        hps=record.hps | flatten(fields.get("hps", {})),
        performance=record.performance | fields.get("performance", {}),
        extras=_merged(record.extras, {key: value for key, value in fields.items() if key not in _WRITABLE}),
    )


def _save(scope: Scope, record: records.TrialRecord) -> None:
    with scope.reports.store.transaction():
        scope.reports.store.save_trial(scope.step_name, record)
    if scope.reports.folder:
        write_model_files(scope.reports.folder.trial(scope.step_name, record.id), Model.of(record, None))
