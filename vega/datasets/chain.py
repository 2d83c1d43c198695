"""Running a list of transforms: built-in ones by batch, users' ones by image unless they say `batched = True`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vega.datasets.devices import send
from vega.datasets.targets import map_members, may_lie_on_the_image, moved_along, moves_pixels
from vega.datasets.transforms import BatchTransform, ToTensor, as_float
from vega.seeding import derive_seed, seed_globals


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
