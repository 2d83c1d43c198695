"""What all loaders share: which items an epoch has, their order, and each rank's part of them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from vega.datasets.chain import TransformChain
from vega.datasets.plan import SplitSettings
from vega.datasets.splits import Split
from vega.datasets.tensors import (
    is_mps,
    members,
    to_device,
)
from vega.datasets.transforms import BatchTransform
from vega.seeding import derive_seed

_Rows = TypeVar("_Rows", range, Tensor)
_ITEMS_TO_TELL_BOXES = 32


def epoch_items(items: int, settings: SplitSettings, training: bool, ranks: int = 1) -> int:
    """Return how many of a split's items one epoch uses. In training, every rank must get equally many."""
    if not training:
        return items
    odd = items % (settings.batch_size * ranks)
    if items > odd and (settings.drop_last or odd < 2 * ranks):  # a last batch of one would break batch norm
        return items - odd
    return items - odd % ranks


class Loader(ABC):
    """Yields a split's batches, transformed and on the device. In training, each rank gets a part of a global batch."""

    def __init__(self, split: Split, training: bool, seed: int, device: torch.device, share: tuple[int, int]) -> None:
        self._split, self._seed, self._device, self._training = split, seed, device, training
        self._transforming = torch.device("cpu") if is_mps(device) else device  # where the transforms run
        self._rank, self._ranks = share
        self._chain = TransformChain(split.plan.transforms, split.plan.settings.move_targets)
        self._shuffle = training and split.plan.settings.shuffle
        self._epoch = 0
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None  # the latest batch's inputs, items and draws
        self.batch_size = split.plan.settings.batch_size
        self._all_items = epoch_items(len(split), split.plan.settings, training, self._ranks)
        rounds, odd = divmod(self._all_items, self.batch_size * self._ranks)
        self.items = rounds * self.batch_size + len(self._own(range(odd)))

    def _own(self, rows: _Rows) -> _Rows:
        """Return this rank's rows of a global batch (one batch for each rank), which may be the shorter last one."""
        each = len(rows) // self._ranks if self._training else self.batch_size
        return rows[self._rank * each : (self._rank + 1) * each]

    def sharded(self, rank: int, ranks: int) -> Self:
        """Return a copy that yields only one rank's share of the batches, for distributed evaluation."""
        other = copy.copy(self)
        other._rank, other._ranks = rank, ranks
        return other

    def augment_first(self, transform: BatchTransform) -> None:
        """Put a transform before the split's own, in place of any that was put there earlier."""
        self._chain = TransformChain([transform, *self._split.plan.transforms], self._chain.moves_targets)

    @property
    def split(self) -> Split:
        """The split whose items it yields."""
        return self._split

    def items_in(self, inputs: object) -> Tensor | None:
        """Return which items these inputs are, if they are the latest batch's and the loader knows.

        Items are numbered through the whole sources of the split's parts, one after another.
        """
        return self._latest[1] if self._latest and self._latest[0] is inputs else None

    def repeats_in(self, inputs: object) -> Tensor | None:
        """Return a number for each of the latest batch's inputs that only equal inputs share, if inputs do repeat."""
        if self._latest is None or self._latest[0] is not inputs or self._chain.versions is None:
            return None
        return self._latest[1] * self._chain.versions + self._chain.version_of(self._latest[2])

    @property
    def distinct_inputs(self) -> int:
        """How many numbers `repeats_in` can give over all epochs."""
        return len(self._split) * (self._chain.versions or 1)

    def expected_inputs(self, items: int, passes: int) -> float:
        """Return how many distinct inputs are likely to come in so many passes, each over so many items."""
        versions = self._chain.versions or 1
        reached = self.distinct_inputs if self._shuffle else items * versions
        return float(reached * (1 - (1 - items / reached) ** passes))

    def __len__(self) -> int:
        return -(-self.items // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, which decides the order and the augmentation of the next pass."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        count = len(self._split)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "order", self._epoch))
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        order = order[: self._all_items]
        if self._ranks > 1:
            order = torch.cat([self._own(rows) for rows in order.split(self.batch_size * self._ranks)])
        return self._batches(order, derive_seed(self._seed, "augment", self._epoch))

    def sample(self, count: int = 2) -> Any:
        """Return a batch of the first items, for checks and measurements."""
        resized = copy.copy(self)
        resized.batch_size = count
        return next(resized._batches(torch.arange(min(count, len(self._split))), 0, in_process=True))

    def _delivered(self, transformed: object) -> Any:
        return transformed if self._transforming == self._device else to_device(transformed, self._device)

    def _refuse_single_boxes(self, first_targets: Callable[[int], object]) -> None:
        """Refuse to move images whose target is one box. It takes many items to show that four numbers are a box."""
        moving = [transform for transform in self._chain.transforms if transform.geometry not in ("none", "unknown")]
        if self._chain.moves_targets and moving:
            for _, target in members(first_targets(_ITEMS_TO_TELL_BOXES)):
                if isinstance(target, Tensor) and _are_single_boxes(target):
                    for transform in moving:
                        transform.check_coordinates(target, "a target that holds the corners of a box")

    @abstractmethod
    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[object]:
        """Yield the items at these positions of the split, in batches."""


def _are_single_boxes(targets: Tensor) -> bool:
    """Tell whether rows of four numbers are each the two corners of a box. Under 8 rows are too few to tell."""
    if targets.shape[1:] != (4,) or len(targets) < 8:
        return False
    return bool((targets >= 0).all() and (targets[:, 2:] > targets[:, :2]).all() and len(targets.unique()) > 2)
