"""Reading a user's data set item by item, in this process or in a loader's worker processes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from vega.datasets import base
from vega.datasets.chain import (
    UNLESS_UNRELATED,
    Movement,
    TransformChain,
    as_batch_of_one,
    follow_movements,
    image_tensor,
    map_members,
    may_lie_on_the_image,
    target_tensor,
    with_members,
)
from vega.datasets.sources import ItemSource, digest_of
from vega.datasets.splits import Split
from vega.datasets.transforms import as_float
from vega.errors import SettingError
from vega.registry.by_value import SentByValue
from vega.seeding import PrivateRandomness, derive_seed, seed_globals

_DERIVED = "_vega_derived_members"  # an attribute of the data set, which need not be hashable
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
        if isinstance(first, Tensor) and all(isinstance(part, int | Tensor) for part in rest):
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
    item = _read_with(dataset, index, calls := _Calls(chain))
    if not chain.moves_targets or calls.had_targets or not calls.alone or not isinstance(item, tuple | list | Mapping):
        return item
    if len(calls.alone) > 1:
        _require_target_to_match(item, calls.alone, dataset)
        return item
    (call,), keyed = calls.alone, _keyed(item)
    rest = {key: member for key, member in keyed.items() if member is not call.result}
    if not call.movements or not _lies_on_an_image(rest):
        return item
    derived = _derived_members(dataset, index, call.result)
    rest = {key: member for key, member in rest.items() if key not in derived}
    if not _lies_on_an_image(rest):
        return item
    if not any(member is call.result for member in keyed.values()):
        # It has changed the image further, so the order of the changes is not known.
        if any(movement.uniform.numel() for movement in call.movements):
            raise _parted(dataset, "moves an image but not its target")
        return item
    keyed |= follow_movements(rest, call.movements)
    return keyed if isinstance(item, Mapping) else with_members(item, list(keyed.values()))


def _read_with(dataset: Any, index: int, transforms: Callable[..., Any]) -> Any:
    """One instance may serve training and validation, which have different transforms."""
    own, dataset.transforms = getattr(dataset, "transforms", None), transforms
    try:
        return dataset[index]
    finally:
        dataset.transforms = own


class _Call(NamedTuple):
    """One call of a data set's `transforms` with an image alone."""

    image: Any
    result: Any
    movements: list[Movement]


class _Calls:
    """Is a data set's `transforms` for one item, and notes what they have done."""

    def __init__(self, chain: TransformChain) -> None:
        self._chain = chain
        self.alone: list[_Call] = []
        self.had_targets = False

    def __call__(self, image: Any, *targets: Any) -> Any:
        result, movements = self._chain.traced(image)
        if targets:
            self.had_targets = True
            return (result, *follow_movements(targets, movements))
        self.alone.append(_Call(image, result, movements))
        return result


def _require_target_to_match(item: Any, calls: list[_Call], dataset: Any) -> None:
    """Two views of one image, or a triplet of images, are to differ. Only a target must match its image."""
    first = calls[0]
    are_views = all(call.image is first.image for call in calls)
    are_a_triplet = len(calls) == 3 and all(np.shape(call.result) == np.shape(first.result) for call in calls)
    target = {key: value for key, value in item.items() if _is_a_target(key)} if isinstance(item, Mapping) else item[-1]
    if are_views or are_a_triplet or not _lies_on_an_image(target):
        return
    if not all(_are_equal(first.movements, call.movements) for call in calls):
        raise _parted(dataset, "moves an image and its target differently")


def _derived_members(dataset: Any, index: int, result: Any) -> set[Any]:
    """Return the keys of the members that are made from the transformed image, as an autoencoder's target is.

    Those have moved already. They are told, once for each data set, by reading an item with noise for that image.
    """
    if (known := vars(dataset).get(_DERIVED)) is not None:
        return set(known)

    def digests(image: Tensor) -> dict[Any, str]:
        with PrivateRandomness(0).active():
            item = _read_with(dataset, index, lambda _: image.clone())
        return {key: digest_of(member) for key, member in _keyed(item).items() if _lies_on_an_image([member])}

    image = image_tensor(result)
    noise = (torch.rand(image.shape, generator=torch.Generator().manual_seed(0)) * 4 - 2).to(image.dtype)
    first, again, other = digests(image), digests(image), digests(noise)
    if first != again:
        raise _parted(dataset, "makes its target at random, so it cannot be told whether that has moved with the image")
    vars(dataset)[_DERIVED] = derived = {key for key in first if first[key] != other.get(key)}
    return derived


def _keyed(item: Any) -> dict[Any, Any]:
    return dict(item if isinstance(item, Mapping) else enumerate(item))


def _parted(dataset: Any, fault: str) -> SettingError:
    return SettingError("transforms", f"{type(dataset).__name__} {fault}; {_TOGETHER}. {UNLESS_UNRELATED}")


def _is_a_target(key: Any) -> bool:
    return any(word in str(key).lower() for word in ("label", "target", "mask"))


def _lies_on_an_image(targets: Any) -> bool:
    return may_lie_on_the_image(as_batch_of_one(targets), 1)


def _are_equal(first: list[Movement], second: list[Movement]) -> bool:
    """They are if no draws decide them, or if the data set has seeded the generator alike before each call."""
    return len(first) == len(second) and all(map(torch.equal, *([m.uniform for m in each] for each in (first, second))))
