"""This process's memory: freeing what a job leaves behind, and finding its peak."""

import ctypes
import gc
import platform
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SECONDS_BETWEEN_FULL_COLLECTIONS = 30.0


class Sweeper:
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
