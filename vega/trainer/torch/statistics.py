"""The size of a model."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from vega.errors import TrialFailed, describe
from vega.networks.blueprint import Blueprint, describe_layers, is_described, is_rounded
from vega.networks.layers import DataShape
from vega.networks.precision import PRECISION_METRICS, precision_costs
from vega.report.records import Metrics
from vega.trainer.torch.batches import batch_length, split_batch

_MOST_OUTLINED = 300
SIZE_METRICS = ("parameters", "macs", "params", "flops")


def described_size(network: Blueprint, shape: DataShape, needed: set[str]) -> Metrics:
    """By arithmetic. Its bits are given if some layer is rounded, or if they are needed."""
    layer, size = describe_layers(network, shape)
    bits = (
        precision_costs(layer, shape.input_shape or ()) if needed & {*PRECISION_METRICS} or is_rounded(network) else {}
    )
    return in_all_units(size.parameters, size.macs) | bits


def model_size(
    model: nn.Module, network: Blueprint | None, shape: DataShape, batch: Any, needed: set[str]
) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics, and for any that could not be measured the reason."""
    if network is not None and is_described(network):
        return described_size(network, shape, needed), {}
    from vega.networks.tracing import trace_macs  # a slow import

    parameters = sum(parameter.numel() for parameter in model.parameters())
    return traced_size(parameters, lambda: trace_macs(model, split_batch(batch)[0], batch_length(batch)), needed)


def traced_size(parameters: int, trace: Callable[[], int], needed: set[str]) -> tuple[Metrics, dict[str, str]]:
    try:
        return in_all_units(parameters, trace()), {}
    except Exception as error:
        reason = f"unavailable: {describe(error)}"
        if needed & {"macs", "flops"}:
            raise TrialFailed(f"the MACs are an objective or have a limit, but are {reason}") from error
        return in_all_units(parameters, None), {"macs": reason}


def in_all_units(parameters: int, macs: int | None) -> Metrics:
    return {"parameters": parameters, "macs": macs, "params": parameters / 1e3, "flops": macs and macs / 1e9}


def outline(model: nn.Module) -> list[tuple[str, str, int]]:
    """Return the name, class and parameter count of the first innermost modules."""
    leaves = ((name, part) for name, part in model.named_modules() if not any(True for _ in part.children()))
    return [
        (
            name,
            type(part).__name__,
            sum(weight.numel() for weight in part.parameters() if not nn.parameter.is_lazy(weight)),
        )
        for name, part in itertools.islice(leaves, _MOST_OUTLINED)
    ]
