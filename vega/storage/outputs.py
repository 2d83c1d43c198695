"""Deciding whether a command may write to the file that a user has named."""

from collections.abc import Callable
from pathlib import Path

from vega.errors import InputError
from vega.storage.layout import TaskFolder


def require_replaceable(path: Path, kind: str, is_that_kind: Callable[[Path], bool]) -> None:
    """Raise InputError unless the path is free, or holds an earlier output of the same kind, such as "a report".

    A slip of the keyboard must never cost someone their data or a task's records.
    """
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")
    if not path.is_file():  # nothing yet, or a pipe
        return
    try:
        is_in_a_task = any(TaskFolder(folder).database.exists() for folder in path.resolve().parents)
        is_placeholder = path.stat().st_size == 0 and not is_in_a_task  # as `mktemp` leaves; a task's lock is empty too
        if is_placeholder or is_that_kind(path):
            return
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    raise InputError(f"{path} exists and does not hold {kind}, so it is not replaced; name another file")


def first_bytes(path: Path, count: int = 4096) -> bytes:
    """Return the start of a file, which is enough to tell what wrote it."""
    with path.open("rb") as file:
        return file.read(count)
