"""Loaders, which batch a split. The order and the augmentation depend only on (seed, epoch, item)."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vega.datasets.images.decoding import decoding_threads
from vega.datasets.item_loader import ItemLoader
from vega.datasets.loader import Loader
from vega.datasets.sources import ArraySource, BlockSource, ImageSource, ItemSource, RowSource
from vega.datasets.splits import Part, Split
from vega.datasets.tensors import (
    send,
    to_device,
)
from vega.datasets.threads import use_one_core
from vega.errors import SettingError
from vega.seeding import derive_seed

_Result = TypeVar("_Result")
_CHUNK_VALUES = 2**20  # transformed at once: enough to hide the cost of a call, few enough to stay in cache
_BLOCK_ROWS, _BLOCKS_MIXED = 2048, 32


def make_loader(
    split: Split, *, training: bool, seed: int = 0, device: torch.device | None = None, share: tuple[int, int] = (0, 1)
) -> Loader:
    """Return the fastest loader that suits a split. `share` is this process's rank and the number of ranks."""
    source = split.parts[0].source
    kind: type[Loader]
    if isinstance(source, ArraySource) and len(split.parts) == 1:
        kind = ArrayLoader
    elif isinstance(source, RowSource):
        kind = _ReadAheadLoader
    elif isinstance(source, ImageSource):
        kind = _ImageLoader
    else:
        kind = ItemLoader if isinstance(source, ItemSource) else _BlockLoader
    return kind(split, training, seed, device or torch.device("cpu"), share)


class ArrayLoader(Loader):
    """The fastest loader, for data that is all in one tensor. It transforms several batches at once."""

    def __init__(self, split: Split, training: bool, seed: int, device: torch.device, share: tuple[int, int]) -> None:
        super().__init__(split, training, seed, device, share)
        source = split.parts[0].source
        assert isinstance(source, ArraySource)
        self._inputs, self._targets = source.near(self._transforming)
        self._host_targets = source.targets
        self._indices = torch.as_tensor(split.parts[0].indices)

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[object]:
        self._refuse_single_boxes(lambda count: self._host_targets[:count])
        items = self._indices[order]
        places, uniform = send(items, self._inputs.device), self._chain.draw(len(self._inputs), seed)[items]
        start, chunk = 0, self.batch_size  # the first batch shows how large the transforms make an item
        while start < len(items):
            part = slice(start, start + chunk)
            inputs = send(self._inputs.index_select(0, places[part]), self._transforming)
            targets = send(self._targets.index_select(0, places[part]), self._transforming)
            inputs, targets = self._delivered(self._chain(inputs, targets, uniform[part], items[part], seed))
            columns = inputs, targets, items[part], uniform[part]
            for batch in zip(*(each.split(self.batch_size) for each in columns), strict=True):
                self._latest = batch[0], batch[2], batch[3]
                yield batch[:2]
            start += chunk
            chunk = self.batch_size * max(1, _CHUNK_VALUES // (inputs[0].numel() * self.batch_size))


class _ReadAheadLoader(Loader):
    """Reads a few batches ahead in threads, for images that are decoded as they are needed and for joined splits."""

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[object]:
        parts = self._split.parts
        sources = [part.source for part in parts if isinstance(part.source, RowSource)]
        self._refuse_single_boxes(lambda count: sources[0].targets[:count])
        firsts = [0, *itertools.accumulate(map(len, sources))]
        items = torch.cat([torch.as_tensor(part.indices) + first for part, first in zip(parts, firsts, strict=False)])
        uniform = self._chain.draw(firsts[-1], seed)

        def read(rows: Tensor) -> list[Tensor]:
            pieces = []
            for source, first in zip(sources, firsts, strict=False):
                if len(own := rows[(first <= rows) & (rows < first + len(source))]):
                    pieces.append((own, source.read(own - first), source.targets[own - first]))
            return [torch.cat(column) for column in zip(*pieces, strict=True)]

        threads = self._split.plan.settings.stated_workers or decoding_threads()
        batches = (items[order[start : start + self.batch_size]] for start in range(0, len(order), self.batch_size))
        for rows, inputs, targets in _read_ahead(read, batches, threads):
            sent = send(inputs, self._transforming), send(targets, self._transforming)
            batch = self._delivered(self._chain(*sent, uniform[rows], rows, seed))
            self._latest = batch[0], rows, uniform[rows]
            yield batch


class _ImageLoader(Loader):
    """Stacks images with their masks, boxes or enlargements, and transforms both as a batch."""

    def sample(self, count: int = 2) -> Any:
        return super().sample(min(count, self.batch_size))  # whole images come singly, since their sizes differ

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[object]:
        items: list[tuple[Any, int]] = [(part.source, int(row)) for part in self._split.parts for row in part.indices]
        source: ImageSource = items[0][0]
        uniform = self._chain.draw(len(items), seed)
        places = np.random.default_rng(seed).random((len(items), source.draws)).tolist()

        def read(rows: Tensor) -> tuple[Tensor, Tensor, Sequence[Any]]:
            images, targets = zip(*(items[n][0].item(items[n][1], places[n]) for n in rows.tolist()), strict=True)
            return rows, torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), targets

        batches = iter(order.split(self.batch_size) if len(order) else ())
        threads = self._split.plan.settings.stated_workers
        if not (source.is_decoded and self._device.type == "cpu"):  # else they would only take the training's cores
            threads = threads or decoding_threads()
        for rows, images, targets in _read_ahead(read, batches, threads) if threads else map(read, batches):
            batch = send(images, self._transforming), source.stacked(targets, self._transforming)
            images, moved = self._chain(*batch, uniform[rows], rows, seed)
            yield self._delivered((images, source.finished(moved)))


def _read_ahead(read: Callable[[Tensor], _Result], requests: Iterator[Tensor], threads: int) -> Iterator[_Result]:
    pool = ThreadPoolExecutor(threads, initializer=use_one_core)
    try:
        pending = deque(pool.submit(read, request) for request in itertools.islice(requests, threads + 1))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(read, request) for request in itertools.islice(requests, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


class _BlockLoader(Loader):
    """Loads more rows than memory holds, by reading blocks in a random order and shuffling a few blocks together."""

    def __iter__(self) -> Iterator[object]:
        rng = np.random.default_rng(derive_seed(self._seed, "order", self._epoch))
        blocks = [
            Part(part.source, part.indices[start : start + _BLOCK_ROWS])
            for part in self._split.parts
            for start in range(0, len(part.indices), _BLOCK_ROWS)
        ]
        order = rng.permutation(len(blocks)) if self._shuffle else range(len(blocks))
        left: list[tuple[Tensor, Tensor]] = []
        wanted, step = self._all_items, self.batch_size * self._ranks
        for start in range(0, len(blocks), _BLOCKS_MIXED):
            read = [_read_block(blocks[number]) for number in order[start : start + _BLOCKS_MIXED]]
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

    def _batches(self, order: Tensor, seed: int, in_process: bool = False) -> Iterator[object]:
        if self._chain:
            raise SettingError("transforms", "do not apply to rows that are read in blocks")
        part = self._split.parts[0]
        yield to_device(_read_block(Part(part.source, part.indices[: len(order)])), self._device)


def _read_block(block: Part) -> tuple[Tensor, Tensor]:
    assert isinstance(block.source, BlockSource)
    assert isinstance(block.indices, range)
    return block.source.read_block(block.indices)
