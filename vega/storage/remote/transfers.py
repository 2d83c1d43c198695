"""Transfers that are tried again and checked, and whose errors name their cause and no secret."""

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
from vega.storage.remote.stores import Entry, in_parallel, open_store

Result = TypeVar("Result")

_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_LOGIN_ERRORS = ("PermissionError", "NoCredentialsError", "PartialCredentialsError")
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class TransferFailed(InputError):
    """A store could not be read or written."""


class Missing(TransferFailed):
    """The file, or its bucket, does not exist."""


class Refused(TransferFailed):
    """The credentials are missing, wrong or too weak."""


@dataclass(frozen=True, kw_only=True)
class Advance:
    files: int
    bytes: int
    all_files: int
    all_bytes: int


Watcher = Callable[[Advance], None]


@dataclass(frozen=True)
class Wanted:
    name: str
    size: int | None
    target: Path
    md5: str | None = None


class Remote:
    """The files below a URL."""

    def __init__(self, url: str) -> None:
        self.url, self._store = url.rstrip("/"), open_store(url)
        self.origin = self._store.origin
        attempts = os.environ.get("VEGA_STORAGE_ATTEMPTS", str(_ATTEMPTS)).strip()
        if not attempts.isdecimal() or not int(attempts):
            raise InputError(f"VEGA_STORAGE_ATTEMPTS must be a whole number from 1 up, not {attempts!r}")
        self._attempts = int(attempts)

    def listing(self) -> dict[str, Entry]:
        found = self._trying("list", "", self._store.listing)
        # Some tools mark a folder with an empty object of its name.
        folders = {name[:end] for name in found for end, letter in enumerate(name) if letter == "/"}
        folders |= {""} if len(found) > 1 else set()
        return {name: entry for name, entry in found.items() if entry.size or name not in folders}

    def get(self, wanted: Wanted, advance: Callable[[int], None] = lambda size: None) -> None:
        """The target appears only once it is whole, and has the checksum if one is wanted."""

        def attempt() -> None:
            wanted.target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(wanted.target) as partial:
                self._store.get(wanted.name, partial, advance)
                _compare_sizes(partial.stat().st_size, wanted.size)
                if wanted.md5 and (found := file_digest(partial, "md5")) != wanted.md5:
                    raise TransferFailed(
                        f"{masked(self.url)} has the MD5 checksum {found}, not {wanted.md5}; the download was discarded"
                    )

        self._trying("download", wanted.name, attempt)

    def get_all(self, files: list[Wanted], watch: Watcher) -> None:
        arrived, done, total = dict.fromkeys(files, 0), [], sum(file.size or 0 for file in files)

        def get(wanted: Wanted) -> None:
            self.get(wanted, lambda size: arrived.__setitem__(wanted, size))
            arrived[wanted] = wanted.size or arrived[wanted]
            done.append(wanted)

        def tell() -> None:
            watch(Advance(files=len(done), bytes=sum(arrived.values()), all_files=len(files), all_bytes=total))

        if files:
            tell()
            in_parallel(get, files, tell)
            tell()

    def put(self, source: Path, name: str) -> None:
        def attempt() -> None:
            self._store.put(source, name)
            _compare_sizes(self._store.size(name), source.stat().st_size)

        self._trying("upload", name, attempt)

    def remove(self, name: str) -> None:
        self._trying("remove", name, lambda: self._store.remove(name))

    def _trying(self, verb: str, name: str, action: Callable[[], Result]) -> Result:
        for attempt in itertools.count(1):
            try:
                return action()
            except TransferFailed:
                raise
            except Exception as error:  # each library has errors of its own
                reason = str(error).strip() if isinstance(error, OSError) else describe(error)
                what = masked(f"cannot {verb} {self.url}{'/' * bool(name)}{name}")
                reason = masked(" ".join(reason.split()) or type(error).__name__).rstrip(".")
                # Without its cause, so that no traceback shows a request.
                if any(type(cause).__name__ in _LOGIN_ERRORS for cause in causes(error)):
                    raise Refused(f"{what}: access was refused ({reason}); {self._store.login_advice}") from None
                if isinstance(error, FileNotFoundError) and not _is_disguised(error):
                    raise Missing(f"{what}: not found ({reason})") from None
                if attempt >= self._attempts or getattr(error, "errno", None) in _LASTING:
                    raise TransferFailed(f"{what}: {reason}" + f" (tried {attempt} times)" * (attempt > 1)) from None
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt - 1, 10), _LONGEST_PAUSE_SECONDS))
        raise AssertionError


def download(url: str, target: Path, md5: str) -> None:
    """Save one file whose checksum is known. A cut-off or wrong file is never left under the target's name."""
    Remote(url).get(Wanted("", None, target, md5))


def _is_disguised(error: FileNotFoundError) -> bool:
    """fsspec says that a file does not exist when its web server cannot be reached."""
    return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)


def _compare_sizes(found: int | None, expected: int | None) -> None:
    if found is not None and expected is not None and found != expected:
        raise OSError(f"{found:,} of its {expected:,} bytes arrived")


def require_plain_names(names: Iterable[str], url: str) -> None:
    """An object's name is free text, but here it becomes a path, which must stay inside its folder."""
    for name in names:
        if name and {"", ".", ".."} & set(name.split("/")):
            raise TransferFailed(f"{url}: the object {name!r} cannot be a file, since a part of it is empty, . or ..")
