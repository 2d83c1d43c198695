"""Reading images from a folder for each class, with or without `train`, `val` and `test` folders above them."""

import hashlib
import itertools
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from vega.config.binding import Count
from vega.datasets.augmentations import RandomCrop, RandomResizedCrop
from vega.datasets.base import FIRST, data_preparation
from vega.datasets.chain import Transform
from vega.datasets.images import decoding, listing
from vega.datasets.images.decoding import ImagePreprocessor, Levels, Sizing
from vega.datasets.images.listing import Listing, flat_folder, split_folder
from vega.datasets.images.survey import Survey
from vega.datasets.sources import DIGESTED_ITEMS, ArraySource, FileDataset, ReadRequest, RowSource, Source
from vega.datasets.tensors import digest_of
from vega.datasets.transforms import CenterCrop, Resize, pair, with_margin
from vega.errors import InputError, SettingError
from vega.storage import cache

ImageRequest = ReadRequest[ImagePreprocessor]
_Result = TypeVar("_Result")
_VERSION = 2  # of the cache's format
_FILES_AT_ONCE = 64
_MOST_FILES_NAMED = 5  # in an error
_FLIP: dict[str, object] = {"type": "RandomHorizontalFlip"}


@dataclass(frozen=True, kw_only=True)
class ClassificationDataset(FileDataset):
    """Images in a folder for each class. `image_size` is the side that the default transforms give them."""

    image_size: Count = 224
    channels: Literal[1, 3] = 3
    cached: bool = True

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
        return _ImageFiles(self._listing(request.split, classes or None), request, self.channels).opened(self.cached)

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


def sizing_for(transforms: Sequence[Transform]) -> Sizing | None:
    """Return the size that the first resizing asks for, to which images are decoded, or None if they stay as they are.

    Images must be equally large to be batched. A long image is squeezed, so that its ends count as well, unless the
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


class EncodedImages(RowSource):
    """A source that decodes images as they are needed. A subclass says where each image is."""

    preprocessor: ImagePreprocessor

    def _set_preprocessor(self, request: ImageRequest, channels: int, classes: list[str] | None) -> None:
        """Choose how to decode the images. If no transform resizes them, all must be as large as the first."""
        trained, sizing = request.trained, sizing_for(request.transforms)
        is_inherited = trained is not None and request.has_models_transforms
        if trained and is_inherited:
            sizing, channels = trained.sizing, trained.channels
        self._is_resized = sizing is not None
        if sizing is None:
            rows, columns, _ = decoding.describe_image(self._image(0))
            sizing = Sizing(rows=rows, columns=columns)
        known = request.training.preprocessor if request.training else trained
        if isinstance(known, ImagePreprocessor) and known.sizing.version != FIRST:
            sizing = replace(sizing, version=known.sizing.version, levels=known.sizing.levels)
        if not (request.training or is_inherited or sizing.levels or sizing.version == FIRST):
            sizing = replace(sizing, levels=self._measure_levels())
        self.preprocessor = ImagePreprocessor(sizing, channels, classes)

    def _decode(self, row: int) -> NDArray[np.uint8]:
        return decoding.decode(self._image(row), self.preprocessor.sizing, self.preprocessor.channels)

    def _require_same_size(self, row: int) -> None:
        if self._is_resized:
            return
        first, (rows, columns, _) = self.preprocessor.sizing, decoding.describe_image(self._image(row))
        if (rows, columns) != (first.rows, first.columns):
            raise InputError(
                f"{self._image(row)}: it has {rows} x {columns} pixels, and the first image {first.rows} x "
                f"{first.columns}; begin `transforms` with Resize or RandomResizedCrop"
            )

    @abstractmethod
    def _image(self, row: int) -> Path:
        """Return the file of one image."""

    @abstractmethod
    def _measure_levels(self) -> Levels | None:
        """Return black and white levels shared by all images over 8 bits, so that relative brightness is kept."""


def fingerprints_of(images: Iterable[NDArray[np.uint8]]) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each image's contents, by which duplicates across splits are found."""
    digests = (hashlib.sha1(image.tobytes(), usedforsecurity=False).digest()[:8] for image in images)
    return np.frombuffer(b"".join(digests), np.uint64)


class _ImageFiles(EncodedImages):
    """The image files of one split."""

    def __init__(self, files: Listing, request: ImageRequest, channels: int) -> None:
        self._listing, self.labels = files, np.array(files.labels, np.int64)
        self.targets, self.num_classes = torch.from_numpy(self.labels), len(files.classes)
        try:
            stamps = (self._image(row).stat() for row in range(len(self)))
            self._stamps = np.fromiter(((s.st_size, s.st_mtime_ns) for s in stamps), np.dtype((np.int64, 2)), len(self))
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error
        self._files_key = _VERSION, digest_of([str(files.folder), files.names, self._stamps])
        self._set_preprocessor(request, channels, files.classes)
        self.survey = Survey(len(self), self._image)
        if self.preprocessor.sizing.version != FIRST:
            self.preprocessor = replace(self.preprocessor, typical_size=self.survey.typical_size)

    def path(self, position: int) -> Path:
        return self._image(position)

    def name(self, position: int) -> str:
        return self._listing.names[position]

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.stack([self._decode(row) for row in rows.tolist()]))

    @cached_property
    def digest(self) -> str:
        return digest_of([self.labels, self._stamps[:, 0], *(path.read_bytes() for path in self._sampled_files())])

    def opened(self, may_cache: bool) -> Source:
        """Return the split's source, decoded into the cache if allowed and it fits. Bad files raise InputError."""
        sizing = self.preprocessor.sizing
        shape = (len(self), self.preprocessor.channels, sizing.rows, sizing.columns)
        key, size = (self._files_key, self._is_resized, shape, sizing), int(np.prod(shape))
        fits = size <= psutil.virtual_memory().total / 2
        source: Source = self
        images: Iterable[NDArray[np.uint8]] = self._for_each(self._checked_image)
        if may_cache and fits and (cache.prepared_path(key).exists() or size <= cache.free_bytes() / 2):
            images = pixels = np.memmap(cache.made_once(key, self._decode_all), np.uint8, "c", shape=shape)
            source = _DecodedImages(self, pixels)
        listed = cache.made_once((key, "fingerprints"), lambda target: fingerprints_of(images).tofile(target))
        source.fingerprints = np.fromfile(listed, np.uint64)
        return source

    def _measure_levels(self) -> Levels | None:
        def measure(target: Path) -> None:
            is_deep = any(map(decoding.deep_extremes, self._sampled_files()))
            found = self._for_each(lambda row: decoding.deep_extremes(self._image(row)))
            target.write_text(json.dumps(decoding.levels_for(found) if is_deep else None))

        try:
            levels = json.loads(cache.made_once((self._files_key, "levels"), measure).read_bytes())
        except InputError:  # decoding comes next, and names all the damaged files
            return None
        return (levels[0], levels[1]) if levels else None

    def _decode_all(self, target: Path) -> None:
        with target.open("wb") as file:
            for image in self._for_each(self._checked_image):
                file.write(image.tobytes())

    def _checked_image(self, row: int) -> NDArray[np.uint8]:
        self._require_same_size(row)
        return np.ascontiguousarray(self._decode(row))

    def _for_each(self, handle: Callable[[int], _Result | None]) -> Iterator[_Result]:
        """Yield `handle(row)` for each image, computed in threads. Raises one InputError naming several bad files."""
        errors: dict[int, InputError] = {}

        def attempt(row: int) -> _Result | None:
            try:
                return handle(row)
            except InputError as error:
                errors[row] = error
                return None

        with ThreadPoolExecutor(decoding.decoding_threads()) as pool:
            for start in range(0, len(self), _FILES_AT_ONCE):
                results = list(pool.map(attempt, range(start, min(start + _FILES_AT_ONCE, len(self)))))
                yield from (result for result in results if result is not None and not errors)
                if len(errors) > _MOST_FILES_NAMED:
                    break
        if errors:
            named = "".join(f"\n  {errors[row]}" for row in sorted(errors)[:_MOST_FILES_NAMED])
            more = "\n  and more" if len(errors) > _MOST_FILES_NAMED else ""
            raise InputError(f"not every image can be used; mend or remove:{named}{more}")

    def _sampled_files(self) -> Iterator[Path]:
        return map(self._image, range(0, len(self), len(self) // DIGESTED_ITEMS + 1))

    def _image(self, row: int) -> Path:
        return self._listing.folder / self._listing.names[row]


class _DecodedImages(ArraySource):
    """The images of one split, decoded into a file that all workers map into memory."""

    def __init__(self, files: _ImageFiles, pixels: NDArray[np.uint8]) -> None:
        super().__init__(torch.from_numpy(pixels), files.targets, files.num_classes)
        self._files, self.preprocessor = files, files.preprocessor
        self.survey = files.survey

    def path(self, position: int) -> Path:
        return self._files.path(position)

    def name(self, position: int) -> str:
        return self._files.name(position)

    @cached_property
    def digest(self) -> str:
        return self._files.digest
