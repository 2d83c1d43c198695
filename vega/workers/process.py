"""A process that runs under a keeper, and a worker as one."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vega.trainer.job import Failed, Killed
from vega.workers.keeper import SIGNAL_BASE
from vega.workers.resources import Slot

GRACE_SECONDS = 2.0
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LOG_TAIL_BYTES = 4000


def python_command(module: str) -> list[str]:
    """Run a module's `main` with this very copy of the package. Multiprocessing would run the user's script again."""
    boot = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); from vega.quick_start import hurry; hurry(); "
        f"import {module} as _m; del sys.path[0]; _m.main()"
    )
    return [sys.executable, "-P", "-u", "-c", boot, str(Path(__file__).parents[2])]


class Kept:
    """Neither it nor anything that it starts outlives this object's `end`, or the driver."""

    def __init__(
        self, arguments: Sequence[object], output: Any, environment: Mapping[str, str], **options: Any
    ) -> None:
        self.keeper = subprocess.Popen(
            [*python_command("vega.workers.keeper"), str(os.getpid()), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the driver alone
            **options,
        )

    def end(self, grace: float = 0.0) -> int:
        """Return its exit status."""
        with suppress(subprocess.TimeoutExpired):
            self.keeper.wait(grace)
        assert self.keeper.stdin is not None
        self.keeper.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.keeper.wait(GRACE_SECONDS)
        if self.keeper.returncode is None or self.keeper.returncode < 0:  # the keeper is stuck, or was killed
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.keeper.pid, signal.SIGKILL)
        return self.keeper.wait()


class Worker(Kept):
    def __init__(self, slot: Slot, snapshot: Path, log: Path) -> None:
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            arguments = ["serve", theirs.fileno(), snapshot]
            super().__init__(arguments, output, os.environ | slot.environment(), pass_fds=[theirs.fileno()])
        self.channel = Connection(ours.detach())
        self.devices = slot.gpu, slot.npu
        self.trial: int | None = None

    def end(self, grace: float = 0.0) -> int:
        self.channel.close()
        return super().end(grace)


def ending_of(status: int, who: str, logs: Sequence[Path]) -> Killed | Failed:
    """Say what a process's death in the middle of a job means for that job."""
    number = -status if status < 0 else status - SIGNAL_BASE
    if number not in set(signal.Signals):
        return Failed(f"{who} exited with status {status}", log_tail(logs))
    cause = f"{who} was killed by {signal.Signals(number).name}"
    return Killed(cause) if number in _FROM_OUTSIDE else Failed(cause, log_tail(logs))


def log_tail(logs: Sequence[Path]) -> str | None:
    for log in logs:
        with suppress(OSError), log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace") or None
    return None
