"""ReportServer: the one writer of a task's records. It lives in the driver and opens no port."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.config.node import nest
from vega.registry.scope import current_scope
from vega.report import views
from vega.report.models import Model, read_models
from vega.report.ranking import pareto_front
from vega.report.records import Status, StepRecord, TrialRecord
from vega.report.store import RecordStore, close_writer, open_for_reading, open_for_writing
from vega.report.views import ReportRecord, vega_fields
from vega.storage.layout import TaskFolder

if TYPE_CHECKING:
    import polars as pl


class ReportServer:
    """Queries a task's records: `ReportServer(task_dir)` any task, `ReportServer()` the one that is running."""

    store: RecordStore
    folder: TaskFolder | None
    _owns_store = False

    def __init__(self, task_dir: str | os.PathLike[str] | None = None) -> None:
        if task_dir is None:
            try:
                scope = current_scope()
            except LookupError:
                raise LookupError("no pipeline is running; open a task with ReportServer(task_dir)") from None
            if scope.reports is not None:
                self.store, self.folder = scope.reports.store, scope.reports.folder
                return
            task_dir = scope.task_dir
        self.folder = TaskFolder(Path(task_dir or "").expanduser().absolute())
        self.store, self._owns_store = RecordStore(open_for_reading(self.folder.database)), True

    @classmethod
    @contextmanager
    def writing(cls, folder: TaskFolder | None) -> Iterator["ReportServer"]:
        """Open a task's records for writing, as only its driver may. Without a folder, they are kept in memory."""
        connection = open_for_writing(folder.database if folder else None)
        server = cls.__new__(cls)
        server.store, server.folder = RecordStore(connection), folder
        try:
            yield server
        finally:
            close_writer(connection)

    def __enter__(self) -> "ReportServer":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._owns_store:  # else it is the driver's
            self.store.close()

    def models(self, step_name: str) -> list[Model]:
        """Return a step's output models, best first."""
        folder = self.folder.step_output(step_name) if self.folder else None
        trials = (self.store.trial(step_name, trial) for trial in self.store.step(step_name).best)
        return [Model.of(trial, folder) for trial in trials if trial]

    def final_step(self) -> StepRecord | None:
        """Return the last step that has chosen a model."""
        return next((step for step in reversed(self.store.steps()) if step.best), None)

    def to_frame(self, step_name: str | None = None) -> "pl.DataFrame":
        """Return a row for each trial of a step, or of all steps."""
        from vega.report.frames import trials_frame  # polars is slow to import

        return trials_frame((s.name, s.best, self.store.trials(s.name)) for s in self._one_or_all(step_name))

    def epochs_frame(self, step_name: str | None = None) -> "pl.DataFrame":
        """Return a row for each epoch of each trial."""
        from vega.report.frames import epochs_frame

        return epochs_frame(self.store, self._one_or_all(step_name))

    def epochs(self, step_name: str, worker_id: int) -> list[dict[str, Any]]:
        """Return a trial's learning curve: each epoch's number and metrics."""
        return [{"epoch": epoch, **metrics} for epoch, metrics in self.store.epochs(step_name, worker_id).items()]

    def publish(self, step_name: str, trials: Iterable[TrialRecord]) -> None:
        """Make these trials the step's output models: write their files to its output folder, then record their ids."""
        task = self.folder
        models = [Model.of(trial, task.weights_folder(step_name, trial.id) if task else None) for trial in trials]
        if task:
            views.publish(task.step_output(step_name), models)
        self.store.update_step(step_name, best=[model.id for model in models])

    # The rest are the queries that Vega's plug-ins use.

    @property
    def all_records(self) -> list[ReportRecord]:
        """The records of every trial of every step."""
        return [record for step in self.store.steps() for record in self.get_step_records(step.name)]

    def get_step_records(self, step_name: str | None = None) -> list[ReportRecord]:
        """Return the records of a step's trials. The default is the running step, or else the last."""
        step_name = self._or_current(step_name)
        return self._as_vega(step_name, self.store.trials(step_name))

    def get_record(self, step_name: str, worker_id: int) -> ReportRecord:
        """Return the record of one trial, or raise LookupError."""
        if (trial := self.store.trial(step_name, int(worker_id))) is None:
            raise LookupError(f"step {step_name!r} has no trial {worker_id}")
        return self._as_vega(step_name, [trial])[0]

    def get_last_record(self) -> ReportRecord | None:
        """Return the record of the task's last trial, if it has any."""
        return next(reversed(self.all_records), None)

    def get_pareto_front_records(
        self,
        step_name: str | None = None,
        nums: int | None = None,
        selected_key: Sequence[int] | None = None,
        choice: object = None,
    ) -> list[ReportRecord]:
        """Return the Pareto front, best first, of the ids in `selected_key` if given. `choice` picks one at random."""
        step_name = self._or_current(step_name)
        front = self._front(step_name, selected_key)
        return self._as_vega(step_name, [random.choice(front)] if choice and front else front)

    def pareto_front(self, step_name: str | None = None) -> list[ReportRecord]:
        """Return the records of a step's Pareto front, best first."""
        return self.get_pareto_front_records(step_name)

    def print_best(self, step_name: str | None = None) -> list[dict[str, object]]:
        """Return the id and the performance of each trial on a step's Pareto front. It prints nothing."""
        return [{"worker_id": r.worker_id, "performance": r.performance} for r in self.pareto_front(step_name)]

    def output_pareto_front(self, step_name: str) -> None:
        """Publish a step's Pareto front as its result."""
        self.publish(step_name, self._front(step_name))

    def output_step_all_records(self, step_name: str) -> None:
        """Publish all of a step's finished trials as its result."""
        self.publish(step_name, (trial for trial in self.store.trials(step_name) if trial.status is Status.FINISHED))

    @staticmethod
    def load_records_from_model_folder(folder: str | os.PathLike[str]) -> list[ReportRecord]:
        """Return a record for each model in a step's output folder."""
        records = []
        for model in read_models(Path(folder)):
            fields = {"desc": model.desc, "hps": nest(model.hps), "performance": model.performance}
            weights = str(model.weights) if model.weights else None
            records.append(ReportRecord(worker_id=model.id, weights_file=weights, **fields))
        return records

    def _front(self, step_name: str, among: Sequence[int] | None = None) -> list[TrialRecord]:
        trials = (trial for trial in self.store.trials(step_name) if among is None or trial.id in among)
        step = self.store.step(step_name)
        return pareto_front(trials, step.objectives, step.constraints)

    def _one_or_all(self, step_name: str | None) -> list[StepRecord]:
        return self.store.steps() if step_name is None else [self.store.step(step_name)]

    def _or_current(self, step_name: str | None) -> str:
        try:
            return step_name or current_scope().step_name
        except LookupError:
            return self.store.steps()[-1].name

    def _as_vega(self, step_name: str, trials: Iterable[TrialRecord]) -> list[ReportRecord]:
        objectives = self.store.step(step_name).objectives
        return [ReportRecord(**vega_fields(step_name, trial, objectives, self.folder)) for trial in trials]
