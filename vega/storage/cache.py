"""The disk cache of prepared data, whose files are made once for all workers, tasks and runs on this machine."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vega.errors import InputError
from vega.storage.files import remove_leftovers, replacing

KEPT_BYTES = 20 * 2**30  # besides the file that is being made


def cache_folder() -> Path:
    """Return the user's cache folder for vega-nas, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vega-nas"


def prepared_folder() -> Path:
    """Return the folder for prepared data: in the cache, or a temporary one if the home folder cannot be written."""
    for folder in (cache_folder() / "prepared", Path(tempfile.gettempdir(), f"vega-nas-{os.getuid()}")):
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):
                return folder
    raise InputError(f"cannot write to {cache_folder()}; set XDG_CACHE_HOME to a folder that can be written")


def free_bytes() -> int:
    """Return how much room is left for prepared data."""
    return shutil.disk_usage(prepared_folder()).free


def prepared_path(key: object) -> Path:
    """Return the path of the cached file for `key`, whether or not the file exists yet."""
    return prepared_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.data"


def made_once(key: object, make: Callable[[Path], None]) -> Path:
    """Return the cached file for `key`, calling `make(path)` if it is missing. Other processes wait for that call."""
    path = prepared_path(key)
    with path.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _drop_least_used(path.parent)
            remove_leftovers(path.parent, path.name)
            with replacing(path, durable=True) as partial:
                make(partial)
        path.touch()
    return path


def _drop_least_used(folder: Path) -> None:
    """Remove the least recently used files beyond the size limit. A process that has one open can still read it."""
    with suppress(FileNotFoundError):
        kept = 0
        for path in sorted(folder.glob("*.data"), key=lambda path: -path.stat().st_mtime):
            is_newest = not kept
            kept += path.stat().st_size
            if kept > KEPT_BYTES and not is_newest:
                path.unlink()
