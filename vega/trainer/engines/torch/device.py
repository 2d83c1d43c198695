"""Choosing torch's device, and the fast settings that it supports: arithmetic, memory layout and threads."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import psutil
import torch
from torch import nn

from vega.datasets.tensors import is_mps
from vega.errors import InputError
from vega.networks.assembly import call, evaluating
from vega.trainer.cache import Cache
from vega.trainer.settings import TrainerSettings

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_CHECK_SECONDS = 1.0


def choose_device(category: str) -> torch.device:
    """Return the current GPU, or the CPU if the category asks for that or there is no GPU."""
    if category == "MPS":
        if not torch.backends.mps.is_available():
            raise InputError("this torch finds no MPS device, which takes a Mac with Apple silicon; choose GPU or CPU")
        return torch.device("mps", 0)
    if category != "CPU" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    keep_freed_memory()
    return torch.device("cpu")


@contextmanager
def gpu_arithmetic(settings: TrainerSettings) -> Iterator[None]:
    """Within the block, apply a trial's cuDNN benchmark, TF32 and determinism settings, which are global in torch."""
    cudnn = torch.backends.cudnn
    benchmark = settings.cudnn_benchmark and not settings.deterministic
    flags: list[tuple[object, str, bool]] = [(cudnn, "benchmark", benchmark)]
    if settings.tf32 is not None:
        flags += [(owner, "allow_tf32", settings.tf32) for owner in (cudnn, torch.backends.cuda.matmul)]
    with ExitStack() as undo:
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
            was_enabled = torch.are_deterministic_algorithms_enabled()
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, was_enabled, warn_only=warn_only)
            torch.use_deterministic_algorithms(True)  # which covers cuDNN's convolutions
        for owner, name, value in flags:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_TOP_PAD, 2**24)):
            ctypes.CDLL(None).mallopt(option, value)


def to_channels_last(inputs: object) -> object:
    """Return a batch of images in the channels_last memory layout, and any other input as it is."""
    if isinstance(inputs, torch.Tensor) and inputs.dim() == 4:
        return inputs.to(memory_format=torch.channels_last)
    return inputs


def try_channels_last(model: nn.Module, inputs: object) -> bool:
    """Switch a convolutional model to channels_last, unless it then fails, as one that calls `view` does."""
    # On MPS, batch norms get wrong gradients in that layout: https://github.com/pytorch/pytorch/issues/175189
    if not any(isinstance(part, nn.Conv2d) and not is_mps(part.weight.device) for part in model.modules()):
        return False
    try:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with evaluating(model):
            call(model, to_channels_last(inputs))
    except Exception:
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return False
    return True


class ThreadGovernor:
    """Makes torch use fewer threads while other processes hold some of the cores.

    Threads wait for each other at every layer, so two on a contested core are several times slower than one.
    The thread count changes floating-point results, so only jobs under a budget, which never repeat exactly, use this.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._last = _reading()

    def check(self) -> None:
        """Once a second, set the number of threads to that of the cores which were free for this process."""
        if self._most > 1 and time.monotonic() - self._last[0] > _CHECK_SECONDS:
            before, self._last = self._last, _reading()
            free = (self._last[1] - before[1]) / (self._last[0] - before[0])
            if (threads := min(max(round(free), 1), self._most)) != torch.get_num_threads():
                torch.set_num_threads(threads)


def governor(cache: Cache) -> ThreadGovernor:
    """Return the governor that all of a worker's jobs share, since one job may be shorter than a check."""
    return cache.get(ThreadGovernor, lambda: ThreadGovernor(torch.get_num_threads()))


def _reading() -> tuple[float, float]:
    """Return the time, and the seconds that our cores have spent idle or on this process."""
    cores = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    idle = sum(cores[core].idle + getattr(cores[core], "iowait", 0) for core in ours if core < len(cores))
    return time.monotonic(), idle + time.process_time()
