"""Sharing this machine's cores and GPUs among workers."""

import math
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vega.report.progress import counted

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BYTES_PER_WORKER = 2**30


@dataclass(frozen=True)
class Slot:
    threads: int
    gpu: str | None = None

    def environment(self) -> dict[str, str]:
        threads = {name: os.environ.get(name, str(self.threads)) for name in _THREAD_VARIABLES}
        return threads | ({} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu})


def share_machine(workers: int | None, most: int | None, use_gpus: bool) -> list[Slot]:
    """Return a slot for each worker; for None, as many as the machine holds. Extra workers share GPUs in turn."""
    cores, gpus = usable_cores(), visible_gpus() if use_gpus else []
    holds = min(len(gpus) or cores, max(1, psutil.virtual_memory().available // _BYTES_PER_WORKER))
    count = min(workers or holds, most or workers or holds)
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(wanted) if wanted.isdecimal() and int(wanted) else max(1, cores // count)
    return [Slot(threads, gpus[index % len(gpus)] if gpus else None) for index in range(count)]


def describe_slots(slots: list[Slot]) -> str:
    devices = f"on GPU {', '.join(str(slot.gpu) for slot in slots)}" if slots[0].gpu is not None else "on the CPU"
    return f"{counted(len(slots), 'worker')} {devices}, {counted(slots[0].threads, 'thread')} each"


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's share; "max" means no limit
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def visible_gpus() -> list[str]:
    """Asks the driver's tool, not torch, so that a search over a plain function never imports that."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in listed.split(",")]
        return [] if "-1" in names else list(filter(None, names))
    if tool := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = [tool, "--query-gpu=index", "--format=csv,noheader"]
            return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()
    return []
