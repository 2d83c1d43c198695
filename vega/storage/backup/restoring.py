"""Making a task folder from its backup."""

import itertools
import os
from pathlib import Path

from vega.errors import InputError
from vega.storage.backup.manifest import Lineage, Manifest
from vega.storage.backup.sending import is_log
from vega.storage.files import remove
from vega.storage.layout import TaskFolder
from vega.storage.lock import exclusive
from vega.storage.remote.transfers import Remote, Wanted, Watcher, require_plain_names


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
