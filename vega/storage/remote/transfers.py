"""Uploads and downloads that are retried and checked, and whose errors name their cause and no secret."""

import errno
import itertools
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from vega.errors import InputError, causes, describe
from vega.storage.files import file_digest, replacing
from vega.storage.plain_data import masked
from vega.storage.remote.stores import FileInfo, in_parallel, open_store

Result = TypeVar("Result")

_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_LOGIN_ERRORS = ("PermissionError", "NoCredentialsError", "PartialCredentialsError")
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class TransferFailed(InputError):
    """A store could not be read or written."""


class NotFound(TransferFailed):
    """The file, or its bucket, does not exist."""


class AccessDenied(TransferFailed):
    """The credentials are missing, wrong or too weak."""


@dataclass(frozen=True, kw_only=True)
class DownloadProgress:
    """How many of a download's files and bytes have arrived so far."""

    files: int
    bytes: int
    all_files: int
    all_bytes: int


ProgressCallback = Callable[[DownloadProgress], None]


@dataclass(frozen=True)
class FileRequest:
    """A remote file to download: its name, where to put it, and the size and checksum to expect, if known."""

    name: str
    size: int | None
    target: Path
    md5: str | None = None


class RemoteFiles:
    """The files below a URL. Every operation is retried, and raises TransferFailed if it still fails."""

    def __init__(self, url: str) -> None:
        self.url, self._store = url.rstrip("/"), open_store(url)
        self.origin = self._store.origin
        attempts = os.environ.get("VEGA_STORAGE_ATTEMPTS", str(_ATTEMPTS)).strip()
        if not attempts.isdecimal() or not int(attempts):
            raise InputError(f"VEGA_STORAGE_ATTEMPTS must be a whole number from 1 up, not {attempts!r}")
        self._attempts = int(attempts)

    def listing(self) -> dict[str, FileInfo]:
        """Return every file at or below the URL, by its relative name."""
        found = self._with_retries("list", "", self._store.listing)
        # Some tools mark a folder with an empty object of its name.
        folders = {name[:end] for name in found for end, letter in enumerate(name) if letter == "/"}
        if len(found) > 1:
            folders.add("")
        return {name: entry for name, entry in found.items() if entry.size or name not in folders}

    def get(self, request: FileRequest, on_bytes: Callable[[int], None] = lambda size: None) -> None:
        """Download one file. The target appears only once it is whole and has passed its checks."""

        def attempt() -> None:
            request.target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(request.target) as partial:
                self._store.get(request.name, partial, on_bytes)
                _compare_sizes(partial.stat().st_size, request.size)
                if request.md5 and (found := file_digest(partial, "md5")) != request.md5:
                    wrong = f"has the MD5 checksum {found}, not {request.md5}"
                    raise TransferFailed(f"{masked(self.url)} {wrong}; the download was discarded")

        self._with_retries("download", request.name, attempt)

    def get_all(self, files: list[FileRequest], watch: ProgressCallback) -> None:
        """Download several files at once, and tell `watch` of the progress now and then."""
        arrived, total = dict.fromkeys(files, 0), sum(file.size or 0 for file in files)
        done: list[FileRequest] = []

        def get(request: FileRequest) -> None:
            self.get(request, lambda size: arrived.update({request: size}))
            arrived[request] = request.size or arrived[request]
            done.append(request)

        def tell() -> None:
            watch(DownloadProgress(files=len(done), bytes=sum(arrived.values()), all_files=len(files), all_bytes=total))

        if files:
            tell()
            in_parallel(get, files, tell)
            tell()

    def put(self, source: Path, name: str) -> None:
        """Upload one file, and check that all of it has arrived."""

        def attempt() -> None:
            self._store.put(source, name)
            _compare_sizes(self._store.size(name), source.stat().st_size)

        self._with_retries("upload", name, attempt)

    def remove(self, name: str) -> None:
        """Remove one file, if it exists."""
        self._with_retries("remove", name, lambda: self._store.remove(name))

    def require_plain_names(self, names: Iterable[str]) -> None:
        """Raise TransferFailed for an object's name that, taken as a path, would not stay inside its folder."""
        for name in names:
            if name and {"", ".", ".."} & set(name.split("/")):
                reason = "since a part of it is empty, . or .."
                raise TransferFailed(f"{self.url}: the object {name!r} cannot be a file, {reason}")

    def _with_retries(self, verb: str, name: str, action: Callable[[], Result]) -> Result:
        for attempt in itertools.count(1):
            try:
                return action()
            except TransferFailed:
                raise
            except Exception as error:  # each library has errors of its own
                reason = str(error).strip() if isinstance(error, OSError) else describe(error)
                what = masked(f"cannot {verb} {self.url}/{name}" if name else f"cannot {verb} {self.url}")
                reason = masked(" ".join(reason.split()) or type(error).__name__).rstrip(".")
                # Without its cause, so that no traceback shows a request.
                if any(type(cause).__name__ in _LOGIN_ERRORS for cause in causes(error)):
                    raise AccessDenied(f"{what}: access was refused ({reason}); {self._store.login_advice}") from None
                if isinstance(error, FileNotFoundError) and not _is_disguised(error):
                    raise NotFound(f"{what}: not found ({reason})") from None
                if attempt >= self._attempts or getattr(error, "errno", None) in _LASTING:
                    tries = f" (tried {attempt} times)" if attempt > 1 else ""
                    raise TransferFailed(f"{what}: {reason}{tries}") from None
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt - 1, 10), _LONGEST_PAUSE_SECONDS))
        raise AssertionError


def download(url: str, target: Path, md5: str) -> None:
    """Save one file whose checksum is known. A cut-off or wrong file is never left under the target's name."""
    RemoteFiles(url).get(FileRequest("", None, target, md5))


def _is_disguised(error: FileNotFoundError) -> bool:
    """fsspec says that a file does not exist when its web server cannot be reached."""
    return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)


def _compare_sizes(found: int | None, expected: int | None) -> None:
    if found is not None and expected is not None and found != expected:
        raise OSError(f"{found:,} of its {expected:,} bytes arrived")
