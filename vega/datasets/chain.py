"""Running a list of transforms: built-in ones by batch, users' ones by image unless they say `batched = True`.

Moving the targets that lie on an image, such as masks, together with that image.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vega.datasets.operations import Policy
from vega.datasets.transforms import BatchTransform, Resize, ToTensor, as_float, send
from vega.errors import SettingError
from vega.seeding import derive_seed, seed_globals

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


@dataclass(frozen=True)
class Movement:
    """What one transform has done to one image, so that it can be done to the image's target too."""

    transform: Any
    uniform: Tensor
    before: torch.Size  # the image's shape, as a batch of one
    after: torch.Size


class TransformChain:
    def __init__(self, transforms: Sequence[Any], moves_targets: bool = True) -> None:
        self._transforms, self.moves_targets = list(transforms), moves_targets
        self._draws = [t.draws if isinstance(t, BatchTransform) else 0 for t in self._transforms]

    def __bool__(self) -> bool:
        return bool(self._transforms)

    @property
    def built_in_movements(self) -> list[BatchTransform]:
        return [t for t in self._transforms if isinstance(t, BatchTransform) and t.moves_pixels]

    def draw(self, items: int, seed: int) -> Tensor:
        """Return the random numbers of a whole epoch, a row for each item."""
        return torch.rand(items, sum(self._draws), generator=torch.Generator().manual_seed(seed))

    def __call__(self, images: Tensor, uniform: Tensor, items: Tensor, seed: int) -> Tensor:
        """Transform the images with the numbers `items`, given their rows of `draw`."""
        return self.with_targets(images, None, uniform, items, seed)[0]

    def with_targets(
        self, images: Tensor, targets: Any, uniform: Tensor, items: Tensor, seed: int
    ) -> tuple[Tensor, Any]:
        """As a call, and move any masks among the targets with their images. `uniform` and `items` are on the host."""
        follow = self.moves_targets and images.dim() == 4 and may_lie_on_the_image(targets, len(images))
        on_host = uniform.split(self._draws, 1) if self else ()
        on_device = send(uniform, images.device).split(self._draws, 1) if uniform.numel() else on_host
        for position, transform in enumerate(self._transforms):
            before, draws = (
                images.shape,
                (on_host if getattr(transform, "draws_on_host", False) else on_device)[position],
            )
            if isinstance(transform, BatchTransform):
                images = transform(images, draws)
            elif getattr(transform, "batched", False):
                seed_globals(derive_seed(seed, position, int(items[0])))
                images = transform(images)
            else:
                seeds = [derive_seed(seed, position, item) for item in items.tolist()]
                each = [_apply(transform, image, s) for image, s in zip(images.cpu(), seeds, strict=True)]
                images = send(torch.stack(each), images.device)
            if follow:
                targets = moved_along(targets, transform, draws, before, images.shape)
        return as_float(images) if images.dim() == 4 else images, targets

    def on_item(self, item: Any, *targets: Any) -> Any:
        """Transform one image, for a data set that calls its transforms itself. Draws from the global generator.

        Given targets too, it returns the image and the targets, which have moved with it.
        """
        image, movements = self.traced(item)
        return (image, *follow_movements(targets, movements)) if targets else image

    def traced(self, item: Any) -> tuple[Any, list[Movement]]:
        """Transform one image, and also return what may have moved its pixels."""
        movements = []
        for transform in self._transforms:
            before, uniform = _batch_shape(item), torch.empty(1, 0)
            if isinstance(transform, BatchTransform):
                as_picture = isinstance(item, Image.Image) and not isinstance(transform, ToTensor)
                item = transform(image_tensor(item)[None], uniform := torch.rand(1, transform.draws))[0]
                item = _as_users_expect(item) if as_picture else item
            else:
                item = (
                    transform(image_tensor(item)[None])[0] if getattr(transform, "batched", False) else transform(item)
                )
            if moves_pixels(transform) and len(before) == 4:
                movements.append(Movement(transform, uniform, before, _batch_shape(item)))
        return as_float(image_tensor(item)) if isinstance(item, Image.Image) else item, movements


def follow_movements(targets: Any, movements: Sequence[Movement]) -> Any:
    """Return one item's targets as they lie on its image after these movements."""
    batch = as_batch_of_one(targets)
    if not may_lie_on_the_image(batch, 1):
        return targets
    for movement in movements:
        batch = moved_along(batch, movement.transform, movement.uniform, movement.before, movement.after)
    return map_members(batch, lambda member: member[0] if isinstance(member, Tensor) else member)


def as_batch_of_one(targets: Any) -> Any:
    def stacked(member: Any) -> Any:
        if isinstance(member, np.ndarray) and member.ndim > 1:
            member = torch.from_numpy(member.copy())
        return member[None] if isinstance(member := target_tensor(member), Tensor) else member

    return map_members(targets, stacked)


def target_tensor(target: Any) -> Any:
    """A picture of one channel is a mask, whose values stay. One in colour is scaled from 0 to 1, as images are."""
    if not isinstance(target, Image.Image):
        return target
    if len(target.getbands()) > 1:
        return as_float(image_tensor(target))
    return torch.from_numpy(np.array(target).astype(np.float32 if target.mode == "F" else np.int64))


def image_tensor(image: Any) -> Tensor:
    """Return a picture, or an array of (row, column[, channel]), as (channel, row, column)."""
    if isinstance(image, Tensor):
        return image
    array = np.array(image)
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    return tensor[None] if tensor.dim() == 2 else tensor.permute(2, 0, 1) if tensor.dim() == 3 else tensor


def _batch_shape(image: Any) -> torch.Size:
    """Return the shape of `image_tensor(image)[None]`, without copying any pixels."""
    if isinstance(image, Image.Image):
        return torch.Size([1, len(image.getbands()), image.height, image.width])
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return torch.Size([1, *(image.shape[2:] or [1]), *image.shape[:2]])
    return torch.Size([1, *getattr(image, "shape", ())])


def _apply(transform: Any, image: Tensor, seed: int) -> Tensor:
    seed_globals(seed, devices=False)
    return image_tensor(transform(_as_users_expect(image)))


def _as_users_expect(image: Tensor) -> Any:
    """As with torchvision, an image is a PIL picture until ToTensor and a tensor after it."""
    if image.dtype == torch.uint8 and image.dim() == 3 and len(image) in (1, 3):
        return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    return image.clone()
