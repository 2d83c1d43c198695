"""The size and cost of a trained model."""

from typing import Any

from torch import nn

from vega.errors import TrialFailed, describe
from vega.networks.blueprint import Blueprint, DataShape, describe_layers, is_described
from vega.report.records import Metrics, Objectives
from vega.trainer.torch.batches import batch_length, split_batch


def model_size(
    model: nn.Module, network: Blueprint | None, shape: DataShape, batch: Any, objectives: Objectives
) -> tuple[Metrics, dict[str, str]]:
    """Return the metrics, and for any that could not be measured the reason."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    macs, notes = None, {}
    if network is not None and is_described(network):
        macs = describe_layers(network, shape.input_shape, shape.num_classes)[1].macs
    else:
        from vega.networks.tracing import trace_macs  # a slow import

        try:
            macs = trace_macs(model, split_batch(batch)[0], batch_length(batch))
        except Exception as error:
            notes["macs"] = f"unavailable: {describe(error)}"
            if objectives.keys() & {"macs", "flops"}:
                raise TrialFailed(f"the MACs are an objective, but {notes['macs']}") from error
    return {"parameters": parameters, "macs": macs, "params": parameters / 1e3, "flops": macs and macs / 1e9}, notes
