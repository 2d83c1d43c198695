"""A folder for each class, with or without `train`, `val` and `test` folders above them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vega.config.values import Count
from vega.datasets.augmentations import RandomCrop, RandomResizedCrop
from vega.datasets.base import FileDataset, Preprocessing
from vega.datasets.images.decoding import Sizing
from vega.datasets.images.listing import list_images, split_folder
from vega.datasets.images.source import ImageFiles
from vega.datasets.sources import Source
from vega.datasets.transforms import CenterCrop, Resize, pair, with_margin
from vega.errors import SettingError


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
        """Images are decoded to the size that the first resizing asks for, or else stay as they are."""
        for transform in transforms:
            if isinstance(transform, RandomResizedCrop):
                side = with_margin(max(pair(transform.size)))
                return Sizing(rows=side, columns=side, crop=True)
            if isinstance(transform, Resize):
                rows, columns = pair(transform.size)
                return Sizing(
                    rows=rows, columns=columns, crop=isinstance(transform.size, int) or len(transform.size) == 1
                )
            if isinstance(transform, CenterCrop | RandomCrop):  # it counts in the image's own pixels
                break
        return None

    def open(self, split: str, variant: Sizing | None, training: Source | None, fitted: Preprocessing) -> Source:
        if split == "train" and not self._folder("train") and (other := self._folder("val") or self._folder("test")):
            raise SettingError("data_path", f"{self._root} has the split '{other.name}', but no 'train'")
        classes = training.preprocessing["classes"] if training else fitted.get("classes") or None
        listing = list_images(self._folder(split) or self._root, classes)
        images = ImageFiles(listing, Sizing.stored(fitted) or variant, fitted.get("channels", self.channels))
        return images.opened(self.cached)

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
        larger = {"type": "Resize", "size": [with_margin(self.image_size)] * 2}
        return [larger, {"type": "RandomCrop", "size": self.image_size}, {"type": "RandomHorizontalFlip"}]

    def _statistics(self) -> tuple[list[float], list[float]]:
        return [0.5], [0.5]


@dataclass(frozen=True, kw_only=True)
class Imagenet(ClassificationDataset):
    """As ClassificationDataset, with ImageNet's usual transforms. Without a `test` folder, `val` is the test split."""

    def _folder(self, split: str) -> Path | None:
        if split == "train" or super()._folder("test"):
            return super()._folder(split)
        return super()._folder("val") if split == "test" else None

    def _batch_size(self) -> int:
        return 64

    def _augmentation(self) -> list[dict[str, Any]]:
        jitter = {"type": "ColorJitter", "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.2}
        return [{"type": "RandomResizedCrop", "size": self.image_size}, {"type": "RandomHorizontalFlip"}, jitter]

    def _statistics(self) -> tuple[list[float], list[float]]:
        return ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if self.channels == 3 else ([0.449], [0.226])
