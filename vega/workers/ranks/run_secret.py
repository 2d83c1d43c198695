"""How copies of the command, which someone else's launcher has started, come to share a secret.

Either the user gives all of them one in a variable, or copy 0 makes one up and leaves it in a private folder until the
others have read it. Only that folder's name goes over the network.
"""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vega.errors import InputError
from vega.workers.ranks.addresses import is_loopback

VARIABLE = "VEGA_RUN_SECRET"
ADVICE = f"give every copy the same {VARIABLE}, such as the output of `openssl rand -hex 32`"
_SHORTEST = 16


@contextmanager
def offered_secret(run: bytes, driver: str) -> Iterator[bytes]:
    """Yield the secret in copy 0, which listens at the address `driver`. The others can find it during the block."""
    if given := _given_secret():
        yield given
        return
    secret, folder = secrets.token_bytes(32), _folder(run, driver)
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "secret").touch(mode=0o600)
            (folder / "secret").write_bytes(secret)
        except OSError as error:
            raise InputError(
                f"cannot leave the run's secret in {folder.parent} ({error.strerror}); {ADVICE}"
            ) from error
        yield secret


def found_secret(run: bytes, driver: str) -> bytes:
    """Return the secret in any other copy."""
    if given := _given_secret():
        return given
    folder = _folder(run, driver)
    try:
        # Whoever answers at the driver's port names the folder, and anyone may make one in /tmp.
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise InputError(f"{folder} is not this user's private folder, so its secret is not trusted; {ADVICE}")
        return (folder / "secret").read_bytes()
    except OSError as error:
        raise InputError(
            f"this copy cannot read the run's secret, since it does not share {folder.parent} with copy 0; {ADVICE}"
        ) from error


def _given_secret() -> bytes:
    given = os.fsencode(os.environ.get(VARIABLE, "").strip())
    if 0 < len(given) < _SHORTEST:
        raise InputError(f"{VARIABLE} must have at least {_SHORTEST} characters; {ADVICE}")
    return given


def _folder(run: bytes, driver: str) -> Path:
    """The hosts of a cluster usually share the home folder. One machine needs none, and a container may have none."""
    return (Path("/tmp") if is_loopback(driver) else Path.home()) / f".vega-nas-run-{run.hex()}"
