"""A task folder as it is at one instant. Files are held by hard links, so taking one copies no checkpoint."""

import os
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vega.storage.backup.manifest import MANIFEST_NAME, Stamp, Stored
from vega.storage.files import remove
from vega.storage.layout import TaskFolder


@dataclass(frozen=True)
class Still:
    stamps: dict[str, Stamp] = field(default_factory=dict)
    held: dict[str, Path] = field(default_factory=dict)  # those that may have to be uploaded
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def take_still(folder: TaskFolder, copy_records: Callable[[Path], None], stored: Mapping[str, Stored]) -> Still:
    """Call it right after a commit. Files may then be ahead of the records only as they may be after a kill."""
    drop_still(folder)
    (holding := _holding(folder)).mkdir(parents=True)
    still, records = Still(), folder.database.name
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


def drop_still(folder: TaskFolder) -> None:
    remove(_holding(folder))


def _holding(folder: TaskFolder) -> Path:
    return folder.backup / "held"


def _hold(source: Path, target: Path) -> Path:
    try:
        target.hardlink_to(source)
    except OSError:  # this file system has no links
        shutil.copy2(source, target)
    return target
