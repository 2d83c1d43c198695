"""Local files: writing them whole or not at all, locking them, and refusing to overwrite a user's data."""

import errno
import fcntl
import gzip
import hashlib
import io
import os
import shutil
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, cast

import psutil

from vega.errors import DiskFull, InputError, causes
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json

_FULL = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_FULL_BYTES = 64 * 1024
_KEPT_LETTERS = 50  # of a name within its partial name, which must fit 255 bytes
_LOCAL = frozenset("apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs overlay ramfs tmpfs xfs zfs".split())  # noqa: SIM905
_PATIENCE_SECONDS = 0.5  # `vega status` holds the lock for an instant


def partial_path(path: Path) -> Path:
    """Return a unique hidden path next to `path`, at which to write a file or folder before renaming it."""
    return path.with_name(f".{path.name[:_KEPT_LETTERS]}.{uuid.uuid4().hex}.partial")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, and move that to `path` if the block ends without an error.

    Several threads and processes may do this at once, and the last to finish wins. A durable result also survives a
    power cut, which files that can be regenerated from the records need not.
    """
    partial = partial_path(path)
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):  # the first error is the one to report
            remove(partial)
        raise
    if durable:
        sync(path.parent)


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a file for writing that takes the place of `path` only once it is whole, as with `replacing`."""
    with replacing(path, durable=durable) as partial, partial.open("wb") as file:
        yield file


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Remove the `.partial` files that killed writers left in a folder, for the names that match a glob pattern.

    The caller holds a lock that keeps living writers away.
    """
    subfolders, _, name = pattern.rpartition("/")
    for path in list(folder.glob(str(Path(subfolders, f".{name}.{'[0-9a-f]' * 32}.partial")))):
        remove(path)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write a text atomically, in UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    """Write a value atomically, as strict JSON."""
    write_text(path, to_json(value) + "\n")


def copy_file(source: Path, target: Path) -> None:
    """Copy a file's content atomically, so that the copy also survives a power cut."""
    with source.open("rb") as original, atomic_write(target, durable=True) as file:
        shutil.copyfileobj(original, file)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def unzipped(file: io.BufferedReader) -> io.BufferedReader:
    """Return a reader that unpacks the file if it is gzipped. Names mislead, since browsers unpack downloads."""
    return cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if file.peek(3).startswith(b"\x1f\x8b\x08") else file


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    """Return the checksum of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def is_disk_full(error: BaseException, folder: Path | None) -> bool:
    """Tell whether an error came from a full disk. Libraries often disguise that, so look at the disk too."""
    for cause in causes(error):
        if isinstance(cause, DiskFull) or (isinstance(cause, OSError) and cause.errno in _FULL):
            return True
        if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return True
    with suppress(OSError):
        usage = shutil.disk_usage(folder) if folder else None
        return usage is not None and usage.total > 0 and usage.free < _NEARLY_FULL_BYTES
    return False


def nearby(path: Path) -> Path:
    """Return a path relative to the working directory if it lies below that, for showing to the user."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def is_local(path: Path) -> bool:
    """Tell whether a path is known to be on this host's own disk. Anything unknown counts as shared."""
    resolved = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    # Reversed, since the last of several mounts on one point is the one in force.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _LOCAL


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold a task's lock for the block, or raise InputError. The kernel frees it if we die, so it is never stale."""
    with path.open("ab") as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _acquire(file, fcntl.LOCK_EX, path):
            if time.monotonic() > deadline:
                raise InputError(f"{path.parent}: this task is running in another process; `vega status` shows it")
            time.sleep(0.02)
        yield


def is_held(path: Path) -> bool:
    """Tell whether a process holds the lock that `exclusive` takes."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return not _acquire(file, fcntl.LOCK_SH, path)


def _acquire(file: IO[bytes], mode: int, path: Path) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        advice = "mount it with locking, or choose another --output"
        raise InputError(f"{path.parent}: this file system cannot lock files ({error.strerror}); {advice}") from error
    return True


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


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, which is enough to tell what wrote it."""
    with path.open("rb") as file:
        return file.read(4096)
