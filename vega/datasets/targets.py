"""Moving the targets that lie on an image, such as masks, together with that image."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vega.datasets.operations import Policy
from vega.datasets.transforms import BatchTransform, Resize
from vega.errors import SettingError

_COORDINATE_KEY = re.compile(r"box|keypoint|landmark|polygon|^points?$", re.IGNORECASE)
_MOST_COORDINATES = 6  # in a row for a point or a box, with perhaps a class and a score
_TORCHVISIONS_IN_PLACE = """GaussianBlur PILToTensor RandomAdjustSharpness RandomAutocontrast RandomEqualize
    RandomErasing RandomGrayscale RandomInvert RandomPosterize RandomSolarize ToPILImage"""
_DO_IT_YOURSELF = "leave it out, and transform the image and its target together in the data set"
UNLESS_UNRELATED = "If the target does not lie on the image, set `move_targets: false` in the dataset section"


def members(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield whatever lies in nested mappings and lists, each with the nearest key above it."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from members(member, str(name))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from members(member, key)
    else:
        yield key, value


def map_members(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change whatever lies in nested mappings and lists. A named tuple stays one."""
    if isinstance(value, Mapping):
        return {key: map_members(member, change) for key, member in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return with_members(value, [map_members(member, change) for member in value])
    return change(value)


def with_members(old: Any, new: list[Any]) -> Any:
    """Return a list or tuple like the old one."""
    return type(old)(*new) if hasattr(old, "_fields") else new if isinstance(old, list) else tuple(new)


def may_lie_on_the_image(targets: Any, count: int) -> bool:
    """Tell whether a batch's targets are more than classes or rows of numbers, which no movement changes."""
    return any(_is_spatial(member, count) or _COORDINATE_KEY.search(key) for key, member in members(targets))


def _is_spatial(member: Any, count: int) -> bool:
    if isinstance(member, Tensor | np.ndarray):
        return member.ndim > (2 if member.ndim and len(member) == count else 1)
    return isinstance(member, Image.Image)


def moves_pixels(transform: Any) -> bool:
    """A user's transform may do anything, unless it says `moves_pixels = False`."""
    kind = type(transform)
    is_known = kind.__module__.startswith("torchvision.") and kind.__name__ in _TORCHVISIONS_IN_PLACE.split()
    return bool(getattr(transform, "moves_pixels", not is_known))


def moved_along(targets: Any, transform: Any, uniform: Tensor, before: torch.Size, after: torch.Size) -> Any:
    """Return a batch's targets as they lie on its images after a transform, or raise SettingError.

    `before` and `after` are the shapes of the images, and `uniform` holds the draws that the transform was given.
    """
    if not moves_pixels(transform) or (isinstance(transform, Resize) and before == after):
        return targets
    if not isinstance(transform, BatchTransform):
        raise SettingError(
            "transforms",
            f"{_name_of(transform)} may move the image, and the mask or boxes in the target cannot follow it. If it "
            f"only changes values, give it the attribute `moves_pixels = False`; otherwise {_DO_IT_YOURSELF}. "
            + UNLESS_UNRELATED,
        )
    coordinates = ((key, member) for key, member in members(targets) if _COORDINATE_KEY.search(key))
    if keys := [key for key, member in coordinates if not keeps_coordinates(transform, member)]:
        raise cannot_follow(transform, f"the target's '{keys[0]}'")
    return map_members(targets, lambda member: _moved(member, transform, uniform, before))


def keeps_coordinates(transform: Any, coordinates: Any) -> bool:
    """Tell whether points or boxes stay true, as fractions of the sides do under a resizing."""
    return isinstance(transform, Resize) and isinstance(coordinates, Tensor) and bool((coordinates.abs() <= 1).all())


def cannot_follow(transform: Any, target: str) -> SettingError:
    problem = f"{_name_of(transform)} moves the image, and {target} cannot follow it"
    return SettingError("transforms", f"{problem}; {_DO_IT_YOURSELF}. {UNLESS_UNRELATED}")


def _name_of(transform: Any) -> str:
    if isinstance(transform, Policy):
        return "trainer.augment"
    return str(getattr(getattr(transform, "func", transform), "__name__", type(transform).__name__))


def are_single_boxes(targets: Tensor) -> bool:
    """Tell whether rows of four numbers are each the two corners of a box. It takes some rows to be sure."""
    if targets.shape[1:] != (4,) or len(targets) < 8:
        return False
    return bool((targets >= 0).all() and (targets[:, 2:] > targets[:, :2]).all() and len(targets.unique()) > 2)


def _moved(target: Any, transform: BatchTransform, uniform: Tensor, images: torch.Size) -> Any:
    count, channels, rows, columns = images
    if not _is_spatial(target, count):
        return target
    if not isinstance(target, Tensor) or len(target) != count:
        raise cannot_follow(transform, "a target that is not stacked into one tensor for the batch")
    if target.shape[-2:] == (rows, columns):
        return _moved_map(target, transform, uniform, channels)
    if target.dim() == 4 and target.shape[1:3] == (rows, columns):  # channels last, as in NumPy's images
        return _moved_map(target.movedim(3, 1), transform, uniform, channels).movedim(1, 3)
    described = f"a target of {' x '.join(map(str, target.shape[1:]))} values"
    if target.shape[-1] <= _MOST_COORDINATES and not keeps_coordinates(transform, target):
        raise cannot_follow(transform, f"{described}, which look like points or boxes,")
    if isinstance(transform, Resize):  # the target still covers the whole image, at a size of its own
        return target
    if transform.moves_any_size and target.shape[-2] * columns == target.shape[-1] * rows:
        return _moved_map(target, transform, uniform, channels)
    raise cannot_follow(transform, f"{described} for an image of {rows} x {columns} pixels")


def _moved_map(target: Tensor, transform: BatchTransform, uniform: Tensor, image_channels: int) -> Tensor:
    """Each pixel takes its nearest neighbour's value, so that no class is invented, and 0 from outside the image."""
    count, (rows, columns) = len(target), target.shape[-2:]
    maps = target.reshape(count, -1, rows, columns)
    # The pixels' numbers are moved instead of their values, which may be of any type and too large for a float.
    kind = torch.float32 if rows * columns < 2**24 else torch.float64
    numbers = torch.arange(1, rows * columns + 1, dtype=kind, device=target.device).view(1, 1, rows, columns)
    origins = transform.move(numbers.expand(count, -1, -1, -1), uniform.to(kind), nearest=True).long()
    values = torch.cat([maps.new_zeros(*maps.shape[:2], 1), maps.flatten(2)], 2)
    moved: Tensor = values.gather(2, origins.flatten(2).expand(-1, maps.shape[1], -1)).unflatten(2, origins.shape[2:])
    if target.is_floating_point() and target.dim() == 4 and maps.shape[1] == image_channels:
        blended = transform.move(maps.float(), uniform, nearest=False).to(target.dtype)
        moved = torch.where(_are_masks(maps).view(-1, 1, 1, 1), moved, blended)
    return moved.reshape(*target.shape[:-2], *moved.shape[2:])


def _are_masks(maps: Tensor) -> Tensor:
    """Floats with the image's channels may be a picture, to be resampled as the image is. A mask is whole or flat."""
    is_whole = (maps == maps.round()).flatten(1).all(1)
    is_flat = (maps[..., 1:] == maps[..., :-1]).flatten(1).float().mean(1) > 0.5
    return is_whole | is_flat | maps.isnan().flatten(1).any(1)
