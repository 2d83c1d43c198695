"""Timing a forward pass.

Holding a task's trials still while one process times a network, by file locks, which die with their holder.
"""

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
    """`forward` waits for its device. `agree` gives all ranks one count of passes."""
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
    """Every working process shares the `floor`. Who wants it alone closes the `door`, at which the others then wait."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held: tuple[BinaryIO, BinaryIO] | None = None

    def join(self, task: TaskFolder) -> None:
        self._folder = task.temp

    @contextmanager
    def working(self) -> Iterator[None]:
        if not self._is_open or self._held:
            yield
            return
        with self._open("door") as door, self._open("floor") as floor:
            self._held = door, floor
            try:
                self._enter()
                yield
            finally:
                self._held = None

    def give_way(self) -> None:
        """To be called between batches."""
        if self._held is None:
            return
        if _try(self._held[0], fcntl.LOCK_SH):
            fcntl.flock(self._held[0], fcntl.LOCK_UN)
        else:
            with self.resting():
                pass

    @contextmanager
    def resting(self) -> Iterator[None]:
        if self._held:
            fcntl.flock(self._held[1], fcntl.LOCK_UN)
        try:
            yield
        finally:
            self._enter()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self.in_turn("door"):
            if not self._is_open:
                yield
                return
            with self._open("floor") as floor:
                until = time.monotonic() + _PATIENCE_SECONDS
                while not _try(floor, fcntl.LOCK_EX) and time.monotonic() < until:
                    time.sleep(_POLL_SECONDS)
                yield

    def alone_if_others_pause(self) -> AbstractContextManager[None]:
        """For a timing that nobody has asked for, which is not worth a lock in a step that otherwise has none."""
        return self.alone() if self._held else nullcontext()

    @contextmanager
    def in_turn(self, name: str) -> Iterator[None]:
        """One process at a time, while the others work on."""
        if not self._is_open:
            yield
            return
        with self.resting(), self._open(name) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @property
    def _is_open(self) -> bool:
        """A tiny run's folder is gone by the time that its results are used."""
        return self._folder is not None and self._folder.parent.is_dir()

    def _enter(self) -> None:
        if self._held:
            door, floor = self._held
            for file, operation in ((door, fcntl.LOCK_SH), (floor, fcntl.LOCK_SH), (door, fcntl.LOCK_UN)):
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
