"""The little that we ask of a store, and fsspec's way of giving it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vega.storage.files import copy_file

_VERSION_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "LastModified", "Last-Modified", "last_modified", "mtime")


@dataclass(frozen=True)
class Entry:
    size: int | None  # a web server need not say
    version: str = ""  # changes with the content


class Store(ABC):
    """The files below one URL, by their relative names. The name "" is that URL itself."""

    origin = ""  # what beside the URL decides which files these are
    login_advice = "check the credentials in the environment"

    @abstractmethod
    def listing(self) -> dict[str, Entry]: ...

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Raises FileNotFoundError, as `get` does."""

    @abstractmethod
    def get(self, name: str, target: Path, advance: Callable[[int], None]) -> None:
        """`advance` may be told how many bytes have come so far."""

    @abstractmethod
    def put(self, source: Path, name: str) -> None:
        """Readers see the old content or the new, never a part."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A missing file is no error."""


class FsspecStore(Store):
    def __init__(self, filesystem: Any, root: str) -> None:
        self._files, self._root = filesystem, root
        protocols = filesystem.protocol if isinstance(filesystem.protocol, tuple | list) else [filesystem.protocol]
        self._is_web = "http" in protocols
        # fsspec's asynchronous file systems are its object stores, which have no folders and write objects whole.
        self._has_folders = not filesystem.async_impl

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    def listing(self) -> dict[str, Entry]:
        if self._is_web:  # a page's links are no listing
            return {"": _entry(self._files.info(self._root))}
        try:
            found = self._files.find(self._root, detail=True)
        except PermissionError:  # a public bucket often lets anyone read a file, but nobody list its files
            if not self._files.isfile(self._root):
                raise
            found = {self._root: self._files.info(self._root)}
        prefix = self._root.rstrip("/")
        files = {path: info for path, info in found.items() if info["type"] == "file" and not path.endswith("/")}
        return {path.removeprefix(prefix).removeprefix("/"): _entry(info) for path, info in files.items()}

    def size(self, name: str) -> int | None:
        return _entry(self._files.info(self._path(name))).size

    def get(self, name: str, target: Path, advance: Callable[[int], None]) -> None:
        from fsspec.callbacks import Callback

        callback = Callback(hooks={"advance": lambda size, value, **_: advance(value)})
        self._files.get_file(self._path(name), str(target), callback=callback)

    def put(self, source: Path, name: str) -> None:
        path = self._path(name)
        if not self._has_folders:
            self._files.put_file(str(source), path)
            return
        self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._files.put_file(str(source), f"{path}.partial")
        self._files.mv(f"{path}.partial", path)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))


class FolderStore(FsspecStore):
    """A folder that is mounted here. Unlike fsspec's own writes, these survive a power cut."""

    login_advice = "check the folder's permissions"

    def put(self, source: Path, name: str) -> None:
        (target := Path(self._path(name))).parent.mkdir(parents=True, exist_ok=True)
        copy_file(source, target)

    def remove(self, name: str) -> None:
        super().remove(name)
        with suppress(OSError):  # one that is not empty
            for parent in Path(name).parents[:-1]:
                Path(self._root, parent).rmdir()


def _entry(info: dict[str, Any]) -> Entry:
    return Entry(info.get("size"), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))
