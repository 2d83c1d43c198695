"""Simulated workers, with which the real trial loop plays through hours of a parallel search in seconds."""

import heapq
import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

from vega.errors import TrialFailed
from vega.execution.executor import Executor, Listener
from vega.execution.timekeeper import Clock
from vega.report.records import Metrics, Objectives
from vega.trainer.job import EpochEnded, Failed, Finished, Job, Message, Started, Stopped
from vega.trainer.metrics import require_finite
from vega.trainer.timing import Timing

EpochModel = Callable[[Job, int], tuple[float, Metrics]]  # the seconds that an epoch takes, and its metrics
_Script = Generator[tuple[float, Message], bool | None, None]  # yields each message with the wait before it


@dataclass
class SimulatedClock:
    """A fake clock that moves when `time` is set, and by `tick` seconds at each reading to mimic the caller's work."""

    time: float = 0.0
    tick: float = 0.0

    def __call__(self) -> float:
        self.time += self.tick
        return self.time


@dataclass(frozen=True)
class JobShape:
    """How a simulated job spends its time, apart from the length of each epoch."""

    epochs: int  # as configured; 0 for a job that does not train
    setup: float = 0.0
    ending: float = 0.0
    keeps_time_limit: bool = True  # by cutting its last epoch short, as a paced training does


class _Event(NamedTuple):
    """The next message of a running job."""

    due: float
    ticket: int  # keeps the order of events that are due together
    trial: int
    worker: int
    message: Message
    script: _Script


class SimulatedExecutor(Executor):
    """Simulates workers by sending the messages that trainers would, with times and metrics from `model`.

    Time that passes on `driver_clock` between calls passes here too. Given a `clock`, which others may be reading, it
    waits no longer than it is asked to; on its own it goes straight to the next message, which is faster.
    """

    def __init__(
        self,
        workers: int,
        shape: Callable[[Job], JobShape],
        objectives: Objectives,
        model: EpochModel,
        startup: float = 0.0,
        driver_clock: Clock | None = None,
        clock: SimulatedClock | None = None,
    ) -> None:
        self._free = list(reversed(range(workers)))
        self._cold = set(self._free)
        self._shape, self._objectives, self._model, self._startup = shape, objectives, model, startup
        self._clock, self._shares_clock = clock or SimulatedClock(), clock is not None
        self._driver_clock = driver_clock
        self._driver_time = driver_clock() if driver_clock else 0.0
        self._ticket = itertools.count()
        self._events: list[_Event] = []

    def now(self) -> float:
        if self._driver_clock:
            before, self._driver_time = self._driver_time, self._driver_clock()
            self._clock.time += self._driver_time - before
        return self._clock.time

    def has_room(self) -> bool:
        return bool(self._free)

    def submit(self, job: Job) -> int:
        worker = self._free.pop()
        self._advance(job.trial, worker, self._script(job, self._startup if worker in self._cold else 0.0), None)
        self._cold.discard(worker)
        return worker

    def wait(self, seconds: float, listener: Listener) -> None:
        if self._shares_clock and not (self._events and self._events[0].due <= self.now() + seconds):
            self._clock.time += seconds
        elif self._events:
            event = heapq.heappop(self._events)
            self._clock.time = max(self.now(), event.due)
            self._advance(event.trial, event.worker, event.script, listener(event.trial, event.message))

    def abort(self, trial: int) -> None:
        self._free += [event.worker for event in self._events if event.trial == trial]
        self._events = sorted(event for event in self._events if event.trial != trial)

    def _advance(self, trial: int, worker: int, script: _Script, reply: bool | None) -> None:
        now = self.now()
        try:
            delay, message = script.send(reply)
        except StopIteration:
            self._free.append(worker)
        else:
            heapq.heappush(self._events, _Event(now + delay, next(self._ticket), trial, worker, message, script))
        if self._driver_clock:  # the model's own time is not the driver's
            self._driver_time = self._driver_clock()

    def _script(self, job: Job, startup: float) -> _Script:
        shape = self._shape(job)
        total = job.length(shape.epochs) if shape.epochs else 0
        stop, first = min(job.pause_at or total, total), max(job.history, default=-1) + 1
        yield startup, Started(job.seed, total, job.probe.patience if job.probe else None)
        left = math.inf
        if job.time_limit and shape.keeps_time_limit:
            left = job.time_limit.seconds_left(startup + shape.setup + shape.ending)
        metrics = job.history.get(first - 1, {}) if total else self._model(job, 0)[1]
        setup, trained, epoch_seconds = shape.setup, 0.0, 0.0
        for epoch in range(first, stop):
            seconds, metrics = self._model(job, epoch)
            trained += seconds
            epoch_seconds = trained / (epoch + 1 - first)
            if seconds >= left or (job.probe and trained >= job.probe.seconds):
                seconds, total = min(seconds, max(left, 0.0)), epoch + 1
            timing = Timing(setup=shape.setup, train=epoch_seconds) if self._shares_clock else None
            if (yield setup + seconds, EpochEnded(epoch, metrics, timing, total)):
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
        timing = Timing(setup=shape.setup, train=epoch_seconds, ending=shape.ending)
        yield setup + shape.ending, Finished(metrics, paused=stop < total, timing=timing)
