"""The sources of images that are decoded from files, and the cache that spares decoding them again."""

import hashlib
import itertools
import json
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from vega.datasets.augmentations import RandomCrop, RandomResizedCrop
from vega.datasets.base import FIRST, data_preparation
from vega.datasets.chain import Transform
from vega.datasets.cutting import Indices
from vega.datasets.images import decoding, leaks
from vega.datasets.images.copies import FINGERPRINT, Fingerprints, fingerprint
from vega.datasets.images.decoding import ImagePreprocessor, Levels, Sizing
from vega.datasets.images.listing import MOST_FILES_NAMED, Listing, several_errors
from vega.datasets.images.survey import Survey
from vega.datasets.sources import DIGESTED_ITEMS, ArraySource, ReadRequest, RowSource, Source
from vega.datasets.tensors import digest_of
from vega.datasets.transforms import CenterCrop, Resize, pair, with_margin
from vega.errors import InputError
from vega.storage import cache

ImageRequest = ReadRequest[ImagePreprocessor]
_Result = TypeVar("_Result")
_VERSION = 3  # of the cache's format; raise it with any change to how copies are found
_FILES_AT_ONCE = 256
_SMALL = 128  # images of one size with no more pixels along a side are cached whole, and other sizes made from that
_REMEMBERED_BYTES = 2**29  # of enlarged images, for each size in each process
_UNUSABLE = "not every image can be used; mend or remove"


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


class ImageFiles(EncodedImages):
    """The image files of one split, with their targets."""

    def __init__(self, files: Listing, request: ImageRequest, channels: int) -> None:
        self.listing, self._request = files, request
        self._enlarged: _Enlarged | None = None
        self._stamps = stamps_of(files)
        self._files_key = _VERSION, digest_of([os.fsencode("\0".join([str(files.folder), *files.names])), self._stamps])
        self._set_preprocessor(request, channels, files.classes or None)
        known = request.training.preprocessor if request.training else request.trained
        self._set_targets(known if isinstance(known, ImagePreprocessor) else None)
        if request.trained and request.has_models_transforms:
            self.preprocessor = replace(self.preprocessor, typical_size=request.trained.typical_size)
        self.preprocessor = replace(self.preprocessor, image_column=files.column, image_root=files.named_root)

    @property
    def is_training(self) -> bool:
        """Whether these are the training images, from which other splits may be held out."""
        return self._request.training is None

    def path(self, position: int) -> Path:
        return self._image(position)

    def name(self, position: int) -> str:
        return self.listing.names[position]

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        if self._enlarged:
            return torch.from_numpy(self._enlarged.read(rows.numpy()))
        return torch.from_numpy(np.stack([self._decode(row) for row in rows.tolist()]))

    def in_own_units(self, values: Any) -> Any:
        scale = self.preprocessor.scale
        return values.double() * scale["std"] + scale["mean"] if scale else values

    @cached_property
    def digest(self) -> str:
        sampled = [path.read_bytes() for path in self._sampled_files()]
        groups = [os.fsencode(group) for group in self.listing.groups or ()]
        return digest_of([self.listing.targets, self._stamps[:, 0], *sampled, groups])

    def fingerprints_beside(self, other: Source) -> NDArray[np.uint64] | None:
        files = _files_of(other)
        if files is None or files is self or files.fingerprints is None or self.fingerprints is None:
            return self.fingerprints
        key = (self._scan_key, files._scan_key, "originals")
        originals = _cached_indices(key, lambda: self._scanned.originals_in(files._scanned))
        return np.where(originals < 0, self.fingerprints, files.fingerprints[originals])

    def opened(self, may_cache: bool) -> Source:
        """Return the split's source, decoded into the cache if allowed and it fits. Bad files raise InputError."""
        whole, sizing = self._scan(may_cache), self.preprocessor.sizing
        self.survey = Survey(len(self), self._image)
        if sizing.version != FIRST and not self.preprocessor.typical_size:
            self.preprocessor = replace(self.preprocessor, typical_size=self.survey.typical_size)
        self._keep_together()
        shape = (len(self), self.preprocessor.channels, sizing.rows, sizing.columns)
        if whole is not None and whole.shape == shape:
            return _DecodedImages(self, whole)
        if whole is not None and not decoding.can_resize(whole.shape[2:], sizing):
            whole = None
        if whole is not None and math.prod(shape) > whole.size:  # enlarged images would fill the cache with nothing new
            self._enlarged = _Enlarged(whole, sizing)
            return self
        if not (may_cache and _has_room(key := (self._files_key, shape, sizing), shape)):
            return self
        path = cache.made_once(key, lambda target: self._write_pixels(target, whole))
        return _DecodedImages(self, np.memmap(path, np.uint8, "c", shape=shape))

    def _set_targets(self, known: ImagePreprocessor | None) -> None:
        problem, targets = self._request.problem, self.listing.targets
        self.num_classes = len(self.listing.classes) or 1
        if problem.target == "class":
            self.labels = targets
        elif problem.target == "labels":
            self.label_flags = targets
        else:
            scale = known.scale if known else None
            if not known and problem.standardizes_target:
                scale = {"mean": float(targets.mean()), "std": float(targets.std()) or 1.0}
            self.preprocessor = replace(self.preprocessor, scale=scale)
            targets = (targets - scale["mean"]) / scale["std"] if scale else targets
        self.targets = torch.from_numpy(targets if problem.target == "class" else targets.astype(np.float32))

    def _keep_together(self) -> None:
        """Find the copies, and join them and the user's groups into the groups that no cut may part."""
        originals = np.arange(len(self))
        if data_preparation() != FIRST:
            originals = _cached_indices((self._scan_key, "originals"), self._scanned.originals)
            self.fingerprints = self._scanned.records["digest"][originals]
        if training := _files_of(self._request.training):
            self.warnings = leaks.shared_groups(self.listing, training.listing, self._request.split)
        else:
            self.groups = leaks.groups_of(self.listing, originals)
            self.warnings = leaks.copies_found(self.listing, originals)

    def _scan(self, may_cache: bool) -> NDArray[np.uint8] | None:
        """Check and fingerprint every file, once for all sizes. Return the whole images if they are small and alike."""
        sizing, channels = self.preprocessor.sizing, self.preprocessor.channels
        self._scan_key = (self._files_key, sizing.version, sizing.levels)
        shape = (len(self), channels, *self._first_size())
        key = (self._scan_key, shape, self._is_resized or sizing)
        keeps = may_cache and 0 < max(shape[2:]) <= _SMALL and _has_room((key, True), shape)
        path = cache.made_once((key, keeps), lambda target: self._write_scan(target, shape[2:] if keeps else None))
        pixels = path.stat().st_size - len(self) * FINGERPRINT.itemsize
        self._scanned = Fingerprints(np.memmap(path, FINGERPRINT, "r", offset=pixels), self._image, sizing)
        return np.memmap(path, np.uint8, "c", shape=shape) if pixels else None

    def _first_size(self) -> tuple[int, int]:
        try:
            return decoding.describe_image(self._image(0))[:2]
        except InputError:  # the scan comes next, and names all the damaged files
            return 0, 0

    def _write_scan(self, target: Path, kept_size: tuple[int, ...] | None) -> None:
        """Write the pixels of all images, if each has `kept_size`, and then their fingerprints."""
        sizing, is_gray = self.preprocessor.sizing, self.preprocessor.channels == 1

        def scan(row: int) -> tuple[tuple[int, NDArray[np.uint8]], bytes | None]:
            self._require_same_size(row)
            with decoding.opened_picture(path := self._image(row), sizing, _SMALL // 2 + 1) as (picture, is_reduced):
                colored = picture.convert("RGB")
                record = fingerprint(colored, path if is_reduced else None)
                if is_reduced or picture.size[::-1] != kept_size:
                    return record, None
                planes = [picture.convert("L")] if is_gray else colored.split()
                return record, b"".join(plane.tobytes() for plane in planes)

        records, are_alike = np.empty(len(self), FINGERPRINT), True
        with target.open("wb") as file:
            for row, (record, pixels) in enumerate(self._for_each(scan)):
                records[row], are_alike = record, are_alike and pixels is not None
                if are_alike and pixels:
                    file.write(pixels)
            if not are_alike:
                file.truncate(file.seek(0))
            file.write(records.tobytes())

    def _measure_levels(self) -> Levels | None:
        def measure(target: Path) -> None:
            is_deep = any(map(decoding.deep_extremes, self._sampled_files()))
            found = filter(None, self._for_each(lambda row: decoding.deep_extremes(self._image(row))))
            target.write_text(json.dumps(decoding.levels_for(found) if is_deep else None))

        try:
            levels = json.loads(cache.made_once((self._files_key, "levels"), measure).read_bytes())
        except InputError:  # the scan comes next, and names all the damaged files
            return None
        return (levels[0], levels[1]) if levels else None

    def _write_pixels(self, target: Path, whole: NDArray[np.uint8] | None) -> None:
        """Write all images at the preprocessor's size, made from the `whole` ones if those are at hand."""
        parts = self._for_each(self._decode)
        if whole is not None:
            batches = np.array_split(whole, len(whole) // _FILES_AT_ONCE + 1)
            parts = (decoding.resize(batch, self.preprocessor.sizing) for batch in batches)
        with target.open("wb") as file:
            file.writelines(part.tobytes() for part in parts)

    def _for_each(self, handle: Callable[[int], _Result]) -> Iterator[_Result]:
        """Yield `handle(row)` for each image, computed in threads. Raises one InputError naming several bad files."""
        errors: dict[int, InputError] = {}

        def attempt(rows: NDArray[np.int64]) -> list[_Result]:
            results = []
            for row in rows.tolist():
                try:
                    results.append(handle(row))
                except InputError as error:
                    errors[row] = error
            return results

        with ThreadPoolExecutor(threads := decoding.decoding_threads()) as pool:
            for start in range(0, len(self), _FILES_AT_ONCE):
                # A task for each small image would cost nearly as much as decoding it.
                shares = np.array_split(np.arange(start, min(start + _FILES_AT_ONCE, len(self))), 2 * threads)
                results = list(itertools.chain.from_iterable(pool.map(attempt, shares)))
                yield from () if errors else results
                if len(errors) > MOST_FILES_NAMED:
                    break
        if errors:
            raise several_errors(_UNUSABLE, [errors[row] for row in sorted(errors)])

    def _sampled_files(self) -> Iterator[Path]:
        return map(self._image, range(0, len(self), len(self) // DIGESTED_ITEMS + 1))

    def _image(self, row: int) -> Path:
        return self.listing.folder / self.listing.names[row]

    def __len__(self) -> int:
        return len(self.listing.names)


class _Enlarged:
    """Enlarges small images when they are first read, and remembers as many as memory allows for the next epoch."""

    def __init__(self, whole: NDArray[np.uint8], sizing: Sizing) -> None:
        self._whole, self._sizing = whole, sizing
        shape = (whole.shape[1], sizing.rows, sizing.columns)
        room = min(_REMEMBERED_BYTES, psutil.virtual_memory().total // 32) // math.prod(shape)
        self._pixels = np.empty((min(len(whole), room), *shape), np.uint8)  # which takes no memory until it is written
        self._is_known = np.zeros(len(whole), bool)

    def read(self, rows: Indices) -> NDArray[np.uint8]:
        """Return the images at these positions. Several threads may call this at once."""
        images, is_known = np.empty((len(rows), *self._pixels.shape[1:]), np.uint8), self._is_known[rows]
        images[is_known] = self._pixels[rows[is_known]]
        if not is_known.all():
            images[~is_known] = decoding.resize(self._whole[rows[~is_known]], self._sizing)
            is_kept = ~is_known & (rows < len(self._pixels))
            self._pixels[rows[is_kept]] = images[is_kept]
            self._is_known[rows[is_kept]] = True
        return images


class _DecodedImages(ArraySource):
    """The images of one split, decoded into a file that all workers map into memory."""

    def __init__(self, files: ImageFiles, pixels: NDArray[np.uint8]) -> None:
        super().__init__(torch.from_numpy(pixels), files.targets, files.num_classes)
        self.files, self.preprocessor, self.survey = files, files.preprocessor, files.survey
        self.fingerprints, self.groups = files.fingerprints, files.groups
        self.label_flags, self.warnings = files.label_flags, files.warnings

    def path(self, position: int) -> Path:
        return self.files.path(position)

    def name(self, position: int) -> str:
        return self.files.name(position)

    def in_own_units(self, values: Any) -> Any:
        return self.files.in_own_units(values)

    def fingerprints_beside(self, other: Source) -> NDArray[np.uint64] | None:
        return self.files.fingerprints_beside(other)

    @cached_property
    def digest(self) -> str:
        return self.files.digest


def _files_of(source: Source | None) -> ImageFiles | None:
    if isinstance(source, _DecodedImages):
        return source.files
    return source if isinstance(source, ImageFiles) else None


def stamps_of(files: Listing) -> NDArray[np.int64]:
    """Return each file's size and time of change, by which the cache knows it."""
    folder = f"{files.folder}{os.sep}"
    try:
        paths = (name if name.startswith(os.sep) else folder + name for name in files.names)  # pathlib is much slower
        stamps = map(os.stat, paths)
        return np.array([(stamp.st_size, stamp.st_mtime_ns) for stamp in stamps], np.int64)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error


def _has_room(key: object, shape: tuple[int, ...]) -> bool:
    """Tell whether so many bytes fit in half of the memory and, unless they are cached, in half of the free disk."""
    size = math.prod(shape)
    fits = size <= psutil.virtual_memory().total / 2
    return fits and (cache.prepared_path(key).exists() or size <= cache.free_bytes() / 2)


def _cached_indices(key: object, find: Callable[[], Indices]) -> Indices:
    return np.fromfile(cache.made_once(key, lambda target: find().tofile(target)), np.int64)
