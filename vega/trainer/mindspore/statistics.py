"""The size and speed of a cell."""

from typing import Any

from vega.networks.blueprint import Blueprint, is_described
from vega.networks.layers import DataShape
from vega.networks.mindspore.assembly import trace_macs
from vega.networks.mindspore.exchange import call_cell, to_mindspore, to_torch
from vega.report.records import Metrics
from vega.trainer.latency import median_milliseconds
from vega.trainer.mindspore.device import executing
from vega.trainer.torch.batches import batch_length, split_batch
from vega.trainer.torch.statistics import described_size, traced_size


def cell_size(
    cell: Any, parameters: int, network: Blueprint | None, shape: DataShape, batch: Any, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics, and for any that could not be measured the reason."""
    if network is not None and is_described(network):
        return described_size(network, shape, needed), {}

    def trace() -> int:
        with executing("pynative"):
            return trace_macs(cell.set_train(False), to_mindspore(split_batch(batch)[0]), batch_length(batch))

    return traced_size(parameters, trace, needed)


def cell_latency(cell: Any, inputs: Any) -> float:
    inputs = to_mindspore(inputs)
    cell.set_train(False)
    return median_milliseconds(lambda: to_torch(call_cell(cell, inputs)))  # which waits for the device
