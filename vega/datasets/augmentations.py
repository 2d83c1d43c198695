"""Random transforms that move or recolor images. Each takes its random numbers as an argument."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from vega.config.binding import Fraction, Index, NonNegative, Positive
from vega.datasets.base import FIRST, data_preparation
from vega.datasets.tensors import constant
from vega.datasets.transforms import (
    BatchTransform,
    CenterCrop,
    Flip,
    Resize,
    ResizedCenterCrop,
    Size,
    brightness,
    like,
    pair,
    window_matrices,
)
from vega.errors import InputError, SettingError

Span = NonNegative | tuple[float, float]
_LATTICE = 6
_TO_YIQ = ((0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))
_FROM_YIQ = tuple(map(tuple, torch.tensor(_TO_YIQ).inverse().tolist()))


@dataclass(frozen=True, kw_only=True)
class RandomCrop(BatchTransform):
    """Pad, then cut out `size` (by default the image's own) at a random place."""

    size: Size | None = None
    padding: Index | Annotated[list[Index], Field(min_length=1, max_length=4)] = 0
    fill: float = 0
    padding_mode: Literal["constant", "edge", "reflect"] = "constant"

    draws = 2
    geometry = "absolute"

    def __post_init__(self) -> None:
        if isinstance(self.padding, list) and len(self.padding) == 3:
            raise SettingError("padding", "takes one number, [horizontal, vertical] or [left, top, right, bottom]")

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        rows, columns = pair(self.size or list(images.shape[2:]))
        left, top, right, bottom = self._margins
        if self.padding_mode == "constant":
            padded = functional.pad(images, (left, right, top, bottom), value=self.fill)
        else:
            mode = self.padding_mode.replace("edge", "replicate")
            floats = images if images.is_floating_point() else images.float()
            padded = like(functional.pad(floats, (left, right, top, bottom), mode=mode), images)
        if rows > padded.shape[2] or columns > padded.shape[3]:
            have = f"{padded.shape[2]} x {padded.shape[3]}"
            raise InputError(f"RandomCrop cannot cut {rows} x {columns} pixels out of {have}, padding included")
        windows = padded.unfold(2, rows, 1).unfold(3, columns, 1)
        first_row, first_column = (_whole(uniform[:, axis], windows.shape[2 + axis]) for axis in (0, 1))
        return windows[torch.arange(len(images), device=images.device), :, first_row, first_column]

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        return replace(self, fill=0)(maps, uniform)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        left, top, right, bottom = self._margins
        rows = _whole(uniform[:, 0], before[2] + top + bottom - after[2] + 1) - top
        columns = _whole(uniform[:, 1], before[3] + left + right - after[3] + 1) - left
        return window_matrices(torch.stack([columns, rows], 1).to(uniform.dtype), before, after)

    def for_evaluation(self) -> BatchTransform | None:
        return CenterCrop(size=self.size) if self.size else None

    @property
    def _margins(self) -> list[int]:
        sides = [self.padding] if isinstance(self.padding, int) else self.padding
        return sides * (4 // len(sides))


@dataclass(frozen=True, kw_only=True)
class RandomResizedCrop(BatchTransform):
    """Cut out `scale` of the area with an aspect `ratio`, and resize that to `size`."""

    size: Size
    scale: tuple[Fraction, Fraction] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    antialias: bool = True

    draws = 4
    geometry = "absolute"

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        area = _between(uniform[:, 0], self.scale)
        ratio = _between(uniform[:, 1], (math.log(self.ratio[0]), math.log(self.ratio[1]))).exp()
        ratio = ratio * before[2] / before[3]  # of the fractions of the two sides
        sides = torch.stack([area * ratio, area / ratio], 1).sqrt().clamp(max=1)
        return torch.cat([sides.diag_embed(), ((uniform[:, 2:] * 2 - 1) * (1 - sides)).unsqueeze(2)], 2)

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        source, matrices = images, self.matrices(uniform, images.shape, images.shape)
        if self.antialias and min(images.shape[2:]) > 2 * max(pair(self.size)):
            source = Resize(size=2 * max(pair(self.size)))(images, uniform)
        grid = _upright_grid(matrices, *pair(self.size))
        return like(functional.grid_sample(source.to(grid.dtype), grid, self.interpolation, "border", False), images)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        return (replace(self, interpolation="nearest", antialias=False) if nearest else self)(maps, uniform)

    def for_evaluation(self) -> BatchTransform | None:
        if data_preparation() == FIRST:
            return ResizedCenterCrop(size=self.size)
        return Resize(size=list(pair(self.size)), interpolation=self.interpolation, antialias=self.antialias)


@dataclass(frozen=True, kw_only=True)
class RandomHorizontalFlip(Flip):
    """Mirror left and right with probability `p`."""

    _axis = 3

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return torch.where(uniform.view(-1, 1, 1, 1) < self.p, images.flip(self._axis), images)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        matrices = torch.eye(2, 3, dtype=uniform.dtype, device=uniform.device).repeat(len(uniform), 1, 1)
        matrices[:, 3 - self._axis] *= torch.where(uniform < self.p, -1, 1)
        return matrices


@dataclass(frozen=True, kw_only=True)
class RandomVerticalFlip(RandomHorizontalFlip):
    """Mirror top and bottom with probability `p`."""

    _axis = 2


@dataclass(frozen=True, kw_only=True)
class RandomTranspose(Flip):
    """Swap rows and columns with probability `p`, if the image is square. With the flips it gives all quarter turns."""

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        if images.shape[2] != images.shape[3]:
            return images
        return torch.where(uniform.view(-1, 1, 1, 1) < self.p, images.transpose(2, 3), images)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        same = torch.eye(2, 3, dtype=uniform.dtype, device=uniform.device)
        return torch.where(uniform.view(-1, 1, 1) < self.p, same.flip(0) if before[2] == before[3] else same, same)


@dataclass(frozen=True, kw_only=True)
class RandomAffine(BatchTransform):
    """Rotate and shear by up to so many degrees, shift by up to a fraction of each side, and scale."""

    degrees: Span = 0
    translate: Fraction | tuple[Fraction, Fraction] = 0
    scale: tuple[Positive, Positive] = (1, 1)
    shear: Span = 0
    interpolation: Literal["bilinear", "nearest"] = "bilinear"
    fill: float = 0

    draws = 5
    geometry = "relative"

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        angle = _between(uniform[:, 0], self.degrees) * math.pi / 180
        slant = torch.tan(_between(uniform[:, 1], self.shear) * math.pi / 180)
        scale = _between(uniform[:, 2], self.scale)
        cos, sin, aspect = angle.cos() / scale, angle.sin() / scale, before[2] / before[3]
        entries = [cos - slant * sin, (sin + slant * cos) * aspect, -sin / aspect, cos]
        inverse = torch.stack(entries, 1).view(-1, 2, 2)
        shift = (uniform[:, 3:] * 2 - 1) * 2 * constant(self.translate, uniform)
        return torch.cat([inverse, -inverse @ shift.unsqueeze(2)], 2)

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        matrices = self.matrices(uniform, images.shape, images.shape)
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        return _sampled(images, grid, self.interpolation, self.fill)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        return replace(self, interpolation="nearest" if nearest else self.interpolation, fill=0)(maps, uniform)


@dataclass(frozen=True, kw_only=True)
class RandomRotation(BatchTransform):
    """Rotate by up to so many degrees."""

    degrees: Span
    interpolation: Literal["bilinear", "nearest"] = "bilinear"
    fill: float = 0

    draws = RandomAffine.draws
    geometry = "relative"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return RandomAffine(degrees=self.degrees, interpolation=self.interpolation, fill=self.fill)(images, uniform)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        return RandomAffine(degrees=self.degrees).matrices(uniform, before, after)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        return replace(self, interpolation="nearest" if nearest else self.interpolation, fill=0)(maps, uniform)


@dataclass(frozen=True, kw_only=True)
class RandomWarp(BatchTransform):
    """Bend smoothly, as handwriting varies: each point of a 6 x 6 lattice moves by up to `strength` of each side."""

    strength: Fraction = 0.035
    interpolation: Literal["bilinear", "nearest"] = "bilinear"
    fill: float = 0

    draws = 2 * _LATTICE**2
    geometry = "relative"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        moves = _between(uniform, 2 * self.strength).reshape(-1, 2, _LATTICE, _LATTICE)
        down, across = (_spline(side, uniform.dtype, uniform.device) for side in images.shape[2:])
        unmoved = torch.eye(2, 3, dtype=uniform.dtype, device=uniform.device)[None]
        grid = functional.affine_grid(unmoved, [1, *images.shape[1:]], align_corners=False)
        return _sampled(images, grid + (down @ moves @ across.T).permute(0, 2, 3, 1), self.interpolation, self.fill)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        return replace(self, interpolation="nearest" if nearest else self.interpolation, fill=0)(maps, uniform)


def _spline(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the weights by which each of so many pixels follows the lattice's points along one side."""
    points = torch.eye(_LATTICE, dtype=dtype, device=device)[None, None]
    return functional.interpolate(points, (side, _LATTICE), mode="bicubic", align_corners=True)[0, 0]


@dataclass(frozen=True, kw_only=True)
class Cutout(BatchTransform):
    """Blank a square around a random pixel. As in Vega, its side is twice `length`."""

    length: Index

    draws = 2
    geometry = "none"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        offsets = (
            torch.arange(side, device=images.device) - _whole(uniform[:, axis], side).unsqueeze(1)
            for axis, side in enumerate(images.shape[2:])
        )
        rows, columns = ((-self.length <= offset) & (offset < self.length) for offset in offsets)
        return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


@dataclass(frozen=True, kw_only=True)
class ColorJitter(BatchTransform):
    """Scale brightness, contrast and saturation by 1 ± so much, in that order, and shift the hue by up to `hue`."""

    brightness: Span = 0
    contrast: Span = 0
    saturation: Span = 0
    hue: Span = 0

    draws = 4
    geometry = "none"

    def __post_init__(self) -> None:
        if max(map(abs, self.hue if isinstance(self.hue, tuple) else [self.hue])) > 0.5:
            raise SettingError("hue", "is a part of a full turn, at most 0.5")

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        top = 255 if images.dtype == torch.uint8 else 1
        changed = (images * _factor(uniform[:, 0], self.brightness)).clamp_(0, top)
        if self.contrast:
            mean, factor = brightness(changed.mean((2, 3), keepdim=True)), _factor(uniform[:, 1], self.contrast)
            changed = changed.mul_(factor).add_(mean * (1 - factor)).clamp_(0, top)
        if (self.saturation or self.hue) and images.shape[1] == 3:
            # Saturation scales the chroma plane of YIQ and hue rotates it, so one matrix does both.
            angle = _between(uniform[:, 3], self.hue) * 2 * math.pi
            scale = _factor(uniform[:, 2], self.saturation).view(-1)
            cos, sin, zero = angle.cos() * scale, angle.sin() * scale, torch.zeros_like(angle)
            turn = torch.stack([zero + 1, zero, zero, zero, cos, sin, zero, -sin, cos], 1).view(-1, 3, 3)
            there_and_back = constant(_FROM_YIQ, uniform) @ turn @ constant(_TO_YIQ, uniform)
            changed = (there_and_back @ changed.flatten(2)).view(images.shape).clamp_(0, top)
        return like(changed, images)


def _upright_grid(matrices: Tensor, rows: int, columns: int) -> Tensor:
    """Return the `affine_grid` of maps that neither turn nor shear, several times as fast."""

    def along(axis: int, count: int) -> Tensor:
        centers = torch.linspace(-1, 1, count, dtype=matrices.dtype, device=matrices.device) * (count - 1) / count
        return matrices[:, axis, axis, None] * centers + matrices[:, axis, 2, None]

    # Complex numbers interleave the two coordinates ten times as fast as `stack` does.
    return torch.view_as_real(torch.complex(along(0, columns)[:, None, :], along(1, rows)[:, :, None]))


def _sampled(images: Tensor, grid: Tensor, interpolation: str, fill: float) -> Tensor:
    moved = functional.grid_sample(images.to(grid.dtype) - fill, grid, interpolation, align_corners=False)
    return like(moved + fill, images)


def _factor(uniform: Tensor, span: float | tuple[float, float]) -> Tensor:
    return _between(uniform, span if isinstance(span, tuple) else (max(0, 1 - span), 1 + span)).view(-1, 1, 1, 1)


def _whole(uniform: Tensor, count: int) -> Tensor:
    return (uniform * count).long().clamp_(max=count - 1)


def _between(uniform: Tensor, span: float | tuple[float, float]) -> Tensor:
    low, high = (-span, span) if isinstance(span, int | float) else span
    return low + uniform * (high - low)
