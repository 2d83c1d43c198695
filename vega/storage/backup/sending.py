"""Bringing a backup up to a still of its task folder."""

import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from vega.storage.backup.manifest import MANIFEST_NAME, SPARE, Lineage, Manifest, Stored, read_manifest
from vega.storage.backup.still import Still, stamp_of
from vega.storage.layout import TaskFolder
from vega.storage.remote.parallel import in_parallel
from vega.storage.remote.transfers import Remote, TransferFailed

_SMALL_BYTES = 4 * 2**20


def is_log(name: str) -> bool:
    """No resume reads a log, so it is simply overwritten."""
    return name.startswith("logs/")


class Sender:
    def __init__(self, remote: Remote, folder: TaskFolder, found: Manifest | None) -> None:
        self._remote, self._folder = remote, folder
        self._lineage, self._writer = Lineage.of(folder), uuid.uuid4().hex
        self.stored: Mapping[str, Stored] = found.files if found else {}

    def send(self, still: Still, is_last: bool) -> bool:
        """Return False, and send nothing, if the backup is not as the still assumed. Another still then knows."""
        self._look()
        changed = [name for name, stamp in still.stamps.items() if not self._has(name, stamp)]
        if not still.held.keys() >= set(changed):
            return False
        self._switch(still, changed)
        # People look for results under their own names, and in the end for everything.
        results = f"{self._folder.output.name}/"
        astray = [name for name, file in self.stored.items() if file.spare and (is_last or name.startswith(results))]
        if astray := [name for name in astray if name in still.held]:
            self._switch(still, astray)
        return True

    def _has(self, name: str, stamp: tuple[int, int]) -> bool:
        return name in self.stored and self.stored[name].stamp == stamp

    def _look(self) -> None:
        """A manifest whose upload seemed to fail may have arrived, and another machine may have taken over."""
        found = read_manifest(self._remote)
        if found and not self._lineage.includes(found):
            raise TransferFailed(f"another run has written to {self._remote.url}, so this one leaves it alone")
        self.stored = found.files if found else {}

    def _switch(self, still: Still, names: list[str]) -> None:
        before = self.stored
        files = {name: before[name] for name in still.stamps if name in before}

        def upload(name: str) -> None:
            spare = name in before and not before[name].spare and not is_log(name)
            size = self._put(still.held[name], SPARE * spare + name)
            files[name] = Stored(size, still.stamps[name], spare)

        in_parallel(upload, names)
        self._commit(files, still)
        unused = [name for name in before if name not in files]
        unused += [SPARE + name for name, file in before.items() if file.spare and not files.get(name, _GONE).spare]
        in_parallel(self._remote.remove, unused)

    def _put(self, held: Path, place: str) -> int:
        """A link does not keep a file from being written in place, as a log is. Such a one is copied first."""
        stamp = stamp_of(held)
        if stamp[0] > _SMALL_BYTES:
            try:
                self._remote.put(held, place)
            except TransferFailed:
                if stamp_of(held) == stamp:
                    raise
            if stamp_of(held) == stamp:
                return stamp[0]
        frozen = shutil.copyfile(held, held.with_name(f"{held.name}.frozen"))
        self._remote.put(frozen, place)
        return frozen.stat().st_size

    def _commit(self, files: dict[str, Stored], still: Still) -> None:
        lineage = self._lineage
        number = lineage.seen[self._writer] = lineage.seen.get(self._writer, 0) + 1
        lineage.save(self._folder)  # first, so that the folder knows every manifest of its own that may exist
        manifest = Manifest(
            task=lineage.task,
            writer=self._writer,
            number=number,
            files=files,
            links=still.links,
            empty_folders=still.empty_folders,
        )
        (path := self._folder.backup / MANIFEST_NAME).write_bytes(manifest.to_bytes())
        self._remote.put(path, MANIFEST_NAME)
        path.unlink()
        self.stored = files


_GONE = Stored(0, (0, 0), spare=False)
