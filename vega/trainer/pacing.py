"""Fitting a training into fewer epochs or less time, by running through its learning-rate schedule faster."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vega.trainer.job import JobContext
from vega.trainer.timing import Batch

# Skipping cannot be undone, so the time per batch is averaged over a window of this fraction of the remaining time.
_MEMORY = 0.2
_LEAST_MEMORY_SECONDS = 1.0
_WARM_UP_BATCHES = 2
_PAUSES_REMEMBERED = 4
_MOST_FOR_CHECKPOINTS = 0.03  # of the time
_NEGLIGIBLE_CHECKPOINT_SECONDS = 0.03


class Pacer:
    """Fast-forwards the learning-rate schedule before each batch, so that it ends on the last batch that time allows.

    Epochs stay whole passes over the data, except the last. With time enough, nothing is skipped.
    """

    def __init__(self, context: JobContext, epochs: int, schedule_epochs: int) -> None:
        self._context, self._most_epochs, self._schedule_epochs = context, epochs, schedule_epochs
        self.skipped = 0.0  # epochs of the schedule
        self.epochs = epochs  # as many as there seems to be time for
        self.finished = False
        self._batch_seconds = 0.0
        self._batches_seen = 0
        self._pauses: deque[float] = deque(maxlen=_PAUSES_REMEMBERED)  # between epochs
        self._batch_begun: float | None = None

    @property
    def active(self) -> bool:
        """Whether this training may have to be shortened, so that its batches must pass through `pace`."""
        return bool(self._context.job.time_limit or self.skipped or self._most_epochs < self._schedule_epochs)

    def pace(
        self, batches: Iterable[Batch], count: int, epoch: int, catch_up: Callable[[float], None]
    ) -> Iterator[Batch]:
        """Yield an epoch's batches until time runs out. `catch_up` moves the schedule to a position, in epochs."""
        stopwatch = self._context.stopwatch
        last = stopwatch.elapsed
        if self._batch_begun is not None and count == 1:  # no two batches of an epoch tell the time of one
            self._time_batch(last - self._batch_begun)
        elif self._batch_begun is not None:
            self._pauses.append(max(0.0, last - self._batch_begun - self._batch_seconds))
        for index, batch in enumerate(batches):
            now = stopwatch.elapsed
            if index:
                self._time_batch(now - last)
            last = now
            done = epoch * count + index
            left = (self._schedule_epochs - self.skipped) * count - done
            affordable = max(1.0, min(left, self._most_epochs * count - done, self._affordable(count, index)))
            self.finished = affordable < 1.5
            self.skipped += max(0.0, left / (1 if self.finished else affordable) - 1) / count
            self.epochs = epoch + 1 if self.finished else math.ceil((done + round(affordable)) / count)
            if self.skipped:
                catch_up(self.skipped + done / count)
            self._batch_begun = now
            yield batch
            if self.finished:
                return

    def _time_batch(self, seconds: float) -> None:
        self._batches_seen += 1
        if (timed := self._batches_seen - _WARM_UP_BATCHES) > 0:
            memory = max(self._context.seconds_left * _MEMORY, _LEAST_MEMORY_SECONDS)
            weight = max(1 / timed, -math.expm1(-self._batch_seconds / memory))
            self._batch_seconds += weight * (seconds - self._batch_seconds)

    def _affordable(self, count: int, index: int) -> float:
        """Ask the time limit how many more batches fit, from this one of an epoch's `count`."""
        if (time_limit := self._context.job.time_limit) is None:
            return math.inf
        elapsed, pause = self._context.stopwatch.elapsed, statistics.fmean(self._pauses or [0.0])
        return self._context.ranks.agree(time_limit.steps_left(elapsed, self._batch_seconds, count, index, pause))


class CheckpointTimer:
    """Leaves out checkpoints where epochs are so short that writing each one would eat into a time limit.

    A search needs all of its checkpoints, since its scheduler may continue or clone a trial from any epoch.
    """

    def __init__(self, context: JobContext, checkpoints_kept: int) -> None:
        self._context = context
        job = context.job
        self._may_skip = bool(
            job.time_limit and context.setup.role.inherits and checkpoints_kept == 1 and not job.probe
        )
        self._due = 0.0

    def is_due(self) -> bool:
        """Tell whether to write a checkpoint after the epoch that has just ended."""
        return not self._may_skip or self._context.ranks.agree(self._context.stopwatch.elapsed >= self._due)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Time the writing of a checkpoint, which decides when the next is due."""
        begun = self._context.stopwatch.elapsed
        yield
        if (seconds := self._context.stopwatch.elapsed - begun) > _NEGLIGIBLE_CHECKPOINT_SECONDS:
            self._due = begun + seconds / _MOST_FOR_CHECKPOINTS


class Metered:
    """Wraps a loader so that its batches pass through a generator that times them or ends the epoch early."""

    def __init__(self, loader: Any, through: Callable[[Iterable[Any]], Iterator[Any]]) -> None:
        self.unmetered, self._through = loader, through

    def __iter__(self) -> Iterator[Any]:
        return self._through(self.unmetered)

    def __len__(self) -> int:
        return len(self.unmetered)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmetered, name)
