"""Copies of a function trainer's folder, one made at each report.

A kill can land while the function rewrites its state, or between that and its report. Going back to the copy makes
the folder agree with the records again.
"""

import os
import shutil
import time
from pathlib import Path

from vega.storage.files import partial_path, remove, replacing, sync

STATE_FOLDER = ".state"
_CLOCK_GRAIN_SECONDS = 2  # a file this young can change without its time stamp changing


class SavedState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies = folder / STATE_FOLDER
        self._settled: dict[Path, tuple[tuple[int, int], Path]] = {}

    def save(self, next_epoch: int) -> bool:
        """Copy the folder, unless it has always been empty."""
        if not self._folder.is_dir() or not any(self._folder.iterdir()):
            return False
        target = self._copies / str(next_epoch)
        earlier, self._settled = self._settled, {}

        def copy(source: str, destination: str) -> None:
            status = Path(source).stat()
            stamp = (status.st_size, status.st_mtime_ns)
            known, twin = earlier.get(Path(source), (None, None))
            if not (known == stamp and twin and _link(twin, destination)):
                shutil.copy2(source, destination)
                sync(Path(destination))
            if time.time() - status.st_mtime > _CLOCK_GRAIN_SECONDS:
                self._settled[Path(source)] = stamp, target / Path(destination).relative_to(partial)

        with replacing(target, durable=True) as partial:
            shutil.copytree(self._folder, partial, True, shutil.ignore_patterns(STATE_FOLDER), copy)
            remove(target)
        return True

    def forget_before(self, epoch: int) -> None:
        for older in (number for number in self._numbers() if number < epoch):
            self._discard(older)

    def restore(self, next_epoch: int) -> int:
        """Put the folder back as it was before an epoch, and return the epoch from which to go on."""
        if not self._folder.is_dir():
            return next_epoch
        numbers = self._numbers()
        usable = max((number for number in numbers if number <= next_epoch), default=None)
        for path in list(self._folder.iterdir()):
            if path != self._copies:
                remove(path)
        if usable is not None:
            shutil.copytree(self._copies / str(usable), self._folder, symlinks=True, dirs_exist_ok=True)
        # Only later copies: either the first is not on record yet, or a power cut took the last records.
        start = usable if usable is not None else 0 if numbers else next_epoch
        for later in (number for number in numbers if number > next_epoch and start):
            self._discard(later)
        return start

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self._copies.glob("*") if path.name.isdecimal()]

    def _discard(self, number: int) -> None:
        doomed = partial_path(self._copies / str(number))  # renamed first, so that no half copy has a number
        remove((self._copies / str(number)).rename(doomed))


def _link(existing: Path, new: str) -> bool:
    try:
        os.link(existing, new)
    except OSError:
        return False
    return True
