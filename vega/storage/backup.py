"""Bringing a backup up to a still of its task folder.

A copy of a task folder elsewhere, from which the task can be resumed whenever an upload is cut off.

Each file has two places: its own name, and that name under `.spare/`. New content goes to the one that the manifest
does not name, and writing the manifest then switches all files at once.
What a backup holds, and which backups a task folder has seen.
A task folder as it is at one instant. Files are held by hard links, so taking one copies no checkpoint.
Making a task folder from its backup.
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
from vega.storage.remote.transfers import Missing, Remote, TransferFailed, Wanted, Watcher, require_plain_names

MANIFEST_NAME = "backup.json"
FORMAT_VERSION = 1
SPARE = ".spare/"

Stamp = tuple[int, int]  # a file's size, and when it was last written
_SMALL_BYTES = 4 * 2**20


class Stored(NamedTuple):
    size: int
    stamp: Stamp
    spare: bool

    def place(self, name: str) -> str:
        return SPARE * self.spare + name


@dataclass(frozen=True, kw_only=True)
class Manifest:
    task: str  # tells two tasks of one id apart
    writer: str  # the run that wrote it
    number: int  # among that run's
    files: dict[str, Stored]
    links: dict[str, str]
    empty_folders: list[str]

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT_VERSION, **vars(self)}).encode()


def read_manifest(remote: Remote) -> Manifest | None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            remote.get(wanted := Wanted(MANIFEST_NAME, None, Path(scratch, MANIFEST_NAME)))
        except Missing:
            return None
        content = wanted.target.read_bytes()
    try:
        fields = json.loads(content)
        if (version := fields.pop("format")) > FORMAT_VERSION:
            raise TransferFailed(f"{remote.url} was written in format {version} by a newer vega-nas; upgrade to use it")
        files = {name: Stored(size, tuple(stamp), spare) for name, (size, stamp, spare) in fields["files"].items()}
        return Manifest(**fields | {"files": files})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TransferFailed(f"{remote.url}/{MANIFEST_NAME} is not the manifest of a task's backup") from error


@dataclass
class Lineage:
    """The manifests that a folder has written or was restored from. It is at least as far on as any of them."""

    task: str = field(default_factory=lambda: uuid.uuid4().hex)
    seen: dict[str, int] = field(default_factory=dict)  # by writer, the highest number

    @classmethod
    def of(cls, folder: TaskFolder) -> "Lineage":
        path = folder.backup / "lineage.json"
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def save(self, folder: TaskFolder) -> None:
        folder.backup.mkdir(exist_ok=True)
        with atomic_write(folder.backup / "lineage.json", durable=True) as file:
            file.write(json.dumps(asdict(self)).encode())

    def includes(self, manifest: Manifest) -> bool:
        return self.seen.get(manifest.writer, -1) >= manifest.number


@dataclass(frozen=True)
class FolderSnapshot:
    stamps: dict[str, Stamp] = field(default_factory=dict)
    held: dict[str, Path] = field(default_factory=dict)  # those that may have to be uploaded
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def take_still(
    folder: TaskFolder, copy_records: Callable[[Path], None], stored: Mapping[str, Stored]
) -> FolderSnapshot:
    """Call it right after a commit. Files may then be ahead of the records only as they may be after a kill."""
    drop_snapshot(folder)
    (holding := _holding(folder)).mkdir(parents=True)
    still, records = FolderSnapshot(), folder.database.name
    copy_records(holding / records)
    still.held[records], still.stamps[records] = holding / records, stamp_of(holding / records)
    left_out = (folder.temp.name, folder.backup.name, folder.lock.name, MANIFEST_NAME)

    def visit(parent: str, prefix: str) -> None:
        with os.scandir(parent) as scan:
            entries = [entry for entry in scan if not (entry.name[0] == "." and entry.name.endswith(".partial"))]
        if not entries:
            still.empty_folders.append(prefix.rstrip("/"))
        for entry in entries:
            if prefix or not (entry.name in left_out or entry.name.startswith(records)):
                with suppress(FileNotFoundError):  # a worker has just removed it
                    look_at(entry, prefix + entry.name)

    def look_at(entry: os.DirEntry[str], name: str) -> None:
        status = entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode):
            visit(entry.path, f"{name}/")
        elif stat.S_ISLNK(status.st_mode):
            still.links[name] = str(Path(entry.path).readlink())
        elif stat.S_ISREG(status.st_mode):
            stamp, known = (status.st_size, status.st_mtime_ns), stored.get(name)
            if known is None or known.stamp != stamp or known.spare:
                still.held[name] = _hold(Path(entry.path), holding / str(len(still.held)))
                stamp = stamp_of(still.held[name])
            still.stamps[name] = stamp

    visit(str(folder.root), "")
    return still


def drop_snapshot(folder: TaskFolder) -> None:
    remove(_holding(folder))


def _holding(folder: TaskFolder) -> Path:
    return folder.backup / "held"


def _hold(source: Path, target: Path) -> Path:
    try:
        target.hardlink_to(source)
    except OSError:  # this file system has no links
        shutil.copy2(source, target)
    return target


def is_log(name: str) -> bool:
    """No resume reads a log, so it is simply overwritten."""
    return name.startswith("logs/")


class Sender:
    def __init__(self, remote: Remote, folder: TaskFolder, found: Manifest | None) -> None:
        self._remote, self._folder = remote, folder
        self._lineage, self._writer = Lineage.of(folder), uuid.uuid4().hex
        self.stored: Mapping[str, Stored] = found.files if found else {}

    def send(self, still: FolderSnapshot, is_last: bool) -> bool:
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

    def _switch(self, still: FolderSnapshot, names: list[str]) -> None:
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

    def _commit(self, files: dict[str, Stored], still: FolderSnapshot) -> None:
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


def restore(remote: Remote, manifest: Manifest, folder: TaskFolder, watch: Watcher) -> Path | None:
    """The folder appears whole or not at all. Returns where whatever was in its place has been moved."""
    require_plain_names([*manifest.files, *manifest.links, *manifest.empty_folders], remote.url)
    # The name is always the same, so that its lock keeps a second restore out and a cut one leaves nothing for long.
    partial = TaskFolder(folder.root.with_name(f".{folder.root.name}.partial"))
    try:
        partial.root.mkdir(parents=True, exist_ok=True)
        with exclusive(partial.lock):
            for leftover in set(partial.root.iterdir()) - {partial.lock}:
                remove(leftover)
            _download(remote, manifest, partial.root, watch)
            Lineage(manifest.task, {manifest.writer: manifest.number}).save(partial)
            aside = _set_aside(folder)
            partial.root.replace(folder.root)
    except OSError as error:
        raise InputError(f"cannot restore {remote.url} to {folder.root}: {error.strerror}") from error
    return aside


def _download(remote: Remote, manifest: Manifest, root: Path, watch: Watcher) -> None:
    files = manifest.files.items()
    remote.get_all([Wanted(f.place(name), None if is_log(name) else f.size, root / name) for name, f in files], watch)
    for name, file in files:  # so that they are not taken for new, and uploaded again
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
