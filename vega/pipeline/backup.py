"""Backing up a task folder: uploads run in the background, after commits to the records."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vega.config.diagnostics import blame
from vega.errors import InputError, UploadFailed, describe
from vega.pipeline.check import DownloadLines
from vega.pipeline.load import Pipeline
from vega.report.progress import Progress
from vega.report.records import StepRecord, TrialRecord
from vega.report.store import RecordStore
from vega.storage import backup
from vega.storage.layout import TaskFolder
from vega.storage.remote.transfers import AccessDenied, RemoteFiles, TransferFailed
from vega.storage.remote.urls import path_on_this_host

_PARTING_SECONDS = 20.0  # that an interrupted run gives its last upload; platforms kill a job soon after SIGTERM
_AFTER_FAILURE_SECONDS = 15.0
_REST_PER_STALL = 50  # so that taking snapshots costs the driver at most a fiftieth of its time


class Backup(Progress):
    """Uploads a task as it runs. The driver captures the folder's state after a commit, and a thread sends it."""

    def __init__(self, remote: RemoteFiles, folder: TaskFolder, found: backup.Manifest | None, interval: float) -> None:
        self._remote, self._folder, self._interval = remote, folder, interval
        self._uploader = backup.BackupUploader(remote, folder, found)
        self._thread: threading.Thread | None = None
        self._due = 0.0  # when the next upload should begin
        self._rested = 0.0  # before which none may
        self._failure: str | None = None
        self._warned = self._is_sent = False

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._due = 0.0

    def step_ended(self, step: StepRecord) -> None:
        self._due = 0.0

    @contextmanager
    def following(self, store: RecordStore, progress: Progress) -> Iterator[None]:
        """Back up during the block and once more after it. Raises UploadFailed only if nothing else failed."""
        self._store, self._progress = store, progress
        try:
            with store.listening(self._committed):
                yield
        except BaseException as error:
            if failure := self._finish(None if isinstance(error, Exception) else _PARTING_SECONDS):
                progress.warning(f"warning: the backup is not up to date: {failure}")
            raise
        if failure := self._finish(None):
            comfort = f"Nothing is lost: all is in {self._folder.root}, and a resume uploads it"
            raise UploadFailed(f"the backup is not up to date: {failure}. {comfort}")
        progress.note(f"backed up to {self._remote.url}")

    def _committed(self) -> None:
        if self._thread and self._thread.is_alive():
            return
        if self._warned != bool(self._failure):
            self._warned = not self._warned
            failing = f"warning: the backup has failed: {self._failure}. The run goes on, and tries again"
            self._progress.warning(failing if self._failure else f"uploads to {self._remote.url} work again")
        if time.monotonic() >= max(self._due, self._rested):
            self._begin(is_last=False)

    def _begin(self, is_last: bool) -> None:
        begun, self._is_sent = time.monotonic(), False
        self._due = begun + self._interval
        try:
            snapshot = backup.take_snapshot(self._folder, self._store.copy_to, self._uploader.stored)
        except (OSError, sqlite3.Error) as error:
            return self._fail(f"cannot prepare an upload from {self._folder.root}: {describe(error)}")
        self._rested = begun + (time.monotonic() - begun) * _REST_PER_STALL
        self._thread = threading.Thread(target=self._send, args=(snapshot, is_last), daemon=True)
        self._thread.start()

    def _send(self, snapshot: backup.FolderSnapshot, is_last: bool) -> None:
        try:
            self._is_sent, self._failure = self._uploader.upload(snapshot, is_last), None
            if not self._is_sent:
                self._due = 0.0
        except Exception as error:
            self._fail(describe(error))
        finally:
            with suppress(OSError):
                backup.drop_snapshot(self._folder)

    def _fail(self, reason: str) -> None:
        self._failure, self._due = reason, 0.0
        self._rested = time.monotonic() + min(self._interval, _AFTER_FAILURE_SECONDS)

    def _finish(self, patience: float | None) -> str | None:
        """Upload all that is left. Return why the backup is not up to date, if it is not."""
        deadline = None if patience is None else time.monotonic() + patience

        def is_idle() -> bool:
            if self._thread:
                self._thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))
            return not (self._thread and self._thread.is_alive())

        for _ in range(2):
            if is_idle():
                self._begin(is_last=True)
            if not is_idle():
                return f"the last upload took more than {patience:g} seconds"
            if self._is_sent or self._failure:
                return self._failure
        return f"{self._remote.url} keeps changing"


def open_backup(pipeline: Pipeline, resumes: bool, display: Progress) -> Backup | None:
    """Return the task's `Backup`, or None if it has none. A resume first restores the folder if the backup is newer."""
    settings, folder = pipeline.general.task, pipeline.folder
    if settings.backup_base_path is None:
        return None
    with blame(pipeline.root["general"]["task"]["backup_base_path"]):
        url = f"{settings.backup_base_path.rstrip('/')}/{folder.root.name}"
        if (near := path_on_this_host(url)) and near.resolve().is_relative_to(folder.root.resolve()):
            raise InputError("would put the backup inside the task folder itself; name another place")
        remote, is_here = RemoteFiles(url), folder.database.exists()
        try:
            found = backup.read_manifest(remote)
        except TransferFailed as error:
            if isinstance(error, AccessDenied) or (resumes and not is_here):  # a fresh start would hide its task
                raise
            found = None  # each upload looks again
            display.warning(f"warning: the backup cannot be reached yet: {error}")
        history = backup.BackupHistory.of(folder)
        if found and not is_here and not resumes:
            raise InputError(f"{url} holds this task already; add --resume to continue it, or choose another id")
        if found and is_here and found.task != history.task:
            raise InputError(f"{url} holds another task of this id; choose another place for the backup")
        if found and resumes and not (is_here and history.includes(found)):
            if aside := backup.restore(remote, found, folder, DownloadLines(url, display)):
                display.warning(f"warning: the backup is further on than the folder here, which is now {aside}")
            display.note(f"restored the task from {url}")
    return Backup(remote, folder, found, settings.backup_seconds)
