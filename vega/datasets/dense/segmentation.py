"""Reading images with their masks."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from vega.config.binding import Count, Positive
from vega.datasets.dense import layout, masks
from vega.datasets.dense.layout import File
from vega.datasets.dense.source import (
    DenseDataset,
    DenseSource,
    Item,
    PixelCache,
    Pixels,
    cut_out,
    files_key,
    for_each,
    random_window,
    tiles_of,
)
from vega.datasets.dense.whole_images import TILE_SIDE, WholeImages, with_channels
from vega.datasets.images.decoding import raw_pixels, upright_size
from vega.datasets.images.files import ImageFiles
from vega.datasets.sources import ReadRequest, Source
from vega.datasets.tensors import digest_of, send
from vega.datasets.transforms import Size, pair
from vega.errors import InputError, SettingError
from vega.problems.dense import IGNORED
from vega.storage import cache

_Described = dict[str, Any]  # as `describe_mask` gives it


@dataclass(frozen=True, kw_only=True)
class SegmentationDataset(DenseDataset):
    """Images with a mask for each, in `images` and `masks`, or as Pascal VOC or Cityscapes has them."""

    ignore_value: int | str | list[int | str] | None = None  # by default 255, if that stands apart from the classes
    class_names: list[str] | None = None  # in the order of the values
    crop_size: Size = 160
    zoom: tuple[Positive, Positive] = (0.75, 1.5)  # the least and the most by which a crop is magnified
    reduction: Literal[1, 2, 4, 8] | None = (
        None  # by which the network sees the images smaller; 1, or as it was trained
    )
    multiple_of: Count = 32  # to which the sides of whole images are padded

    preprocessor_type = WholeImages
    targets = ("mask",)
    problem_name = "Segmentation"

    def __post_init__(self) -> None:
        self._ignored()

    def splits(self) -> Sequence[str]:
        return list(masks.MaskFolder(self.path).images)

    def defaults(self, split: str) -> dict[str, object]:
        return {"batch_size": 6, "transforms": self._usual_transforms()} if split == "train" else {}

    def open(self, request: ReadRequest[WholeImages]) -> Source:
        folder = masks.MaskFolder(self.path)
        pairs = folder.pairs(request.split)
        files, key = self._scanned([image for image, _ in pairs], request), files_key([*itertools.chain(*pairs)])
        described = json.loads(cache.made_once((key, "masks"), lambda file: _describe(pairs, file)).read_bytes())
        known = request.training.preprocessor if request.training else request.trained
        if not isinstance(known, WholeImages):
            known = self._fitted(files, pairs, described, folder.is_cityscapes)
        known = replace(known, reduction=self.reduction or known.reduction)
        for (_, mask), found in zip(pairs, described, strict=True):
            _require_known_values(mask, found, known)
        source = _Masked(self, files, pairs, described, known, key)
        source.warnings = [*source.warnings, *layout.unused_warnings(folder.images, request.split)]
        return source

    @property
    def _written_ignored(self) -> list[int | str]:
        return [] if (given := self.ignore_value) is None else given if isinstance(given, list) else [given]

    def _ignored(self) -> list[int] | None:
        try:
            return None if self.ignore_value is None else [masks.code_of(value) for value in self._written_ignored]
        except ValueError as error:
            raise SettingError("ignore_value", str(error)) from error

    def _fitted(
        self, files: ImageFiles, pairs: Sequence[tuple[File, File]], described: list[_Described], is_cityscapes: bool
    ) -> WholeImages:
        """Decide from the training masks which values are classes."""
        palette, ignored = masks.shared_palette(described), self._ignored()
        by_mask = [set(mask["indices" if palette else "codes"]) for mask in described]
        found = sorted(set().union(*by_mask))
        if palette and ignored:  # there a number means an index, and a color means every index that has it
            colors = [masks.code_of(value) for value in self._written_ignored if str(value).strip().startswith("#")]
            ignored = [value for value in ignored if value not in colors]
            ignored += [index for index, code in palette.items() if code in colors]
        if ignored is None and found == [0, 1, 255] and not any({1, 255} <= own for own in by_mask):
            one, other = (
                next(m.path for (_, m), own in zip(pairs, by_mask, strict=True) if v in own) for v in (1, 255)
            )
            advice = "save all alike or, if 255 marks what is not labeled, say so with `ignore_value`"
            raise InputError(f"{one} has the values 0 and 1, but {other} has 0 and 255; {advice}")
        if ignored is None:
            ignored = masks.CITYSCAPES_IGNORED if is_cityscapes else masks.usually_ignored(found)
        values = [value for value in found if value not in ignored]
        if is_cityscapes:
            values = sorted({*values, *masks.CITYSCAPES} - {*ignored})
        if not 2 <= len(values) <= masks.MOST_CLASSES:
            held = f"{len(values):,} value(s) that are not ignored"
            raise InputError(f"the masks below {self.path} have {held}, and need from 2 to {masks.MOST_CLASSES}")
        if self.class_names and len(self.class_names) != len(values):
            listed = ", ".join(map(masks.name_of, values))
            raise SettingError("class_names", f"has {len(self.class_names)} names, but the masks have values {listed}")
        names = [(masks.CITYSCAPES if is_cityscapes else {}).get(value, masks.name_of(value)) for value in values]
        assert files.survey is not None
        return WholeImages(
            channels=self.channels,
            typical_size=files.survey.typical_size,
            levels=files.preprocessor.sizing.levels,
            multiple=self.multiple_of,
            classes=self.class_names or names,
            mask_values=values,
            ignored_values=ignored,
            palette=[palette.get(value, 0) for value in values] if palette else None,
        )


def _require_known_values(mask: File, found: _Described, known: WholeImages) -> None:
    values = found["indices" if known.palette and "indices" in found else "codes"]
    if unknown := set(values) - {*(known.mask_values or ()), *(known.ignored_values or ())}:
        value = masks.name_of(min(unknown))
        raise InputError(f"{mask.path} has the value {value}, which no training mask has; is it to be ignored?")
    colors = dict(zip(known.mask_values or (), known.palette or (), strict=False))
    if "indices" in found and any(colors.get(n, code) != code for n, code in zip(values, found["codes"], strict=True)):
        raise InputError(f"{mask.path} has another palette than the training masks; save them all as RGB, or all alike")


def _describe(pairs: Sequence[tuple[File, File]], target: Path) -> None:
    def described(both: tuple[File, File]) -> _Described:
        image, mask = both
        found = masks.describe_mask(mask.path)
        if (size := list(upright_size(image.path))) != found["size"]:
            own, images = ("{} x {}".format(*each) for each in (found["size"], size))
            raise InputError(f"{mask.path}: it has {own} pixels, but its image {image.name} has {images}")
        return found

    target.write_text(json.dumps(list(for_each(pairs, described, "not every mask can be used"))))


class _Masked(DenseSource):
    """Images and their masks, of which large ones are several items. Here a mask has 0 for what is ignored."""

    preprocessor: WholeImages

    def __init__(
        self,
        dataset: SegmentationDataset,
        files: ImageFiles,
        pairs: Sequence[tuple[File, File]],
        described: list[_Described],
        known: WholeImages,
        key: str,
    ) -> None:
        sizes = [tuple(mask["size"]) for mask in described]
        super().__init__(files, digest_of(described), tiles_of(sizes, TILE_SIDE * known.reduction))
        self.preprocessor, self.num_classes = known, len(values := np.array(known.mask_values))
        self._size, self._zooms = pair(dataset.crop_size), [zoom / known.reduction for zoom in dataset.zoom]

        def image(number: int) -> Pixels:
            return with_channels(raw_pixels(pairs[number][0].path, known.sizing), known.channels)

        def mask(number: int) -> Pixels:
            codes = masks.read_codes(pairs[number][1].path, by_index=bool(known.palette))
            places = np.searchsorted(values, codes).clip(max=len(values) - 1)
            return np.where(values[places] == codes, places + 1, 0).astype(np.uint8)

        shapes = [(*size, known.channels) for size in sizes]
        self._images = PixelCache((key, "images", known.levels), shapes, image, dataset.cached)
        self._masks = PixelCache((key, "classes", known.mask_values, bool(known.palette)), sizes, mask, dataset.cached)
        self.is_decoded = self._images.is_decoded and self._masks.is_decoded

    def raw(self, position: int) -> Item:
        number, tile = self._tiles[position]
        return self._images[number][tile], self._masks[number][tile]

    def item(self, position: int, uniform: Sequence[float] = ()) -> Item:
        image, mask = self.raw(position)
        return self.preprocessor.prepared(image), np.pad(mask, self.preprocessor.padding(mask.shape))

    def crop(self, position: int, uniform: Sequence[float]) -> Item:
        image, mask = self.raw(position)
        window = random_window(mask.shape, self._size, self._zooms, uniform)
        return cut_out(image, window, self._size), cut_out(mask, window, self._size, is_mask=True)

    def crops_in(self, position: int) -> float:
        return self._area(position) / self.preprocessor.reduction**2 / math.prod(self._size)

    def stacked(self, targets: Sequence[NDArray[Any]], device: torch.device) -> torch.Tensor:
        return send(torch.from_numpy(np.stack(targets)), device)

    def finished(self, targets: torch.Tensor) -> torch.Tensor:
        return (targets.long() - 1).masked_fill_(targets == 0, IGNORED)
