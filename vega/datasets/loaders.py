"""Batches of a split. Their order and augmentation depend only on (seed, epoch, item)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from vega.datasets import base
from vega.datasets.chain import TransformChain, image_tensor
from vega.datasets.plan import SplitSettings
from vega.datasets.sources import ArraySource, ItemSource
from vega.datasets.splits import Split
from vega.seeding import derive_seed, seed_globals

_CHUNK_VALUES = 2**20  # transformed at once: enough to hide the cost of a call, few enough to stay in cache


def epoch_items(items: int, settings: SplitSettings, training: bool) -> int:
    odd = items % settings.batch_size
    # A last batch of one would break batch norm.
    return items - odd if training and items > settings.batch_size and (settings.drop_last or odd == 1) else items


class Loader(ABC):
    def __init__(self, split: Split, *, training: bool, seed: int, device: torch.device) -> None:
        self._split, self._seed, self._device = split, seed, device
        self._chain = TransformChain(split.plan.transforms)
        self._shuffle = training and split.plan.settings.shuffle
        self._epoch = 0
        self.batch_size = split.plan.settings.batch_size
        self.items = epoch_items(len(split), split.plan.settings, training)

    def __len__(self) -> int:
        return -(-self.items // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        count = len(self._split)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "order", self._epoch))
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        return self._batches(order[: self.items], derive_seed(self._seed, "augment", self._epoch))

    def sample(self, count: int = 2) -> Any:
        """Return a batch of the first items, for checks and measurements."""
        return next(self._batches(torch.arange(min(count, len(self._split))), 0, in_process=True))

    @abstractmethod
    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        """Yield the items at these positions of the split."""


class ArrayLoader(Loader):
    """The fast path: the data stays in one tensor, and several batches are transformed at once."""

    def __init__(self, split: Split, source: ArraySource, **options: Any) -> None:
        super().__init__(split, **options)
        self._inputs, self._targets = source.near(self._device)
        self._indices = torch.from_numpy(split.parts[0].indices)

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        items = self._indices[order].to(self._inputs.device)
        uniform = self._chain.draw(len(self._inputs), seed).to(items.device)[items]
        start, chunk = 0, self.batch_size  # the first batch shows how large the transforms make an item
        while start < len(items):
            rows = items[start : start + chunk]
            inputs = self._inputs.index_select(0, rows).to(self._device, non_blocking=True)
            inputs = self._chain(inputs, uniform[start : start + chunk], rows, seed)
            targets = self._targets.index_select(0, rows).to(self._device, non_blocking=True)
            yield from zip(inputs.split(self.batch_size), targets.split(self.batch_size), strict=True)
            start += chunk
            chunk = self.batch_size * max(1, _CHUNK_VALUES // (inputs[0].numel() * self.batch_size))


class ItemLoader(Loader):
    """Any other data set, through torch's DataLoader."""

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        settings, items = self._split.plan.settings, _Items(self._split, self._chain, seed)
        batches = order.split(self.batch_size)
        loader = DataLoader(
            items,
            batch_sampler=[batch.tolist() for batch in batches],
            collate_fn=getattr(items.datasets[0], "collate_fn", None) or default_collate,
            num_workers=0 if in_process else settings.num_workers,
            pin_memory=settings.pin_memory and self._device.type == "cuda",
            generator=torch.Generator(),
        )
        uniform = self._chain.draw(len(items), seed)
        for number, (positions, batch) in enumerate(zip(batches, loader, strict=True)):
            batch = to_device(batch, self._device)
            if not items.transform_themselves and isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
                batch = (self._chain(batch[0], uniform[positions], positions, seed), *batch[1:])
            # Loading reseeded the generators only if it ran in this process; dropout must not depend on that.
            seed_globals(derive_seed(seed, "batch", number), devices=False)
            yield batch


class _Items(Dataset[Any]):
    def __init__(self, split: Split, chain: TransformChain, seed: int) -> None:
        sources = [part.source for part in split.parts]
        self.datasets = [
            source.dataset
            if isinstance(source, ItemSource)
            else torch.utils.data.TensorDataset(source.inputs, source.targets)
            for source in sources
        ]
        self.transform_themselves = isinstance(self.datasets[0], base.Dataset)
        self._parts = np.repeat(np.arange(len(sources)), [len(part.indices) for part in split.parts])
        self._indices = np.concatenate([part.indices for part in split.parts])
        self._chain, self._seed = chain, seed

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Any:
        dataset, index = self.datasets[self._parts[position]], int(self._indices[position])
        seed_globals(derive_seed(self._seed, position), devices=False)
        if self.transform_themselves and self._chain:
            # One instance may serve training and validation, which have different transforms.
            own, dataset.transforms = dataset.transforms, self._chain.on_item
            try:
                item = dataset[index]
            finally:
                dataset.transforms = own
        else:
            item = dataset[index]
        if isinstance(item, tuple | list) and isinstance(item[0], Image.Image):
            picture = TransformChain(()).on_item(item[0]) if self.transform_themselves else image_tensor(item[0])
            return (picture, *item[1:])
        return item


def make_loader(split: Split, *, training: bool, seed: int = 0, device: torch.device | None = None) -> Loader:
    options: dict[str, Any] = {"training": training, "seed": seed, "device": device or torch.device("cpu")}
    source = split.parts[0].source
    if isinstance(source, ArraySource) and len(split.parts) == 1:
        return ArrayLoader(split, source, **options)
    return ItemLoader(split, **options)


def to_device(value: Any, device: torch.device) -> Any:
    """Move every tensor of a batch. NumPy's and Python's doubles become the floats that networks use."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float32 if value.dtype == torch.float64 else None, non_blocking=True)
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(to_device(item, device) for item in value)
    return value
