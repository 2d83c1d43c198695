"""Sharding the batches of any loader, a user's own included, among the ranks."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from vega.datasets.loader import Loader
from vega.seeding import PrivateRandomness, derive_seed
from vega.trainer.distribution import Collectives


def for_training(loader: Any, ranks: Collectives, seed: int) -> Any:
    """Return a loader of this rank's shard, in which every rank has the same number of batches."""
    sharded = isinstance(loader, Loader | _EveryNth) or isinstance(getattr(loader, "sampler", None), DistributedSampler)
    return loader if sharded or ranks.size == 1 else _EveryNth(loader, ranks, seed)


def for_scoring(loader: Any, batches: int | None, ranks: Collectives) -> tuple[Any, int]:
    """Return this rank's shard of the first `batches`, padded with None, and how many turns every rank must take."""
    count = min(len(loader), batches or len(loader))
    if ranks.size == 1:
        return loader, count
    if isinstance(loader, Loader):
        shard: Iterable[object] = loader.sharded(ranks.rank, ranks.size)
    else:
        shard = itertools.islice(_in_one_order(loader, 0), ranks.rank, None, ranks.size)
    own = itertools.islice(shard, len(range(ranks.rank, count, ranks.size)))
    return itertools.chain(own, itertools.repeat(None)), math.ceil(count / ranks.size)


class _EveryNth:
    """Wraps a loader that knows nothing of ranks, and gives this rank every nth batch of an order that all share."""

    def __init__(self, loader: Any, ranks: Collectives, seed: int) -> None:
        self._loader, self._ranks, self._seed = loader, ranks, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader) // self._ranks.size

    def __iter__(self) -> Iterator[object]:
        batches = _in_one_order(self._loader, derive_seed(self._seed, "order", self._epoch))
        return itertools.islice(batches, self._ranks.rank, len(self) * self._ranks.size, self._ranks.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _in_one_order(loader: Any, seed: int) -> Iterator[object]:
    """Iterate in the order that the seed gives. A DataLoader would draw one from each rank's own generators."""
    with PrivateRandomness(seed).active():
        batches = iter(loader)
        return itertools.chain(list(itertools.islice(batches, 1)), batches)
