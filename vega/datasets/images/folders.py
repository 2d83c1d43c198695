"""A folder for each class, with or without `train`, `val` and `test` folders above them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vega.config.binding import Count
from vega.datasets.augmentations import RandomCrop, RandomResizedCrop
from vega.datasets.base import FIRST, FileDataset, Preprocessing, data_preparation
from vega.datasets.images.decoding import Sizing
from vega.datasets.images.listing import (
    Listing,
    find_label_file,
    flat_folder,
    list_images,
    list_labelled_images,
    split_folder,
)
from vega.datasets.images.source import ImageFiles
from vega.datasets.sources import Source
from vega.datasets.transforms import CenterCrop, Resize, pair, with_margin
from vega.errors import SettingError
from vega.problems.base import ProblemType


@dataclass(frozen=True, kw_only=True)
class ClassificationDataset(FileDataset):
    """Images in a folder for each class. `image_size` is the side that the default transforms give them."""

    image_size: Count = 224
    channels: Literal[1, 3] = 3
    cached: bool = True

    def defaults(self, split: str) -> dict[str, Any]:
        if split != "train":
            return {"batch_size": 256 if self.image_size <= 64 else 64}
        mean, std = self._statistics()
        ending = [{"type": "ToTensor"}, {"type": "Normalize", "mean": mean, "std": std}]
        return {"batch_size": self._batch_size(), "transforms": [*self._augmentation(), *ending]}

    def has_split(self, split: str) -> bool:
        return split_folder(self._root, "train") is not None and self._folder(split) is not None

    def variant(self, transforms: Sequence[Any]) -> Sizing | None:
        """Images are decoded to the size that the first resizing asks for, or else stay as they are.

        All must be equally large to be batched. A long image is squeezed, so that its ends count as well, unless the
        transforms themselves ask for its middle.
        """
        keeps_the_middle = data_preparation() == FIRST
        for transform, following in itertools.pairwise([*transforms, None]):
            if isinstance(transform, RandomResizedCrop):
                side = with_margin(max(pair(transform.size)))
                return Sizing(rows=side, columns=side, crop=keeps_the_middle)
            if isinstance(transform, Resize):
                rows, columns = pair(transform.size)
                keeps_proportions = isinstance(transform.size, int) or len(transform.size) == 1
                crop = keeps_proportions and (keeps_the_middle or isinstance(following, CenterCrop))
                return Sizing(rows=rows, columns=columns, crop=crop)
            if isinstance(transform, CenterCrop | RandomCrop):  # it counts in the image's own pixels
                break
        return None

    def open(
        self, split: str, variant: Sizing | None, training: Source | None, fitted: Preprocessing, problem: ProblemType
    ) -> Source:
        if split == "train" and not self._folder("train") and (other := self._folder("val") or self._folder("test")):
            raise SettingError("data_path", f"{self._root} has the split '{other.name}', but no 'train'")
        known = training.preprocessing if training else fitted
        listing = self._listing(split, known.get("classes") or None)
        images = ImageFiles(listing, Sizing.stored(fitted) or variant, fitted.get("channels", self.channels), known)
        return images.opened(self.cached)

    def _listing(self, split: str, classes: Sequence[str] | None) -> Listing:
        return list_images(self._folder(split) or self._root, classes)

    @property
    def _root(self) -> Path:
        if not self.path.is_dir():
            raise SettingError("data_path", f"{self.path} is a file; give a folder of images, unpacked")
        return self.path

    def _folder(self, split: str) -> Path | None:
        return split_folder(self._root, split)

    def _batch_size(self) -> int:
        return 32

    def _augmentation(self) -> list[dict[str, Any]]:
        side, larger, flip = self.image_size, with_margin(self.image_size), {"type": "RandomHorizontalFlip"}
        if data_preparation() == FIRST:
            return [{"type": "Resize", "size": [larger] * 2}, {"type": "RandomCrop", "size": side}, flip]
        # Shifting by padding, rather than by cropping a larger image, lets evaluation see the edges at the same scale.
        return [{"type": "Resize", "size": [side] * 2}, {"type": "RandomCrop", "padding": (larger - side) // 2}, flip]

    def _statistics(self) -> tuple[list[float], list[float]]:
        return [0.5], [0.5]


@dataclass(frozen=True, kw_only=True)
class Imagenet(ClassificationDataset):
    """As ClassificationDataset, with ImageNet's usual transforms. Without a `test` folder, `val` is the test split."""

    label_file: str | None = None  # the classes of a flat `val` folder

    def _folder(self, split: str) -> Path | None:
        if split == "train":
            return super()._folder("train")
        val = self._flat_val() or super()._folder("val")
        if test := super()._folder("test"):
            return test if split == "test" else val
        return val if split == "test" else None

    def _flat_val(self) -> Path | None:
        if data_preparation() == FIRST or not super()._folder("train"):
            return None
        return flat_folder(self._root, "val")

    def _listing(self, split: str, classes: Sequence[str] | None) -> Listing:
        folder = self._folder(split) or self._root
        is_flat = folder == self._flat_val() or (self.label_file and folder == flat_folder(folder.parent, "val"))
        if split == "train" or not is_flat:
            return super()._listing(split, classes)
        label_file = Path(self.label_file).expanduser() if self.label_file else find_label_file(folder)
        return list_labelled_images(folder, label_file, classes or ())

    def _batch_size(self) -> int:
        return 64

    def _augmentation(self) -> list[dict[str, Any]]:
        jitter = {"type": "ColorJitter", "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.2}
        return [{"type": "RandomResizedCrop", "size": self.image_size}, {"type": "RandomHorizontalFlip"}, jitter]

    def _statistics(self) -> tuple[list[float], list[float]]:
        return ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if self.channels == 3 else ([0.449], [0.226])
