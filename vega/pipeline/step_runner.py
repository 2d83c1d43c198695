"""Running one step, unless its results stand."""

import sqlite3
import time
import traceback
from contextlib import suppress
from dataclasses import replace

from vega.errors import RunFailed, VegaError, describe
from vega.pipeline.check import CheckedStep
from vega.pipeline.forecasters import step_context
from vega.pipeline.load import Pipeline
from vega.pipeline.resume import finish_moving, set_aside
from vega.pipeline.timetable import Timetable
from vega.registry.scope import entered
from vega.report.progress import Progress
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.report.views import write_reports_json
from vega.seeding import PrivateRandomness
from vega.steps.handover import record_handover
from vega.steps.inputs import models_digest
from vega.storage.files import is_disk_full
from vega.storage.layout import TaskFolder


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
        outlook = step.outlook
        context = replace(
            step_context(self._pipeline, step, self._seed, self._reports),
            inputs=self._reports.models(outlook.input_step) if outlook.input_step else outlook.input_models or [],
            progress=self._progress,
            retry_failed=self._retry_failed,
        )
        context = self._timetable.enter(context, record)
        with entered(context.scope()), PrivateRandomness(context.seed).active():
            record_handover(context, step.component(**step.arguments).do())

    def _record_for_current_inputs(self, step: CheckedStep) -> StepRecord:
        """Return the step's record, or a fresh one if earlier steps now hand it other models."""
        record = self._store.step(step.name)
        inputs = {name: models_digest(self._reports.models(name)) for name in step.outlook.reads_steps}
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
