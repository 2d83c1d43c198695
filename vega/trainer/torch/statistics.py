"""The size and cost of a trained model."""

from typing import Any

import torch
from torch import nn

from vega.errors import TrialFailed, describe
from vega.networks.assembly import build_module, call, evaluating
from vega.networks.blueprint import Blueprint, describe_layers, is_described
from vega.networks.layers import DataShape
from vega.report.records import Metrics
from vega.seeding import PrivateRandomness
from vega.trainer.torch.batches import batch_length, split_batch
from vega.trainer.torch.device import to_channels_last, try_channels_last
from vega.trainer.torch.evaluator import measure_latency

SIZE_METRICS = ("parameters", "macs", "params", "flops")


def model_size(
    model: nn.Module, network: Blueprint | None, shape: DataShape, batch: Any, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics, and for any that could not be measured the reason."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    macs, notes = None, {}
    if network is not None and is_described(network):
        macs = describe_layers(network, shape)[1].macs
    else:
        from vega.networks.tracing import trace_macs  # a slow import

        try:
            macs = trace_macs(model, split_batch(batch)[0], batch_length(batch))
        except Exception as error:
            notes["macs"] = f"unavailable: {describe(error)}"
            if needed & {"macs", "flops"}:
                raise TrialFailed(f"the MACs are an objective or have a limit, but are {notes['macs']}") from error
    return in_all_units(parameters, macs), notes


def measure_untrained(network: Blueprint, shape: DataShape, batch: Any, names: set[str]) -> Metrics:
    """Measure a candidate for a quota, on this process's CPU. A built-in network is built only to time it."""
    inputs = split_batch(batch)[0]
    if is_described(network) and "latency" not in names:
        size = describe_layers(network, shape)[1]
        return in_all_units(size.parameters, size.macs)
    with PrivateRandomness(0).active():
        model = build_module(network, shape, inputs)
        with evaluating(model):
            call(model, inputs)
        found = model_size(model, network, shape, batch, names)[0]
        if "latency" in names:
            inputs = to_channels_last(inputs) if try_channels_last(model, inputs) else inputs
            found["latency"] = measure_latency(model, inputs, torch.device("cpu"))
    return found


def in_all_units(parameters: int, macs: int | None) -> Metrics:
    return {"parameters": parameters, "macs": macs, "params": parameters / 1e3, "flops": macs and macs / 1e9}
