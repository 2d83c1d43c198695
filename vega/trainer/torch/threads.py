"""Using fewer threads while other processes hold some of the cores.

Threads wait for each other at every layer, so two on a contested core are several times slower than one.
The count changes the order of sums, so this is only for jobs that go by the clock anyway.
"""

import os
import time
from typing import Any

import psutil
import torch

_CHECK_SECONDS = 1.0


class ThreadGovernor:
    def __init__(self, most: int) -> None:
        self._most = most
        self._last = _reading()

    def check(self) -> None:
        if self._most > 1 and time.monotonic() - self._last[0] > _CHECK_SECONDS:
            before, self._last = self._last, _reading()
            free = (self._last[1] - before[1]) / (self._last[0] - before[0])
            if (threads := min(max(round(free), 1), self._most)) != torch.get_num_threads():
                torch.set_num_threads(threads)


def governor(cache: dict[str, Any]) -> ThreadGovernor:
    """One for all of a worker's jobs in a step, since a job may be shorter than a check."""
    if "governor" not in cache:
        cache["governor"] = ThreadGovernor(torch.get_num_threads())
    found: ThreadGovernor = cache["governor"]
    return found


def _reading() -> tuple[float, float]:
    """Return the time, and the seconds that our cores have spent idle or on this process."""
    cores = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    idle = sum(cores[core].idle + getattr(cores[core], "iowait", 0) for core in ours if core < len(cores))
    return time.monotonic(), idle + time.process_time()
