"""Warm worker processes on this machine. One that dies is replaced when there is another job."""

import selectors
import time
from contextlib import suppress
from pathlib import Path

from vega.trainer.job import EpochEnded, Failed, Job, Started, StepSetup
from vega.workers.executor import Executor, Listener
from vega.workers.process import GRACE_SECONDS, Worker, ending_of
from vega.workers.resources import Slot
from vega.workers.snapshot import Transfer


class Spares:
    """Idle workers, kept from one pool for the next. A short budget cannot afford to start them for every step."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []

    def take(self, slot: Slot) -> Worker | None:
        for worker in self.workers:
            if worker.devices == (slot.gpu, slot.npu) and worker.keeper.poll() is None:
                self.workers.remove(worker)
                return worker
        return None

    def close(self, keep: int = 0) -> None:
        _end_all(self.workers[keep:])
        del self.workers[keep:]


def _end_all(workers: list[Worker]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.channel.close()
    for worker in sorted(workers, key=lambda worker: worker.trial is None):  # idle ones may exit by themselves
        worker.end(max(0.0, deadline - time.monotonic()) if worker.trial is None else 0.0)


class LocalPool(Executor):
    def __init__(self, setup: StepSetup, snapshot: Path, slots: list[Slot], spares: Spares | None = None) -> None:
        self._spares = spares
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
            self._workers[slot] = self._hire(self._slots[slot])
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
            for slot in [slot for slot, worker in self._workers.items() if worker.keeper.poll() is not None]:
                self._bury(slot, listener)

    def abort(self, trial: int) -> None:
        self._remove(next(slot for slot, worker in self._workers.items() if worker.trial == trial)).end()

    def close(self) -> None:
        workers = [self._remove(slot) for slot in list(self._workers)]
        if self._spares is not None:
            self._spares.workers += [worker for worker in workers if worker.trial is None]
        _end_all([worker for worker in workers if self._spares is None or worker.trial is not None])
        self._selector.close()

    def _hire(self, slot: Slot) -> Worker:
        log = self._folder.workers_log
        if self._spares is None or (worker := self._spares.take(slot)) is None:
            return Worker(slot, self._snapshot, log)
        with suppress(OSError):
            worker.channel.send(Transfer(self._snapshot, log, slot.environment(), slot.threads))
        return worker

    def _free_slot(self) -> int | None:
        idle = (slot for slot, worker in self._workers.items() if worker.trial is None)
        return next(idle, next((slot for slot in range(len(self._slots)) if slot not in self._workers), None))

    def _remove(self, slot: int) -> Worker:
        self._selector.unregister(self._workers[slot].channel)
        return self._workers.pop(slot)

    def _receive(self, slot: int, listener: Listener) -> None:
        worker = self._workers[slot]
        try:
            message = worker.channel.recv()
        except (EOFError, OSError):
            return self._bury(slot, listener)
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

    def _bury(self, slot: int, listener: Listener) -> None:
        worker = self._remove(slot)
        status = worker.end(GRACE_SECONDS)
        if worker.trial is None:
            return
        logs = [self._folder.trial_log(self._step, worker.trial), self._folder.workers_log]
        listener(worker.trial, ending_of(status, "the worker", logs))
