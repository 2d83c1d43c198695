"""The loader for a user's dataset, which gives one item at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from vega.datasets import base
from vega.datasets.chain import TransformChain
from vega.datasets.given import GivenItems
from vega.datasets.items import transformed_item
from vega.datasets.loader import Loader
from vega.datasets.sources import ItemSource
from vega.datasets.splits import Split
from vega.datasets.tensors import (
    as_float,
    image_tensor,
    map_members,
    members,
    target_tensor,
    to_device,
    with_members,
)
from vega.datasets.worker_choice import WorkerChoice
from vega.errors import SettingError
from vega.registry.by_value import SentByValue
from vega.seeding import derive_seed, seed_globals


class ItemLoader(Loader):
    """Reads a user's dataset item by item, through torch's DataLoader."""

    def __init__(self, split: Split, training: bool, seed: int, device: torch.device, share: tuple[int, int]) -> None:
        super().__init__(split, training, seed, device, share)
        self._choice = WorkerChoice(most=torch.get_num_threads())

    def _collated(self, items: "_Items", batches: Sequence[Tensor], in_process: bool) -> Iterator[Any]:
        settings = self._split.plan.settings
        forks = settings.num_workers != 0 and not in_process
        pins = settings.pin_memory and self._device.type == "cuda"
        if (forks or pins) and any(isinstance(part, Tensor) and not part.is_cpu for _, part in members(items[0])):
            forks = pins = False  # tensors on a GPU can be neither pinned nor read by a forked process

        def batches_from(first: int, workers: int) -> Iterator[Any]:
            loader = DataLoader(
                items,
                batch_sampler=[batch.tolist() for batch in batches[first:]],
                collate_fn=items.collate,
                num_workers=workers,
                pin_memory=pins,
                generator=torch.Generator(),
            )
            return iter(loader)

        if forks and settings.num_workers == "auto":
            return self._choice.read(batches_from)
        return batches_from(0, settings.stated_workers if forks else 0)

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[object]:
        items = _Items(self._split, self._chain, seed)
        batches = order.split(self.batch_size) if len(order) else ()
        loader = self._collated(items, batches, in_process)
        uniform = self._chain.draw(len(items), seed)
        is_as_given = isinstance(items.datasets[0], GivenItems) and not self._chain  # so even its bytes stay bytes
        takes_transforms = not (items.transform_themselves or is_as_given)
        for number, (positions, batch) in enumerate(zip(batches, loader, strict=True)):
            batch = to_device(batch, self._transforming)
            if takes_transforms and isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
                if number == 0 and any(getattr(part, "shape", ())[1:] == (4,) for _, part in members(batch[1:])):
                    self._refuse_single_boxes(items.first_targets)
                inputs, targets = self._chain(batch[0], batch[1:], uniform[positions], positions, seed)
                batch = with_members(batch if hasattr(batch, "_fields") else (), [inputs, *targets])
            elif self._chain and not items.transform_themselves:
                raise SettingError("transforms", "apply only to items that are a tensor and a target")
            # Loading reseeded the generators only if it ran in this process; dropout must not depend on that.
            seed_globals(derive_seed(seed, "batch", number * self._ranks + self._rank), devices=False)
            yield self._delivered(batch)


class _Items(SentByValue, Dataset[object]):
    """The items of a split, each read under a seed of its own."""

    def __init__(self, split: Split, chain: TransformChain, seed: int) -> None:
        sources = [part.source for part in split.parts]
        self.datasets = [source.dataset for source in sources if isinstance(source, ItemSource)]
        self.transform_themselves = isinstance(self.datasets[0], base.Dataset)
        self._parts = np.repeat(np.arange(len(sources)), [len(part.indices) for part in split.parts])
        self._indices = np.concatenate([part.indices for part in split.parts])
        self._chain, self._seed = chain, seed

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> object:
        dataset, index = self.datasets[self._parts[position]], int(self._indices[position])
        seed_globals(derive_seed(self._seed, position), devices=False)
        item = transformed_item(dataset, index, self._chain) if self.transform_themselves else dataset[index]
        if not isinstance(item, tuple | list):
            return item
        first, *rest = item
        if isinstance(first, Tensor) and all(isinstance(part, int | Tensor) for part in rest):
            return item  # the usual case, which has nothing to convert
        if isinstance(first, Image.Image):
            first = as_float(image_tensor(first)) if self.transform_themselves else image_tensor(first)
        has_own_collation = getattr(dataset, "collate_fn", None) is not None
        return with_members(item, [first, *(rest if has_own_collation else map_members(rest, target_tensor))])

    def first_targets(self, count: int) -> object:
        """Return the targets of the first items, as a batch."""
        return self.collate([self[position] for position in range(min(count, len(self)))])[1:]

    def collate(self, items: list[object]) -> Any:
        """Batch items. This is a method so that a dataset's own `collate_fn` reaches loader processes with it."""
        return (getattr(self.datasets[0], "collate_fn", None) or default_collate)(items)
