"""The operations of learned augmentation policies (Cubuk et al., 2019; Ho et al., 2019), each at a level of 0 to 10."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from vega.datasets.augmentations import RandomAffine
from vega.datasets.tensors import send
from vega.datasets.transforms import BatchTransform, Geometry, brightness, like
from vega.errors import InputError

_TOP_LEVEL = 10
Level = Annotated[float, Field(ge=0, le=_TOP_LEVEL)]
_GEOMETRIES: tuple[Geometry, ...] = ("unknown", "absolute", "relative")


@dataclass(frozen=True, kw_only=True)
class Operation(BatchTransform):
    """A transform whose strength is one `level`, so that a policy can search it."""

    level: Level = 5

    geometry = "none"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            return like(self._change(images.float(), uniform), images)
        if images.is_cpu:  # checking would stall a GPU, and the pipeline's first check runs on the CPU
            self.check_range(images)
        return self._change(images * 255, uniform).clamp(0, 255) / 255

    def check_range(self, images: Tensor) -> None:
        """Raise InputError if the images have been normalized already."""
        if images.dtype != torch.uint8 and (images.min() < 0 or images.max() > 1):
            raise InputError(f"{type(self).__name__} takes values from 0 to 1; put it before Normalize")

    def for_evaluation(self) -> None:
        return None

    @property
    def _strength(self) -> float:
        return self.level / _TOP_LEVEL

    @abstractmethod
    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        """Return the changed images, which are floats from 0 to 255."""


class _Movement(Operation):
    """An affine operation that goes in either direction with equal odds."""

    draws = 1
    geometry: Geometry = "absolute"  # type: ignore[assignment]

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        return self.move(pixels, uniform, nearest=False)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        matrices = self.matrices(uniform.to(maps.dtype), maps.shape, maps.shape)
        grid = functional.affine_grid(matrices, list(maps.shape), align_corners=False)
        return functional.grid_sample(maps, grid, "nearest" if nearest else "bilinear", align_corners=False)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        matrices = torch.eye(2, 3, dtype=uniform.dtype, device=uniform.device).repeat(len(uniform), 1, 1)
        self._fill_in(matrices, torch.where(uniform[:, 0] < 0.5, -1, 1) * self._strength, *before[2:])
        return matrices

    @abstractmethod
    def _fill_in(self, matrices: Tensor, amounts: Tensor, rows: int, columns: int) -> None:
        """Write the movement into identity matrices, in coordinates where both sides run from -1 to 1."""


class Shear_X(_Movement):
    """Slant sideways, by 0.3 at level 10."""

    geometry = "relative"

    def _fill_in(self, matrices: Tensor, amounts: Tensor, rows: int, columns: int) -> None:
        matrices[:, 0, 1] = 0.3 * amounts * rows / columns


class Shear_Y(_Movement):
    """Slant up or down, by 0.3 at level 10."""

    geometry = "relative"

    def _fill_in(self, matrices: Tensor, amounts: Tensor, rows: int, columns: int) -> None:
        matrices[:, 1, 0] = 0.3 * amounts * columns / rows


class Translate_X(_Movement):
    """Shift left or right by `level` pixels."""

    def _fill_in(self, matrices: Tensor, amounts: Tensor, rows: int, columns: int) -> None:
        matrices[:, 0, 2] = 2 * _TOP_LEVEL * amounts / columns


class Translate_Y(_Movement):
    """Shift up or down by `level` pixels."""

    def _fill_in(self, matrices: Tensor, amounts: Tensor, rows: int, columns: int) -> None:
        matrices[:, 1, 2] = 2 * _TOP_LEVEL * amounts / rows


class Rotate(Operation):
    """Turn either way, by 30 degrees at level 10."""

    draws = 1
    geometry = "relative"  # type: ignore[assignment]

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        return self.move(pixels, uniform, nearest=False)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        return RandomAffine(degrees=30 * self._strength).move(maps, self._either_end(uniform), nearest)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        return RandomAffine(degrees=30 * self._strength).matrices(self._either_end(uniform), before, after)

    @staticmethod
    def _either_end(uniform: Tensor) -> Tensor:
        return (uniform >= 0.5).to(uniform.dtype).expand(-1, RandomAffine.draws)


class _Enhancement(Operation):
    """Blends with a degenerate image as `ImageEnhance` does, by a factor from 0.1 at level 0 to 1.9 at level 10."""

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        return torch.lerp(self._dull(pixels), pixels, 0.1 + 1.8 * self._strength)

    @abstractmethod
    def _dull(self, pixels: Tensor) -> Tensor: ...


class Brightness(_Enhancement):
    """Darken below level 5, and brighten above it."""

    def _dull(self, pixels: Tensor) -> Tensor:
        return torch.zeros_like(pixels)


class Color(_Enhancement):
    """Fade the colors below level 5, and deepen them above it."""

    def _dull(self, pixels: Tensor) -> Tensor:
        return brightness(pixels)


class Contrast(_Enhancement):
    """Lower the contrast below level 5, and raise it above."""

    def _dull(self, pixels: Tensor) -> Tensor:
        return brightness(pixels).mean((2, 3), keepdim=True)


class Sharpness(_Enhancement):
    """Blur below level 5, and sharpen above it."""

    def _dull(self, pixels: Tensor) -> Tensor:
        smooth = pixels.clone()
        if min(pixels.shape[2:]) > 2:
            smooth[..., 1:-1, 1:-1] = (9 * functional.avg_pool2d(pixels, 3, 1) + 4 * pixels[..., 1:-1, 1:-1]) / 13
        return smooth


class Posterize(Operation):
    """Keep each value's first bits: all 8 at level 0, and 4 at level 10."""

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        return pixels.round() - pixels.round().remainder(1 << int(4 * self._strength))


class Solarize(Operation):
    """Invert the brightest values: none at level 0, and all at level 10."""

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        return torch.where(pixels.round() >= 256 - int(256 * self._strength), 255 - pixels, pixels)


class Invert(Operation):
    """Make the negative, at any level."""

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        return 255 - pixels


class AutoContrast(Operation):
    """Stretch each channel to the whole range, at any level."""

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
        return torch.where(high > low, (pixels - low) * 255 / (high - low), pixels)


class Equalize(Operation):
    """Flatten each channel's histogram, at any level."""

    def _change(self, pixels: Tensor, uniform: Tensor) -> Tensor:
        values = pixels.round().long().flatten(2)
        counts = values.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, torch.ones_like(values))
        darker = (counts.cumsum(2) - counts).gather(2, values)
        most = darker.amax(2, keepdim=True)
        return torch.where(most > 0, darker * 255 / most, values).view(pixels.shape)


class Policy(BatchTransform):
    """Runs `trainer.augment`: each operation is picked with its probability, and an image gets at most two."""

    _LIMIT_ODDS: ClassVar[tuple[float, ...]] = (0.2, 0.5)  # that an image gets at most none, and at most one

    draws_on_host = True  # so that choosing the images for each operation does not wait for a GPU

    def __init__(self, entries: Sequence[tuple[BatchTransform, float]]) -> None:
        self._entries = entries
        self.draws = 1 + 2 * len(entries) + sum(operation.draws for operation, _ in entries)
        used = {operation.geometry for operation, probability in entries if probability}
        self.geometry = next((strictest for strictest in _GEOMETRIES if strictest in used), "none")
        self._range_is_checked = False

    def describe(self) -> str:
        return "trainer.augment"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        images = images.clone()
        for operation, rows, draws in self._picks(uniform, images.device):
            if isinstance(operation, Operation) and not self._range_is_checked:  # once, since it synchronizes a GPU
                operation.check_range(images)
                self._range_is_checked = True
            images[rows] = operation(images[rows], draws)
        return images

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        maps = maps.clone()
        for operation, rows, draws in self._picks(uniform, maps.device):
            if operation.geometry != "none":
                maps[rows] = operation.move(maps[rows], draws, nearest)
        return maps

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        together = torch.eye(2, 3).repeat(len(uniform), 1, 1)
        for operation, rows, draws in self._picks(uniform, uniform.device):
            if (own := operation.matrices(draws, before, after)) is not None:
                earlier = together[rows]
                together[rows] = earlier[..., :2] @ own + functional.pad(earlier[..., 2:], (2, 0))
        return together

    def _picks(self, uniform: Tensor, device: torch.device) -> Iterator[tuple[BatchTransform, Tensor, Tensor]]:
        """Yield each operation that some images get, with those images' batch indices and random numbers."""
        count = len(self._entries)
        limit, chance, order, *own = uniform.split([1, count, count, *(part.draws for part, _ in self._entries)], 1)
        picked = chance < torch.tensor([probability for _, probability in self._entries], dtype=torch.float32)
        place = order.masked_fill(~picked, 2).argsort(1).argsort(1)
        picked &= place < (limit >= torch.tensor(self._LIMIT_ODDS)).sum(1, keepdim=True)
        for (operation, _), chosen, draws in zip(self._entries, picked.T, own, strict=True):
            if len(rows := chosen.nonzero()[:, 0]):
                yield operation, send(rows, device), send(draws[rows], device)
