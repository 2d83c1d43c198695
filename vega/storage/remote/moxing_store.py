"""OBS through `moxing`, which ModelArts puts in its images and logs in for the job."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vega.storage.remote.parallel import in_parallel
from vega.storage.remote.stores import Entry, Store


def platforms_moxing() -> Any:
    """Return its file interface, or None. The package of that name on PyPI is another, and has none."""
    try:
        files = getattr(importlib.import_module("moxing"), "file", None)
    except ImportError:
        return None
    return files if hasattr(files, "list_directory") else None


class MoxingStore(Store):
    origin = "moxing"
    login_advice = "check that the job may use this bucket"

    def __init__(self, files: Any, url: str) -> None:
        self._files, self._url = files, url.rstrip("/")

    def _path(self, name: str) -> str:
        return f"{self._url}/{name}" if name else self._url

    def listing(self) -> dict[str, Entry]:
        if not self._files.exists(self._url):
            return {}
        found = {}

        def look_at(name: str) -> None:
            if not (status := self._files.stat(self._path(name))).is_directory:
                found[name] = Entry(status.length, str(status.mtime_nsec))

        is_folder = self._files.is_directory(self._url)
        in_parallel(look_at, list(self._files.list_directory(self._url, recursive=True)) if is_folder else [""])
        return found

    def size(self, name: str) -> int:
        return int(self._files.get_size(self._existing(name)))

    def get(self, name: str, target: Path, advance: Callable[[int], None]) -> None:
        self._files.copy(self._existing(name), str(target))

    def put(self, source: Path, name: str) -> None:
        self._files.copy(str(source), self._path(name))

    def remove(self, name: str) -> None:
        if self._files.exists(self._path(name)):
            self._files.remove(self._path(name), recursive=False)

    def _existing(self, name: str) -> str:
        if not self._files.exists(self._path(name)):
            raise FileNotFoundError(self._path(name))
        return self._path(name)
