"""Files appear whole, by rename, or not at all."""

import errno
import gzip
import hashlib
import io
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from vega.errors import DiskFull, causes
from vega.storage.plain_data import to_json

_FULL = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_FULL_BYTES = 64 * 1024
_KEPT_LETTERS = 50  # of a name within its partial name, which must fit 255 bytes


def partial_path(path: Path) -> Path:
    """Return a hidden name beside `path` that no other writer has, for a file or folder that is not whole yet."""
    return path.with_name(f".{path.name[:_KEPT_LETTERS]}.{uuid.uuid4().hex}.partial")


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Give the name under which to make a file or folder, and move that to `path` if the block ends without an error.

    Several threads and processes may do this at once, and the last to finish wins. A durable result also survives a
    power cut, which views of the records need not.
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
    """Open a file for writing, as `replacing` does."""
    with replacing(path, durable=durable) as partial, partial.open("wb") as file:
        yield file


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Remove what killed writers left half made of the files in a folder that match a glob pattern.

    The caller holds a lock that keeps living writers away.
    """
    subfolders, _, name = pattern.rpartition("/")
    for path in list(folder.glob(str(Path(subfolders, f".{name}.{'[0-9a-f]' * 32}.partial")))):
        remove(path)


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value) + "\n")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target, durable=True) as file:
        shutil.copyfileobj(original, file)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def unzipped(file: io.BufferedReader) -> io.BufferedReader:
    """Go by content, since browsers unpack a download and keep its name."""
    return cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if file.peek(3).startswith(b"\x1f\x8b\x08") else file


def file_digest(path: Path, algorithm: str = "sha256") -> str:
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
    """Return a path as a user would type it here."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
