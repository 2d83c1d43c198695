"""This node's copies of remote files. One process downloads while the others wait on a lock.

Each URL has a folder in the cache, with a subfolder for each version of its files. A subfolder gets its final name
only once its download is complete.
"""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit

from vega.config.node import Node
from vega.errors import InputError
from vega.storage.cache import prepared_folder
from vega.storage.files import remove, write_json, write_text
from vega.storage.remote.stores import FileInfo
from vega.storage.remote.transfers import FileRequest, NotFound, ProgressCallback, RemoteFiles, TransferFailed
from vega.storage.remote.urls import map_file_urls, path_on_this_host, scheme_of

RUN_VARIABLE = "VEGA_DOWNLOADS"  # tells workers and ranks, on any node, what their driver has fetched
_INCOMING = "incoming"
_LONGEST_NAME_BYTES = 200
_MOVE_THE_CACHE = "set general.task.download_path to another folder"

_in_use: dict[Path, IO[bytes]] = {}  # shared locks, which keep other processes from removing what we read


@dataclass
class _Run:
    """What the processes of a run share about its downloads, as JSON in an environment variable."""

    cache: str | None = None
    fetched: dict[str, str] = field(default_factory=dict)  # by URL, the path within the cache


@contextmanager
def fetching_for_a_run(cache: str | None) -> Iterator[None]:
    """Within the block, pin each URL to its first download, so that all processes of the run read the same files."""
    before = os.environ.get(RUN_VARIABLE)
    os.environ[RUN_VARIABLE] = json.dumps(asdict(_Run(str(Path(cache).absolute()) if cache else None)))
    try:
        yield
    finally:
        os.environ.pop(RUN_VARIABLE, None)
        if before:
            os.environ[RUN_VARIABLE] = before
        while _in_use:
            _in_use.popitem()[1].close()


def with_local_paths(node: Node, *keys: str) -> Node:
    """Replace file URLs in a step's settings (`node`, found at `keys`) by downloaded paths, but only during a run."""
    if RUN_VARIABLE not in os.environ:
        return node
    return map_file_urls(node, lambda url: Node(local_path(url.value), url.origin), keys)


def local_path(
    location: str, watch: ProgressCallback = lambda _: None, waiting: Callable[[], None] = lambda: None
) -> str:
    """Return the local path for a path or URL, first downloading the file or folder to the cache if need be."""
    if scheme_of(location) is None:
        return location
    if (own := path_on_this_host(location)) is not None:
        return str(own)
    run = _Run(**json.loads(os.environ.get(RUN_VARIABLE, "{}")))
    cache = Path(run.cache) if run.cache else prepared_folder() / "downloads"
    known = run.fetched.get(location)
    try:
        if known and (cache / known).exists():
            _hold((cache / known).parent)
            return str(cache / known)
        path = _Download(location, cache).fetch(known, watch, waiting)
    except OSError as error:
        raise InputError(f"cannot keep {location} in {cache}: {error.strerror}; {_MOVE_THE_CACHE}") from error
    if RUN_VARIABLE in os.environ:
        run.fetched[location] = str(path.relative_to(cache))
        os.environ[RUN_VARIABLE] = json.dumps(asdict(run))
    return str(path)


class _Download:
    """Brings this node's copy of one URL up to date, under that URL's lock."""

    def __init__(self, url: str, cache: Path) -> None:
        self._remote = RemoteFiles(url)
        self._folder = cache / _digest([self._remote.url, self._remote.origin])
        # Readers go by a file's ending, and messages are clearer with a folder's own name.
        name = PurePosixPath(urlsplit(url).path if url.lower().startswith("http") else self._remote.url).name
        self._name = name if name.strip(".") and len(name.encode()) <= _LONGEST_NAME_BYTES else "data"

    def fetch(self, known: str | None, watch: ProgressCallback, waiting: Callable[[], None]) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        failure = self._folder / "failure"
        earlier_failure = _read(failure)
        with (self._folder / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting()
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (latest := _read(failure)) != earlier_failure:  # the download that we waited for
                raise TransferFailed(latest.partition("\n")[2])
            try:
                return self._bring_up_to_date(known, watch)
            except TransferFailed as error:
                write_text(failure, f"{uuid.uuid4()}\n{error}")
                raise

    def _bring_up_to_date(self, known: str | None, watch: ProgressCallback) -> Path:
        url, listing = self._remote.url, self._remote.listing()
        if not listing:
            raise NotFound(f"there is no file at or below {url}")
        self._remote.require_plain_names(listing)
        listed: dict[str, list[object]] = {name: [entry.size, entry.version] for name, entry in sorted(listing.items())}
        folder = self._folder / _digest(listed)
        if known and Path(known).parent.name != folder.name:
            raise TransferFailed(f"{url} has changed since this run began, so its nodes would read different files")
        if not folder.is_dir():
            self._download_missing(self._start_version(listed), listing, watch).rename(folder)
        self._download_missing(folder, listing, watch)  # someone may have cleaned up in it
        _hold(folder)
        for other in self._versions():
            if other != folder:
                _remove_unless_held(other)
        return folder / self._name

    def _versions(self) -> list[Path]:
        return [path.parent for path in self._folder.glob("*/.listing")]

    def _start_version(self, listed: dict[str, list[object]]) -> Path:
        """Start a new version with links to the unchanged files of earlier ones, and of a download that was cut off."""
        incoming, fresh = self._folder / _INCOMING, self._folder / f"{_INCOMING}.next"
        remove(fresh)
        fresh.mkdir()
        for earlier in self._versions():
            for name, facts in json.loads(_read(earlier / ".listing") or "{}").items():
                if listed.get(name) == facts:
                    with suppress(OSError):
                        target = fresh / self._name / name
                        target.parent.mkdir(parents=True, exist_ok=True)
                        target.hardlink_to(earlier / self._name / name)
        write_json(fresh / ".listing", listed)
        remove(incoming)
        return fresh.rename(incoming)

    def _download_missing(self, folder: Path, listing: dict[str, FileInfo], watch: ProgressCallback) -> Path:
        files = (FileRequest(name, entry.size, folder / self._name / name) for name, entry in listing.items())
        missing = [file for file in files if not _is_whole(file)]
        needed, free = sum(file.size or 0 for file in missing), shutil.disk_usage(folder).free
        if needed > free > 0:
            sizes = f"needs {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free in {self._folder.parent}"
            raise TransferFailed(f"{self._remote.url} {sizes}; {_MOVE_THE_CACHE}")
        self._remote.get_all(missing, watch)
        return folder


def _is_whole(file: FileRequest) -> bool:
    try:
        return file.size in (file.target.stat().st_size, None)
    except FileNotFoundError:
        return False


def _hold(version: Path) -> None:
    if version not in _in_use:
        _in_use[version] = (version / ".listing").open("rb")
        fcntl.flock(_in_use[version], fcntl.LOCK_SH)


def _remove_unless_held(version: Path) -> None:
    with suppress(OSError), (version / ".listing").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove(doomed := version.with_name(f"{_INCOMING}.next"))
        remove(version.rename(doomed))  # renamed first, so that no half version has a name


def _read(path: Path) -> str:
    return path.read_text("utf-8") if path.exists() else ""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
