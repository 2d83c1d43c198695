"""What the three readers share: their keys, the scan of the images, the cache of pixels, and random crops."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vega.datasets.cutting import Indices
from vega.datasets.dense.layout import File
from vega.datasets.dense.whole_images import WholeImages, resized
from vega.datasets.images.decoding import ImagePreprocessor, decoding_threads
from vega.datasets.images.files import ImageFiles, stamps_of
from vega.datasets.images.listing import MOST_FILES_NAMED, Listing, several_errors, with_groups
from vega.datasets.sources import FileDataset, ImageSource, Positions, ReadRequest, Source
from vega.datasets.tensors import digest_of
from vega.datasets.transforms import Resize
from vega.errors import InputError
from vega.storage import cache

Pixels = NDArray[np.uint8]
Item = tuple[Pixels, NDArray[Any]]
Tile = tuple[int, tuple[slice, ...]]  # the number of an image, and its rows and columns
_Result = TypeVar("_Result")
_VERSION = 1  # of the cache's format
_FLIPS = {
    "none": [],
    "horizontal": ["RandomHorizontalFlip"],
    "both": ["RandomHorizontalFlip", "RandomVerticalFlip", "RandomTranspose"],
}
_FILES_AT_ONCE = 32
_MOST_CROPS_AN_IMAGE = 64
_FEWEST_FILES_TO_KEEP_WHOLE = 10  # in one split. Of fewer, the tiles are divided


@dataclass(frozen=True, kw_only=True)
class DenseDataset(FileDataset):
    """The keys that the readers of masks, boxes and pairs of images share."""

    channels: Literal[1, 3] = 3
    cached: bool = True
    group: str | None = None  # a regular expression that finds in an image's path the group that it must stay with
    mirror: Literal["none", "horizontal", "both"] = "horizontal"  # in the default transforms; both turns images too

    scores_whole_images = True

    @abstractmethod
    def splits(self) -> Sequence[str]:
        """Return the splits for which `data_path` has labeled images."""

    def has_split(self, split: str) -> bool:
        return split in self._splits

    @cached_property
    def _splits(self) -> Sequence[str]:
        return self.splits()

    def _scanned(self, images: Sequence[File], request: ReadRequest[Any]) -> ImageFiles:
        """Check every image, and find the copies among them."""
        listing = Listing(self.path, [], [image.name for image in images], [], np.zeros(len(images)))
        if self.group is not None:
            listing = with_groups(listing, self.group, is_cut=request.training is None)
        trained = request.trained
        plain = replace(
            request,
            transforms=[Resize(size=1)],  # so that the images may differ in size
            training=request.training.files if isinstance(request.training, DenseSource) else None,
            trained=trained and ImagePreprocessor(trained.sizing, self.channels),
            has_models_transforms=False,
        )
        files = ImageFiles(listing, plain, self.channels)
        files.opened(may_cache=False)
        return files

    def _flips(self) -> list[dict[str, object]]:
        return [{"type": name} for name in _FLIPS[self.mirror]]

    def _usual_transforms(self) -> list[dict[str, object]]:
        is_gray = self.channels == 1  # the public weights expect ImageNet's statistics
        mean, std = (0.449, 0.226) if is_gray else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        jitter = {"type": "ColorJitter", "brightness": 0.25, "contrast": 0.25}
        return [*self._flips(), jitter, {"type": "Normalize", "mean": mean, "std": std}]


def tiles_of(sizes: Sequence[tuple[int, ...]], most: int) -> list[Tile]:
    """Cut each of some images into equal parts, of which no side is longer than `most`."""
    tiles = []
    for number, size in enumerate(sizes):
        edges = (np.linspace(0, side, math.ceil(side / most) + 1).astype(int).tolist() for side in size)
        spans = ([slice(*ends) for ends in itertools.pairwise(own)] for own in edges)
        tiles += [(number, tile) for tile in itertools.product(*spans)]
    return tiles


class DenseSource(ImageSource):
    """One split's whole images with their targets. With `tiles`, each of those is an item."""

    preprocessor: WholeImages | ImagePreprocessor

    def __init__(self, files: ImageFiles, targets_digest: str, tiles: Sequence[Tile] = ()) -> None:
        self.files, self._targets_digest, self.survey, self._tiles = files, targets_digest, files.survey, tiles
        self._file_of: Indices = np.array([number for number, _ in tiles]) if tiles else np.arange(len(files))
        self.warnings = list(files.warnings)
        self.fingerprints = self._for_items(files.fingerprints)
        self.groups = None if files.groups is None else files.groups[self._file_of]
        if self.groups is None and len(self) > len(files) >= _FEWEST_FILES_TO_KEEP_WHOLE:
            self.groups = self._file_of
        elif self.groups is None and len(self) > len(files) and files.is_training:
            few = "there are so few large images that tiles of one may be both trained on and scored"
            self.warnings.append(f"{few}, which makes a score too good; separate `val` and `test` folders avoid that")

    def _area(self, position: int) -> int:
        return math.prod(span.stop - span.start for span in self._tiles[position][1])

    @abstractmethod
    def raw(self, position: int) -> Item:
        """Return an item's image and target as they are cached."""

    def item(self, position: int, uniform: Sequence[float] = ()) -> Item:
        return self.raw(position)

    @abstractmethod
    def crop(self, position: int, uniform: Sequence[float]) -> Item:
        """Return a random part of an item, at the size at which networks train. It gets three random numbers."""

    def crops_in(self, position: int) -> float:
        """Return how many crops would cover an item."""
        return 1

    def for_training(self, positions: Positions) -> tuple[Source, Positions]:
        counts = [min(max(round(self.crops_in(int(row))), 1), _MOST_CROPS_AN_IMAGE) for row in positions]
        return _Crops(self), np.repeat(positions, counts)

    def __len__(self) -> int:
        return len(self._file_of)

    @cached_property
    def digest(self) -> str:
        return digest_of([self.files.digest, self._targets_digest])

    def path(self, position: int) -> Path:
        return self.files.path(self._file_of[position])

    def name(self, position: int) -> str:
        return self.files.name(self._file_of[position])

    def fingerprints_beside(self, other: Source) -> NDArray[np.uint64] | None:
        assert isinstance(other, DenseSource)
        return self._for_items(self.files.fingerprints_beside(other.files))

    def _for_items(self, fingerprints: NDArray[np.uint64] | None) -> NDArray[np.uint64] | None:
        """Return the fingerprints of files as those of items. The parts of one file are no copies of each other."""
        parts = np.arange(len(self)) - np.searchsorted(self._file_of, self._file_of)
        return None if fingerprints is None else fingerprints[self._file_of] ^ parts.astype(np.uint64)


class _Crops(ImageSource):
    """Random crops of another source's items."""

    draws = 3

    def __init__(self, whole: DenseSource) -> None:
        self._whole, self.is_decoded = whole, whole.is_decoded
        self.preprocessor, self.num_classes = whole.preprocessor, whole.num_classes

    def __len__(self) -> int:
        return len(self._whole)

    @property
    def digest(self) -> str:
        return digest_of([self._whole.digest, "crops"])

    def item(self, position: int, uniform: Sequence[float] = ()) -> Item:
        return self._whole.crop(position, uniform)

    def stacked(self, targets: Sequence[NDArray[Any]], device: torch.device) -> Any:
        return self._whole.stacked(targets, device)

    def finished(self, targets: Any) -> torch.Tensor:
        return self._whole.finished(targets)


class Span(NamedTuple):
    """Along one side: the pixels of an image that a crop takes, and those of the crop that they become."""

    taken: slice
    placed: slice


def random_window(
    shape: Sequence[int], size: Sequence[int], zooms: Sequence[float], uniform: Sequence[float]
) -> tuple[Span, Span]:
    """Return the rows and columns of a crop of `size`, magnified by a factor between two `zooms`."""
    zoom, spans = zooms[0] * (zooms[1] / zooms[0]) ** uniform[2], []
    for side, wanted, place in zip(shape[:2], size, uniform[:2], strict=True):
        length = min(side, max(1, round(wanted / zoom)))
        filled = wanted if length < side else min(wanted, max(1, round(side * zoom)))
        start, offset = int(place * (side - length + 1)), int(place * (wanted - filled + 1))
        spans.append(Span(slice(start, start + length), slice(offset, offset + filled)))
    return spans[0], spans[1]


def cut_out(pixels: Pixels, window: tuple[Span, Span], size: Sequence[int], is_mask: bool = False) -> Pixels:
    """Return the crop of an image, whose edge is repeated where it ends, or of a mask, which is 0 there."""
    rows, columns = (span.placed.stop - span.placed.start for span in window)
    how = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
    part = resized(pixels[window[0].taken, window[1].taken], rows, columns, how)
    if (rows, columns) == tuple(size):
        return part
    margins = [(span.placed.start, side - span.placed.stop) for span, side in zip(window, size, strict=True)]
    return np.pad(part, margins) if is_mask else np.pad(part, [*margins, (0, 0)], "edge")


class PixelCache:
    """Arrays of bytes that are decoded once, into a file that all workers map. Without room, each use decodes."""

    def __init__(
        self, key: object, shapes: Sequence[tuple[int, ...]], decode: Callable[[int], Pixels], may_cache: bool
    ) -> None:
        self._shapes, self._decode = shapes, decode
        self._starts = [0, *itertools.accumulate(map(math.prod, shapes))]
        key = (_VERSION, key, digest_of(shapes))
        self._bytes: Pixels | None = None
        room = min(cache.free_bytes(), cache.KEPT_BYTES) / 2  # so that caching the targets does not drop the images
        if may_cache and (cache.prepared_path(key).exists() or self._starts[-1] <= room):
            self._bytes = np.asarray(np.memmap(cache.made_once(key, self._write), np.uint8, "r"))

    @property
    def is_decoded(self) -> bool:
        """Whether the arrays are in the cache."""
        return self._bytes is not None

    def __getitem__(self, number: int) -> Pixels:
        if self._bytes is None:
            return self._decode(number)
        return self._bytes[self._starts[number] : self._starts[number + 1]].reshape(self._shapes[number])

    def _write(self, target: Path) -> None:
        with target.open("wb") as file:
            for pixels in for_each(range(len(self._shapes)), self._decode, "not every file can be read"):
                file.write(pixels.tobytes())


def files_key(files: Sequence[File]) -> str:
    """Return what the cache knows some files by: their paths, sizes and times of change."""
    listing = Listing(files[0].root, [], [file.name for file in files], [])
    return digest_of([repr([str(listing.folder), *listing.names]), stamps_of(listing)])


def for_each(inputs: Sequence[Any], handle: Callable[[Any], _Result], heading: str) -> Iterator[_Result]:
    """Yield `handle` of each input, computed in threads. Raises one InputError that names several bad files."""

    def attempt(given: object) -> _Result | InputError:
        try:
            return handle(given)
        except InputError as error:
            return error

    errors: list[InputError] = []
    with ThreadPoolExecutor(decoding_threads()) as pool:
        for start in range(0, len(inputs), _FILES_AT_ONCE):
            for result in pool.map(attempt, inputs[start : start + _FILES_AT_ONCE]):
                if isinstance(result, InputError):
                    errors.append(result)
                elif not errors:
                    yield result
            if len(errors) > MOST_FILES_NAMED:
                break
    if errors:
        raise several_errors(heading, errors)
