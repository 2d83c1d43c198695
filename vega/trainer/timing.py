"""Counting a trial's work and measuring its time and memory, for forecasts and budgets."""

import ctypes
import gc
import math
import platform
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

Batch = TypeVar("Batch")

_SECONDS_BETWEEN_FULL_COLLECTIONS = 30.0
_PER_EPOCH = ("train", "valid", "checkpoint")
_WARM_UP_BATCHES = 2


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A trial's epochs, batches and network size, for a forecast. Sizes are 0 if the network would have to be built."""

    epochs: int = 1
    folds: int = 1
    ranks: int = 1  # the counts below are each rank's
    train_batches: int = 0  # of an epoch
    train_items: int = 0
    valid_batches: int = 0
    valid_items: int = 0
    valid_interval: int = 1  # 0: never
    ending_items: int = 0  # scored after the last epoch
    layers: int = 0
    parameters: int = 0
    macs: int = 0
    activations: int = 0  # values that the layers put out for one item
    frozen_part: float = 0.0  # of the MACs, in first layers that do not train

    @property
    def footprint(self) -> float:
        """A rough proxy for the memory that the trial needs, for comparing trials."""
        return self.activations * self.train_items / max(self.train_batches, 1) + 4 * self.parameters

    def validates(self, epoch: int, last: int) -> bool:
        """Tell whether an epoch is followed by validation."""
        return self.valid_interval > 0 and (epoch % self.valid_interval == 0 or epoch == last)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The seconds and bytes of each part of a trial, measured or forecast. A part that is not known is 0."""

    data: float = 0.0  # reading it, which a worker does once
    setup: float = 0.0  # until training runs at full speed
    train: float = 0.0  # of an epoch, as are the next two
    valid: float = 0.0
    checkpoint: float = 0.0
    ending: float = 0.0  # final scores and weights
    checkpoint_bytes: float = 0.0
    weights_bytes: float = 0.0
    results_bytes: float = 0.0  # on single test items
    memory_bytes: float = 0.0  # the worker's peak so far
    device_bytes: float = 0.0

    def epoch(self, valid_interval: int = 1) -> float:
        """Return the mean seconds of an epoch, with its checkpoint and its part of the validations."""
        return self.train + self.checkpoint + (self.valid / valid_interval if valid_interval else 0.0)

    def trial(self, workload: Workload, epochs: int | None = None) -> float:
        """Return the seconds of a whole trial, of its configured length unless `epochs` is given."""
        epochs = workload.epochs if epochs is None else epochs
        return self.setup + epochs * self.epoch(workload.valid_interval) + self.ending + self.folds(workload, epochs)

    def folds(self, workload: Workload, epochs: int) -> float:
        """Return the seconds of the cross-validation folds after the first, which train once that has finished."""
        return (workload.folds - 1) * (self.setup + epochs * (self.epoch(workload.valid_interval) - self.checkpoint))


class Stopwatch:
    """Times the parts of a job, which are the fields of `Timing`. Time goes to the part that was named last.

    In a probe, a timing run of only `probe_seconds`, it lets a few batches through and extrapolates the rest.
    """

    def __init__(self, probe_seconds: float | None = None, agree: Callable[[bool], bool] = bool) -> None:
        """Start timing. `agree` gives all ranks the same decision to stop, even if their clocks differ."""
        self._agree = agree
        self._probe_seconds = probe_seconds
        self._begun = self._since = time.monotonic()
        self._part = "setup"
        self._seconds: dict[str, float] = defaultdict(float)
        self._laps: Counter[str] = Counter()
        self._sizes: dict[str, float] = {}
        self._warmed: set[str] = set()
        self._trained = 0.0

    @property
    def elapsed(self) -> float:
        """The seconds since the job began."""
        return time.monotonic() - self._begun

    @property
    def has_seen_enough(self) -> bool:
        """Whether this is a probe that has trained for long enough."""
        return self._probe_seconds is not None and self._agree(self._trained >= self._probe_seconds)

    def switch(self, part: str, lap: bool = False) -> None:
        """Count the time from now on under `part`. With `lap`, another pass of that part begins."""
        now = time.monotonic()
        self._seconds[self._part] += now - self._since
        if self._part in _PER_EPOCH:
            self._trained += now - self._since
        self._part, self._since = part, now
        self._laps[part] += lap

    def move(self, seconds: float, source: str | None, target: str) -> None:
        """Move `seconds` from the part `source` to `target`. Without a source, add time that a probe has skipped."""
        self._seconds[target] += seconds
        if source:
            self._trained += seconds if target in _PER_EPOCH else 0.0
            self._seconds[source] -= seconds

    def add_to_each_lap(self, seconds: float, part: str) -> None:
        """Add `seconds` to every pass of `part` so far, for work that a probe has skipped."""
        self._seconds[part] += seconds * self._laps[part]

    def seconds(self, part: str) -> float:
        """Return a part's total time, up to the latest `switch`."""
        return self._seconds[part]

    def note_size(self, name: str, size: float) -> None:
        """Record one of the byte counts of `Timing`."""
        self._sizes[name] = size

    def timing(self) -> Timing:
        """Return the mean time of one pass of each part so far."""
        self.switch(self._part)
        means = {part: max(0.0, seconds) / max(self._laps[part], 1) for part, seconds in self._seconds.items()}
        return Timing(**means, **self._sizes, memory_bytes=peak_memory() if self._probe_seconds is not None else 0)

    def sample(self, batches: Iterable[Batch], count: int, synchronize: Callable[[], None]) -> Iterator[Batch]:
        """Yield and time `count` batches, or in a probe the first few. Their warm-up counts as setup time."""
        part = self._part
        limit = (self._probe_seconds or math.inf) * (1 if part == "train" else 0.25)
        warm_up = 0 if part in self._warmed else min(count - 1, _WARM_UP_BATCHES if part == "train" else 1)
        self._warmed.add(part)
        first = warm = 0.0
        done = 0
        for batch in batches:
            if done in (0, warm_up):  # the wait for the first batch comes once an epoch, and stays as it is
                synchronize()
                first, warm = first or time.monotonic(), time.monotonic()
            done += 1
            if done < count:
                yield batch
                if done <= warm_up or limit == math.inf or self._agree(time.monotonic() - warm < limit):
                    continue
            break
        else:
            return
        # A caller that counts batches never resumes this generator after the last, so record the times before it.
        timed = done - warm_up - (done == count)
        synchronize()
        if timed > 0:
            each = (time.monotonic() - warm) / timed
            self.move(max(0.0, warm - first - warm_up * each), part, "setup")
            self.move((count - done) * each, None, part)
        if done == count:
            yield batch


class JobCleaner:
    """Frees each job's objects when the job ends.

    Models, optimizers and trainers refer to each other, so only the garbage collector frees them. It goes by the count
    of new objects and not by their size, so by itself it lets a dozen models pile up.
    """

    def __init__(self) -> None:
        self._last_full = time.monotonic()

    @contextmanager
    def around_job(self) -> Iterator[None]:
        """Collect a job's garbage after the block. Older objects are frozen, since scanning torch's takes 0.1 s."""
        gc.freeze()
        try:
            yield
        finally:
            if time.monotonic() - self._last_full > _SECONDS_BETWEEN_FULL_COLLECTIONS:
                gc.unfreeze()  # older objects become garbage too, such as one that a plug-in kept for a while
                self._last_full = time.monotonic()
            gc.collect()
            gc.unfreeze()


def available_memory() -> int:
    """Return how many more bytes this process could take, within a container's limit if there is one."""
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, IndexError):  # a container's limit; its cached files can be dropped
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.stat").read_text().partition("anon ")[2].split()[0])
        available = min(available, int((group / "memory.max").read_text()) - used)
    return available


def peak_memory() -> int:
    """Return the most bytes that this process has held in memory."""
    if sys.platform != "linux":  # on Linux, `ru_maxrss` starts at the parent's
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak_memory() -> None:
    """Release freed memory and reset the peak counters, so that a reused worker measures only its next job (Linux)."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
