"""The driver's side of the fork server: starting it, asking it for workers, and following what it has forked."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

import psutil

from vega.config.node import Node
from vega.execution.fork_server import Descriptors, Fork
from vega.execution.resources import Slot, usable_cores
from vega.quick_start import python_command

# Importing it must start no thread and touch no GPU, since a forked process could then use neither.
TRAINER_MODULE = "vega.trainer.engines.torch.trainer"


class ForkedSupervisor:
    """A supervisor that the server has forked. It offers what we use of `subprocess.Popen`."""

    stdout = None

    def __init__(self, stdin: IO[bytes], status: IO[bytes]) -> None:
        self.stdin, self._status = stdin, status
        self._written = b""
        self.returncode: int | None = None

    @property
    def pid(self) -> int | None:
        """The supervisor's id, or None if the server ended before it forked. It waits for either."""
        while b"\n" not in self._written and self.returncode is None:
            self._read(None)
        return int(self._written.split()[0]) if self._written else None

    def poll(self) -> int | None:
        """Return the exit status, or None if the supervisor is still running."""
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        """Return the exit status once there is one. Raises TimeoutExpired after `timeout` seconds."""
        begun = time.monotonic()
        while self.returncode is None:
            if not self._read(None if timeout is None else max(0.0, timeout - (time.monotonic() - begun))):
                raise subprocess.TimeoutExpired("the worker", timeout or 0)
        return self.returncode

    def _read(self, timeout: float | None) -> bool:
        waiting = select.poll()  # unlike select(), it takes descriptors above 1,023
        waiting.register(self._status, select.POLLIN)
        if not waiting.poll(None if timeout is None else timeout * 1000):
            return False
        self._written += (more := self._status.read(64))
        if not more:  # it has exited, and has written no status if it was killed
            self._status.close()
            self.returncode = int(lines[1]) if len(lines := self._written.split()) > 1 else -signal.SIGKILL
        return True


class ForkServer:
    """Starts a run's fork server when it is first needed, and again if it has died. Only Linux can use one."""

    is_possible = sys.platform == "linux"  # macOS's system libraries do not survive a fork

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def warm_up(self, with_torch: bool) -> None:
        """Have the server begin its imports, while this process does something else."""
        if not self.is_possible:
            return
        self._start()
        if with_torch:
            with suppress(OSError):  # it has just died, and is started again for the first worker
                self._requests.send(TRAINER_MODULE)

    def fork(self, slot: Slot, snapshot: Path, log: IO[bytes], channel: int) -> ForkedSupervisor:
        """Ask for a worker under a supervisor, without waiting for it."""
        self._start()
        (lifeline, stdin), (ours, status) = os.pipe(), os.pipe()
        with suppress(OSError):  # the server has just died, which will look like the worker's death
            self._requests.send(Fork(str(snapshot), os.environ | slot.environment(), slot.threads, time.monotonic()))
            with socket.socket(fileno=os.dup(self._requests.fileno())) as carrier:
                socket.send_fds(carrier, [b"!"], Descriptors(lifeline, log.fileno(), channel, status))
        os.close(lifeline)
        os.close(status)
        return ForkedSupervisor(os.fdopen(stdin, "wb"), os.fdopen(ours, "rb", buffering=0))

    def memory_bytes(self) -> int:
        """Return the server's resident memory, which is 0 unless it runs."""
        if self._process is None or self._process.poll() is not None:
            return 0
        return int(psutil.Process(self._process.pid).memory_info().rss)

    def close(self) -> None:
        """End the server. Any worker that is left is then killed by its supervisor."""
        if self._process:
            self._requests.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*python_command("vega.execution.fork_server"), str(os.getpid()), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | Slot(usable_cores()).environment(),  # a worker can lower these counts
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver alone
            )
        self._requests = Connection(ours.detach())


def needs_torch(section: Node) -> bool:
    """Tell whether a step's workers will import torch in any case, as all do that read a dataset."""
    return section["dataset"].given
