"""The `Store` interface to remote files, its implementations, and `open_store`, which picks one for a URL."""

import importlib
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from vega.config.diagnostics import suggestion
from vega.errors import InputError
from vega.lazy import require_extra
from vega.storage.files import copy_file
from vega.storage.remote.urls import holds_credentials, path_on_this_host, scheme_of

Item = TypeVar("Item")

_VERSION_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "LastModified", "Last-Modified", "last_modified", "mtime")
_THREADS = 16
_TICK_SECONDS = 0.5
_AWS_LOGIN = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
_OBS_LOGIN = {"key": "OBS_ACCESS_KEY_ID", "secret": "OBS_SECRET_ACCESS_KEY", "token": "OBS_SECURITY_TOKEN"}
LOGIN_VARIABLES = (*_AWS_LOGIN.values(), *_OBS_LOGIN.values())
_S3_SCHEMES = ("s3", "s3a", "obs")
_WEB_SCHEMES = ("http", "https")
_SILENT_SECONDS = 60  # after which a server that sends nothing is given up
# We retry whole transfers, and three layers of retries would multiply.
_S3_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, "read_timeout": _SILENT_SECONDS}
_PARTS_AT_ONCE = 4  # of one large file; each is held in memory


@dataclass(frozen=True)
class FileInfo:
    """What a listing says about one remote file."""

    size: int | None  # a web server need not say
    version: str = ""  # changes with the content


class Store(ABC):
    """The interface for listing, reading and writing the files below a URL, by relative name. "" is the URL itself."""

    origin = ""  # what decides which files these are besides the URL, such as an S3 endpoint
    login_advice = "check the credentials in the environment"

    def __init__(self, filesystem: Any, root: str) -> None:
        self._files, self._root = filesystem, root

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    @abstractmethod
    def listing(self) -> dict[str, FileInfo]:
        """Return every file at or below the URL, by its name."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """Return a file's size, if the store knows it. Raises FileNotFoundError."""

    @abstractmethod
    def get(self, name: str, target: Path, on_bytes: Callable[[int], None]) -> None:
        """Download a file, perhaps telling `on_bytes` how many bytes have come so far. Raises FileNotFoundError."""

    @abstractmethod
    def put(self, source: Path, name: str) -> None:
        """Upload a file, so that readers see the old content or the new, and never a part."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file. It is no error if there is none."""


class FsspecStore(Store):
    """A store on any file system of fsspec, such as S3 or a web server."""

    def __init__(self, filesystem: Any, root: str) -> None:
        super().__init__(filesystem, root)
        protocols = filesystem.protocol if isinstance(filesystem.protocol, tuple | list) else [filesystem.protocol]
        self._is_web = "http" in protocols
        # fsspec's asynchronous file systems are its object stores, which have no folders and write objects whole.
        self._has_folders = not filesystem.async_impl

    def listing(self) -> dict[str, FileInfo]:
        if self._is_web:  # a page's links are no listing
            return {"": _file_info(self._files.info(self._root))}
        try:
            found = self._files.find(self._root, detail=True)
        except PermissionError:  # a public bucket often lets anyone read a file, but nobody list its files
            if not self._files.isfile(self._root):
                raise
            found = {self._root: self._files.info(self._root)}
        prefix = self._root.rstrip("/")
        files = {path: info for path, info in found.items() if info["type"] == "file" and not path.endswith("/")}
        return {path.removeprefix(prefix).removeprefix("/"): _file_info(info) for path, info in files.items()}

    def size(self, name: str) -> int | None:
        return _file_info(self._files.info(self._path(name))).size

    def get(self, name: str, target: Path, on_bytes: Callable[[int], None]) -> None:
        from fsspec.callbacks import Callback

        callback = Callback(hooks={"on_bytes": lambda size, value, **_: on_bytes(value)})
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
    """A store in a local or mounted folder. Unlike fsspec's own writes, its writes survive a power cut."""

    login_advice = "check the folder's permissions"

    def put(self, source: Path, name: str) -> None:
        target = Path(self._path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        copy_file(source, target)

    def remove(self, name: str) -> None:
        super().remove(name)
        with suppress(OSError):  # one that is not empty
            for parent in Path(name).parents[:-1]:
                Path(self._root, parent).rmdir()


def _file_info(info: dict[str, Any]) -> FileInfo:
    return FileInfo(info.get("size"), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))


def _platform_moxing() -> object:
    """Return the file interface of ModelArts' moxing, or None. PyPI's package of that name is unrelated."""
    try:
        files = getattr(importlib.import_module("moxing"), "file", None)
    except ImportError:
        return None
    return files if hasattr(files, "list_directory") else None


class _MoxingStore(Store):
    """OBS through `moxing`, which ModelArts puts in its images and logs in for the job."""

    origin = "moxing"
    login_advice = "check that the job may use this bucket"

    def listing(self) -> dict[str, FileInfo]:
        if not self._files.exists(self._root):
            return {}
        found = {}

        def look_at(name: str) -> None:
            if not (status := self._files.stat(self._path(name))).is_directory:
                found[name] = FileInfo(status.length, str(status.mtime_nsec))

        is_folder = self._files.is_directory(self._root)
        in_parallel(look_at, list(self._files.list_directory(self._root, recursive=True)) if is_folder else [""])
        return found

    def size(self, name: str) -> int:
        return int(self._files.get_size(self._existing(name)))

    def get(self, name: str, target: Path, on_bytes: Callable[[int], None]) -> None:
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


def check_url(url: str) -> None:
    """Raise InputError for a URL that could work on no machine, or that holds credentials."""
    from fsspec import available_protocols

    scheme, known = scheme_of(url), ["s3", "obs", "file", *available_protocols()]
    if holds_credentials(url):
        raise InputError("a URL is stored with the task, so it may hold no password or signature; use the environment")
    if scheme and scheme not in known:
        raise InputError(f"no file system is known for {scheme}://{suggestion(scheme, known)}")
    if scheme in _S3_SCHEMES and not re.match(r"[\w.-]+(/|$)", url.partition("://")[2]):
        raise InputError(f"{url} names no bucket; write {scheme}://bucket/path")


def open_store(url: str) -> Store:
    """Return the store for a URL or a path, with the endpoint and credentials that the environment gives."""
    import fsspec

    check_url(url)
    if (folder := path_on_this_host(url)) is not None:
        return FolderStore(fsspec.filesystem("file"), str(folder))
    scheme, rest = scheme_of(url), url.partition("://")[2]
    endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    # ModelArts hands its jobs s3:// URLs that mean OBS.
    if (scheme == "obs" or (scheme == "s3" and not endpoint)) and (moxing := _platform_moxing()):
        return _MoxingStore(moxing, f"{scheme}://{rest}".rstrip("/"))
    if scheme == "obs":
        return _s3_store(rest, obs_options(_first_set("OBS_ENDPOINT", "S3_ENDPOINT") or endpoint))
    if scheme in _S3_SCHEMES:
        return _s3_store(rest, {"endpoint_url": endpoint} if endpoint else {})
    try:
        return FsspecStore(*fsspec.url_to_fs(f"{scheme}://{rest}", **_web_options() if scheme in _WEB_SCHEMES else {}))
    except ImportError as error:
        raise InputError(f"{scheme}:// needs another package: {error}") from error


def _web_options() -> dict[str, object]:
    """Return options that make aiohttp heed the proxy variables, and allow downloads of over five minutes."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {"client_kwargs": {"trust_env": True, "timeout": timeout}, "skip_instance_cache": True}


def obs_options(endpoint: str | None) -> dict[str, Any]:
    """Return s3fs's options for Huawei's object storage, OBS, which needs virtual-hosted addressing except by IP."""
    if not endpoint:
        raise InputError("obs:// needs the region's endpoint: set OBS_ENDPOINT, as in obs.cn-north-4.myhuaweicloud.com")
    endpoint = endpoint if scheme_of(endpoint) else f"https://{endpoint}"
    host = urlsplit(endpoint).hostname or ""
    style = "path" if re.fullmatch(r"localhost|[\d.]+|.*:.*", host) else "virtual"
    options: dict[str, Any] = {"endpoint_url": endpoint, "config_kwargs": {"s3": {"addressing_style": style}}}
    if region := re.match(r"obs\.([a-z]+-[a-z]+-\d+)\.", host):
        options["client_kwargs"] = {"region_name": region[1]}
    return options | {option: os.environ[name] for option, name in _OBS_LOGIN.items() if os.environ.get(name)}


def _s3_store(path: str, options: dict[str, Any]) -> Store:
    require_extra("s3", "object storage", "s3fs")
    from botocore.config import Config
    from s3fs import S3FileSystem

    settings: dict[str, Any] = _S3_CONFIG | options.get("config_kwargs", {})
    if "endpoint_url" in options and "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        # OBS and others reject the checksums that only AWS asks for.
        settings |= dict.fromkeys(["request_checksum_calculation", "response_checksum_validation"], "when_required")
    anonymous = "key" not in options and not _has_aws_credentials()  # which is enough for a public bucket
    options = options | {"config_kwargs": settings}
    files = S3FileSystem(**options, anon=anonymous, use_listings_cache=False, skip_instance_cache=True)
    files.retries, files.max_concurrency = 1, _PARTS_AT_ONCE
    store = FsspecStore(files, path.rstrip("/"))
    store.origin = options.get("endpoint_url", "")
    names = "{key} and {secret}".format_map(_OBS_LOGIN if "key" in options else _AWS_LOGIN)
    advice = f"no credentials were found; set {names}" if anonymous else f"check {names}, and what that key may do"
    store.login_advice = advice
    return store


def _has_aws_credentials() -> bool:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return Session().get_credentials() is not None
    except BotoCoreError:  # such as a key without its secret, which the first transfer then reports
        return True


def _first_set(*names: str) -> str | None:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), None)


def in_parallel(work: Callable[[Item], object], items: Sequence[Item], tick: Callable[[], None] = lambda: None) -> None:
    """Do the work for each item in threads, calling `tick` now and then. The first error stops new work and is raised.

    A thread pool would not do: Python waits for its threads at exit, so Ctrl-C would wait for a large file.
    """
    remaining, stop = iter(items), threading.Event()
    errors: list[Exception] = []

    def take_items() -> None:
        try:
            for item in remaining:
                if stop.is_set():
                    break
                work(item)
        except Exception as error:
            errors.append(error)
            stop.set()

    threads = [threading.Thread(target=take_items, daemon=True) for _ in items[:_THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(_TICK_SECONDS)
            while thread.is_alive():
                tick()
                thread.join(_TICK_SECONDS)
    finally:
        stop.set()
    if errors:
        raise errors[0]
