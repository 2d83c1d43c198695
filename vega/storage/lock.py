"""One driver per task. The kernel frees the lock when its holder dies, so it is never stale."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from vega.errors import InputError

_PATIENCE_SECONDS = 0.5  # `vega status` holds the lock for an instant


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    with path.open("ab") as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _acquire(file, fcntl.LOCK_EX, path):
            if time.monotonic() > deadline:
                raise InputError(f"{path.parent}: this task is running in another process; `vega status` shows it")
            time.sleep(0.02)
        yield


def is_held(path: Path) -> bool:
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
        raise InputError(
            f"{path.parent}: this file system cannot lock files ({error.strerror}); "
            "mount it with locking, or choose another --output"
        ) from error
    return True
