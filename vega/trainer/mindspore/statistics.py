"""The size and speed of a cell."""

import time
from typing import Any

from vega.errors import TrialFailed, describe
from vega.networks.blueprint import Blueprint, describe_layers, is_described
from vega.networks.layers import DataShape
from vega.networks.mindspore.assembly import trace_macs
from vega.networks.mindspore.exchange import call_cell, to_mindspore, to_torch
from vega.report.records import Metrics
from vega.trainer.mindspore.device import executing
from vega.trainer.torch.batches import batch_length, split_batch
from vega.trainer.torch.evaluator import TIMED_PASSES, WARM_UP_PASSES
from vega.trainer.torch.statistics import in_all_units


def cell_size(
    cell: Any, parameters: int, network: Blueprint | None, shape: DataShape, batch: Any, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics, and for any that could not be measured the reason."""
    if network is not None and is_described(network):
        return in_all_units(parameters, describe_layers(network, shape)[1].macs), {}
    try:
        with executing("pynative"):
            macs = trace_macs(cell.set_train(False), to_mindspore(split_batch(batch)[0]), batch_length(batch))
    except Exception as error:
        reason = f"unavailable: {describe(error)}"
        if needed & {"macs", "flops"}:
            raise TrialFailed(f"the MACs are an objective or have a limit, but are {reason}") from error
        return in_all_units(parameters, None), {"macs": reason}
    return in_all_units(parameters, macs), {}


def cell_latency(cell: Any, inputs: Any) -> float:
    """Return the mean time of a forward pass of one batch, in milliseconds."""
    inputs, start = to_mindspore(inputs), 0.0
    cell.set_train(False)
    for number in range(WARM_UP_PASSES + TIMED_PASSES):
        if number == WARM_UP_PASSES:
            start = time.perf_counter()
        to_torch(call_cell(cell, inputs))  # which waits for the device
    return (time.perf_counter() - start) * 1000 / TIMED_PASSES
