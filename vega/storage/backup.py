"""The remote backup of a task folder, from which the task can be resumed even if an upload was cut off.

The driver takes a `FolderSnapshot`, a `BackupUploader` sends it, and `restore` makes a task folder again. Each file has
two places in the backup: its own name, and that name under `.spare/`. New content goes to the one that the manifest
does not name, and writing the manifest then switches all files at once.
"""

import itertools
import json
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from vega.errors import InputError
from vega.storage.files import atomic_write, exclusive, remove
from vega.storage.layout import TaskFolder
from vega.storage.remote.stores import in_parallel
from vega.storage.remote.transfers import FileRequest, NotFound, ProgressCallback, RemoteFiles, TransferFailed

_MANIFEST_NAME = "backup.json"
FORMAT_VERSION = 1
_SPARE = ".spare/"
_HELD = "held"
_SMALL_BYTES = 4 * 2**20  # a file up to this size is always copied before it is uploaded

_Stamp = tuple[int, int]  # a file's size, and when it was last written


class StoredFile(NamedTuple):
    """A manifest's entry for a file: its stored size, its local size and mtime, and whether it is under `.spare/`."""

    size: int
    stamp: _Stamp
    spare: bool


@dataclass(frozen=True)
class Manifest:
    """The list of the files, links and empty folders in a backup. Its fields are the keys of `backup.json`."""

    task: str  # tells two tasks of one id apart
    writer: str  # the run that wrote it
    number: int  # counts that run's manifests
    files: dict[str, StoredFile]
    links: dict[str, str]
    empty_folders: list[str]


def read_manifest(remote: RemoteFiles) -> Manifest | None:
    """Download a backup's manifest, or return None if there is no backup yet."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, _MANIFEST_NAME)
        try:
            remote.get(FileRequest(_MANIFEST_NAME, None, path))
        except NotFound:
            return None
        content = path.read_bytes()
    try:
        fields = json.loads(content)
        if (version := fields.pop("format")) > FORMAT_VERSION:
            raise TransferFailed(f"{remote.url} was written in format {version} by a newer vega-nas; upgrade to use it")
        files = {name: StoredFile(size, tuple(stamp), spare) for name, (size, stamp, spare) in fields["files"].items()}
        return Manifest(**fields | {"files": files})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TransferFailed(f"{remote.url}/{_MANIFEST_NAME} is not the manifest of a task's backup") from error


@dataclass
class BackupHistory:
    """The backup versions that a task folder wrote or was restored from, to tell whether the backup is newer."""

    task: str = field(default_factory=lambda: uuid.uuid4().hex)
    seen: dict[str, int] = field(default_factory=dict)  # by writer, the highest number

    @classmethod
    def of(cls, folder: TaskFolder) -> "BackupHistory":
        """Read a folder's history, or start one if it has never been backed up."""
        path = folder.backup / "lineage.json"
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def save(self, folder: TaskFolder) -> None:
        """Write the history into the folder, durably."""
        folder.backup.mkdir(exist_ok=True)
        with atomic_write(folder.backup / "lineage.json", durable=True) as file:
            file.write(json.dumps(asdict(self)).encode())

    def includes(self, manifest: Manifest) -> bool:
        """Tell whether the folder already has all that this manifest's backup holds."""
        return self.seen.get(manifest.writer, -1) >= manifest.number


@dataclass(frozen=True)
class FolderSnapshot:
    """A task folder as it was at one instant. Files are held by hard links, so no checkpoint is copied."""

    stamps: dict[str, _Stamp] = field(default_factory=dict)
    held: dict[str, Path] = field(default_factory=dict)  # links to the files that may have to be uploaded
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)


def take_snapshot(
    folder: TaskFolder, copy_records: Callable[[Path], None], stored: Mapping[str, StoredFile]
) -> FolderSnapshot:
    """Freeze a task folder for upload, hard-linking files that differ from `stored`. `copy_records` copies SQLite.

    Call it right after a commit. Files can then be ahead of the records only as they can be after a kill.
    """
    drop_snapshot(folder)
    holding, records = folder.backup / _HELD, folder.database.name
    holding.mkdir(parents=True)
    copy_records(holding / records)
    snapshot = FolderSnapshot({records: _stamp_of(holding / records)}, {records: holding / records})
    left_out = (folder.temp.name, folder.backup.name, folder.lock.name, _MANIFEST_NAME)

    def visit(parent: str, prefix: str) -> None:
        with os.scandir(parent) as scan:
            entries = [entry for entry in scan if not (entry.name[0] == "." and entry.name.endswith(".partial"))]
        if not entries:
            snapshot.empty_folders.append(prefix.rstrip("/"))
        for entry in entries:
            if prefix or not (entry.name in left_out or entry.name.startswith(records)):
                with suppress(FileNotFoundError):  # a worker has just removed it
                    look_at(entry, prefix + entry.name)

    def look_at(entry: os.DirEntry[str], name: str) -> None:
        status = entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode):
            visit(entry.path, f"{name}/")
        elif stat.S_ISLNK(status.st_mode):
            snapshot.links[name] = str(Path(entry.path).readlink())
        elif stat.S_ISREG(status.st_mode):
            stamp, known = (status.st_size, status.st_mtime_ns), stored.get(name)
            if known is None or known.stamp != stamp or known.spare:
                snapshot.held[name] = _hold(Path(entry.path), holding / str(len(snapshot.held)))
                stamp = _stamp_of(snapshot.held[name])
            snapshot.stamps[name] = stamp

    visit(str(folder.root), "")
    return snapshot


def drop_snapshot(folder: TaskFolder) -> None:
    """Remove the hard links that kept the last folder snapshot's files for the upload."""
    remove(folder.backup / _HELD)


class BackupUploader:
    """Uploads the changed files of a task folder to its backup. `stored` lists the files last seen in the backup."""

    def __init__(self, remote: RemoteFiles, folder: TaskFolder, found: Manifest | None) -> None:
        self._remote, self._folder = remote, folder
        self._history, self._writer = BackupHistory.of(folder), uuid.uuid4().hex
        self.stored: Mapping[str, StoredFile] = found.files if found else {}

    def upload(self, snapshot: FolderSnapshot, is_last: bool) -> bool:
        """Upload a snapshot. Return False, with nothing sent, if it lacks files that the backup needs; take another."""
        # Read the manifest again: an upload that seemed to fail may have arrived, or another run taken over.
        found = read_manifest(self._remote)
        if found and not self._history.includes(found):
            raise TransferFailed(f"another run has written to {self._remote.url}, so this one leaves it alone")
        self.stored = found.files if found else {}
        uploaded = {name: file.stamp for name, file in self.stored.items()}
        changed = [name for name, stamp in snapshot.stamps.items() if uploaded.get(name) != stamp]
        if not snapshot.held.keys() >= set(changed):
            return False
        self._upload_and_commit(snapshot, changed)
        # Move results out of the spare place, since people look for them by name. In the end, move everything.
        results = f"{self._folder.output.name}/"
        spare = [name for name, file in self.stored.items() if file.spare and name in snapshot.held]
        if misplaced := [name for name in spare if is_last or name.startswith(results)]:
            self._upload_and_commit(snapshot, misplaced)
        return True

    def _upload_and_commit(self, snapshot: FolderSnapshot, names: list[str]) -> None:
        before = self.stored
        files = {name: before[name] for name in snapshot.stamps if name in before}

        def upload(name: str) -> None:
            spare = name in before and not before[name].spare and not _is_log(name)
            size = self._put(snapshot.held[name], _place(name, spare))
            files[name] = StoredFile(size, snapshot.stamps[name], spare)

        in_parallel(upload, names)
        self._commit(files, snapshot)
        unused = [name for name in before if name not in files]
        still_spare = {name for name, file in files.items() if file.spare}
        unused += [_SPARE + name for name, file in before.items() if file.spare and name not in still_spare]
        in_parallel(self._remote.remove, unused)

    def _put(self, held: Path, place: str) -> int:
        """Upload a file and return its size. A link does not stop writes in place, so a changing file is copied."""
        stamp = _stamp_of(held)
        if stamp[0] > _SMALL_BYTES:
            try:
                self._remote.put(held, place)
            except TransferFailed:
                if _stamp_of(held) == stamp:
                    raise
            if _stamp_of(held) == stamp:
                return stamp[0]
        frozen = shutil.copyfile(held, held.with_name(f"{held.name}.frozen"))
        self._remote.put(frozen, place)
        return frozen.stat().st_size

    def _commit(self, files: dict[str, StoredFile], snapshot: FolderSnapshot) -> None:
        history = self._history
        number = history.seen[self._writer] = history.seen.get(self._writer, 0) + 1
        history.save(self._folder)  # first, so that the folder knows every manifest of its own that may exist
        manifest = Manifest(history.task, self._writer, number, files, snapshot.links, snapshot.empty_folders)
        path = self._folder.backup / _MANIFEST_NAME
        path.write_bytes(json.dumps({"format": FORMAT_VERSION, **vars(manifest)}).encode())
        self._remote.put(path, _MANIFEST_NAME)
        path.unlink()
        self.stored = files


def restore(remote: RemoteFiles, manifest: Manifest, folder: TaskFolder, watch: ProgressCallback) -> Path | None:
    """Download a backup as the task folder, atomically. Return where an existing folder was moved to, or None."""
    remote.require_plain_names([*manifest.files, *manifest.links, *manifest.empty_folders])
    # The name is fixed, so that its lock keeps a second restore out, and the next clears up after one that was cut.
    partial = TaskFolder(folder.root.with_name(f".{folder.root.name}.partial"))
    try:
        partial.root.mkdir(parents=True, exist_ok=True)
        with exclusive(partial.lock):
            for leftover in set(partial.root.iterdir()) - {partial.lock}:
                remove(leftover)
            _download(remote, manifest, partial.root, watch)
            BackupHistory(manifest.task, {manifest.writer: manifest.number}).save(partial)
            aside = _set_aside(folder)
            partial.root.replace(folder.root)
    except OSError as error:
        raise InputError(f"cannot restore {remote.url} to {folder.root}: {error.strerror}") from error
    return aside


def _download(remote: RemoteFiles, manifest: Manifest, root: Path, watch: ProgressCallback) -> None:
    files = manifest.files.items()
    requests = [FileRequest(_place(name, f.spare), None if _is_log(name) else f.size, root / name) for name, f in files]
    remote.get_all(requests, watch)
    for name, file in files:  # with their old times, so that they are not uploaded again
        os.utime(root / name, ns=(file.stamp[1], file.stamp[1]))
    for name in [*manifest.empty_folders, *(link.rpartition("/")[0] for link in manifest.links)]:
        (root / name).mkdir(parents=True, exist_ok=True)
    for name, target in manifest.links.items():  # last, so that nothing is written through one
        (root / name).symlink_to(target)


def _set_aside(folder: TaskFolder) -> Path | None:
    if not folder.root.is_dir() or not any(folder.root.iterdir()):
        return None
    names = (folder.root.with_name(f"{folder.root.name}.superseded-{number}") for number in itertools.count(1))
    with exclusive(folder.lock):
        return folder.root.rename(next(path for path in names if not path.exists()))


def _stamp_of(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _hold(source: Path, target: Path) -> Path:
    try:
        target.hardlink_to(source)
    except OSError:  # this file system has no links
        shutil.copy2(source, target)
    return target


def _is_log(name: str) -> bool:
    """Tell whether a file is a log, which is simply overwritten since no resume reads it."""
    return name.startswith("logs/")


def _place(name: str, spare: bool) -> str:
    return _SPARE + name if spare else name
