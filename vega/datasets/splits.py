"""Deciding which items train, validate and test. Validation never falls back to test data.

Finding held-out images that are copies of training images. A score on those would measure only memory.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.config.diagnostics import ConfigError, blame, refusal
from vega.datasets.base import FIRST, data_preparation
from vega.datasets.holdout import NON_TEST_PORTION, TRAIN_PORTION
from vega.datasets.plan import DataPlan, SplitPlan
from vega.datasets.sources import Positions, Source, hold_the_same, open_source
from vega.problems.builtin import Classification

Items = tuple[Source, Positions]
_CACHED_SOURCES = 6


def fingerprints_of(images: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    """Return a number for each image, which is the same for equal contents whatever file they came from."""
    digests = (hashlib.sha1(image.tobytes(), usedforsecurity=False).digest()[:8] for image in images)
    return np.frombuffer(b"".join(digests), np.uint64)


def without_twins(held_out: Items, seen: Iterable[Items]) -> Positions:
    """Return the held-out positions whose image equals no seen one. Only a source of image files can tell."""
    source, positions = held_out
    if source.fingerprints is None or data_preparation() == FIRST:
        return positions
    known = [other.fingerprints[own] for other, own in seen if other.fingerprints is not None]
    is_twin = np.isin(source.fingerprints[positions], np.concatenate([np.zeros(0, np.uint64), *known]))
    return np.asarray(positions)[~is_twin]


@dataclass(frozen=True)
class Part:
    source: Source
    indices: Positions


@dataclass(frozen=True)
class Split:
    """Items with the settings under which they are loaded. Only a refit joins two parts."""

    parts: tuple[Part, ...]
    plan: SplitPlan
    twins: str | None = None  # a sentence for the log, if some of its images are copies of ones that the model sees

    def __len__(self) -> int:
        return sum(len(part.indices) for part in self.parts)


def _open(plan: DataPlan, split: str) -> Source:
    node, arguments = plan.splits[split].node, plan.splits[split].arguments
    try:
        with blame(node):
            return open_source(plan.source, arguments, split)
    except ConfigError as error:
        if split == "train" or arguments.get("mode") != split:
            raise
        others = tuple(name for name in plan.own_splits if name != split)
        advice = f"if it has no such split, declare `splits = {others}` in its class"
        raise refusal(node.origin, f"with mode '{split}': {error.problems[0].message}; {advice}") from error


@contextmanager
def _advising_on_weights(plan: DataPlan) -> Iterator[None]:
    """Say why data is held to a model's classes and columns, and how to start on another problem."""
    try:
        yield
    except ConfigError as error:
        if not plan.fitted:
            raise
        advice = (
            "The data is read as that of the model whose weights are used. To train them for another problem, "
            "name the layers to make anew in model.head; to start from nothing, set pipe_step.load_weights: false"
        )
        raise refusal(error.problems[0].origin, f"{error.problems[0].message}\n  {advice}") from error


class SourceCache:
    """Lets a warm worker read its data once."""

    def __init__(self) -> None:
        self._sources: dict[Any, Source] = {}

    def open(self, plan: DataPlan, split: str) -> Source:
        arguments, reader = plan.splits[split].arguments, plan.reader(split)
        variant = reader.variant(plan.splits["train"].transforms) if reader else None
        training = self.open(plan, "train") if reader and split != "train" else None
        problem = plan.problem or Classification()
        settings = json.dumps([arguments, plan.fitted], sort_keys=True, default=str)
        key = (plan.source, split, settings, variant, training, problem.target, problem.standardizes_target)
        source = self._sources.pop(key, None)
        if source is None and reader:
            with _advising_on_weights(plan), blame(plan.splits[split].node):
                source = reader.open(split, variant, training, plan.fitted, problem)
        elif source is None:
            source = _open(plan, split)
        self._sources[key] = source
        if len(self._sources) > _CACHED_SOURCES:
            del self._sources[next(iter(self._sources))]
        return source


class Data:
    """The three splits of a data set. The test split is read only if it is asked for."""

    def __init__(self, plan: DataPlan, cache: SourceCache, fold: int = 0) -> None:
        self.plan = plan = plan.on_this_node()
        self._fold = fold
        self._cache = cache
        self._own = plan.own_splits
        self._source = cache.open(plan, "train")
        self._non_test = self._source.everything()
        self._carved_test: Positions | None = None
        if "test" not in self._own and len(self._source):
            self._non_test, self._carved_test = self._source.cut(self._non_test, NON_TEST_PORTION)

    @property
    def num_classes(self) -> int | None:
        return self._source.num_classes

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What makes new data into inputs as the test split's are made. It is saved with a model."""
        found = self.train.parts[0].source.preprocessing
        return found | ({"transforms": self.plan.splits["test"].transforms_as_data()} if "kind" in found else {})

    @property
    def train_labels(self) -> NDArray[Any] | None:
        labels = self._source.labels
        return None if labels is None else labels[self._train_and_val[0].indices]

    @cached_property
    def train(self) -> Split:
        return self._split("train", self._train_and_val[0])

    @cached_property
    def val(self) -> Split:
        return self._held_out("val", self._train_and_val[1], self._train_and_val[0])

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
            return self._held_out("test", Part(self._source, self._carved_test), *self._train_and_val)
        source = self._cache.open(self.plan, "test")
        return self._held_out("test", Part(source, source.everything()), *self._train_and_val)

    @cached_property
    def _train_and_val(self) -> tuple[Part, Part]:
        portion = self.plan.splits["train"].settings.train_portion
        if (folds := self.plan.splits["train"].settings.folds) > 1:
            return self._folded(folds)
        if portion == 1 and "val" in self._own:
            source = self._cache.open(self.plan, "val")
            if len(source) and not self._stands_in_for_another(source):
                return Part(self._source, self._non_test), Part(source, source.everything())
        train, val = self._source.cut(self._non_test, portion if portion < 1 else TRAIN_PORTION)
        return Part(self._source, train), Part(self._source, val)

    def _folded(self, folds: int) -> tuple[Part, Part]:
        """Fold 0 validates on the last part. In time, each fold trains on what came before its part."""
        source = self._source
        parts = folds + source.in_time_order
        upto, later = source.cut(self._non_test, (parts - self._fold) / parts)
        train = source.cut(self._non_test, (parts - self._fold - 1) / parts)[0]
        val = upto[len(train) :] if isinstance(upto, range) else np.setdiff1d(upto, train)
        return Part(source, train if source.in_time_order else np.union1d(train, later)), Part(source, val)

    def _stands_in_for_another(self, val: Source) -> bool:
        """A data set that ignores its mode, or knows only two, answers "val" with its training or its test items."""
        if hold_the_same(val, self._source):
            return True
        try:
            return "test" in self._own and hold_the_same(val, self._cache.open(self.plan, "test"))
        except ConfigError:  # a search can do without the test split
            return False

    def _held_out(self, name: str, part: Part, *seen: Part) -> Split:
        """Return a split for scoring, without the twins of the images that train the model or choose its epoch."""
        kept = without_twins((part.source, part.indices), [(other.source, other.indices) for other in seen])
        if (count := len(part.indices)) == len(kept):
            return self._split(name, part)
        copies = f"are copies of training {'or validation ' * (name == 'test')}images"
        if len(kept):
            twins = f"{count - len(kept)} of the {count} {name} images {copies}, and are left out of the score"
            return replace(self._split(name, Part(part.source, kept)), twins=twins)
        twins = f"all {count} {name} images {copies}, so a score on them says nothing about new images"
        if part.source is not self._source:
            raise refusal(self.plan.splits[name].node.origin, f"{twins}; without that split, one is held out")
        return replace(self._split(name, part), twins=twins)  # no cut of so few distinct images could do better

    def _split(self, name: str, *parts: Part) -> Split:
        plan = self.plan.splits[name]
        if not len(Split(parts, plan)):
            raise self._why_empty(name)
        training = self._train_and_val[0].indices
        with blame(plan.node):
            return Split(tuple(Part(p.source.prepared(self._source, training), p.indices) for p in parts), plan)

    def _why_empty(self, name: str) -> ConfigError:
        """Blame the key that has left a split without items, if one has."""
        train, count = self.plan.splits["train"], len(self._non_test)
        deciding = {"train_portion": train.settings.train_portion, "folds": train.settings.folds}
        for key, value in deciding.items():
            if value != 1 and count and name != "test":
                return refusal(train.node[key].origin, f"{value} leaves the {name} split empty, out of {count} items")
        message = f"the {name} split is empty; the training data has {len(self._source)} items"
        return refusal(self.plan.splits[name].node.origin, message)
