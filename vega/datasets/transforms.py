"""Transforms that treat every image alike. Like all built-in ones, they work on a whole batch at once.

Getting numbers onto a device without making the host wait for it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from vega.config.binding import Count, Positive
from vega.errors import InputError

Size = Count | Annotated[list[Count], Field(min_length=1, max_length=2)]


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


class BatchTransform(ABC):
    """Takes images as (item, channel, row, column), either bytes or floats."""

    draws: ClassVar[int] = 0  # how many random numbers it needs for each image
    draws_on_host: ClassVar[bool] = False  # whether it wants them there, even when the images are on a GPU
    moves_pixels = False  # if it does, a mask must be moved too
    moves_any_size = False  # whether it counts in parts of a side, so that it suits a mask of another resolution

    @abstractmethod
    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        """`uniform` holds `draws` numbers from [0, 1) for each image."""

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        """Move floats that lie on the images as the images are moved, with 0 for whatever comes from outside."""
        return self(maps, uniform)

    def for_evaluation(self) -> "BatchTransform | None":
        """Return what stands in for this transform on validation and test data."""
        return None if self.draws else self


def as_float(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def like(result: Tensor, images: Tensor) -> Tensor:
    """Return a float result in the type that `images` came in."""
    return result.round_().clamp_(0, 255).byte() if images.dtype == torch.uint8 else result


def pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


@dataclass(frozen=True, kw_only=True)
class ToTensor(BatchTransform):
    """Scale bytes to floats from 0 to 1. Added at the end of a list that lacks it."""

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return as_float(images)


@dataclass(frozen=True, kw_only=True)
class Normalize(BatchTransform):
    """Subtract `mean` and divide by `std`: one number, or one for each channel."""

    mean: float | list[float]
    std: Positive | list[Positive]
    inplace: bool = False

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        images = as_float(images)
        mean, std = (constant(v, images).view(-1, *[1] * (images.dim() - 2)) for v in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, images.shape[1]}:
            given = f"{len(mean)} means and {len(std)} deviations"
            raise InputError(f"Normalize has {given}, but the images have {images.shape[1]} channel(s)")
        return (images - mean).div_(std)


@dataclass(frozen=True, kw_only=True)
class Resize(BatchTransform):
    """Scale to `[rows, columns]`, or so that the shorter side is `size`."""

    size: Size
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    antialias: bool = True

    moves_pixels = True

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        if (size := self._size_for(images)) == images.shape[2:]:
            return images
        smooth = self.antialias and self.interpolation != "nearest"
        return like(functional.interpolate(images.float(), size, mode=self.interpolation, antialias=smooth), images)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        if not nearest:
            return self(maps, uniform)
        # Torch's plain "nearest" lies half a pixel off from its other modes, so it suits only an image resized by it.
        mode = "nearest" if self.interpolation == "nearest" else "nearest-exact"
        moved: Tensor = functional.interpolate(maps, self._size_for(maps), mode=mode)
        return moved

    def _size_for(self, images: Tensor) -> tuple[int, int]:
        size, (rows, columns) = pair(self.size), images.shape[2:]
        if isinstance(self.size, int) or len(self.size) == 1:
            return size[0] * rows // min(rows, columns), size[0] * columns // min(rows, columns)
        return size


@dataclass(frozen=True, kw_only=True)
class CenterCrop(BatchTransform):
    """Keep the middle, padding with zeros where the image is smaller than `size`."""

    size: Size

    moves_pixels = True

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        margins: list[int] = []
        for have, want in zip(reversed(images.shape[2:]), reversed(pair(self.size)), strict=True):
            before = (want - have) // 2 if want > have else -round((have - want) / 2)
            margins += [before, want - have - before]
        return functional.pad(images, margins)


@dataclass(frozen=True, kw_only=True)
class ResizedCenterCrop(BatchTransform):
    """Keep the middle of a somewhat larger image, as published ImageNet scores do."""

    size: Size

    moves_pixels = True

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return self.move(images, uniform, nearest=False)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        larger = Resize(size=with_margin(max(pair(self.size)))).move(maps, uniform, nearest)
        return CenterCrop(size=self.size)(larger, uniform)


def with_margin(side: int) -> int:
    """Return the side from which crops of this one are usually taken: 256 for 224."""
    return round(side * 8 / 7)


@dataclass(frozen=True, kw_only=True)
class Grayscale(BatchTransform):
    """Keep only the brightness, in one channel or in three equal ones."""

    num_output_channels: Literal[1, 3] = 1

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return like(brightness(images.float()), images).repeat(1, self.num_output_channels, 1, 1)


def brightness(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return torch.einsum("nchw,c->nhw", images, constant([0.299, 0.587, 0.114], images)).unsqueeze(1)
