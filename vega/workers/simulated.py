"""Workers on a simulated clock: hours of many-worker search run through the real loop in seconds."""

import heapq
import itertools
from collections.abc import Callable, Generator

from vega.errors import TrialFailed
from vega.report.records import Metrics, Objectives
from vega.trainer.job import EpochEnded, Failed, Finished, Job, Message, Started, Stopped, require_finite
from vega.workers.executor import Executor, Listener

EpochModel = Callable[[Job, int], tuple[float, Metrics]]  # the seconds that an epoch takes, and its metrics
_Script = Generator[tuple[float, Message], bool | None, None]


class SimulatedExecutor(Executor):
    """A simulated trial's result is its last epoch's."""

    def __init__(self, workers: int, epochs: int, objectives: Objectives, model: EpochModel) -> None:
        self._free = list(reversed(range(workers)))
        self._epochs, self._objectives, self._model = epochs, objectives, model
        self._clock = 0.0
        self._ticket = itertools.count()
        self._due: list[tuple[float, int, int, int, Message, _Script]] = []

    def now(self) -> float:
        return self._clock

    def has_room(self) -> bool:
        return bool(self._free)

    def submit(self, job: Job) -> int:
        worker = self._free.pop()
        self._advance(job.trial, worker, self._script(job), None)
        return worker

    def wait(self, seconds: float, listener: Listener) -> None:
        if self._due:
            self._clock, _, trial, worker, message, script = heapq.heappop(self._due)
            self._advance(trial, worker, script, listener(trial, message))

    def _advance(self, trial: int, worker: int, script: _Script, reply: bool | None) -> None:
        try:
            delay, message = script.send(reply)
        except StopIteration:
            self._free.append(worker)
        else:
            heapq.heappush(self._due, (self._clock + delay, next(self._ticket), trial, worker, message, script))

    def _script(self, job: Job) -> _Script:
        total = job.total_epochs or self._epochs
        stop = min(job.pause_at or total, total)
        yield 0.0, Started(job.seed, total, None)
        done = max(job.history, default=-1)
        metrics = job.history.get(done, {})
        for epoch in range(done + 1, stop):
            seconds, metrics = self._model(job, epoch)
            if (yield seconds, EpochEnded(epoch, metrics)):
                yield 0.0, Stopped()
                return
            try:
                require_finite(metrics, list(self._objectives))
            except TrialFailed as error:
                yield 0.0, Failed(str(error))
                return
        yield 0.0, Finished(metrics, paused=stop < total)
