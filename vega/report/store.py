"""The SQLite file that holds a task's records: its format, opening it safely on any file system, and all SQL."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from vega.errors import InputError
from vega.report.records import Metrics, Status, StepRecord, TrialRecord
from vega.storage.files import is_local, replacing

FORMAT_VERSION = 1
_APPLICATION_ID = 0x56454741  # "VEGA"
_BUSY_SECONDS = 30
_MERGE_WAIT_MILLISECONDS = 200

_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
BEGIN;
CREATE TABLE task (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE steps (
    key INTEGER PRIMARY KEY, name TEXT NOT NULL, generation INTEGER NOT NULL DEFAULT 0, record TEXT NOT NULL,
    UNIQUE (name, generation));
CREATE TABLE trials (
    step INTEGER NOT NULL REFERENCES steps, id INTEGER NOT NULL, status TEXT NOT NULL, record TEXT NOT NULL,
    PRIMARY KEY (step, id));
CREATE TABLE epochs (
    step INTEGER NOT NULL REFERENCES steps, trial INTEGER NOT NULL, epoch INTEGER NOT NULL, metrics TEXT NOT NULL,
    PRIMARY KEY (step, trial, epoch)) WITHOUT ROWID;
CREATE TABLE journal (
    position INTEGER PRIMARY KEY, step INTEGER NOT NULL REFERENCES steps, kind TEXT NOT NULL, entry TEXT NOT NULL);
COMMIT;
"""
_SYNC_INTERVAL_SECONDS = 1.0
_STEP = "(SELECT key FROM steps WHERE name = ? AND generation = 0)"
_Record = TypeVar("_Record", StepRecord, TrialRecord)


class RecordStore:
    """Reads and writes a task's records in SQLite. Rows of a step that was run again stay, as a generation above 0."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._has_wal = connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal"
        self._synced_at = 0.0
        self._listeners: list[Callable[[], None]] = []

    def close(self) -> None:
        """Close the connection to the file."""
        self._connection.close()

    @contextmanager
    def transaction(self, *, sync: bool = False) -> Iterator[None]:
        """Commit the block atomically. Commits survive a kill; one a second, and any with `sync`, a power cut too."""
        now = time.monotonic()
        sync = self._has_wal and (sync or now - self._synced_at > _SYNC_INTERVAL_SECONDS)
        if self._has_wal:
            self._connection.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
        if sync:
            self._synced_at = now
        try:
            self._connection.execute("BEGIN")
            yield
            self._connection.execute("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._connection.execute("ROLLBACK")
        for listener in self._listeners:
            listener()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Run the block in a read transaction, so that all its queries see the records as of one instant."""
        self._connection.execute("BEGIN")
        try:
            yield
        finally:
            self._connection.execute("ROLLBACK")

    @contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener` after each commit in the block. The task is resumable at those points, as a backup needs."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def merge_log(self) -> None:
        """Empty the write-ahead log into the database, unless a reader or a full disk prevents that."""
        self._connection.execute(f"PRAGMA busy_timeout = {_MERGE_WAIT_MILLISECONDS}")
        with suppress(sqlite3.OperationalError):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def copy_to(self, path: Path) -> None:
        """Copy the database to `path` as a single SQLite file, without a write-ahead log."""
        with closing(sqlite3.connect(path, isolation_level=None)) as copy:
            copy.execute("PRAGMA synchronous = OFF")
            self._connection.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")

    def task(self) -> dict[str, Any]:
        """Return the facts of the task as a whole, such as its status, its seed and its runs."""
        return {key: json.loads(value) for key, value in self._connection.execute("SELECT key, value FROM task")}

    def last_run(self) -> dict[str, Any]:
        """Return the settings, versions and machine of the task's latest start or resume."""
        runs: list[dict[str, Any]] = self.task().get("runs") or [{}]
        return runs[-1]

    def save_task(self, **facts: object) -> None:
        """Store facts of the task as a whole, and leave its others as they are."""
        rows = [(key, json.dumps(value)) for key, value in facts.items()]
        self._connection.executemany("INSERT OR REPLACE INTO task VALUES (?, ?)", rows)

    def update_task(self, *, sync: bool = False, **facts: object) -> None:
        """Store facts of the task as a whole, as `save_task` does, but in a transaction of their own."""
        with self.transaction(sync=sync):
            self.save_task(**facts)

    def steps(self) -> list[StepRecord]:
        """Return the records of all steps, in the pipeline's order."""
        rows = self._connection.execute("SELECT record FROM steps WHERE generation = 0")
        return sorted((_load(StepRecord, text) for (text,) in rows), key=lambda step: step.position)

    def step(self, name: str) -> StepRecord:
        """Return a step's record, or raise LookupError."""
        row = self._connection.execute(f"SELECT record FROM steps WHERE key = {_STEP}", (name,)).fetchone()
        if row is None:
            raise LookupError(f"the task has no step named {name!r}")
        return _load(StepRecord, row[0])

    def save_step(self, step: StepRecord) -> None:
        """Store a step's record, in place of any earlier one."""
        self._connection.execute(
            "INSERT INTO steps (name, record) VALUES (?, ?) "
            "ON CONFLICT (name, generation) DO UPDATE SET record = excluded.record",
            (step.name, json.dumps(vars(step))),
        )

    def update_step(self, name: str, **changes: Any) -> StepRecord:
        """Change fields of a step's record in a transaction of its own, and return the new record."""
        step = replace(self.step(name), **changes)
        with self.transaction(sync=True):
            self.save_step(step)
        return step

    def forget_step(self, name: str) -> None:
        """Drop a step that never started."""
        self._connection.execute(f"DELETE FROM steps WHERE key = {_STEP}", (name,))

    def set_aside(self, names: list[str]) -> int:
        """Archive the records of steps that are to run again under a new generation number, and return that number."""
        (generation,) = self._connection.execute("SELECT coalesce(max(generation), 0) + 1 FROM steps").fetchone()
        rows = [(generation, name) for name in names]
        self._connection.executemany(f"UPDATE steps SET generation = ? WHERE key = {_STEP}", rows)
        return int(generation)

    def trials(self, step: str) -> Iterator[TrialRecord]:
        """Return a step's trials in the order of their ids."""
        rows = self._connection.execute(f"SELECT record FROM trials WHERE step = {_STEP} ORDER BY id", (step,))
        return (_load(TrialRecord, text) for (text,) in rows.fetchall())

    def trial(self, step: str, trial: int) -> TrialRecord | None:
        """Return one trial of a step, or None if it has no such trial."""
        query = f"SELECT record FROM trials WHERE step = {_STEP} AND id = ?"
        row = self._connection.execute(query, (step, trial)).fetchone()
        return _load(TrialRecord, row[0]) if row else None

    def trial_counts(self, step: str) -> dict[Status, int]:
        """Return how many of a step's trials are in each state."""
        query = f"SELECT status, count(*) FROM trials WHERE step = {_STEP} GROUP BY status"
        return {Status(status): count for status, count in self._connection.execute(query, (step,))}

    def save_trial(self, step: str, trial: TrialRecord) -> None:
        """Store a trial's record, in place of any earlier one."""
        self._connection.execute(
            f"INSERT INTO trials VALUES ({_STEP}, ?, ?, ?) "
            "ON CONFLICT (step, id) DO UPDATE SET status = excluded.status, record = excluded.record",
            (step, trial.id, trial.status.value, json.dumps(vars(trial))),
        )

    def interrupt_trials(self, step: str) -> None:
        """Mark a step's trials that are still on record as running as interrupted, after their driver has stopped."""
        query = f"SELECT record FROM trials WHERE step = {_STEP} AND status = ?"
        with self.transaction():
            for (text,) in self._connection.execute(query, (step, Status.RUNNING.value)).fetchall():
                self.save_trial(step, replace(_load(TrialRecord, text), status=Status.INTERRUPTED))

    def epochs(self, step: str, trial: int) -> dict[int, Metrics]:
        """Return a trial's metrics for each epoch, counted from 0."""
        query = f"SELECT epoch, metrics FROM epochs WHERE step = {_STEP} AND trial = ? ORDER BY epoch"
        return {epoch: json.loads(text) for epoch, text in self._connection.execute(query, (step, trial))}

    def epoch_count(self, step: str, trial: int) -> int:
        """Return how many of a trial's epochs are on record."""
        query = f"SELECT count(*) FROM epochs WHERE step = {_STEP} AND trial = ?"
        return int(self._connection.execute(query, (step, trial)).fetchone()[0])

    def save_epoch(self, step: str, trial: int, epoch: int, metrics: Metrics) -> None:
        """Store the metrics of one of a trial's epochs."""
        row = (step, trial, epoch, json.dumps(metrics))
        self._connection.execute(f"INSERT OR REPLACE INTO epochs VALUES ({_STEP}, ?, ?, ?)", row)

    def forget_epochs(self, step: str, trial: int) -> None:
        """Delete the epochs of a trial that starts again from nothing."""
        self._connection.execute(f"DELETE FROM epochs WHERE step = {_STEP} AND trial = ?", (step, trial))

    def journal(self, step: str) -> list[tuple[str, Any]]:
        """Return a step's proposals and results in the order in which they happened."""
        query = f"SELECT kind, entry FROM journal WHERE step = {_STEP} ORDER BY position"
        return [(kind, json.loads(text)) for kind, text in self._connection.execute(query, (step,))]

    def append_journal(self, step: str, kind: str, entry: object) -> None:
        """Add an entry, which must be fit for JSON, to the end of a step's journal."""
        row = (step, kind, json.dumps(entry))
        self._connection.execute(f"INSERT INTO journal (step, kind, entry) VALUES ({_STEP}, ?, ?)", row)


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Open a task's database read-only. Raises InputError if it is missing, not ours, or of a newer format."""
    if not path.is_file():
        raise InputError(f"{path.parent}: not a task folder, since it has no {path.name}")
    connection = _connect(path)
    connection.execute("PRAGMA query_only = ON")
    return connection


def open_for_writing(path: Path | None) -> sqlite3.Connection:
    """Open or create a task's database; the caller holds the task's lock. Without a path, it is kept in memory."""
    if path is None:
        return sqlite3.connect(":memory:", isolation_level=None).executescript(_SCHEMA).connection
    if not path.exists():
        with replacing(path, durable=True) as partial, closing(sqlite3.connect(partial, isolation_level=None)) as fresh:
            fresh.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
    connection = _connect(path)
    # The write-ahead log is many times faster, but needs memory that is shared with readers on other hosts.
    connection.execute(f"PRAGMA journal_mode = {'WAL' if is_local(path.parent) else 'DELETE'}")
    return connection


def close_writer(connection: sqlite3.Connection) -> None:
    """Close the database, first merging its write-ahead log unless a reader or a full disk prevents that."""
    with closing(connection), suppress(sqlite3.OperationalError):
        connection.execute(f"PRAGMA busy_timeout = {_MERGE_WAIT_MILLISECONDS}")
        connection.execute("PRAGMA journal_mode = DELETE")


def _connect(path: Path) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?mode=rw"  # SQLite falls back to reading if the file is protected
    try:
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_BUSY_SECONDS)
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: cannot open the task's records: {error}") from error
    if application == _APPLICATION_ID and version <= FORMAT_VERSION:
        return connection
    connection.close()
    if application != _APPLICATION_ID:
        raise InputError(f"{path}: this file does not hold a task's records")
    newer = f"written in format {version} by a newer vega-nas; this one reads up to {FORMAT_VERSION}"
    raise InputError(f"{path}: {newer}. Upgrade vega-nas to open it")


def _load(kind: type[_Record], text: str) -> _Record:
    fields = json.loads(text)
    return kind(**fields | {"status": Status(fields["status"])})
