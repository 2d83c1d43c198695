"""`BatchTransform`, which changes images together with their targets, and the transforms that need no randomness."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, TypeVar, cast, final

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from vega.config.binding import Count, Fraction, Positive
from vega.datasets.boxes import Boxes
from vega.datasets.tensors import as_float, constant, map_members, members
from vega.errors import InputError, SettingError

Size = Count | Annotated[list[Count], Field(min_length=1, max_length=2)]
Geometry = Literal["none", "absolute", "relative", "stretch", "unknown"]
Targets = TypeVar("Targets")  # a batch's targets: a tensor, or tensors in nested mappings and lists
UNLESS_UNRELATED = "If the target does not lie on the image, set `move_targets: false` in the dataset section"
_DO_IT_YOURSELF = f"leave it out, and transform the image and its target together in the data set. {UNLESS_UNRELATED}"
_COORDINATE_KEY = re.compile(r"box|keypoint|landmark|polygon|^points?$", re.IGNORECASE)
_MOST_COORDINATES = 6  # in a row for a point or a box, with perhaps a class and a score


class BatchTransform(ABC):
    """Base of the transforms that change a batch of images, and move pixel-aligned targets, such as masks, alike.

    Register a subclass as `ClassType.TRANSFORM`; the arguments of its constructor are its keys. Images come as
    (item, channel, row, column), in bytes or floats, and must not be changed in place. All randomness comes from
    `uniform`, so that an image's result depends neither on its batch nor on the process that loads it.
    """

    draws: int = 0
    """How many random numbers the transform needs for each image."""
    draws_on_host: bool = False
    """Whether the transform wants its random numbers on the CPU, even when the images are on a GPU."""
    geometry: Geometry = "unknown"
    """How the transform moves pixels, which decides what happens to a pixel-aligned target, such as a mask.

    - "none": it changes only values, so targets stay as they are.
    - "absolute": it counts in pixels, as a crop does, so a mask must be as large as its image.
    - "relative": it counts in fractions of a side, as a flip does, so a mask may have any resolution.
    - "stretch": it scales the whole image, so a mask of another size, and coordinates from 0 to 1, stay true.
    - "unknown": such targets are refused.
    """
    _only_rearranges: ClassVar[bool] = False  # it blends and fills nothing, so it can be called on a mask as it is
    _how_to_declare = 'State its `geometry`, which is "none" if it only changes values'

    @abstractmethod
    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        """Return the changed images. `uniform` holds a row of `draws` numbers from [0, 1) for each."""

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        """Apply only the transform's geometry to float maps, such as masks, with 0 for pixels from outside the map.

        With `nearest`, values must not be blended. Override this if a call interpolates, fills or recolors.
        """
        return self(maps, uniform)

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor | None:
        """Return for each image the affine map from the changed image back to the original, by which boxes follow.

        They are as `affine_grid` takes them: of 2 x 3, in coordinates where both sides run from -1 to 1. `before` and
        `after` are the shapes of the images. With None, boxes are refused unless the geometry is "none" or "stretch".
        """
        return None

    def for_evaluation(self) -> "BatchTransform | None":
        """Return the deterministic transform that replaces this one on validation, test and new data, if any does."""
        return None if self.draws else self

    def describe(self) -> str:
        """Name the transform in a message."""
        return type(self).__name__

    @final
    def apply(self, images: Tensor, targets: Targets, uniform: Tensor) -> tuple[Tensor, Targets]:
        """Return the changed images and their targets. Raises SettingError for a target that cannot follow."""
        changed = self(images, uniform)
        return changed, self.move_targets(targets, uniform, images.shape, changed.shape)

    def move_targets(self, targets: Targets, uniform: Tensor, before: torch.Size, after: torch.Size) -> Targets:
        """Return the targets moved to match the changed images. `before` and `after` are the shapes of the images."""
        moves_nothing = self.geometry == "none" or (self.geometry == "stretch" and before == after)
        if isinstance(targets, Boxes) and self.geometry not in ("none", "stretch"):
            if (matrices := self.matrices(uniform, before, after)) is None:
                raise SettingError("transforms", f"{self.describe()} has no `matrices`, so boxes cannot follow it")
            return cast(Targets, targets.moved(matrices))
        if moves_nothing or len(before) != 4 or not may_lie_on_the_image(targets, before[0]):
            return targets
        if self.geometry == "unknown":
            risk = f"{self.describe()} may move the image, and the mask or boxes in the target cannot follow it"
            raise SettingError("transforms", f"{risk}. {self._how_to_declare}, or {_DO_IT_YOURSELF}")
        for key, member in members(targets):
            if _COORDINATE_KEY.search(key):
                self.check_coordinates(member, f"the target's '{key}'")
        moved: Targets = map_members(targets, lambda member: self._move_target(member, uniform, before))
        return moved

    def check_coordinates(self, coordinates: object, description: str) -> None:
        """Raise SettingError if this transform would invalidate points or boxes, whose form it cannot know."""
        if not (self.geometry == "stretch" and isinstance(coordinates, Tensor) and (coordinates.abs() <= 1).all()):
            raise self._cannot_follow(description)

    def _move_target(self, target: object, uniform: Tensor, images: torch.Size) -> object:
        count, channels, rows, columns = images
        if not _is_spatial(target, count):
            return target
        if not isinstance(target, Tensor) or len(target) != count:
            raise self._cannot_follow("a target that is not stacked into one tensor for the batch")
        if target.shape[-2:] == (rows, columns):
            return self._move_map(target, uniform, channels)
        if target.dim() == 4 and target.shape[1:3] == (rows, columns):  # channels last, as in NumPy's images
            return self._move_map(target.movedim(3, 1), uniform, channels).movedim(1, 3)
        described = f"a target of {' x '.join(map(str, target.shape[1:]))} values"
        if target.shape[-1] <= _MOST_COORDINATES:
            self.check_coordinates(target, f"{described}, which look like points or boxes,")
        if self.geometry == "stretch":  # the target still covers the whole image, at a size of its own
            return target
        if self.geometry == "relative" and target.shape[-2] * columns == target.shape[-1] * rows:
            return self._move_map(target, uniform, channels)
        raise self._cannot_follow(f"{described} for an image of {rows} x {columns} pixels")

    def _move_map(self, target: Tensor, uniform: Tensor, image_channels: int) -> Tensor:
        """Move a mask by nearest-neighbor sampling, so that no class is invented. Pixels from outside become 0."""
        rows, columns = target.shape[-2:]
        maps = target.reshape(len(target), -1, rows, columns)
        if self._only_rearranges:
            return self(maps, uniform).reshape(target.shape)
        # The pixels' numbers are moved instead of their values, which may be of any type and too large for a float.
        dtype = torch.float32 if rows * columns < 2**24 else torch.float64
        numbers = torch.arange(1, rows * columns + 1, dtype=dtype, device=target.device).view(1, 1, rows, columns)
        origins = self.move(numbers.expand(len(target), -1, -1, -1), uniform.to(dtype), nearest=True).long()
        values = torch.cat([maps.new_zeros(*maps.shape[:2], 1), maps.flatten(2)], 2)
        moved = values.gather(2, origins.flatten(2).expand(-1, maps.shape[1], -1)).unflatten(2, origins.shape[2:])
        if target.is_floating_point() and target.dim() == 4 and maps.shape[1] == image_channels:
            blended = self.move(maps.float(), uniform, nearest=False).to(target.dtype)
            moved = torch.where(_are_masks(maps).view(-1, 1, 1, 1), moved, blended)
        return torch.reshape(moved, (*target.shape[:-2], *moved.shape[2:]))

    def _cannot_follow(self, target: str) -> SettingError:
        reason = f"{self.describe()} moves the image, and {target} cannot follow it; {_DO_IT_YOURSELF}"
        return SettingError("transforms", reason)


def may_lie_on_the_image(targets: object, count: int) -> bool:
    """Tell whether the targets of `count` items may hold masks or coordinates, which must move with their images."""
    return any(_is_spatial(member, count) or _COORDINATE_KEY.search(key) for key, member in members(targets))


def _is_spatial(member: object, count: int) -> bool:
    if isinstance(member, Tensor | np.ndarray):
        is_stacked = member.ndim > 0 and len(member) == count
        return member.ndim > (2 if is_stacked else 1)
    return isinstance(member, Image.Image)


def _are_masks(maps: Tensor) -> Tensor:
    """Tell which maps are masks, having whole numbers or being mostly flat. The others are resampled like images."""
    is_whole = (maps == maps.round()).flatten(1).all(1)
    is_flat = (maps[..., 1:] == maps[..., :-1]).flatten(1).float().mean(1) > 0.5
    return is_whole | is_flat | maps.isnan().flatten(1).any(1)


@dataclass(frozen=True, kw_only=True)
class Flip(BatchTransform):
    """Base of the transforms that mirror an image if their one draw is below `p`, and so give two versions of it."""

    p: Fraction = 0.5

    draws = 1
    geometry = "relative"
    _only_rearranges = True


@dataclass(frozen=True, kw_only=True)
class ToTensor(BatchTransform):
    """Scale bytes to floats from 0 to 1. Added at the end of a list that lacks it."""

    geometry = "none"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return as_float(images)


@dataclass(frozen=True, kw_only=True)
class ConvertImageDtype(ToTensor):
    """The same as `ToTensor`. Networks take float32, and `trainer.use_amp` has them compute in fewer bits."""

    dtype: Literal["float", "float32", "torch.float", "torch.float32"] = "float32"


@dataclass(frozen=True, kw_only=True)
class Normalize(BatchTransform):
    """Subtract `mean` and divide by `std`: one number, or one for each channel."""

    mean: float | list[float]
    std: Positive | list[Positive]
    inplace: bool = False

    geometry = "none"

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

    geometry = "stretch"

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

    geometry = "absolute"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return functional.pad(images, self._margins(images.shape))

    def matrices(self, uniform: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
        left, _, top, _ = self._margins(before)
        return window_matrices(constant([-left, -top], uniform).expand(before[0], 2), before, after)

    def _margins(self, shape: torch.Size) -> list[int]:
        margins: list[int] = []
        for have, want in zip(reversed(shape[2:]), reversed(pair(self.size)), strict=True):
            before = (want - have) // 2 if want > have else -round((have - want) / 2)
            margins += [before, want - have - before]
        return margins


@dataclass(frozen=True, kw_only=True)
class ResizedCenterCrop(BatchTransform):
    """Keep the middle of a somewhat larger image, as published ImageNet scores do."""

    size: Size

    geometry = "absolute"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return self.move(images, uniform, nearest=False)

    def move(self, maps: Tensor, uniform: Tensor, nearest: bool) -> Tensor:
        larger = Resize(size=with_margin(max(pair(self.size)))).move(maps, uniform, nearest)
        return CenterCrop(size=self.size)(larger, uniform)


@dataclass(frozen=True, kw_only=True)
class Grayscale(BatchTransform):
    """Keep only the brightness, in one channel or in three equal ones."""

    num_output_channels: Literal[1, 3] = 1

    geometry = "none"

    def __call__(self, images: Tensor, uniform: Tensor) -> Tensor:
        return like(brightness(images.float()), images).repeat(1, self.num_output_channels, 1, 1)


def window_matrices(corners: Tensor, before: torch.Size, after: torch.Size) -> Tensor:
    """Return the `matrices` of a crop whose first pixel, as (column, row) in the original, is each row of `corners`."""
    whole, window = (constant([shape[3], shape[2]], corners) for shape in (before, after))
    middles = (2 * corners + window) / whole - 1
    return torch.cat([(window / whole).expand_as(middles).diag_embed(), middles.unsqueeze(2)], 2)


def brightness(images: Tensor) -> Tensor:
    """Return the luma of float images, as one channel."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return torch.einsum("nchw,c->nhw", images, constant([0.299, 0.587, 0.114], images)).unsqueeze(1)


def like(result: Tensor, images: Tensor) -> Tensor:
    """Round a float result back to bytes if `images` are bytes, and else return it as it is."""
    return result.round_().clamp_(0, 255).byte() if images.dtype == torch.uint8 else result


def pair(size: int | list[int]) -> tuple[int, int]:
    """Return a size, given as one number or two, as (rows, columns)."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def with_margin(side: int) -> int:
    """Return the side to which an image is usually resized before a crop of this side: 256 for 224."""
    return round(side * 8 / 7)
