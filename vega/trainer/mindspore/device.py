"""Setting MindSpore up in this process. Its device can be chosen only once."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import mindspore as ms
import torch

from vega.config.ascend_device import given_ascend_device
from vega.errors import InputError

_MODES = {"graph": ms.GRAPH_MODE, "pynative": ms.PYNATIVE_MODE}


def require_ascend() -> None:
    if not ms.device_context.ascend.is_available():
        raise InputError("MindSpore finds no Ascend device; set up the CANN toolkit, or choose the device category CPU")


@cache
def use_device(category: str) -> str:
    """Return MindSpore's name for it."""
    if category == "NPU":
        require_ascend()
        if not (number := given_ascend_device() or "0").isdecimal():
            raise InputError(f"DEVICE_ID or ASCEND_DEVICE_ID is {number!r}, not the number of a device")
        ms.set_device("Ascend", int(number))
        return "Ascend"
    if ms.get_context("device_target") != "CPU":
        ms.set_device("CPU")
    with suppress(RuntimeError):  # too late, if a plug-in has made a tensor
        ms.device_context.cpu.op_tuning.threads_num(torch.get_num_threads())
    return "CPU"


@cache
def spare_imports_from_collection() -> None:
    """MindSpore collects garbage at every compilation, and walking both engines' modules would be a third of it."""
    gc.freeze()


@contextmanager
def executing(mode: str) -> Iterator[None]:
    before = ms.get_context("mode")
    ms.set_context(mode=_MODES[mode])
    try:
        yield
    finally:
        ms.set_context(mode=before)
