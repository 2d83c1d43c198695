"""Deciding which items train, validate and test. Validation never falls back to test data."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.config.findings import blame, refusal
from vega.datasets.holdout import NON_TEST_PORTION, TRAIN_PORTION, Indices, cut
from vega.datasets.plan import DataPlan, SplitPlan
from vega.datasets.sources import Source, open_source, own_splits

_CACHED_SOURCES = 6


@dataclass(frozen=True)
class Part:
    source: Source
    indices: Indices


@dataclass(frozen=True)
class Split:
    """Items with the settings under which they are loaded. Only a refit joins two parts."""

    parts: tuple[Part, ...]
    plan: SplitPlan

    def __len__(self) -> int:
        return sum(len(part.indices) for part in self.parts)


class SourceCache:
    """Lets a warm worker read its data once."""

    def __init__(self) -> None:
        self._sources: dict[Any, Source] = {}

    def open(self, plan: DataPlan, split: str) -> Source:
        arguments = plan.splits[split].arguments
        key = (plan.source, split, json.dumps(arguments, sort_keys=True, default=str))
        source = self._sources.pop(key, None)
        if source is None:
            with blame(plan.splits[split].node):
                source = open_source(plan.source, arguments, split)
        self._sources[key] = source
        if len(self._sources) > _CACHED_SOURCES:
            del self._sources[next(iter(self._sources))]
        return source


class Data:
    """The three splits of a data set. The test split is read only if it is asked for."""

    def __init__(self, plan: DataPlan, cache: SourceCache) -> None:
        self.plan = plan
        self._cache = cache
        self._own = own_splits(plan.source, plan.splits["train"].arguments)
        self._source = cache.open(plan, "train")
        self._non_test = self._all(self._source)
        self._carved_test: Indices | None = None
        if "test" not in self._own and len(self._source):
            self._non_test, self._carved_test = cut(self._non_test, self._source.labels, NON_TEST_PORTION)

    @property
    def num_classes(self) -> int | None:
        return self._source.num_classes

    @property
    def train_labels(self) -> NDArray[Any] | None:
        labels = self._source.labels
        return None if labels is None else labels[self._train_and_val[0].indices]

    @cached_property
    def train(self) -> Split:
        return self._split("train", self._train_and_val[0])

    @cached_property
    def val(self) -> Split:
        return self._split("val", self._train_and_val[1])

    @cached_property
    def refit(self) -> Split:
        """The training split together with the validation split."""
        train, val = self._train_and_val
        return self._split(
            "train", *([Part(train.source, self._non_test)] if val.source is train.source else [train, val])
        )

    @cached_property
    def test(self) -> Split:
        if self._carved_test is not None:
            return self._split("test", Part(self._source, self._carved_test))
        source = self._cache.open(self.plan, "test")
        return self._split("test", Part(source, self._all(source)))

    @cached_property
    def _train_and_val(self) -> tuple[Part, Part]:
        portion = self.plan.splits["train"].settings.train_portion
        if portion == 1 and "val" in self._own:
            source = self._cache.open(self.plan, "val")
            # A data set that ignores its mode would validate on its own training items.
            if len(source) and (len(source) != len(self._source) or source.digest != self._source.digest):
                return Part(self._source, self._non_test), Part(source, self._all(source))
        labels = self._source.labels if len(self._source) else None
        train, val = cut(self._non_test, labels, portion if portion < 1 else TRAIN_PORTION)
        return Part(self._source, train), Part(self._source, val)

    def _split(self, name: str, *parts: Part) -> Split:
        split = Split(parts, self.plan.splits[name])
        if not len(split):
            message = f"the {name} split is empty; the training data has {len(self._source)} items"
            raise refusal(split.plan.node.origin, message)
        return split

    @staticmethod
    def _all(source: Source) -> Indices:
        return np.arange(len(source))
