"""Taking a batch apart, and matching a network's output with its target."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vega.networks.assembly import main_tensor

_HALF_PRECISION = (torch.float16, torch.bfloat16)
_TARGET_KEYS = ("label", "labels", "target")
_DISTANCE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_ELEMENTWISE_LOSSES = (*_DISTANCE_LOSSES, nn.BCELoss, nn.BCEWithLogitsLoss, nn.PoissonNLLLoss)


def split_batch(batch: object) -> tuple[Any, Any]:
    """Return inputs and target. The target is the one named `label`, `labels` or `target`, or a tuple's last."""
    if isinstance(batch, Mapping):
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if (key := next((key for key in _TARGET_KEYS if key in getattr(batch, "_fields", ())), None)) is not None:
        others = [value for name, value in batch._asdict().items() if name != key]  # type: ignore[attr-defined]
        return others[0] if len(others) == 1 else others, getattr(batch, key)
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise TypeError(f"an item must be (input, target) or a dict, not a {type(batch).__name__} alone")
    return batch[0] if len(batch) == 2 else list(batch[:-1]), batch[-1]


def batch_length(batch: Any) -> int:
    """Return a batch's size, which is the length of its last tensor."""
    while isinstance(batch, Mapping | list | tuple):
        members = list(batch.values() if isinstance(batch, Mapping) else batch)
        batch = next((part for part in reversed(members) if isinstance(part, Tensor)), members[0])
    return len(batch)


def first_items(batch: Any, count: int) -> Any:
    """Return a batch cut down to its first `count` items."""
    if isinstance(batch, Mapping):
        return {name: first_items(part, count) for name, part in batch.items()}
    if isinstance(batch, list | tuple) and any(
        isinstance(part, Tensor | np.ndarray | Mapping | list | tuple) for part in batch
    ):
        parts = [first_items(part, count) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else parts  # a network may read it by name
    return batch[:count]


def compute_loss(loss: Any, output: object, target: object) -> Tensor:
    """Apply a loss, after bringing output and target into the shapes and types that torch's losses need."""
    if isinstance(loss, nn.modules.loss._Loss):
        if type(loss).forward.__module__.startswith("torch."):  # torch's losses take one tensor
            output = main_tensor(output)
            output = output.float() if output.dtype in _HALF_PRECISION else output
        elif isinstance(output, tuple):  # a user's subclass may read a dict, but knows of no auxiliary head
            output = output[0]
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        if isinstance(loss, _ELEMENTWISE_LOSSES):
            if output.numel() != target.numel():
                name = type(loss).__name__
                raise ValueError(f"{name} got outputs {list(output.shape)} for targets {list(target.shape)}")
            # (n, 1) against (n,) would silently broadcast to (n, n).
            output, target = output.float(), target.float().reshape(output.shape)
        elif not target.is_floating_point():
            target = target.long()
    result: Tensor = loss(output, target)
    return result


def main_output(output: object) -> Tensor:
    """Return a network's scores as floats. Doubles stay doubles, since values in the user's units need the digits."""
    scores = main_tensor(output).detach()
    return scores if scores.dtype == torch.float64 else scores.float()


def in_full_precision(output: object) -> object:
    """Cast an output's fp16 and bf16 tensors to fp32, at any depth of tuples and dicts."""
    return tree_map_only(Tensor, lambda part: part.float() if part.dtype in _HALF_PRECISION else part, output)


def class_scores(output: object) -> Tensor:
    """Return a logit for each class. A single score for each item is the logit of the second of two classes."""
    scores = main_output(output)
    if scores.numel() == len(scores):
        return torch.stack([torch.zeros_like(scores.view(-1)), scores.view(-1)], 1)
    return scores
