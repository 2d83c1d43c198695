"""Checks that each host of a cluster is ready for distributed training: ssh, Python, network and shared folder."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from vega.config.general import ClusterSettings
from vega.errors import InputError
from vega.execution.ranks.identity import listen_at
from vega.horovod.launcher import SSH, masters_address
from vega.version import VERSION

_TIMEOUT_SECONDS = 120
_START = "import torch, vega.execution.worker; print(vega.__version__)"
_CALL_BACK = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 10).close()"


def check_hosts(cluster: ClusterSettings, shared: Path | None) -> Iterator[tuple[str, str | None]]:
    """Yield each of the other hosts with its first fault, or None. Raises InputError for a fault of this machine."""
    if shared and not shared.is_dir():
        raise InputError(f"there is no folder {shared}")
    master, port = cluster.hosts[0], cluster.listen_port
    try:
        listener = listen_at(masters_address(cluster.hosts), port)
    except OSError as error:
        raise InputError(f"cannot listen at {master}:{port}: {error}") from error
    with listener, tempfile.NamedTemporaryFile(dir=shared, prefix=".vega-") if shared else nullcontext() as mark:
        for host in cluster.slaves:
            yield host, _fault_of(host, master, port, mark.name if mark else None)


def _fault_of(host: str, master: str, port: int, mark: str | None) -> str | None:
    tries = {
        "cannot be reached by ssh without a password": ["true"],
        f"cannot start a worker of vega-nas {VERSION} with {sys.executable}": [sys.executable, "-P", "-c", _START],
        f"cannot reach {master}:{port}": [sys.executable, "-c", _CALL_BACK, master, str(port)],
        "does not share the folder": ["test", "-w", str(Path(mark).absolute())] if mark else ["true"],
    }
    for fault, command in tries.items():
        ssh = [*SSH, host, shlex.join(command)]
        try:
            done = subprocess.run(ssh, input="", capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{fault}: {error}"
        if done.returncode or (_START in command and done.stdout.split()[-1:] != [VERSION]):
            return ": ".join([fault, *(done.stderr if done.returncode else done.stdout).strip().splitlines()[-1:]])
    return None
