"""What a backup holds, and which backups a task folder has seen."""

import json
import tempfile
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from vega.storage.files import atomic_write
from vega.storage.layout import TaskFolder
from vega.storage.remote.transfers import Missing, Remote, TransferFailed, Wanted

MANIFEST_NAME = "backup.json"
FORMAT_VERSION = 1
SPARE = ".spare/"

Stamp = tuple[int, int]  # a file's size, and when it was last written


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
