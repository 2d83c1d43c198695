"""Batches of a split. Their order and augmentation depend only on (seed, epoch, item)."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vega.datasets.chain import (
    TransformChain,
    are_single_boxes,
    cannot_follow,
    keeps_coordinates,
    map_members,
    members,
    with_members,
)
from vega.datasets.images.decoding import decoding_threads
from vega.datasets.items import Items
from vega.datasets.plan import SplitSettings
from vega.datasets.sources import ArraySource, ItemSource, RowSource
from vega.datasets.splits import Split
from vega.datasets.transforms import BatchTransform, send
from vega.errors import SettingError
from vega.seeding import derive_seed, seed_globals

_CHUNK_VALUES = 2**20  # transformed at once: enough to hide the cost of a call, few enough to stay in cache
_BLOCK_ROWS, _BLOCKS_MIXED = 2048, 32
_ITEMS_TO_TELL_BOXES = 32


def epoch_items(items: int, settings: SplitSettings, training: bool, ranks: int = 1) -> int:
    """In training, every rank gets as many. A last batch of one would break batch norm."""
    if not training:
        return items
    odd = items % (settings.batch_size * ranks)
    return items - odd if items > odd and (settings.drop_last or odd < 2 * ranks) else items - odd % ranks


class Loader(ABC):
    """`share` is a rank and the number of ranks. In training, they cut up the batches of one larger batch size."""

    def __init__(
        self, split: Split, *, training: bool, seed: int, device: torch.device, share: tuple[int, int]
    ) -> None:
        self._split, self._seed, self._device, self._training = split, seed, device, training
        self._rank, self._ranks = share
        self._chain = TransformChain(split.plan.transforms, split.plan.settings.move_targets)
        self._shuffle = training and split.plan.settings.shuffle
        self._epoch = 0
        self.batch_size = split.plan.settings.batch_size
        self._all_items = epoch_items(len(split), split.plan.settings, training, self._ranks)
        rounds, odd = divmod(self._all_items, self.batch_size * self._ranks)
        self.items = rounds * self.batch_size + len(self._own(range(odd)))

    def _own(self, rows: Any) -> Any:
        """Return this rank's part of one batch for each rank, or of what is left at the end."""
        each = len(rows) // self._ranks if self._training else self.batch_size
        return rows[self._rank * each : (self._rank + 1) * each]

    def sharded(self, rank: int, ranks: int) -> Self:
        """Return a loader of every `ranks`-th batch."""
        other = copy.copy(self)
        other._rank, other._ranks = rank, ranks
        return other

    def augment_first(self, transform: BatchTransform) -> None:
        """Put a transform before the split's own, in place of any that was put there earlier."""
        self._chain = TransformChain([transform, *self._split.plan.transforms], self._chain.moves_targets)

    def __len__(self) -> int:
        return -(-self.items // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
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
        whole = copy.copy(self)
        whole.batch_size = count
        return next(whole._batches(torch.arange(min(count, len(self._split))), 0, in_process=True))

    def _refuse_single_boxes(self, first_targets: Callable[[int], Any]) -> None:
        """Four numbers for each image may be anything, so only their values over many items show them to be a box."""
        if self._chain.moves_targets and (moving := self._chain.built_in_movements):
            targets = (member for _, member in members(first_targets(_ITEMS_TO_TELL_BOXES)))
            for boxes in (target for target in targets if isinstance(target, Tensor) and are_single_boxes(target)):
                if spoiling := [transform for transform in moving if not keeps_coordinates(transform, boxes)]:
                    raise cannot_follow(spoiling[0], "a target that holds the corners of a box")

    @abstractmethod
    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        """Yield the items at these positions of the split."""


class ArrayLoader(Loader):
    """The fast path: the data stays in one tensor, and several batches are transformed at once."""

    def __init__(self, split: Split, source: ArraySource, **options: Any) -> None:
        super().__init__(split, **options)
        self._inputs, self._targets = source.near(self._device)
        self._host_targets = source.targets
        self._indices = torch.as_tensor(split.parts[0].indices)

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        self._refuse_single_boxes(lambda count: self._host_targets[:count])
        items = self._indices[order]
        places, uniform = send(items, self._inputs.device), self._chain.draw(len(self._inputs), seed)[items]
        start, chunk = 0, self.batch_size  # the first batch shows how large the transforms make an item
        while start < len(items):
            part = slice(start, start + chunk)
            inputs = send(self._inputs.index_select(0, places[part]), self._device)
            targets = send(self._targets.index_select(0, places[part]), self._device)
            inputs, targets = self._chain.with_targets(inputs, targets, uniform[part], items[part], seed)
            yield from zip(inputs.split(self.batch_size), targets.split(self.batch_size), strict=True)
            start += chunk
            chunk = self.batch_size * max(1, _CHUNK_VALUES // (inputs[0].numel() * self.batch_size))


class ReadAheadLoader(Loader):
    """For images that are decoded as they are needed, and for splits that are joined. Threads read a few batches on."""

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        parts = self._split.parts
        sources = [part.source for part in parts if isinstance(part.source, RowSource)]
        self._refuse_single_boxes(lambda count: sources[0].targets[:count])
        firsts = [0, *itertools.accumulate(map(len, sources))]
        items = torch.cat([torch.as_tensor(part.indices) + first for part, first in zip(parts, firsts, strict=False)])
        uniform = self._chain.draw(firsts[-1], seed)

        def read(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            own = [rows[(first <= rows) & (rows < end)] for first, end in itertools.pairwise(firsts)]
            found = [(s, chosen - first) for s, chosen, first in zip(sources, own, firsts, strict=False) if len(chosen)]
            return torch.cat(own), torch.cat([s.read(r) for s, r in found]), torch.cat([s.targets[r] for s, r in found])

        threads = self._split.plan.settings.num_workers or decoding_threads()
        batches = (items[order[start : start + self.batch_size]] for start in range(0, len(order), self.batch_size))
        for rows, inputs, targets in _read_ahead(read, batches, threads):
            sent = send(inputs, self._device), send(targets, self._device)
            yield self._chain.with_targets(*sent, uniform[rows], rows, seed)


def _read_ahead(read: Callable[[Any], Any], requests: Iterator[Any], threads: int) -> Iterator[Any]:
    pool = ThreadPoolExecutor(threads)
    try:
        pending = deque(pool.submit(read, request) for request in itertools.islice(requests, threads + 1))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(read, request) for request in itertools.islice(requests, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


class BlockLoader(Loader):
    """For more rows than memory holds: blocks are read in a random order, and the rows of a few are shuffled."""

    def __iter__(self) -> Iterator[Any]:
        rng = np.random.default_rng(derive_seed(self._seed, "order", self._epoch))
        blocks = [
            (part.source, part.indices[start : start + _BLOCK_ROWS])
            for part in self._split.parts
            for start in range(0, len(part.indices), _BLOCK_ROWS)
        ]
        order = rng.permutation(len(blocks)) if self._shuffle else range(len(blocks))
        left: list[tuple[Tensor, Tensor]] = []
        wanted, step = self._all_items, self.batch_size * self._ranks
        for start in range(0, len(blocks), _BLOCKS_MIXED):
            read = [self._read(*blocks[number]) for number in order[start : start + _BLOCKS_MIXED]]
            inputs, targets = (torch.cat(parts) for parts in zip(*left, *read, strict=True))
            if self._shuffle:
                mixed = torch.from_numpy(rng.permutation(len(targets)))
                inputs, targets = inputs[mixed], targets[mixed]
            whole = wanted if wanted <= len(targets) else len(targets) - len(targets) % step
            for first in range(0, whole, step):
                if rows := self._own(range(first, min(first + step, whole))):
                    batch = tuple(send(part[rows.start : rows.stop], self._device) for part in (inputs, targets))
                    yield to_device(batch, self._device)
            left, wanted = [(inputs[whole:], targets[whole:])], wanted - whole

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        if self._chain:
            raise SettingError("transforms", "do not apply to rows that are read in blocks")
        part = self._split.parts[0]
        yield to_device(self._read(part.source, part.indices[: len(order)]), self._device)

    @staticmethod
    def _read(source: Any, rows: Any) -> tuple[Tensor, Tensor]:
        block: tuple[Tensor, Tensor] = source.read_block(rows)
        return block


class ItemLoader(Loader):
    """Any other data set, through torch's DataLoader."""

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[Any]:
        settings, items = self._split.plan.settings, Items(self._split, self._chain, seed)
        batches = order.split(self.batch_size) if len(order) else ()
        workers, pins = 0 if in_process else settings.num_workers, settings.pin_memory and self._device.type == "cuda"
        if (workers or pins) and any(isinstance(part, Tensor) and not part.is_cpu for _, part in members(items[0])):
            workers, pins = 0, False  # tensors on a GPU can be neither pinned nor read by a forked process
        loader = DataLoader(
            items,
            batch_sampler=[batch.tolist() for batch in batches],
            collate_fn=items.collate,
            num_workers=workers,
            pin_memory=pins,
            generator=torch.Generator(),
        )
        uniform = self._chain.draw(len(items), seed)
        for number, (positions, batch) in enumerate(zip(batches, loader, strict=True)):
            batch = to_device(batch, self._device)
            if not items.transform_themselves and isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
                if number == 0 and any(getattr(part, "shape", ())[1:] == (4,) for _, part in members(batch[1:])):
                    self._refuse_single_boxes(items.first_targets)
                inputs, targets = self._chain.with_targets(batch[0], batch[1:], uniform[positions], positions, seed)
                batch = with_members(batch if hasattr(batch, "_fields") else (), [inputs, *targets])
            elif self._chain and not items.transform_themselves:
                raise SettingError("transforms", "apply only to items that are a tensor and a target")
            # Loading reseeded the generators only if it ran in this process; dropout must not depend on that.
            seed_globals(derive_seed(seed, "batch", number * self._ranks + self._rank), devices=False)
            yield batch


def make_loader(
    split: Split, *, training: bool, seed: int = 0, device: torch.device | None = None, share: tuple[int, int] = (0, 1)
) -> Loader:
    options: dict[str, Any] = {
        "training": training,
        "seed": seed,
        "share": share,
        "device": device or torch.device("cpu"),
    }
    source = split.parts[0].source
    if isinstance(source, ArraySource) and len(split.parts) == 1:
        return ArrayLoader(split, source, **options)
    if isinstance(source, RowSource):
        return ReadAheadLoader(split, **options)
    return (ItemLoader if isinstance(source, ItemSource) else BlockLoader)(split, **options)


def to_device(value: Any, device: torch.device) -> Any:
    """Move every tensor of a batch. NumPy's and Python's doubles become the floats that networks use."""

    def moved(member: Any) -> Any:
        if not isinstance(member, Tensor):
            return member
        kind = torch.float32 if member.dtype == torch.float64 else None
        # A GPU does its work in order, but the host would read a copy before it has arrived.
        return member.to(device, kind, non_blocking=device.type == "cuda")

    return map_members(value, moved)
