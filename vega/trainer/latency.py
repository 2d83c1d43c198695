"""Measuring a network's latency, while the task's other trials are held still so that they do not disturb it."""

import fcntl
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from vega.storage.layout import TaskFolder

LATENCY, DEVICE_LATENCY = "latency", "device_latency"
TIMED_ON_KEY = "latency_device"  # among a trial's notes: CPU, GPU or NPU
_WARM_UP = (2, 5, 0.02)  # passes at least, passes at most, and the seconds after which no further one starts
_TIMED = (5, 50, 0.1)
_PATIENCE_SECONDS = 5.0  # for a trial whose own loop never gives way
_POLL_SECONDS = 0.001


def median_milliseconds(forward: Callable[[], object], agree: Callable[[bool], bool] = bool) -> float:
    """Return the median time of `forward`, which must wait for its device. `agree` makes all ranks stop together."""
    _times(forward, agree, *_WARM_UP)
    return statistics.median(_times(forward, agree, *_TIMED)) * 1000


def _times(
    forward: Callable[[], object], agree: Callable[[bool], bool], fewest: int, most: int, seconds: float
) -> list[float]:
    times: list[float] = []
    while len(times) < fewest or agree(len(times) < most and sum(times) < seconds):
        start = time.perf_counter()
        forward()
        times.append(time.perf_counter() - start)
    return times


class TimingLock:
    """A readers-writer lock between a task's processes, made of file locks, which die with their holder.

    Each process that is training shares the `work` lock. One that wants the machine to itself first takes the `gate`,
    at which the others wait between batches, and then `work`.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held: tuple[BinaryIO, BinaryIO] | None = None

    def join(self, task: TaskFolder) -> None:
        """Share the lock with a task's other processes. Until then it locks nothing."""
        self._folder = task.temp

    @contextmanager
    def working(self) -> Iterator[None]:
        """Mark this process as training for the block, so that one that measures latency waits for it to pause."""
        if not self._is_open or self._held:
            yield
            return
        with self._open("gate") as gate, self._open("work") as work:
            self._held = gate, work
            try:
                self._enter()
                yield
            finally:
                self._held = None

    def give_way(self) -> None:
        """Pause here if another process wants to time a network. Call it between batches."""
        if self._held is None:
            return
        if _try(self._held[0], fcntl.LOCK_SH):
            fcntl.flock(self._held[0], fcntl.LOCK_UN)
        else:
            with self.resting():
                pass

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Let others time networks while this process waits for something."""
        if self._held:
            fcntl.flock(self._held[1], fcntl.LOCK_UN)
        try:
            yield
        finally:
            self._enter()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Run the block with the task's other trials paused. Wait only a few seconds for them to pause."""
        with self.in_turn("gate"):
            if not self._is_open:
                yield
                return
            with self._open("work") as work:
                until = time.monotonic() + _PATIENCE_SECONDS
                while not _try(work, fcntl.LOCK_EX) and time.monotonic() < until:
                    time.sleep(_POLL_SECONDS)
                yield

    def alone_if_others_pause(self) -> AbstractContextManager[None]:
        """Act as `alone` if this process is inside `working`, and else do nothing. This is for optional timings."""
        return self.alone() if self._held else nullcontext()

    @contextmanager
    def in_turn(self, name: str) -> Iterator[None]:
        """Hold the cross-process mutex called `name` for the block, while the other trials go on training."""
        if not self._is_open:
            yield
            return
        with self.resting(), self._open(name) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @property
    def _is_open(self) -> bool:
        """Whether there is a task to lock. A probe run's folder is gone by the time that its results are used."""
        return self._folder is not None and self._folder.parent.is_dir()

    def _enter(self) -> None:
        if self._held:
            gate, work = self._held
            for file, operation in ((gate, fcntl.LOCK_SH), (work, fcntl.LOCK_SH), (gate, fcntl.LOCK_UN)):
                fcntl.flock(file, operation)

    def _open(self, name: str) -> BinaryIO:
        assert self._folder is not None
        self._folder.mkdir(exist_ok=True)
        return (self._folder / f"{name}.lock").open("a+b")


def _try(file: BinaryIO, operation: int) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
