"""Dealing the batches of any loader, a user's own included, out to the ranks."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from vega.datasets.loaders import Loader
from vega.seeding import PrivateRandomness, derive_seed
from vega.trainer.distribution import Collectives


class _EveryNth:
    def __init__(self, loader: Any, ranks: Collectives, seed: int) -> None:
        self._loader, self._ranks, self._seed, self._epoch = loader, ranks, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader) // self._ranks.size

    def __iter__(self) -> Iterator[Any]:
        batches = _in_one_order(self._loader, derive_seed(self._seed, "order", self._epoch))
        return itertools.islice(batches, self._ranks.rank, len(self) * self._ranks.size, self._ranks.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _in_one_order(loader: Any, seed: int) -> Iterator[Any]:
    """Each rank has its own global generators, from which a DataLoader would draw its own order."""
    with PrivateRandomness(seed).active():
        batches = iter(loader)
        return itertools.chain(list(itertools.islice(batches, 1)), batches)


def for_training(loader: Any, ranks: Collectives, seed: int) -> Any:
    """Return a loader that gives each rank as many batches, unless it does so already."""
    sharded = isinstance(loader, Loader | _EveryNth) or isinstance(getattr(loader, "sampler", None), DistributedSampler)
    return loader if sharded or ranks.size == 1 else _EveryNth(loader, ranks, seed)


def for_scoring(loader: Any, batches: int | None, ranks: Collectives) -> tuple[Any, int]:
    """Return this rank's batches, then None for each turn in which it has none; and the number of turns."""
    count = min(len(loader), batches or len(loader))
    turns = -(-count // ranks.size)
    if ranks.size == 1:
        return loader, count

    is_ours = isinstance(loader, Loader)
    own = (
        loader.sharded(ranks.rank, ranks.size)
        if is_ours
        else itertools.islice(_in_one_order(loader, 0), ranks.rank, None, ranks.size)
    )
    own = itertools.islice(own, len(range(ranks.rank, count, ranks.size)))
    return itertools.chain(own, itertools.repeat(None)), turns
