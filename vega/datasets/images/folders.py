"""Reading images from a folder for each class, with or without `train`, `val` and `test` folders above them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vega.config.binding import Count
from vega.datasets.base import FIRST, data_preparation
from vega.datasets.chain import Transform
from vega.datasets.images import listing
from vega.datasets.images.decoding import ImagePreprocessor, Sizing
from vega.datasets.images.files import ImageFiles, ImageRequest, sizing_for
from vega.datasets.images.listing import Listing, flat_folder, split_folder
from vega.datasets.sources import FileDataset, Source
from vega.datasets.transforms import with_margin
from vega.errors import SettingError

_FLIP: dict[str, object] = {"type": "RandomHorizontalFlip"}


@dataclass(frozen=True, kw_only=True)
class ClassificationDataset(FileDataset):
    """Images in a folder for each class. `image_size` is the side that the default transforms give them."""

    image_size: Count = 224
    channels: Literal[1, 3] = 3
    cached: bool = True
    group: str | None = None  # a regular expression that finds in an image's path the group that it must stay with

    preprocessor_type = ImagePreprocessor
    _batch_size = 32

    def defaults(self, split: str) -> dict[str, object]:
        if split != "train":
            return {"batch_size": 256 if self.image_size <= 64 else 64}
        mean, std = self._statistics()
        ending = [{"type": "ToTensor"}, {"type": "Normalize", "mean": mean, "std": std}]
        return {"batch_size": self._batch_size, "transforms": [*self._augmentation(), *ending]}

    def has_split(self, split: str) -> bool:
        return split_folder(self._root, "train") is not None and self._folder(split) is not None

    def variant(self, transforms: Sequence[Transform]) -> Sizing | None:
        return sizing_for(transforms)

    def open(self, request: ImageRequest) -> Source:
        is_training = request.split == "train"
        if is_training and not self._folder("train") and (other := self._folder("val") or self._folder("test")):
            raise SettingError("data_path", f"{self._root} has the split '{other.name}', but no 'train'")
        known = request.training.preprocessor if request.training else request.trained
        classes = known.classes if isinstance(known, ImagePreprocessor) else None
        files = self._listing(request.split, classes or None)
        if self.group is not None:
            files = listing.with_groups(files, self.group, is_cut=is_training)
        return ImageFiles(files, request, self.channels).opened(self.cached)

    def _listing(self, split: str, classes: Sequence[str] | None) -> Listing:
        return listing.list_images(self._folder(split) or self._root, classes)

    @property
    def _root(self) -> Path:
        if not self.path.is_dir():
            raise SettingError("data_path", f"{self.path} is a file; give a folder of images, unpacked")
        return self.path

    def _folder(self, split: str) -> Path | None:
        return split_folder(self._root, split)

    def _augmentation(self) -> list[dict[str, object]]:
        side, larger = self.image_size, with_margin(self.image_size)
        if data_preparation() == FIRST:
            return [{"type": "Resize", "size": [larger] * 2}, {"type": "RandomCrop", "size": side}, _FLIP]
        # Shifting by padding, rather than by cropping a larger image, lets evaluation see the edges at the same scale.
        return [{"type": "Resize", "size": [side] * 2}, {"type": "RandomCrop", "padding": (larger - side) // 2}, _FLIP]

    def _statistics(self) -> tuple[list[float], list[float]]:
        return [0.5], [0.5]


@dataclass(frozen=True, kw_only=True)
class Imagenet(ClassificationDataset):
    """As ClassificationDataset, with ImageNet's usual transforms. Without a `test` folder, `val` is the test split."""

    label_file: str | None = None  # the classes of a flat `val` folder

    _batch_size = 64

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
        label_file = Path(self.label_file).expanduser() if self.label_file else listing.find_label_file(folder)
        return listing.list_labelled_images(folder, label_file, classes or ())

    def _augmentation(self) -> list[dict[str, object]]:
        jitter = {"type": "ColorJitter", "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.2}
        return [{"type": "RandomResizedCrop", "size": self.image_size}, _FLIP, jitter]

    def _statistics(self) -> tuple[list[float], list[float]]:
        return ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if self.channels == 3 else ([0.449], [0.226])
