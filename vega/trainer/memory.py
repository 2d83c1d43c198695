"""The peak of this process's memory."""

import ctypes
import gc
import platform
import resource
import sys
from contextlib import suppress
from pathlib import Path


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
