"""Choosing the number of loader workers by timing the steps that they feed.

Workers take cores from torch's own threads, so only the time of whole steps shows whether they pay. The batches are the
same with any number of workers, so the timed steps are real ones, and a resume may choose anew.
"""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

_Batch = TypeVar("_Batch")
_WARM_UP_BATCHES = 2
_TIMED_SECONDS = 2.0
_TIMED_BATCHES = 4  # for each worker, since they deliver in bursts
_WORTHWHILE = 0.1  # of a step: a shorter wait for data is left alone, and a smaller gain may be noise


class WorkerChoice:
    """Begins without workers, and doubles their number for as long as the steps wait for data and get faster."""

    def __init__(self, most: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.workers = 0
        self._most, self._clock = most, clock
        self._is_settled = False
        self._earlier: tuple[int, float] | None = None  # the count before this one, and its seconds for a step
        self._batches, self._seconds, self._waited = -_WARM_UP_BATCHES, 0.0, 0.0

    def read(self, batches_from: Callable[[int, int], Iterator[_Batch]]) -> Iterator[_Batch]:
        """Yield an epoch's batches. `batches_from(first, workers)` yields them from the one with that number on."""
        done = 0
        while True:
            workers, begun = self.workers, self._clock()
            for batch in batches_from(done, workers):
                arrived = self._clock()
                yield batch
                done, ended = done + 1, self._clock()
                if not self._is_settled:
                    self._note(step=ended - begun, wait=arrived - begun)
                if self.workers != workers:
                    break
                begun = ended
            else:
                return

    def _note(self, step: float, wait: float) -> None:
        self._batches += 1
        if self._batches > 0:
            self._seconds, self._waited = self._seconds + step, self._waited + wait
        if self._seconds >= _TIMED_SECONDS and self._batches >= _TIMED_BATCHES * max(self.workers, 1):
            self._choose(self._seconds / self._batches, self._waited / self._seconds)
            self._batches, self._seconds, self._waited = 0, 0.0, 0.0

    def _choose(self, step: float, waiting_part: float) -> None:
        if self._earlier and step > (1 - _WORTHWHILE) * self._earlier[1]:
            self.workers, self._is_settled = self._earlier[0], True
        elif waiting_part < _WORTHWHILE or self.workers == self._most:
            self._is_settled = True
        else:
            self._earlier = self.workers, step
            self.workers = min(max(2 * self.workers, 2), self._most)
