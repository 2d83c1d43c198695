"""Fetching a file whose checksum is known."""

import http.client
import shutil
import urllib.request
import uuid
from pathlib import Path

from vega.errors import InputError
from vega.storage.files import file_digest

_TIMEOUT_SECONDS = 30


def download(url: str, target: Path, md5: str) -> None:
    """Save `url` as `target`. A cut-off or wrong file is never left under that name."""
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")  # other tasks may be fetching it too
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        if (found := file_digest(partial, "md5")) != md5:
            raise InputError(f"{url} has the MD5 checksum {found}, not {md5}; the download was discarded")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot download {url} to {target.parent}: {error}") from error
    finally:
        if partial.exists():
            partial.unlink()
