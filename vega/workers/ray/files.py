"""Keeping a trial's folder alike on two hosts, by sending what has changed."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from vega.storage.files import atomic_write, remove

_Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Changes:
    written: dict[str, bytes] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    def apply(self, folder: Path) -> None:
        """What is new comes first, so that a crash in between leaves a state to go on from."""
        for name, content in self.written.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / name, durable=True) as file:
                file.write(content)
        for name in self.removed:
            remove(folder / name)


class Mirror:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[str, _Stamp | None] = {}

    def mark_sent(self) -> None:
        self._sent = self._stamps()

    def changes(self) -> Changes:
        before, self._sent = self._sent, self._stamps()
        changed = (name for name, stamp in self._sent.items() if stamp and stamp != before.get(name))
        written = {name: (self._folder / name).read_bytes() for name in changed}
        return Changes(written, [name for name in before if name not in self._sent])

    def _stamps(self) -> dict[str, _Stamp | None]:
        """A folder has None."""
        stamps: dict[str, _Stamp | None] = {}
        for parent, folders, files in os.walk(self._folder):
            for name in (*folders, *files):
                if not (path := Path(parent, name)).is_symlink():
                    status = path.stat()
                    stamp = None if name in folders else (status.st_size, status.st_mtime_ns, status.st_ino)
                    stamps[str(path.relative_to(self._folder))] = stamp
        return stamps
