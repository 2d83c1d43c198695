"""Helpers for tensors, and for the nested mappings and lists in which datasets give them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

MPS = "mps"  # the type of Apple's GPU
_FLOAT32_RESOLVES = 1e4  # times the deviation: around a larger mean, float32 would merge values that differ


def is_mps(device: torch.device) -> bool:
    """Tell whether a device is Apple's GPU, which has no float64, and lacks some of what transforms need."""
    return device.type == MPS


def doubles(tensor: Tensor) -> Tensor:
    """Return a tensor in float64, on the CPU if its own device has no such type."""
    return (tensor.cpu() if is_mps(tensor.device) else tensor).double()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. A copy from the CPU to a GPU is asynchronous, through pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: object, like: Tensor) -> Tensor:
    """Return numbers as a cached tensor with the dtype and device of `like`. It must not be changed in place.

    Making such a tensor on a GPU waits for all the work that is queued there, so each is made only once.
    """
    return _constant(tuple(values) if isinstance(values, list) else values, like.dtype, like.device)


@lru_cache(maxsize=256)
def _constant(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def as_float(images: Tensor) -> Tensor:
    """Scale bytes to floats from 0 to 1, and return any other type as it is."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def float_type(mean: float, std: float) -> type[np.float32 | np.float64]:
    """Return the type in which a file takes or gives numbers: float32, unless that would merge ones that differ."""
    return np.float32 if abs(mean) < _FLOAT32_RESOLVES * std and 1e-30 < std < 1e30 else np.float64


def image_tensor(image: object) -> Tensor:
    """Return a PIL picture, or an array of (row, column[, channel]), as a tensor of (channel, row, column)."""
    if isinstance(image, Tensor):
        return image
    array = np.array(image)
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    if tensor.dim() == 2:
        return tensor[None]
    return tensor.permute(2, 0, 1) if tensor.dim() == 3 else tensor


def target_tensor(target: object) -> object:
    """Convert a target that is a PIL picture. One channel is a mask, whose values stay; color is scaled to 0..1."""
    if not isinstance(target, Image.Image):
        return target
    if len(target.getbands()) > 1:
        return as_float(image_tensor(target))
    return torch.from_numpy(np.array(target).astype(np.float32 if target.mode == "F" else np.int64))


def members(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield the leaves of nested mappings and lists, each with the nearest key above it."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from members(member, str(name))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from members(member, key)
    else:
        yield key, value


def map_members(value: Any, change: Callable[[object], object]) -> Any:
    """Return nested mappings and lists with `change` applied to each leaf. A named tuple keeps its type."""
    if isinstance(value, Mapping):
        return {key: map_members(member, change) for key, member in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return with_members(value, [map_members(member, change) for member in value])
    return change(value)


def with_members(old: object, new: list[object]) -> object:
    """Return the `new` values in the same kind of container as `old`: a list, a tuple or a named tuple."""
    if hasattr(old, "_fields"):
        return type(old)(*new)
    return new if isinstance(old, list) else tuple(new)


def digest_of(value: object) -> str:
    """Return a short hash of the arrays, pictures, numbers and texts in nested mappings and lists."""
    digest = hashlib.sha256()

    def feed(part: object) -> None:
        if isinstance(part, Mapping):
            feed(list(part.items()))
        elif isinstance(part, list | tuple):
            for member in part:
                feed(member)
        elif isinstance(part, Tensor | np.ndarray | Image.Image):
            array = np.ascontiguousarray(part.detach().cpu() if isinstance(part, Tensor) else part)
            if array.dtype == object:
                return feed(array.tolist())
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
        elif isinstance(part, int | float | str | bytes | np.generic):
            digest.update(str(part).encode())

    feed(value)
    return digest.hexdigest()[:16]


def to_device(value: object, device: torch.device) -> Any:
    """Move every tensor of a batch to a device, converting float64 to float32."""

    def moved(member: object) -> object:
        if not isinstance(member, Tensor):
            return member
        kind = torch.float32 if member.dtype == torch.float64 else None
        # Only a copy to a GPU may be asynchronous: the host would read its own copy before it has arrived.
        return member.to(device, kind, non_blocking=device.type == "cuda")

    return map_members(value, moved)
