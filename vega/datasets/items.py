"""Reading items from a dataset that calls `self.transforms` itself, keeping masks aligned with their images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from vega.config.diagnostics import raising
from vega.config.node import Node, Origin
from vega.datasets.chain import Movement, Transform, TransformChain, as_batch_of_one, follow_movements, plan_transforms
from vega.datasets.tensors import digest_of, image_tensor, with_members
from vega.datasets.transforms import UNLESS_UNRELATED, may_lie_on_the_image
from vega.errors import SettingError
from vega.registry.by_value import SentByValue
from vega.seeding import PrivateRandomness

DEFAULT_BATCH_SIZE = 32
_DERIVED = "_vega_derived_members"  # an attribute of the dataset, which need not be hashable
_TOGETHER = "write `image, target = self.transforms(image, target)` in its __getitem__"


def standalone_loader(dataset: Any) -> Any:
    """Return a torch `DataLoader` over a user's dataset, by the settings in its `args`."""
    if hasattr(dataset, "data_loader"):
        return dataset.data_loader
    args, is_training = getattr(dataset, "args", {}), getattr(dataset, "mode", "train") == "train"
    with raising() as diagnostics:
        planned = plan_transforms(Node.of(args.get("transforms"), Origin(path="transforms")), diagnostics)
    if chain := TransformChain([transform for transform, _ in planned], args.get("move_targets", True)):
        dataset.transforms = chain.on_item
    items, size = TransformedItems(dataset, chain), args.get("batch_size", DEFAULT_BATCH_SIZE)
    workers = args.get("num_workers", 0)
    return DataLoader(
        items,
        size,
        shuffle=is_training and args.get("shuffle", True),
        drop_last=is_training and args.get("drop_last", True) and len(dataset) > size,
        num_workers=0 if str(workers).lower() == "auto" else workers,
        collate_fn=items.collate,
    )


class TransformedItems(SentByValue, Dataset[object]):
    """Wraps a dataset that calls `self.transforms` for `standalone_loader`, keeping masks aligned with their images."""

    def __init__(self, dataset: Any, chain: TransformChain) -> None:
        self.dataset, self._chain = dataset, chain

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> object:
        return transformed_item(self.dataset, index, self._chain)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def collate(self, items: list[object]) -> object:
        """Batch items with the dataset's own `collate_fn`, or else with torch's."""
        return (getattr(self.dataset, "collate_fn", None) or default_collate)(items)


def transformed_item(dataset: Any, index: int, chain: TransformChain) -> object:
    """Read one item of a dataset that calls `self.transforms`. A mask that it did not pass moves with the image too."""
    if not chain:
        return dataset[index]
    calls = _Calls(chain)
    item = _read_with(dataset, index, calls)
    if not chain.moves_targets or calls.had_targets or not calls.alone or not isinstance(item, tuple | list | Mapping):
        return item
    if len(calls.alone) > 1:
        _require_target_to_match(item, calls.alone, dataset)
        return item
    call, keyed = calls.alone[0], _keyed(item)
    rest = {key: member for key, member in keyed.items() if member is not call.result}
    if not call.movements or not _lies_on_an_image(rest):
        return item
    derived = _derived_members(dataset, index, call.result)
    rest = {key: member for key, member in rest.items() if key not in derived}
    if not _lies_on_an_image(rest):
        return item
    if not any(member is call.result for member in keyed.values()):
        # The dataset changed the image after the transforms, so the order of the changes is not known.
        if any(movement.uniform.numel() for movement in call.movements):
            raise _misaligned(dataset, "moves an image but not its target")
        return item
    keyed |= follow_movements(rest, call.movements)
    return keyed if isinstance(item, Mapping) else with_members(item, list(keyed.values()))


def _read_with(dataset: Any, index: int, transforms: Transform) -> Any:
    """Read an item with these transforms. One dataset may serve training and validation, which have different ones."""
    own, dataset.transforms = getattr(dataset, "transforms", None), transforms
    try:
        return dataset[index]
    finally:
        dataset.transforms = own


class _Call(NamedTuple):
    """One call of a dataset's `transforms` with an image alone."""

    image: object
    result: Any
    movements: list[Movement]


class _Calls:
    """Stands in for a dataset's `transforms` while one item is read, and records what they do."""

    def __init__(self, chain: TransformChain) -> None:
        self._chain = chain
        self.alone: list[_Call] = []
        self.had_targets = False

    def __call__(self, image: object, *targets: object) -> object:
        result, movements = self._chain.traced(image)
        if targets:
            self.had_targets = True
            return (result, *follow_movements(targets, movements))
        self.alone.append(_Call(image, result, movements))
        return result


def _require_target_to_match(item: Any, calls: list[_Call], dataset: object) -> None:
    """Refuse a target that was moved differently from its image. Two views of one image, or a triplet, may differ."""
    first = calls[0]
    are_views = all(call.image is first.image for call in calls)
    are_a_triplet = len(calls) == 3 and all(np.shape(call.result) == np.shape(first.result) for call in calls)
    target = {key: value for key, value in item.items() if _is_a_target(key)} if isinstance(item, Mapping) else item[-1]
    if are_views or are_a_triplet or not _lies_on_an_image(target):
        return
    if not all(_are_equal(first.movements, call.movements) for call in calls):
        raise _misaligned(dataset, "moves an image and its target differently")


def _derived_members(dataset: Any, index: int, result: object) -> set[object]:
    """Return the keys of an item's parts that are made from the transformed image, as an autoencoder's target is.

    Such parts have moved already. They are found once per dataset, by reading an item with noise in the image's place.
    """
    if (known := vars(dataset).get(_DERIVED)) is not None:
        return set(known)

    def digests(image: Tensor) -> dict[object, str]:
        with PrivateRandomness(0).active():
            item = _read_with(dataset, index, lambda _: image.clone())
        return {key: digest_of(member) for key, member in _keyed(item).items() if _lies_on_an_image([member])}

    image = image_tensor(result)
    noise = (torch.rand(image.shape, generator=torch.Generator().manual_seed(0)) * 4 - 2).to(image.dtype)
    first, again, other = digests(image), digests(image), digests(noise)
    if first != again:
        raise _misaligned(dataset, "makes its target at random, so it is not known whether that moved with the image")
    vars(dataset)[_DERIVED] = derived = {key for key in first if first[key] != other.get(key)}
    return derived


def _keyed(item: Any) -> dict[object, object]:
    return dict(item if isinstance(item, Mapping) else enumerate(item))


def _misaligned(dataset: object, fault: str) -> SettingError:
    return SettingError("transforms", f"{type(dataset).__name__} {fault}; {_TOGETHER}. {UNLESS_UNRELATED}")


def _is_a_target(key: object) -> bool:
    return any(word in str(key).lower() for word in ("label", "target", "mask"))


def _lies_on_an_image(targets: object) -> bool:
    return may_lie_on_the_image(as_batch_of_one(targets), 1)


def _are_equal(first: list[Movement], second: list[Movement]) -> bool:
    """Tell whether two calls of the transforms used the same random numbers, and so moved their images alike."""
    return len(first) == len(second) and all(a.uniform.equal(b.uniform) for a, b in zip(first, second, strict=True))
