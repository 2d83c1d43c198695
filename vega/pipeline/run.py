"""Running a pipeline: check everything, claim the task folder, then take the steps in order.

What it takes, beside the file and the data, to repeat a run.
Running one step, unless its results stand.
"""

import importlib.metadata
import itertools
import os
import platform
import sqlite3
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from vega.config.budget import on_resuming
from vega.config.diagnostics import Diagnostics
from vega.errors import DiskFull, InputError, RunFailed, UploadFailed, VegaError, describe
from vega.execution.ranks.copies import leading_the_copies
from vega.execution.ray.executor import own_session
from vega.html_report.page import write_page
from vega.pipeline.backup import open_backup
from vega.pipeline.check import CheckedStep, check_steps, with_inputs_fetched
from vega.pipeline.load import Pipeline, load_pipeline
from vega.pipeline.options import Options, Source
from vega.pipeline.resume import adopt_agenda, finish_moving, plan_agenda, set_aside
from vega.pipeline.timetable import Timetable, step_context
from vega.registry.scope import entered
from vega.report.progress import Everyone, Lines, Progress, TensorBoardLog
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.report.views import write_reports_json
from vega.seeding import PrivateRandomness
from vega.steps.base import record_handover
from vega.steps.inputs import models_digest
from vega.storage.files import exclusive, is_disk_full, remove, remove_leftovers, write_text
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json
from vega.version import VERSION

_PACKAGES = "torch numpy scipy scikit-learn pillow polars mindspore horovod ray optuna onnx onnxruntime"


def describe_environment() -> dict[str, Any]:
    packages = {}
    for name in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return {"version": VERSION, "python": platform.python_version(), "packages": packages, "machine": machine}


def is_failure(error: BaseException, folder: TaskFolder) -> bool:
    """Tell a failure from an interruption, which a signal or a full disk causes."""
    return isinstance(error, Exception | SystemExit) and not is_disk_full(error, folder.root)


class StepRunner:
    def __init__(
        self,
        pipeline: Pipeline,
        seed: int,
        retry_failed: bool,
        reports: ReportServer,
        progress: Progress,
        timetable: Timetable,
    ) -> None:
        self._timetable = timetable
        self._pipeline, self._seed, self._retry_failed = pipeline, seed, retry_failed
        self._reports, self._store, self._progress = reports, reports.store, progress

    def run(self, step: CheckedStep) -> None:
        record = self._record_for_current_inputs(step)
        if record.status is Status.FINISHED:
            self._progress.note(f"[{step.name}] finished earlier")
            return
        self._store.interrupt_trials(step.name)
        self._store.update_step(step.name, status=Status.RUNNING, message=None, started=record.started or time.time())
        begun = time.monotonic()

        def close(status: Status, **changes: str) -> None:
            self._store.interrupt_trials(step.name)
            self._timetable.leave()
            seconds = record.seconds + time.monotonic() - begun
            self._progress.step_ended(
                self._store.update_step(step.name, status=status, seconds=seconds, ended=time.time(), **changes)
            )

        try:
            self._do(step, record)
        except BaseException as error:
            if not is_failure(error, self._pipeline.folder):
                with suppress(OSError, sqlite3.Error):
                    close(Status.INTERRUPTED)
                raise
            reason = describe(error) + (
                "" if isinstance(error, VegaError) else f"\n\n{traceback.format_exc().rstrip()}"
            )
            with suppress(OSError, sqlite3.Error):
                close(Status.FAILED, message=reason)
            raise RunFailed(f"step '{step.name}' failed: {reason}") from error
        close(Status.FINISHED)
        if step.name != self._pipeline.steps[-1].name:  # after the last, it is written with the task's outcome
            write_reports_json(self._store, self._pipeline.folder)

    def _do(self, step: CheckedStep, record: StepRecord) -> None:
        info = step.info
        context = replace(
            step_context(self._pipeline, step, self._seed, self._reports),
            inputs=self._reports.models(info.input_step) if info.input_step else info.input_models or [],
            progress=self._progress,
            retry_failed=self._retry_failed,
        )
        context = self._timetable.enter(context, record)
        with entered(context.scope()), PrivateRandomness(context.seed).active():
            record_handover(context, step.component(**step.arguments).do())

    def _record_for_current_inputs(self, step: CheckedStep) -> StepRecord:
        """Return the step's record, or a fresh one if earlier steps now hand it other models."""
        record = self._store.step(step.name)
        inputs = {name: models_digest(self._reports.models(name)) for name in step.info.reads_steps}
        stale = record.basis.get("inputs", inputs) != inputs
        if stale:
            self._progress.note(
                f"[{step.name}] its input has changed, so it runs again; the old results move to earlier/"
            )
            kept = ("name", "type", "position", "objectives", "constraints", "samples", "basis", "probed")
            record = StepRecord(**{name: getattr(record, name) for name in kept})
        record = replace(record, basis=record.basis | {"inputs": inputs})
        with self._store.transaction(sync=True):
            set_aside(self._store, [step.name] if stale else [])
            self._store.save_step(record)
        finish_moving(self._reports)
        return record


@leading_the_copies()
@own_session()
def run_pipeline(source: Source, options: Options, display: Progress) -> Path:
    """Return the task's folder. Raises InputError before any work, and RunFailed after."""
    diagnostics = Diagnostics(options.strict)
    pipeline = load_pipeline(source, options, diagnostics)
    folder = pipeline.folder
    with ExitStack() as stack:
        backup = None if diagnostics.error_count else open_backup(pipeline, options.resumes, display)
        if exists := _task_exists(folder, options):
            stack.enter_context(exclusive(folder.lock))
            diagnostics.resuming = True
            pipeline = _with_stored_objectives(pipeline, options.from_step)
        pipeline = stack.enter_context(with_inputs_fetched(pipeline, diagnostics, display))
        stored = ReportServer(folder.root) if exists else None
        with stored or ExitStack():
            if stored:
                budget = on_resuming(pipeline.budget, stored.store.task().get("budget_flag"))
                pipeline = _with_first_data_preparation(replace(pipeline, budget=budget), stored)
            steps = check_steps(pipeline, diagnostics, reads_data=True)
            diagnostics.raise_errors()
            resume_plan = plan_agenda(pipeline, steps, options, stored.store if stored else None, diagnostics)
            diagnostics.raise_errors()
            timetable = Timetable(pipeline, steps, resume_plan, stored, options.begun)
        stack.callback(timetable.close)
        timetable.plan(display)
        stack.enter_context(_naming_a_full_disk(folder))
        if not exists:
            _create(folder, stack)
        for subfolder in (folder.logs, folder.output):
            subfolder.mkdir(exist_ok=True)
        progress = Everyone(display, stack.enter_context(_log(folder)), backup or Progress())
        if pipeline.general.tensorboard:
            progress = Everyone(progress, stack.enter_context(closing(TensorBoardLog(folder.visual, progress))))
        reports = stack.enter_context(ReportServer.writing(folder))
        progress.task_started(folder.root, pipeline.general.logger.level)
        for problem in diagnostics.problems:
            progress.warning(str(problem))
        fresh = "nothing to resume, so starting" if options.resumes else "starting"
        progress.note(f"{'resuming' if exists else fresh} task {folder.root}")
        if backup:  # it ends last, so that the outcome is uploaded too
            stack.enter_context(_recording_a_failed_upload(reports))
            stack.enter_context(backup.following(reports.store, progress))
        stack.enter_context(_recording_the_outcome(reports, folder, progress))
        remove_leftovers(folder.root, "**/*")
        adopt_agenda(resume_plan, reports)
        _save_config(pipeline, reports, timetable.running_time)
        timetable.open(reports, progress)
        runner = StepRunner(pipeline, resume_plan.seed, options.retry_failed, reports, progress, timetable)
        for step in steps:
            runner.run(step)
    return folder.root


def _task_exists(folder: TaskFolder, options: Options) -> bool:
    if folder.database.exists():
        if not options.resumes:
            raise InputError(
                f"{folder.root}: this task exists already; add --resume to continue it, or choose another id"
            )
        return True
    if options.from_step is not None:
        raise InputError(f"{folder.root}: there is no such task to go on from")
    # Only these can be there if a driver was killed before it had made the records.
    leftovers = {"logs", "output"}
    if folder.root.is_dir() and any(p.name[0] != "." and p.name not in leftovers for p in folder.root.iterdir()):
        raise InputError(f"{folder.root}: this folder holds other files and is not a task; choose another id")
    if folder.output.is_dir() and any(folder.output.iterdir()):
        raise InputError(f"{folder.root}: this folder holds results but no {folder.database.name}; choose another id")
    return False


def _with_stored_objectives(pipeline: Pipeline, from_step: str | None) -> Pipeline:
    """A step that goes on keeps the directions with which the task began, and one that runs afresh does not."""
    going_on = set(itertools.takewhile(lambda name: name != from_step, (step.name for step in pipeline.steps)))
    with ReportServer(pipeline.folder.root) as stored:
        objectives = {step.name: step.objectives for step in stored.store.steps() if step.name in going_on}
    return replace(pipeline, stored_objectives=objectives)


def _with_first_data_preparation(pipeline: Pipeline, stored: ReportServer) -> Pipeline:
    """A task prepares data as its first run did, so that no model is trained in one way and then in another."""
    if not (runs := stored.store.task().get("runs")):
        return pipeline
    return replace(pipeline, general=replace(pipeline.general, data_preparation=runs[0].get("data_preparation", 1)))


def _create(folder: TaskFolder, stack: ExitStack) -> None:
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        stack.enter_context(exclusive(folder.lock))
    except OSError as error:
        raise InputError(f"cannot create the task folder {folder.root}: {error.strerror}") from error
    if folder.database.exists():
        raise InputError(f"{folder.root}: another process has just created this task")


def _save_config(pipeline: Pipeline, reports: ReportServer, spent: float) -> None:
    config = pipeline.root.plain()
    as_json = pipeline.file_name.lower().endswith(".json")
    text = to_json(config, indent=2) if as_json else yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    write_text(pipeline.folder.output / pipeline.file_name, text)
    run = {
        "started": time.time(),
        "spent": spent,
        "data_preparation": pipeline.general.data_preparation,
        "config": config,
        "file": pipeline.file_name,
        "source": pipeline.source_name,
        "home": str(pipeline.home),
        "working_directory": str(Path.cwd()),
        "plugins": [str(plugin.path or plugin.module) for plugin in pipeline.plugins],
        **describe_environment(),
    }
    with reports.store.transaction():
        reports.store.save_task(runs=[*reports.store.task().get("runs", []), run])


@contextmanager
def _log(folder: TaskFolder) -> Iterator[Progress]:
    with (folder.logs / "pipeline.log").open("ab", buffering=0) as file:

        def write(line: str) -> None:
            with suppress(OSError):  # the records matter; the log is not worth stopping for
                file.write(f"{datetime.now().isoformat(' ', 'seconds')} {line}\n".encode())

        try:
            yield Lines(write)
        except BaseException as error:
            write(describe(error).encode(errors="backslashreplace").decode())
            raise


@contextmanager
def _recording_the_outcome(reports: ReportServer, folder: TaskFolder, progress: Progress) -> Iterator[None]:
    def record(status: Status, message: str | None) -> None:
        remove(folder.temp)
        write_reports_json(reports.store, folder)
        with reports.store.transaction(sync=True):
            reports.store.save_task(status=status, message=message)
        try:
            write_page(reports, has_driver=False)
        except Exception as error:  # it is only a view, and `vega report` writes it again
            progress.warning(f"warning: {folder.page} was not written: {describe(error)}")

    try:
        yield
    except BaseException as error:
        with suppress(OSError, sqlite3.Error):  # without a driver, "running" reads as "interrupted" anyway
            record(*((Status.FAILED, describe(error)) if is_failure(error, folder) else (Status.INTERRUPTED, None)))
        raise
    record(Status.FINISHED, None)


@contextmanager
def _recording_a_failed_upload(reports: ReportServer) -> Iterator[None]:
    try:
        yield
    except UploadFailed as error:
        with suppress(OSError, sqlite3.Error), reports.store.transaction(sync=True):
            reports.store.save_task(status=Status.FAILED, message=str(error))
        raise


@contextmanager
def _naming_a_full_disk(folder: TaskFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(error, folder.root):
            raise DiskFull(
                f"the disk that holds {folder.root} is full; nothing is lost, so make room and resume"
            ) from error
        if not isinstance(error, OSError | sqlite3.Error):
            raise
        raise RunFailed(f"cannot write to {folder.root}: {describe(error)}") from error
