"""Data sets and loaders that are passed in from Python as objects.

Splitting, seeding and resuming need single items. So a loader is taken apart into its data set, the items that its
sampler visits, and its way of batching them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from vega.datasets.tensors import map_members, members
from vega.errors import InputError
from vega.registry.objects import GivenObject
from vega.seeding import PrivateRandomness

_MOST_BYTES, _MOST_ITEMS = 2**31, 10**6  # of data that can only be iterated over, and so is read into memory
_PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)


@dataclass(eq=False)
class GivenItems:
    """A user's items, which reach the network exactly as their loader would have batched them."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    weights: Tensor | None = None  # with which each item is drawn anew, as under a WeightedRandomSampler
    needs_labels: bool = True  # if not, no pass over the items looks for their classes

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if self.weights is not None:
            index = int(torch.searchsorted(self.weights, torch.rand((), dtype=torch.float64) * self.weights[-1]))
        return self.dataset[index]

    @property
    def targets(self) -> Any:
        """The targets that the data set lists, if it does."""
        return _listed_targets(self.dataset)

    @property
    def classes(self) -> Any:
        """The names of the classes, if the data set has them."""
        dataset = self.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        return getattr(dataset, "classes", None)


class GivenData(GivenObject):
    """The registered form of the objects in a `dataset` section. Its `value` maps each split to its items."""

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that were given."""
        return tuple(self.value)

    def __call__(self, mode: str = "train") -> Any:
        items: GivenItems = self.value[mode]
        is_plain = type(items.dataset) is TensorDataset and not items.collate_fn and items.weights is None
        # Tensors are loaded far faster whole than item by item. That way would scale bytes as images, though.
        return items.dataset if is_plain and items.dataset.tensors[0].dtype != torch.uint8 else items


def given_data(given: Mapping[str, object], needs_labels: bool = True) -> tuple[GivenData, dict[str, dict[str, int]]]:
    """Return the component for each split's data set or loader, and the keys that its loaders imply for each split."""
    if "train" not in given:
        raise InputError("`train` is missing beside the other splits' objects")
    splits, keys = {}, {}
    for split, value in given.items():
        try:
            with PrivateRandomness(0).active():
                splits[split], keys[split] = _taken_apart(value)
        except InputError as error:
            raise InputError(f"{split}: {error}") from error
        splits[split].needs_labels = needs_labels
        sampler = getattr(value, "sampler", None)
        # Items that are drawn anew could not be held out, so that needs a validation split of its own.
        if isinstance(sampler, data.WeightedRandomSampler) and split == "train" and "val" in given:
            splits[split].weights = sampler.weights.double().cumsum(0)
    return GivenData(splits), keys


def _taken_apart(value: Any) -> tuple[GivenItems, dict[str, int]]:
    if isinstance(value, tuple) and value and all(isinstance(part, Tensor | np.ndarray) for part in value):
        if len({len(part) for part in value}) > 1:
            raise InputError(f"the arrays differ in length: {[len(part) for part in value]}")
        return GivenItems(TensorDataset(*map(torch.as_tensor, value))), {}
    if (
        isinstance(value, DataLoader)
        and value.batch_sampler is not None
        and not isinstance(value.dataset, IterableDataset)
    ):
        return _from_loader(value)
    if hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, IterableDataset | str):
        return GivenItems(value), {}
    if isinstance(value, IterableDataset):
        return GivenItems(_gathered(value)), {}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return _from_batches(_gathered(value))
    raise InputError(f"expected a Dataset, a DataLoader or a tuple of arrays, got a {type(value).__name__}")


def _from_loader(loader: Any) -> tuple[GivenItems, dict[str, int]]:
    dataset, size = loader.dataset, loader.batch_size
    # Two loaders often share one data set, and only their samplers keep the validation items out of the training.
    if size is None:
        batches = [list(batch) for batch in loader.batch_sampler]
        dataset = Subset(dataset, sorted({int(index) for batch in batches for index in batch}))
        size = max(map(len, batches), default=1)
    elif not isinstance(loader.sampler, _PLAIN_SAMPLERS):
        dataset = Subset(dataset, sorted(set(map(int, loader.sampler))))
    elif isinstance(loader.sampler, data.WeightedRandomSampler) and len(loader.sampler.weights) != len(dataset):
        raise InputError("its WeightedRandomSampler does not have one weight for each item")
    collate = None if loader.collate_fn is data.default_collate else loader.collate_fn
    return GivenItems(dataset, collate), {"batch_size": size, "num_workers": loader.num_workers}


def _gathered(values: Iterable[object]) -> list[Any]:
    found, size = [], 0
    for value in values:
        found.append(value)
        size += sum(getattr(part, "nbytes", 0) for _, part in members(value))
        if size > _MOST_BYTES or len(found) > _MOST_ITEMS:
            limit = f"{_MOST_BYTES // 2**30} GiB and {_MOST_ITEMS:,} entries"
            raise InputError(f"data that can only be iterated over is read into memory, up to {limit}; give a Dataset")
    return found


def _from_batches(batches: Sequence[Any]) -> tuple[GivenItems, dict[str, int]]:
    shapes = {tuple(tuple(getattr(part, "shape", ()))[1:] for _, part in members(batch)) for batch in batches}
    if len(shapes) != 1 or not all(hasattr(part, "shape") for _, part in members(batches)):
        raise InputError("it must give batches of tensors of one shape; otherwise give a DataLoader over a Dataset")
    sizes = [len(next(members(batch))[1]) for batch in batches]  # type: ignore[arg-type]
    items = [_item(batch, row) for batch, size in zip(batches, sizes, strict=True) for row in range(size)]
    return GivenItems(items), {"batch_size": max(sizes)}


def _item(batch: object, row: int) -> object:
    return map_members(batch, lambda part: part[row])  # type: ignore[index]


def _listed_targets(dataset: Any) -> Any:
    if not isinstance(dataset, Subset):
        return getattr(dataset, "targets", getattr(dataset, "labels", None))
    listed = _listed_targets(dataset.dataset)
    is_whole = isinstance(listed, list | tuple | np.ndarray | Tensor) and len(listed) == len(dataset.dataset)  # type: ignore[arg-type]
    return [listed[index] for index in dataset.indices] if is_whole else None
