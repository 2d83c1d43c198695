"""Finding this machine's cores, memory and accelerators, and sharing them among workers."""

import math
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from vega.config.general import given_ascend_device
from vega.report.text import counted
from vega.trainer.timing import available_memory

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_BYTES_PER_WORKER = 2**30


@dataclass(frozen=True)
class Slot:
    """One worker's share of the machine: a number of threads, and perhaps a device."""

    threads: int
    gpu: str | None = None
    npu: str | None = None
    uses_mps: bool = False

    def environment(self) -> dict[str, str]:
        """Return the environment variables that limit a process to this slot. Thread counts that the user set win."""
        threads = {name: os.environ.get(name, str(self.threads)) for name in _THREAD_VARIABLES}
        devices = {"CUDA_VISIBLE_DEVICES": self.gpu, "DEVICE_ID": self.npu}
        devices["PYTORCH_ENABLE_MPS_FALLBACK"] = "1" if self.uses_mps else None  # to the CPU, for kernels that it lacks
        return threads | {name: device for name, device in devices.items() if device is not None}


def share_machine(workers: int | None, most: int | None, use_gpus: bool, usable_gpus: int | None = None) -> list[Slot]:
    """Divide the cores and GPUs among `workers` (by default as many as fit), but among no more than `most`.

    If there are more workers than GPUs, they share them. `usable_gpus` is how many the trials' engine can use, if that
    is known. A torch without CUDA can use none.
    """
    gpus = visible_gpus()[:usable_gpus] if use_gpus else []
    holds = workers or machine_holds(use_gpus, usable_gpus)
    count = min(holds, most or holds)
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(wanted) if wanted.isdecimal() and int(wanted) else max(1, usable_cores() // count)
    return [Slot(threads, gpus[index % len(gpus)] if gpus else None) for index in range(count)]


def share_mps(workers: int | None, most: int | None) -> list[Slot]:
    """Let `workers` share Apple's GPU, which by default gets one."""
    return [replace(slot, uses_mps=True) for slot in share_machine(workers or 1, most, use_gpus=False)]


def share_npus(workers: int | None, most: int | None) -> list[Slot]:
    """Give each worker an Ascend device of its own and a share of the cores. The devices limit the workers."""
    npus = visible_npus()[:workers][:most]
    return [Slot(max(1, usable_cores() // len(npus)), npu=npu) for npu in npus]


def machine_holds(use_gpus: bool, usable_gpus: int | None = None) -> int:
    """Return how many workers fit on this machine: one for each GPU, or else each core, as far as memory allows."""
    places = len(visible_gpus()[:usable_gpus] if use_gpus else []) or usable_cores()
    return min(places, max(1, available_memory() // _BYTES_PER_WORKER))


def describe_slots(slots: list[Slot], device_is_known: bool = True) -> str:
    """Describe the slots for the log. A user's function is only offered its device, and may well not use it."""
    kind, names = ("NPU", [slot.npu for slot in slots]) if slots[0].npu else ("GPU", [slot.gpu for slot in slots])
    devices = f"{'on' if device_is_known else 'with access to'} MPS" if slots[0].uses_mps else "on the CPU"
    if names[0] is not None:
        devices = f"{'on' if device_is_known else 'with access to'} {kind} {', '.join(map(str, names))}"
    return f"{counted(len(slots), 'worker')} {devices}, {counted(slots[0].threads, 'thread')} each"


def allowed_cores() -> list[int]:
    """Return the numbers of the cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Return how many cores this process can keep busy, which a container's quota may lower."""
    cores = len(allowed_cores())
    with suppress(OSError, ValueError):  # a container's share; "max" means no limit
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def listed_npus() -> list[str] | None:
    """Return the Ascend devices that NPU_VISIBLE_DEVICES lists, or None if it is not set."""
    listed = os.environ.get("NPU_VISIBLE_DEVICES") or os.environ.get("NPU-VISIBLE-DEVICES") or ""
    return listed.replace(",", " ").split() or None


def visible_npus() -> list[str]:
    """Return the ids of the Ascend devices that this process may use."""
    own = given_ascend_device()
    return [own] if own else listed_npus() or ["0"]


def visible_gpus() -> list[str]:
    """Return the ids of the usable GPUs. It asks nvidia-smi, so that a search over a function never imports torch."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in listed.split(",")]
        return [] if "-1" in names else list(filter(None, names))
    return _installed_gpus()


@cache
def _installed_gpus() -> list[str]:
    if tool := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = [tool, "--query-gpu=index", "--format=csv,noheader"]
            return subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.split()
    return []
