"""Getting numbers onto a device without making the host wait for it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. Only a copy from pinned memory to a GPU may still be under way on return."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: Any, like: Tensor) -> Tensor:
    """Return numbers as a tensor of another's type and device, which must not be changed.

    Making such a tensor on a GPU waits for all the work that is queued there, so each is made only once.
    """
    return _constant(tuple(values) if isinstance(values, list) else values, like.dtype, like.device)


@lru_cache(maxsize=256)
def _constant(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)
