"""Opening the task's SQLite file safely on any file system, and its format."""

import sqlite3
from contextlib import closing
from pathlib import Path

from vega.errors import InputError
from vega.storage.files import replacing
from vega.storage.filesystem import is_local

FORMAT_VERSION = 1
_APPLICATION_ID = 0x56454741  # "VEGA"
_BUSY_SECONDS = 30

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


def in_memory() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.executescript(_SCHEMA)
    return connection


def open_for_reading(path: Path) -> sqlite3.Connection:
    if not path.is_file():
        raise InputError(f"{path.parent}: not a task folder, since it has no {path.name}")
    connection = _connect(path)
    connection.execute("PRAGMA query_only = ON")
    return connection


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open or create the file. The caller holds the task's lock."""
    if not path.exists():
        with replacing(path, durable=True) as partial, closing(sqlite3.connect(partial, isolation_level=None)) as fresh:
            fresh.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
    connection = _connect(path)
    # The write-ahead log is many times faster, but needs memory that is shared with readers on other hosts.
    connection.execute(f"PRAGMA journal_mode = {'WAL' if is_local(path.parent) else 'DELETE'}")
    return connection


def close_writer(connection: sqlite3.Connection) -> None:
    """Leave one plain file, which opens anywhere. If a reader or a full disk prevents that, the log stays valid."""
    with closing(connection):
        try:
            connection.execute("PRAGMA busy_timeout = 200")
            connection.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError:
            pass


def _connect(path: Path) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?mode=rw"  # SQLite falls back to reading if the file is protected
    try:
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=_BUSY_SECONDS)
        application, version = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: cannot open the task's records: {error}") from error
    if application != _APPLICATION_ID or version > FORMAT_VERSION:
        connection.close()
        if application != _APPLICATION_ID:
            raise InputError(f"{path}: this file does not hold a task's records")
        raise InputError(
            f"{path}: written in format {version} by a newer vega-nas; this one reads up to {FORMAT_VERSION}. "
            "Upgrade vega-nas to open it"
        )
    return connection
