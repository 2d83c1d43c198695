"""Starts Horovod's ranks for the shell launchers: `python -m vega.horovod.start SNAPSHOT HOST:RANKS,...`.

horovodrun would write the whole environment into command lines, where other users can read it, and its rendezvous
server would listen on every interface and serve anyone. Ours is the same server at one address, and serves only paths
that begin with a token, which is made of the run's secret.
"""

import argparse
import hmac
import math
import os
import select
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from vega.errors import InputError
from vega.execution import snapshot
from vega.execution.ranks.group import Command, RankProcess
from vega.execution.ranks.signing import derive
from vega.horovod.launcher import SSH, masters_address
from vega.storage.plain_data import is_secret

_FOR_OTHER_HOSTS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG", "OMP_NUM_THREADS")
_ENGINE_PREFIXES = ("HOROVOD_", "NCCL_", "GLOO_", "LC_")
_REPORTING_SECONDS = 1.0  # after a rank has failed, for the others to say what they know


def main() -> None:
    """Start the rendezvous server and the ranks, locally or over ssh, and exit when they have ended."""
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snapshot", type=Path, help="it must have this path on every host")
    parser.add_argument("hosts", type=parse_hosts, help="the first is this machine")
    parser.add_argument("--remove", action="store_true", help="the ranks remove the snapshot once they have met")
    options = parser.parse_args()
    slots = get_host_assignments(options.hosts, sum(host.slots for host in options.hosts))
    try:
        address = masters_address([host.hostname for host in options.hosts])
    except InputError as error:
        sys.exit(str(error))
    spec = snapshot.read(options.snapshot).group
    assert spec is not None
    with serving(address, spec.secret, slots) as port:
        program = [sys.executable, "-P", "-u", "-m", "vega.horovod.rank", "--cf_file", str(options.snapshot)]
        program += ["--rendezvous", address, str(port)]
        if options.remove:
            program.append("--remove")
        sys.exit(_supervise([_command(slot, program, slot.hostname == slots[0].hostname) for slot in slots]))


def _command(slot: Any, program: list[str], is_here: bool) -> Command:
    from horovod.runner.gloo_run import create_slot_env_vars

    own = create_slot_env_vars(slot) | {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    if is_here:
        return Command(slot.rank, program, dict(os.environ) | own)
    wanted = (name for name in os.environ if name in _FOR_OTHER_HOSTS or name.startswith(_ENGINE_PREFIXES))
    passed_on = {name: os.environ[name] for name in wanted if not is_secret(name)}
    words = ["env", *(f"{name}={value}" for name, value in (passed_on | own).items()), *program]
    # The shell stays to turn a signal into an exit status. For a signal, ssh itself only ever says 255.
    return Command(slot.rank, [*SSH, slot.hostname, f"{shlex.join(words)}; exit"], os.environ)


def _supervise(commands: list[Command]) -> int:
    """Pass on what the ranks print until all have ended, or one has failed, and return an exit status."""
    processes, deadline = list(map(RankProcess, commands)), math.inf
    try:
        while (running := [process for process in processes if not process.has_ended]) and time.monotonic() < deadline:
            for process in select.select(running, [], [], _REPORTING_SECONDS / 4)[0]:
                for fault in process.read(sys.stdout.write):
                    sys.stdout.write(fault.line)
                    if fault.status:
                        deadline = min(deadline, time.monotonic() + _REPORTING_SECONDS)
            sys.stdout.flush()
    finally:
        for process in processes:
            process.end()
    return int(deadline < math.inf)


def client_settings(address: str, port: int, secret: bytes) -> dict[str, str]:
    """Return the environment variables that point a rank's Horovod at our rendezvous server.

    Horovod cannot send a password. But it asks for http://ADDR:PORT/SCOPE/KEY, so the token is appended to ADDR.
    """
    return {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": f"{address}:{port}/{_token(secret)}",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
    }


@contextmanager
def serving(address: str, secret: bytes, slots: Sequence[object]) -> Iterator[int]:
    """Run the rendezvous server during the block, and yield its port. `slots` are Horovod's records of the ranks."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    class _Handler(RendezvousHandler):  # type: ignore[misc]
        """Refuses any request whose path does not begin with the token."""

        path: str

        def parse_request(self) -> bool:
            if not super().parse_request():
                return False
            start = f"/{_token(secret)}:{self.server.server_port}"
            if not hmac.compare_digest(self.path[: len(start)].encode(), start.encode()):
                self.send_error(HTTPStatus.FORBIDDEN)
                return False
            self.path = self.path.removeprefix(start)
            return True

    with RendezvousHTTPServer((address, 0), _Handler, verbose=False) as server:
        server.init(slots)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _token(secret: bytes) -> str:
    return derive(secret, b"rendezvous").hex()


if __name__ == "__main__":
    main()
