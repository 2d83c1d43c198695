"""Timing the parts of a job. A probe does only the start of each part, and adds what the rest would take."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vega.costs.timing import Timing
from vega.trainer.memory import peak_memory

_PER_EPOCH = ("train", "valid", "checkpoint")
_WARM_UP_BATCHES = 2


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
