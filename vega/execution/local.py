"""Running jobs on worker processes on this machine, each under a supervisor that cleans up after it."""

import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from vega.execution.executor import Executor, Listener
from vega.execution.forking import ForkedSupervisor, ForkServer, needs_torch
from vega.execution.resources import Slot
from vega.execution.snapshot import NextStep
from vega.execution.supervisor import SIGNAL_BASE
from vega.quick_start import python_command
from vega.trainer.job import EpochEnded, Failed, Job, Killed, Started, StepSetup

GRACE_SECONDS = 2.0
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LOG_TAIL_BYTES = 4000


class SupervisedProcess:
    """A child process that is killed, with all its descendants, when `end` is called or the driver dies."""

    def __init__(
        self, arguments: Sequence[object], output: IO[bytes] | int, environment: Mapping[str, str], **options: Any
    ) -> None:
        self.supervisor: subprocess.Popen[bytes] | ForkedSupervisor = subprocess.Popen(
            [*python_command("vega.execution.supervisor"), str(os.getpid()), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the driver alone
            **options,
        )

    def end(self, grace: float = 0.0) -> int:
        """Give the process `grace` seconds to exit by itself, then kill it, and return its exit status."""
        with suppress(subprocess.TimeoutExpired):
            self.supervisor.wait(grace)
        assert self.supervisor.stdin is not None
        self.supervisor.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.supervisor.wait(GRACE_SECONDS)
        if self.supervisor.returncode is None or self.supervisor.returncode < 0:  # it is stuck, or was killed
            with suppress(ProcessLookupError, PermissionError):
                if group := self.supervisor.pid:
                    os.killpg(group, signal.SIGKILL)
        return self.supervisor.wait()


class Worker(SupervisedProcess):
    """The driver's handle on one worker process, with the channel on which it takes jobs."""

    def __init__(self, slot: Slot, snapshot: Path, log: Path, server: ForkServer | None = None) -> None:
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            if server and server.is_possible:
                self.supervisor = server.fork(slot, snapshot, output, theirs.fileno())
            else:
                arguments = ["serve", theirs.fileno(), snapshot]
                super().__init__(arguments, output, os.environ | slot.environment(), pass_fds=[theirs.fileno()])
        self.channel = Connection(ours.detach())
        self.devices = slot.gpu, slot.npu
        self.trial: int | None = None  # the one that this worker is running

    def end(self, grace: float = 0.0) -> int:
        self.channel.close()
        return super().end(grace)


class LocalPool(Executor):
    """Runs jobs on one worker process for each slot. A worker that dies is replaced when there is another job."""

    def __init__(
        self, setup: StepSetup, snapshot: Path, slots: list[Slot], warm: "WarmWorkers | None", server: ForkServer | None
    ) -> None:
        self._warm_workers, self._server, self._needs_torch = warm, server, needs_torch(setup.section)
        assert setup.folder is not None
        self._step, self._folder = setup.name, setup.folder
        self._snapshot, self._slots = snapshot, slots
        self._workers: dict[int, Worker] = {}
        self._selector = selectors.DefaultSelector()

    def has_room(self) -> bool:
        return self._free_slot() is not None

    def submit(self, job: Job) -> int:
        slot = self._free_slot()
        assert slot is not None
        if slot not in self._workers:
            self._workers[slot] = self._start_worker(self._slots[slot])
            self._selector.register(self._workers[slot].channel, selectors.EVENT_READ, slot)
        self._workers[slot].trial = job.trial
        with suppress(OSError):  # it has just died, which `wait` will find
            self._workers[slot].channel.send(job)
        return slot

    def wait(self, seconds: float, listener: Listener) -> None:
        ready = [key.data for key, _ in self._selector.select(seconds)]
        for slot in ready:
            self._receive(slot, listener)
        if not ready:  # a stray process may be holding a dead worker's channel open
            for slot in [slot for slot, worker in self._workers.items() if worker.supervisor.poll() is not None]:
                self._report_death(slot, listener)

    def abort(self, trial: int) -> None:
        self._remove(next(slot for slot, worker in self._workers.items() if worker.trial == trial)).end()

    def close(self) -> None:
        workers = [self._remove(slot) for slot in list(self._workers)]
        if self._warm_workers is not None:
            self._warm_workers.workers += [worker for worker in workers if worker.trial is None]
            workers = [worker for worker in workers if worker.trial is not None]
        _end_all(workers)
        self._selector.close()

    def _start_worker(self, slot: Slot) -> Worker:
        log = self._folder.workers_log
        if self._warm_workers is None or (worker := self._warm_workers.take(slot)) is None:
            if self._server:
                self._server.warm_up(self._needs_torch)
            return Worker(slot, self._snapshot, log, self._server)
        with suppress(OSError):
            worker.channel.send(NextStep(self._snapshot, log, slot.environment(), slot.threads))
        return worker

    def _free_slot(self) -> int | None:
        idle = (slot for slot, worker in self._workers.items() if worker.trial is None)
        unused = (slot for slot in range(len(self._slots)) if slot not in self._workers)
        return next(chain(idle, unused), None)

    def _remove(self, slot: int) -> Worker:
        self._selector.unregister(self._workers[slot].channel)
        return self._workers.pop(slot)

    def _receive(self, slot: int, listener: Listener) -> None:
        worker = self._workers[slot]
        try:
            message = worker.channel.recv()
        except (EOFError, OSError):
            return self._report_death(slot, listener)
        trial = worker.trial
        assert trial is not None
        if not isinstance(message, Started | EpochEnded):
            worker.trial = None
        if isinstance(message, Failed) and message.spoils_its_worker:
            self._remove(slot).end()
        reply = listener(trial, message)
        if isinstance(message, EpochEnded):
            with suppress(OSError):
                worker.channel.send(reply)

    def _report_death(self, slot: int, listener: Listener) -> None:
        worker = self._remove(slot)
        status = worker.end(GRACE_SECONDS)
        if worker.trial is not None:
            logs = [self._folder.trial_log(self._step, worker.trial), self._folder.workers_log]
            listener(worker.trial, ending_of(status, "the worker", logs))


class WarmWorkers:
    """Keeps a step's idle worker processes for the next step, which then need not read the data or warm up again."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._leaving: list[Worker] = []

    def take(self, slot: Slot) -> Worker | None:
        """Hand over a living worker that has the slot's devices, if there is one."""
        for worker in self.workers:
            if worker.devices == (slot.gpu, slot.npu) and worker.supervisor.poll() is None:
                self.workers.remove(worker)
                return worker
        return None

    def dismiss(self, keep: int = 0) -> None:
        """Tell the idle workers but the first `keep` to exit. They take a while over that, so it is not waited for."""
        for worker in self.workers[keep:]:
            worker.channel.close()
            self._leaving.append(worker)
        del self.workers[keep:]

    def close(self) -> None:
        """End all of the workers."""
        self.dismiss()
        _end_all(self._leaving)
        self._leaving = []


def _end_all(workers: list[Worker]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.channel.close()
    for worker in sorted(workers, key=lambda worker: worker.trial is None):  # idle ones may exit by themselves
        worker.end(max(0.0, deadline - time.monotonic()) if worker.trial is None else 0.0)


def ending_of(status: int, who: str, logs: Sequence[Path]) -> Killed | Failed:
    """Turn a dead process's exit status into its job's final message: `Killed` from outside, or else `Failed`."""
    number = -status if status < 0 else status - SIGNAL_BASE
    if number not in set(signal.Signals):
        return Failed(f"{who} exited with status {status}", log_tail(logs))
    cause = f"{who} was killed by {signal.Signals(number).name}"
    return Killed(cause) if number in _FROM_OUTSIDE else Failed(cause, log_tail(logs))


def log_tail(logs: Sequence[Path]) -> str | None:
    """Return the end of the first of these logs that can be read, or None if that is empty."""
    for log in logs:
        with suppress(OSError), log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace") or None
    return None
