"""Measuring a trained model on this host."""

import time
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node
from vega.networks.assembly import call, evaluating
from vega.trainer.torch.device import synchronize

WARM_UP_PASSES, TIMED_PASSES = 2, 10


@dataclass(frozen=True, kw_only=True)
class HostEvaluator:
    """Add metrics and latency to a trial: from the validation split in a search, from the test split otherwise."""

    metric: Node
    evaluate_latency: bool = True

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="report_freq is_fusion cuda")


def measure_latency(model: nn.Module, inputs: Any, device: torch.device) -> float:
    """Return the mean time of a forward pass of one batch, in milliseconds."""
    with evaluating(model):
        for _ in range(WARM_UP_PASSES):
            call(model, inputs)
        synchronize(device)
        start = time.perf_counter()
        for _ in range(TIMED_PASSES):
            call(model, inputs)
        synchronize(device)
    return (time.perf_counter() - start) / TIMED_PASSES * 1000
