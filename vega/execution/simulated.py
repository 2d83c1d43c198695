"""Workers on a simulated clock: hours of many-worker search run through the real loop in seconds."""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from vega.errors import TrialFailed
from vega.execution.executor import Executor, Listener
from vega.report.records import Metrics, Objectives
from vega.trainer.job import EpochEnded, Failed, Finished, Job, Message, Started, Stopped
from vega.trainer.metrics import require_finite

EpochModel = Callable[[Job, int], tuple[float, Metrics]]  # the seconds that an epoch takes, and its metrics
_Script = Generator[tuple[float, Message], bool | None, None]


@dataclass(frozen=True)
class JobShape:
    epochs: int  # as configured; 0 for a job that does not train
    setup: float = 0.0
    ending: float = 0.0


class SimulatedExecutor(Executor):
    """A simulated trial's result is its last epoch's. With `counts_driver`, the caller's real time passes too."""

    def __init__(
        self,
        workers: int,
        shape: Callable[[Job], JobShape],
        objectives: Objectives,
        model: EpochModel,
        startup: float = 0.0,
        counts_driver: bool = False,
    ) -> None:
        self._free = list(reversed(range(workers)))
        self._cold = set(self._free)
        self._shape, self._objectives, self._model, self._startup = shape, objectives, model, startup
        self._clock = 0.0
        self._left_at = time.perf_counter() if counts_driver else None
        self._ticket = itertools.count()
        self._due: list[tuple[float, int, int, int, Message, _Script]] = []

    def now(self) -> float:
        if self._left_at is not None:
            before, self._left_at = self._left_at, time.perf_counter()
            self._clock += self._left_at - before
        return self._clock

    def has_room(self) -> bool:
        return bool(self._free)

    def submit(self, job: Job) -> int:
        worker = self._free.pop()
        self._advance(job.trial, worker, self._script(job, self._startup if worker in self._cold else 0.0), None)
        self._cold.discard(worker)
        return worker

    def wait(self, seconds: float, listener: Listener) -> None:
        if self._due:
            due, _, trial, worker, message, script = heapq.heappop(self._due)
            self._clock = max(self.now(), due)
            self._advance(trial, worker, script, listener(trial, message))

    def abort(self, trial: int) -> None:
        self._free += [event[3] for event in self._due if event[2] == trial]
        self._due = sorted(event for event in self._due if event[2] != trial)

    def _advance(self, trial: int, worker: int, script: _Script, reply: bool | None) -> None:
        now = self.now()
        try:
            delay, message = script.send(reply)
        except StopIteration:
            self._free.append(worker)
        else:
            heapq.heappush(self._due, (now + delay, next(self._ticket), trial, worker, message, script))
        if self._left_at is not None:  # the model's own time is not the driver's
            self._left_at = time.perf_counter()

    def _script(self, job: Job, startup: float) -> _Script:
        shape = self._shape(job)
        total = job.length(shape.epochs) if shape.epochs else 0
        stop = min(job.pause_at or total, total)
        yield startup, Started(job.seed, total, None)
        left = job.time_limit.seconds_left(startup + shape.setup + shape.ending) if job.time_limit else math.inf
        done, setup = max(job.history, default=-1), shape.setup
        metrics = job.history.get(done, {}) if total else self._model(job, 0)[1]
        for epoch in range(done + 1, stop):
            seconds, metrics = self._model(job, epoch)
            if seconds >= left:
                seconds, total = max(left, 0.0), epoch + 1
            if (yield setup + seconds, EpochEnded(epoch, metrics, total_epochs=total)):
                yield 0.0, Stopped()
                return
            left, setup = left - seconds, 0.0
            try:
                require_finite(metrics, list(self._objectives))
            except TrialFailed as error:
                yield 0.0, Failed(str(error))
                return
            if epoch + 1 == total:
                break
        yield setup + shape.ending, Finished(metrics, paused=stop < total)
