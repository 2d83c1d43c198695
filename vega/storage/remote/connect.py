"""From a URL and the environment to a store."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

from vega.config.findings import suggestion
from vega.errors import InputError
from vega.extras import require_extra
from vega.storage.remote.moxing_store import MoxingStore, platforms_moxing
from vega.storage.remote.stores import FolderStore, FsspecStore, Store
from vega.storage.remote.urls import holds_credentials, path_on_this_host, scheme_of

_AWS_LOGIN = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
_OBS_LOGIN = {"key": "OBS_ACCESS_KEY_ID", "secret": "OBS_SECRET_ACCESS_KEY", "token": "OBS_SECURITY_TOKEN"}
LOGIN_VARIABLES = (*_AWS_LOGIN.values(), *_OBS_LOGIN.values())
_S3_SCHEMES = ("s3", "s3a", "obs")
_WEB_SCHEMES = ("http", "https")
_SILENT_SECONDS = 60  # after which a server that sends nothing is given up
# We retry whole transfers, and three layers of retries would multiply.
_S3_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, "read_timeout": _SILENT_SECONDS}
_PARTS_AT_ONCE = 4  # of one large file; each is held in memory


def check_url(url: str) -> None:
    """Refuse what could work on no machine."""
    from fsspec import available_protocols

    scheme, known = scheme_of(url), ["s3", "obs", "file", *available_protocols()]
    if holds_credentials(url):
        raise InputError("a URL is stored with the task, so it may hold no password or signature; use the environment")
    if scheme and scheme not in known:
        raise InputError(f"no file system is known for {scheme}://{suggestion(scheme, known)}")
    if scheme in _S3_SCHEMES and not re.match(r"[\w.-]+(/|$)", url.partition("://")[2]):
        raise InputError(f"{url} names no bucket; write {scheme}://bucket/path")


def open_store(url: str) -> Store:
    import fsspec

    check_url(url)
    if (folder := path_on_this_host(url)) is not None:
        return FolderStore(fsspec.filesystem("file"), str(folder))
    scheme, rest = scheme_of(url), url.partition("://")[2]
    endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    # ModelArts hands its jobs s3:// URLs that mean OBS.
    if (scheme == "obs" or (scheme == "s3" and not endpoint)) and (moxing := platforms_moxing()):
        return MoxingStore(moxing, f"{scheme}://{rest}")
    if scheme == "obs":
        return _s3_store(rest, obs_options(_first_set("OBS_ENDPOINT", "S3_ENDPOINT") or endpoint))
    if scheme in _S3_SCHEMES:
        return _s3_store(rest, {"endpoint_url": endpoint} if endpoint else {})
    try:
        return FsspecStore(*fsspec.url_to_fs(f"{scheme}://{rest}", **_web_options() if scheme in _WEB_SCHEMES else {}))
    except ImportError as error:
        raise InputError(f"{scheme}:// needs another package: {error}") from error


def _web_options() -> dict[str, Any]:
    """Left to itself, aiohttp ignores the proxy variables and breaks off any download after five minutes."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {"client_kwargs": {"trust_env": True, "timeout": timeout}, "skip_instance_cache": True}


def obs_options(endpoint: str | None) -> dict[str, Any]:
    """OBS refuses requests that have the bucket in their path, unless it is addressed by number."""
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
    files = S3FileSystem(
        **options | {"config_kwargs": settings}, anon=anonymous, use_listings_cache=False, skip_instance_cache=True
    )
    files.retries, files.max_concurrency = 1, _PARTS_AT_ONCE
    store, login = FsspecStore(files, path.rstrip("/")), _OBS_LOGIN if "key" in options else _AWS_LOGIN
    store.origin = options.get("endpoint_url", "")
    variables = f"{login['key']} and {login['secret']}"
    store.login_advice = (
        f"no credentials were found; set {variables}" if anonymous else f"check {variables}, and what that key may do"
    )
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
