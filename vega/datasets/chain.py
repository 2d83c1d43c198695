"""Running a list of transforms: built-in ones by batch, users' ones by image unless they say `batched = True`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vega.datasets.transforms import BatchTransform, ToTensor, as_float
from vega.seeding import derive_seed, seed_globals


class TransformChain:
    def __init__(self, transforms: Sequence[Any]) -> None:
        self._transforms = list(transforms)
        self._draws = [t.draws if isinstance(t, BatchTransform) else 0 for t in self._transforms]

    def __bool__(self) -> bool:
        return bool(self._transforms)

    def draw(self, items: int, seed: int) -> Tensor:
        """Return the random numbers of a whole epoch, a row for each item."""
        return torch.rand(items, sum(self._draws), generator=torch.Generator().manual_seed(seed))

    def __call__(self, images: Tensor, uniform: Tensor, items: Tensor, seed: int) -> Tensor:
        """Transform the images with the numbers `items`, given their rows of `draw`."""
        columns = uniform.to(images.device).split(self._draws, 1) if self._transforms else ()
        for position, (transform, draws) in enumerate(zip(self._transforms, columns, strict=True)):
            if isinstance(transform, BatchTransform):
                images = transform(images, draws)
            elif getattr(transform, "batched", False):
                seed_globals(derive_seed(seed, position, int(items[0])))
                images = transform(images)
            else:
                seeds = [derive_seed(seed, position, item) for item in items.tolist()]
                each = [_apply(transform, image, s) for image, s in zip(images.cpu(), seeds, strict=True)]
                images = torch.stack(each).to(images.device)
        return as_float(images) if images.dim() == 4 else images

    def on_item(self, item: Any) -> Any:
        """Transform one image, for a data set that calls its transforms itself. Draws from the global generator."""
        for transform in self._transforms:
            if isinstance(transform, BatchTransform):
                as_picture = isinstance(item, Image.Image) and not isinstance(transform, ToTensor)
                item = transform(image_tensor(item)[None], torch.rand(1, transform.draws))[0]
                item = _as_users_expect(item) if as_picture else item
            else:
                item = (
                    transform(image_tensor(item)[None])[0] if getattr(transform, "batched", False) else transform(item)
                )
        return as_float(image_tensor(item)) if isinstance(item, Image.Image) else item


def image_tensor(image: Any) -> Tensor:
    """Return a picture, or an array of (row, column[, channel]), as (channel, row, column)."""
    if isinstance(image, Tensor):
        return image
    array = np.array(image)
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    return tensor[None] if tensor.dim() == 2 else tensor.permute(2, 0, 1) if tensor.dim() == 3 else tensor


def _apply(transform: Any, image: Tensor, seed: int) -> Tensor:
    seed_globals(seed, devices=False)
    return image_tensor(transform(_as_users_expect(image)))


def _as_users_expect(image: Tensor) -> Any:
    """As with torchvision, an image is a PIL picture until ToTensor and a tensor after it."""
    if image.dtype == torch.uint8 and image.dim() == 3 and len(image) in (1, 3):
        return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    return image.clone()
