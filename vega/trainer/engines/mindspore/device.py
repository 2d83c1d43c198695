"""Setting MindSpore up in this process, whose device can be chosen only once, and measuring a cell on it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import mindspore as ms
import torch

from vega.config.general import given_ascend_device
from vega.errors import InputError
from vega.networks.layers import DataShape
from vega.networks.mindspore.builder import trace_macs
from vega.networks.mindspore.exchange import call_cell, to_mindspore, to_torch
from vega.networks.spec import NetworkSpec, is_described
from vega.report.records import Metrics
from vega.trainer.batches import batch_length, split_batch
from vega.trainer.evaluator import described_size, traced_size
from vega.trainer.latency import median_milliseconds

_MODES = {"graph": ms.GRAPH_MODE, "pynative": ms.PYNATIVE_MODE}


def require_ascend() -> None:
    """Raise InputError unless MindSpore finds an Ascend device."""
    if not ms.device_context.ascend.is_available():
        raise InputError("MindSpore finds no Ascend device; set up the CANN toolkit, or choose the device category CPU")


@cache
def use_device(category: str) -> str:
    """Make MindSpore use a category of device, and return its own name for that: `Ascend` or `CPU`."""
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
    """Call `gc.freeze`, since scanning imported modules for garbage would take a third of each compilation."""
    gc.freeze()


@contextmanager
def executing(mode: str) -> Iterator[None]:
    """Run a block in MindSpore's `graph` or `pynative` mode."""
    before = ms.get_context("mode")
    ms.set_context(mode=_MODES[mode])
    try:
        yield
    finally:
        ms.set_context(mode=before)


def cell_size(
    cell: ms.nn.Cell, parameters: int, network: NetworkSpec | None, shape: DataShape, batch: object, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return a cell's size metrics, and for any that could not be measured the reason."""
    if network is not None and is_described(network):
        return described_size(network, shape, needed), {}

    def trace() -> int:
        with executing("pynative"):
            return trace_macs(cell.set_train(False), to_mindspore(split_batch(batch)[0]), batch_length(batch))

    return traced_size(parameters, trace, needed)


def cell_latency(cell: ms.nn.Cell, inputs: object) -> float:
    """Return the median milliseconds of a cell's forward pass."""
    inputs = to_mindspore(inputs)
    cell.set_train(False)
    return median_milliseconds(lambda: to_torch(call_cell(cell, inputs)))  # to_torch waits for the device
