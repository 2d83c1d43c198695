"""What a trial has to do, and what that was measured to take.

This process's memory: freeing what a job leaves behind, and finding its peak.
Timing the parts of a job. A probe does only the start of each part, and adds what the rest would take.
"""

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
from typing import Any

SECONDS = ("setup", "train", "valid", "checkpoint", "ending")
BYTES = ("checkpoint_bytes", "weights_bytes")
_SECONDS_BETWEEN_FULL_COLLECTIONS = 30.0
_PER_EPOCH = ("train", "valid", "checkpoint")
_WARM_UP_BATCHES = 2


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Known without running. The network's figures are 0 where only building it would tell."""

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

    @property
    def footprint(self) -> float:
        """Orders trials by the memory that they need."""
        return self.activations * self.train_items / max(self.train_batches, 1) + 4 * self.parameters

    def validates(self, epoch: int, last: int) -> bool:
        return self.valid_interval > 0 and (epoch % self.valid_interval == 0 or epoch == last)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Seconds and bytes. A part that has not been measured yet is 0."""

    data: float = 0.0  # reading it, which a worker does once
    setup: float = 0.0  # until training runs at full speed
    train: float = 0.0  # of an epoch, as are the next two
    valid: float = 0.0
    checkpoint: float = 0.0
    ending: float = 0.0  # final scores and weights
    checkpoint_bytes: float = 0.0
    weights_bytes: float = 0.0
    memory_bytes: float = 0.0  # the worker's peak so far
    device_bytes: float = 0.0

    def epoch(self, valid_interval: int = 1) -> float:
        return self.train + self.checkpoint + (self.valid / valid_interval if valid_interval else 0.0)

    def trial(self, workload: Workload, epochs: int | None = None) -> float:
        epochs = workload.epochs if epochs is None else epochs
        return self.setup + epochs * self.epoch(workload.valid_interval) + self.ending + self.folds(workload, epochs)

    def folds(self, workload: Workload, epochs: int) -> float:
        """Return the time of the further folds, which train once the first has finished."""
        return (workload.folds - 1) * (self.setup + epochs * (self.epoch(workload.valid_interval) - self.checkpoint))


@dataclass(frozen=True)
class Observation:
    hps: dict[str, Any]
    workload: Workload
    timing: Timing

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Observation":
        return cls(stored["hps"], Workload(**stored["workload"]), Timing(**stored["timing"]))


class JobCleaner:
    """Frees each job's objects when the job ends.

    Models, optimisers and trainers refer to each other, so only the garbage collector frees them. It goes by the count
    of new objects and not by their size, so by itself it lets a dozen models pile up.
    """

    def __init__(self) -> None:
        self._last_full = time.monotonic()

    @contextmanager
    def around_job(self) -> Iterator[None]:
        """Hide the older objects from the collector, which takes a tenth of a second to search those of torch."""
        gc.freeze()
        try:
            yield
        finally:
            if time.monotonic() - self._last_full > _SECONDS_BETWEEN_FULL_COLLECTIONS:
                gc.unfreeze()  # older objects become garbage too, such as one that a plug-in kept for a while
                self._last_full = time.monotonic()
            gc.collect()
            gc.unfreeze()


def peak_memory() -> int:
    """Linux's `ru_maxrss` starts at the parent's, so there the kernel is asked another way."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak_memory() -> None:
    """Hand back what earlier jobs have freed, so that a warm worker's peak is its next job's own. Needs Linux."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


class Stopwatch:
    """All time since the job began goes to the part that was named last."""

    def __init__(self, probe_seconds: float | None = None, agree: Callable[[bool], bool] = bool) -> None:
        """`agree` gives all ranks the same answer, whatever their own clocks say."""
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
        return time.monotonic() - self._begun

    @property
    def has_seen_enough(self) -> bool:
        return self._probe_seconds is not None and self._agree(self._trained >= self._probe_seconds)

    def switch(self, part: str, lap: bool = False) -> None:
        """`lap` counts one more pass of that part."""
        now = time.monotonic()
        self._seconds[self._part] += now - self._since
        self._trained += now - self._since if self._part in _PER_EPOCH else 0.0
        self._part, self._since = part, now
        self._laps[part] += lap

    def move(self, seconds: float, source: str | None, target: str) -> None:
        """Count time under another part. Without a source, it is time that was saved."""
        self._seconds[target] += seconds
        if source:
            self._trained += seconds if target in _PER_EPOCH else 0.0
            self._seconds[source] -= seconds

    def add_to_each_lap(self, seconds: float, part: str) -> None:
        """Count work that a probe left out of every pass."""
        self._seconds[part] += seconds * self._laps[part]

    def seconds(self, part: str) -> float:
        return self._seconds[part]

    def note_size(self, name: str, size: float) -> None:
        self._sizes[name] = size

    def timing(self) -> Timing:
        self.switch(self._part)
        means = {part: max(0.0, seconds) / max(self._laps[part], 1) for part, seconds in self._seconds.items()}
        return Timing(**means, **self._sizes, memory_bytes=peak_memory() if self._probe_seconds is not None else 0)

    def sample(self, batches: Iterable[Any], count: int, synchronize: Callable[[], None]) -> Iterator[Any]:
        """Yield `count` batches, or in a probe the first few, and count their warming up as setting up."""
        part, limit = self._part, (self._probe_seconds or math.inf) * (1 if self._part == "train" else 0.25)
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
        # Whoever counts batches does not ask again after the last, so the sums are made before that one.
        timed = done - warm_up - (done == count)
        synchronize()
        if timed > 0:
            each = (time.monotonic() - warm) / timed
            self.move(max(0.0, warm - first - warm_up * each), part, "setup")
            self.move((count - done) * each, None, part)
        if done == count:
            yield batch
