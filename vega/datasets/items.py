"""Reading a user's data set item by item, in this process or in a loader's worker processes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate

from vega.datasets import base
from vega.datasets.chain import Movement, TransformChain, as_batch_of_one, follow_movements, image_tensor, target_tensor
from vega.datasets.sources import ItemSource
from vega.datasets.splits import Split
from vega.datasets.targets import map_members, may_lie_on_the_image, with_members
from vega.datasets.transforms import as_float
from vega.errors import SettingError
from vega.registry.by_value import SentByValue
from vega.seeding import derive_seed, seed_globals

_TOGETHER = "write `image, target = self.transforms(image, target)` in its __getitem__"


class Items(SentByValue, Dataset[Any]):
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

    def __getitem__(self, position: int) -> Any:
        dataset, index = self.datasets[self._parts[position]], int(self._indices[position])
        seed_globals(derive_seed(self._seed, position), devices=False)
        item = transformed_item(dataset, index, self._chain) if self.transform_themselves else dataset[index]
        if not isinstance(item, tuple | list):
            return item
        first, *rest = item
        if isinstance(first, torch.Tensor) and all(isinstance(part, int | torch.Tensor) for part in rest):
            return item  # the usual case, which has nothing to convert
        if isinstance(first, Image.Image):
            first = as_float(image_tensor(first)) if self.transform_themselves else image_tensor(first)
        has_own_collation = getattr(dataset, "collate_fn", None) is not None
        return with_members(item, [first, *(rest if has_own_collation else map_members(rest, target_tensor))])

    def first_targets(self, count: int) -> Any:
        return self.collate([self[position] for position in range(min(count, len(self)))])[1:]

    def collate(self, items: list[Any]) -> Any:
        """This is a method, so that a data set's own function reaches a worker process together with the data set."""
        return (getattr(self.datasets[0], "collate_fn", None) or default_collate)(items)


class TransformedItems(SentByValue, Dataset[Any]):
    """Stands in for a data set that calls `self.transforms`, in a loader that its user iterates."""

    def __init__(self, dataset: Any, chain: TransformChain) -> None:
        self.dataset, self._chain = dataset, chain

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return transformed_item(self.dataset, index, self._chain)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def collate(self, items: list[Any]) -> Any:
        return (getattr(self.dataset, "collate_fn", None) or default_collate)(items)


def transformed_item(dataset: Any, index: int, chain: TransformChain) -> Any:
    """Read from a data set that calls `self.transforms`, and move a mask that it has not passed along."""
    if not chain:
        return dataset[index]
    # One instance may serve training and validation, which have different transforms.
    own, dataset.transforms = getattr(dataset, "transforms", None), (calls := _Calls(chain))
    try:
        item = dataset[index]
    finally:
        dataset.transforms = own
    return calls.completed(item, type(dataset).__name__)


class _Calls:
    """Is a data set's `transforms` for one item, and notes what they have done."""

    def __init__(self, chain: TransformChain) -> None:
        self._chain = chain
        self._alone: list[tuple[Any, list[Movement]]] = []  # the result of each call without targets
        self._had_targets = False

    def __call__(self, image: Any, *targets: Any) -> Any:
        result, movements = self._chain.traced(image)
        if targets:
            self._had_targets = True
            return (result, *follow_movements(targets, movements))
        self._alone.append((result, movements))
        return result

    def completed(self, item: Any, dataset: str) -> Any:
        if self._had_targets or not self._alone or not isinstance(item, tuple | list | Mapping):
            return item
        image, movements = self._alone[0]
        keyed = dict(item if isinstance(item, Mapping) else enumerate(item))
        place = next((key for key, member in keyed.items() if member is image), None)
        if len(self._alone) > 1:
            # Two views of an image, or a pair of images, are to differ. Only the target must match its image.
            target = item if isinstance(item, Mapping) else item[-1]
            if isinstance(item, Mapping):
                target = {key: value for key, value in item.items() if _is_a_target(key)}
            if _lies_on_an_image(target) and not all(_are_equal(movements, other) for _, other in self._alone):
                raise SettingError("transforms", f"{dataset} moves an image and its target differently; {_TOGETHER}")
            return item
        rest = {key: member for key, member in keyed.items() if key != (next(iter(keyed)) if place is None else place)}
        if not movements or not _lies_on_an_image(rest):
            return item
        if place is None:  # it has changed the image further, so the order of the changes is not known
            if any(movement.uniform.numel() for movement in movements):
                raise SettingError("transforms", f"{dataset} moves an image but not its target; {_TOGETHER}")
            return item
        keyed |= follow_movements(rest, movements)
        return keyed if isinstance(item, Mapping) else with_members(item, list(keyed.values()))


def _is_a_target(key: Any) -> bool:
    return any(word in str(key).lower() for word in ("label", "target", "mask"))


def _lies_on_an_image(targets: Any) -> bool:
    return may_lie_on_the_image(as_batch_of_one(targets), 1)


def _are_equal(first: list[Movement], second: list[Movement]) -> bool:
    """They are if no draws decide them, or if the data set has seeded the generator alike before each call."""
    return len(first) == len(second) and all(map(torch.equal, *([m.uniform for m in each] for each in (first, second))))
