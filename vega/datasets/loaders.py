"""Loaders, which batch a split. The order and the augmentation depend only on (seed, epoch, item)."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from vega.datasets import base
from vega.datasets.chain import TransformChain
from vega.datasets.given import GivenItems
from vega.datasets.images.decoding import decoding_threads
from vega.datasets.items import transformed_item
from vega.datasets.plan import SplitSettings
from vega.datasets.sources import ArraySource, BlockSource, ImageSource, ItemSource, RowSource
from vega.datasets.splits import Part, Split
from vega.datasets.tensors import (
    as_float,
    image_tensor,
    is_mps,
    map_members,
    members,
    send,
    target_tensor,
    with_members,
)
from vega.datasets.threads import use_one_core
from vega.datasets.transforms import BatchTransform
from vega.datasets.worker_choice import WorkerChoice
from vega.errors import SettingError
from vega.registry.by_value import SentByValue
from vega.seeding import derive_seed, seed_globals

_Rows = TypeVar("_Rows", range, Tensor)
_Result = TypeVar("_Result")
_CHUNK_VALUES = 2**20  # transformed at once: enough to hide the cost of a call, few enough to stay in cache
_BLOCK_ROWS, _BLOCKS_MIXED = 2048, 32
_ITEMS_TO_TELL_BOXES = 32


def make_loader(
    split: Split, *, training: bool, seed: int = 0, device: torch.device | None = None, share: tuple[int, int] = (0, 1)
) -> "Loader":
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
        kind = _ItemLoader if isinstance(source, ItemSource) else _BlockLoader
    return kind(split, training, seed, device or torch.device("cpu"), share)


def epoch_items(items: int, settings: SplitSettings, training: bool, ranks: int = 1) -> int:
    """Return how many of a split's items one epoch uses. In training, every rank must get equally many."""
    if not training:
        return items
    odd = items % (settings.batch_size * ranks)
    if items > odd and (settings.drop_last or odd < 2 * ranks):  # a last batch of one would break batch norm
        return items - odd
    return items - odd % ranks


def to_device(value: object, device: torch.device) -> Any:
    """Move every tensor of a batch to a device, converting float64 to float32."""

    def moved(member: object) -> object:
        if not isinstance(member, Tensor):
            return member
        kind = torch.float32 if member.dtype == torch.float64 else None
        # Only a copy to a GPU may be asynchronous: the host would read its own copy before it has arrived.
        return member.to(device, kind, non_blocking=device.type == "cuda")

    return map_members(value, moved)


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


class _ItemLoader(Loader):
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


def _are_single_boxes(targets: Tensor) -> bool:
    """Tell whether rows of four numbers are each the two corners of a box. Under 8 rows are too few to tell."""
    if targets.shape[1:] != (4,) or len(targets) < 8:
        return False
    return bool((targets >= 0).all() and (targets[:, 2:] > targets[:, :2]).all() and len(targets.unique()) > 2)
