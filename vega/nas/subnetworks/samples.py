"""Samples of the images that are held in memory, so that any network can read them at any size."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vega.datasets.images.decoding import ImagePreprocessor, decode, decoding_threads
from vega.datasets.sources import Indices, RowSource
from vega.datasets.splits import Split
from vega.datasets.tensors import as_float
from vega.datasets.transforms import Normalize, Resize
from vega.nas.subnetworks.recipe import normalization

_FOLDS = 10
_BORDERS_SEEN, _SAME_SHADE, _PLAIN_PART = 200, 8, 0.9
_CPU_BATCH_PIXELS, _GPU_BATCH = 16 * 128 * 128, 128  # on a CPU, a batch that stays in the cache is quickest


@dataclass(frozen=True)
class Images:
    """Some images with their targets. Those with one number in `groups` belong into one fold."""

    pixels: Tensor
    targets: Tensor
    groups: Indices | None = None
    origins: Sequence[tuple[RowSource, int]] = ()  # the row of a source that each is, if they were drawn

    def __len__(self) -> int:
        return len(self.targets)

    def first(self, count: int) -> "Images":
        """Return up to so many of the images, without groups."""
        return Images(self.pixels[:count], self.targets[:count])

    def joined(self, other: "Images") -> "Images":
        """Return these images followed by the others, without groups."""
        pixels, targets = torch.cat([self.pixels, other.pixels]), torch.cat([self.targets, other.targets])
        return Images(pixels, targets, origins=[*self.origins, *other.origins])

    def batches(
        self, size: int, device: torch.device, view: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[Tensor]:
        """Yield the images as a network takes them. `view` changes them first, as values from 0 to 1."""
        resize, normalize = Resize(size=[size, size]), Normalize(**normalization(self.pixels.shape[1]))
        count = max(4, _CPU_BATCH_PIXELS // size**2) if device.type == "cpu" else _GPU_BATCH
        for batch in self.pixels.split(count):
            batch = as_float(batch.to(device)).contiguous(memory_format=torch.channels_last)
            batch = resize(view(batch) if view else batch, torch.empty(0))
            yield normalize(batch, torch.empty(0)).contiguous(memory_format=torch.channels_last)

    def background(self) -> float | None:
        """Return the shade of the plain ground on which the images lie, as drawings and scans do, or else None."""
        pixels = self.pixels[:_BORDERS_SEEN].float()
        borders = torch.cat([pixels[..., [0, -1], :].flatten(), pixels[..., [0, -1]].flatten()])
        shade = borders.median()
        return float(shade) if ((borders - shade).abs() <= _SAME_SHADE).float().mean() >= _PLAIN_PART else None

    def folds(self, by_class: bool, count: int = _FOLDS) -> list[Tensor]:
        """Return the rows of each fold of a cross-validation. Groups stay whole, and classes are spread evenly."""
        groups = np.arange(len(self)) if self.groups is None else self.groups
        _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
        if len(firsts) < 2:  # one group cannot be left out
            firsts = numbers = np.arange(len(self))
        order = np.lexsort((firsts, self.targets.numpy()[firsts])) if by_class else firsts.argsort()
        fold_of = (order.argsort() % count)[numbers]
        return [torch.from_numpy(np.flatnonzero(fold_of == fold)) for fold in np.unique(fold_of)]


def draw_images(split: Split, count: int, side: int, seed: int, by_class: bool) -> Images:
    """Read up to `count` images of a split, in a random order. Files are decoded to squares with this side.

    With `by_class`, the classes take turns, so that a rare one has all of its images before another has many.
    """
    source, indices = split.parts[0].source, np.asarray(split.parts[0].indices)
    assert isinstance(source, RowSource)
    order = np.random.default_rng(seed).permutation(len(indices))
    if by_class:
        labels = source.targets.numpy()[indices[order]]
        grouped = labels.argsort(kind="stable")
        turns = np.empty(len(labels), np.int64)
        turns[grouped] = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
        order = order[turns.argsort(kind="stable")]
    rows, groups = indices[order[:count]], split.groups()
    targets = source.targets[torch.from_numpy(rows)]
    own_groups = None if groups is None else groups[order[:count]]
    return Images(read_pixels(source, rows, side), targets, own_groups, [(source, int(row)) for row in rows])


def read_pixels(source: RowSource, rows: Indices, side: int) -> Tensor:
    """Return these images of a source. Files are decoded to squares with this side."""
    paths, preprocessor = [path for row in rows if (path := source.path(int(row)))], source.preprocessor
    if not (paths and isinstance(preprocessor, ImagePreprocessor)):
        return source.read(torch.from_numpy(rows))
    sizing = replace(preprocessor.sizing, rows=side, columns=side)
    with ThreadPoolExecutor(decoding_threads()) as pool:
        return torch.from_numpy(
            np.stack(list(pool.map(lambda path: decode(path, sizing, preprocessor.channels), paths)))
        )
