"""Opening a dataset, and deciding which items train, validate and test. Validation never falls back to test data."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from vega.config.binding import signature_of
from vega.config.diagnostics import ConfigError, blame, config_error
from vega.datasets.base import FIRST, ArrayDataset, Dataset, data_preparation
from vega.datasets.images.decoding import ImagePreprocessor
from vega.datasets.images.survey import Survey
from vega.datasets.plan import DataPlan, SplitPlan
from vega.datasets.preprocessor import Preprocessor, from_stored, own_preprocessor
from vega.datasets.sources import Indices, ItemSource, Positions, ReadRequest, Source, array_source, hold_the_same
from vega.problems.builtin import Classification
from vega.seeding import PrivateRandomness, derive_seed
from vega.users_code import is_built_in

_TRAIN_PORTION = 0.9  # when no validation split is given
_CACHED_SOURCES = 6
_OTHER_PROBLEM_ADVICE = (
    "The data is read as that of the model whose weights are used. To train them for another problem, "
    "name the layers to make anew in model.head; to start from nothing, set pipe_step.load_weights: false"
)


@dataclass(frozen=True)
class Part:
    """A selection of the items of one source."""

    source: Source
    indices: Positions


@dataclass(frozen=True)
class Split:
    """The items of one split, with their loading settings. Only one that joins splits can have two parts."""

    parts: tuple[Part, ...]
    plan: SplitPlan
    warnings: tuple[str, ...] = ()  # for the log, such as that some images are copies of ones that the model sees

    def __len__(self) -> int:
        return sum(len(part.indices) for part in self.parts)

    def names(self) -> list[str]:
        """Return what to call each item before a user, in the order of a loader that does not shuffle."""
        return [part.source.name(int(position)) for part in self.parts for position in part.indices]

    def paths(self) -> list[Path | None]:
        """Return each item's file, or None for an item that has no file of its own."""
        return [part.source.path(int(position)) for part in self.parts for position in part.indices]

    def groups(self) -> Indices | None:
        """Return a number for each item, the same for those that must not be parted, or None if all may be."""
        if all(part.source.groups is None for part in self.parts):
            return None
        numbers, first = [], 0
        for part in self.parts:
            own = np.arange(len(part.source)) if part.source.groups is None else part.source.groups
            numbers.append(own[part.indices] + first)
            first += int(own.max()) + 1
        return np.concatenate(numbers)


class SourceCache:
    """Caches the last few sources, so that a worker reads its data once for all its trials."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, Source] = {}

    def open(self, plan: DataPlan, split: str) -> Source:
        """Return one of a dataset's own splits, reading it only if it is not cached."""
        reader, problem = plan.reader(split), plan.problem or Classification()
        needs_training = split != "train" and (reader or _takes_preprocessor(plan, split))
        training = self.open(plan, "train") if needs_training else None
        settings = json.dumps([plan.splits[split].arguments, plan.fitted], sort_keys=True, default=str)
        key: Hashable = (plan.source, split, settings, training)
        if reader:
            target = (problem.target, problem.standardizes_target)
            key = (key, reader.variant(plan.splits["train"].transforms), plan.has_models_transforms, target)
        source = self._sources.pop(key, None)
        if source is None:
            source = _open_files(plan, split, training) if reader else _open_dataset(plan, split, training)
        self._sources[key] = source
        if len(self._sources) > _CACHED_SOURCES:
            del self._sources[next(iter(self._sources))]
        return source


class Data:
    """A dataset's training, validation and test splits. The test split is read only if it is asked for."""

    def __init__(self, plan: DataPlan, cache: SourceCache, fold: int = 0) -> None:
        self.plan = plan = plan.on_this_node()
        self._fold, self._cache = fold, cache
        self._own = plan.own_splits
        self._source = cache.open(plan, "train")
        self._non_test = self._source.everything()
        self._carved_test: Positions | None = None
        portion = 1 - plan.splits["train"].settings.test_portion
        if "test" not in self._own and len(self._source) and portion < 1:
            self._non_test, self._carved_test = self._source.cut(self._non_test, portion)

    @property
    def has_test(self) -> bool:
        """Whether there is a test split. There is none if the dataset has none, and `test_portion` is 0."""
        return "test" in self._own or self.plan.splits["train"].settings.test_portion > 0

    @property
    def is_test_carved(self) -> bool:
        """Whether the test split is held out from the training data, because the dataset has none of its own."""
        return self._carved_test is not None

    @property
    def whole_source(self) -> Source:
        """The dataset's training items, before any are held out."""
        return self._source

    @property
    def survey(self) -> Survey | None:
        """The typical size of the raw images and whether they are gray, if the items are image files."""
        return self._source.survey

    @property
    def num_classes(self) -> int | None:
        """The count of classes, if the data has classes."""
        return self._source.num_classes

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The preprocessor and the test split's transforms, as a model stores them to read new data."""
        source = self.train.parts[0].source
        if source.preprocessor is None:
            return source.preprocessing
        return source.preprocessing | {"transforms": self.plan.splits["test"].transforms_as_data()}

    @cached_property
    def train(self) -> Split:
        """The items that a model is trained on."""
        part = self._train_and_val[0]
        return self._split("train", part, warning=_untrained_classes(part))

    @cached_property
    def val(self) -> Split:
        """The validation items, by whose scores the best epoch and the best trial are chosen."""
        return self._held_out("val", self._train_and_val[1], self._train_and_val[0])

    @cached_property
    def refit(self) -> Split:
        """The training and validation items together, for retraining a chosen model on both."""
        train, val = self._train_and_val
        if val.source is train.source:
            return self._split("train", Part(train.source, self._non_test))
        return self._split("train", train, val)

    @cached_property
    def everything(self) -> Split:
        """The items of `refit` and of a carved test split, for a last training. A user's own test set is never here."""
        train, val = self._train_and_val
        whole = Part(train.source, train.source.everything())
        return self._split("train", whole) if val.source is train.source else self._split("train", whole, val)

    @cached_property
    def test(self) -> Split:
        """The items that score the final models. Without a test split of its own, `test_portion` of the data."""
        if self._carved_test is not None:
            return self._held_out("test", Part(self._source, self._carved_test), *self._train_and_val)
        source = self._cache.open(self.plan, "test")
        return self._held_out("test", Part(source, source.everything()), *self._train_and_val)

    @cached_property
    def _train_and_val(self) -> tuple[Part, Part]:
        portion = self.plan.splits["train"].settings.train_portion
        if (folds := self.plan.splits["train"].settings.folds) > 1:
            return self._folded(self._fold, folds)
        if portion == 1 and "val" in self._own:
            source = self._cache.open(self.plan, "val")
            if len(source) and not self._stands_in_for_another(source):
                return Part(self._source, self._non_test), Part(source, source.everything())
        train, val = self._source.cut(self._non_test, portion if portion < 1 else _TRAIN_PORTION)
        return Part(self._source, train), Part(self._source, val)

    def fold_rows(self) -> list[tuple[Indices, Indices]]:
        """Return the training and the validation items of each fold, as places in `refit`. A holdout is one fold."""
        train, val = self._train_and_val
        if val.source is not train.source:
            return [(np.arange(len(train.indices)), len(train.indices) + np.arange(len(val.indices)))]
        count = self.plan.splits["train"].settings.folds
        folds = [(train, self.val.parts[0]), *(self._folded(fold, count) for fold in range(1, count))]
        if not all(len(part.indices) for fold in folds for part in fold):
            raise self._why_empty("val")
        rows = np.asarray(self._non_test)
        return [(np.searchsorted(rows, train.indices), np.searchsorted(rows, val.indices)) for train, val in folds]

    def _folded(self, fold: int, folds: int) -> tuple[Part, Part]:
        """Return a cross-validation fold's training and validation parts. Data in time order trains on the past."""
        source = self._source
        parts = folds + 1 if source.in_time_order else folds
        upto, later = source.cut(self._non_test, (parts - fold) / parts)
        train = source.cut(self._non_test, (parts - fold - 1) / parts)[0]
        val = upto[len(train) :] if isinstance(upto, range) else np.setdiff1d(upto, train)
        return Part(source, train if source.in_time_order else np.union1d(train, later)), Part(source, val)

    def _stands_in_for_another(self, val: Source) -> bool:
        """Tell whether a dataset has answered "val" with its training or test items, as one with fewer modes does."""
        if hold_the_same(val, self._source):
            return True
        try:
            return "test" in self._own and hold_the_same(val, self._cache.open(self.plan, "test"))
        except ConfigError:  # a search can do without the test split
            return False

    def _held_out(self, name: str, part: Part, *seen: Part) -> Split:
        """Return a split for scoring, without duplicates of the images that train the model or choose its epoch."""
        kept = _without_duplicates(part, seen)
        if (count := len(part.indices)) == len(kept):
            return self._split(name, part)
        copies = f"are copies of {'training or validation' if name == 'test' else 'training'} images"
        if len(kept):
            warning = f"{count - len(kept)} of the {count} {name} images {copies}, and are left out of the score"
            return self._split(name, Part(part.source, kept), warning=warning)
        warning = f"all {count} {name} images {copies}, so a score on them says nothing about new images"
        if part.source is not self._source:
            raise config_error(self.plan.splits[name].node.origin, f"{warning}; without that split, one is held out")
        # No other cut of so few distinct images could do better.
        return self._split(name, part, warning=warning)

    def _split(self, name: str, *parts: Part, warning: str | None = None) -> Split:
        plan = self.plan.splits[name]
        if not len(Split(parts, plan)):
            raise self._why_empty(name)
        training = self._non_test if self.plan.is_pooled else self._train_and_val[0].indices
        # Splits that are cut from the training data leave its flaws to the training split.
        flaws = parts[0].source.warnings if name == "train" or parts[0].source is not self._source else ()
        warnings = (*flaws, warning) if warning else tuple(flaws)
        with blame(plan.node):
            prepared = tuple(Part(part.source.prepared(self._source, training), part.indices) for part in parts)
        if name == "train":
            prepared = tuple(Part(*part.source.for_training(part.indices)) for part in prepared)
        return Split(prepared, plan, warnings)

    def _why_empty(self, name: str) -> ConfigError:
        """Return the error for an empty split, pointing at `train_portion` or `folds` if either is the cause."""
        train, count = self.plan.splits["train"], len(self._non_test)
        deciding = {"train_portion": train.settings.train_portion, "folds": train.settings.folds}
        for key, value in deciding.items():
            if value != 1 and count and name != "test":
                message = f"{value} leaves the {name} split empty, out of {count} items"
                return config_error(train.node[key].origin, message)
        message = f"the {name} split is empty; the training data has {len(self._source)} items"
        return config_error(self.plan.splits[name].node.origin, message)


def _open_files(plan: DataPlan, split: str, training: Source | None) -> Source:
    reader = plan.reader(split)
    assert reader is not None
    try:
        with blame(plan.splits[split].node):
            request = ReadRequest(
                split=split,
                problem=plan.problem or Classification(),
                transforms=plan.splits["train"].transforms,
                training=training,
                trained=from_stored(plan.fitted),
                has_models_transforms=plan.has_models_transforms,
            )
            return reader.open(request)
    except ConfigError as error:
        if not plan.fitted:
            raise
        first = error.problems[0]
        raise config_error(first.origin, f"{first.message}\n  {_OTHER_PROBLEM_ADVICE}") from error


def _open_dataset(plan: DataPlan, split: str, training: Source | None) -> Source:
    """Build a published or a user's dataset, passing a fitted custom preprocessor if it takes a `preprocessor`."""
    node, arguments = plan.splits[split].node, plan.splits[split].arguments
    try:
        with blame(node):
            fitted: Preprocessor | None = None
            if _takes_preprocessor(plan, split):
                fitted = from_stored(plan.fitted) if training is None else training.preprocessor
            if fitted and not is_built_in(type(fitted)):
                arguments = arguments | {"preprocessor": fitted}
            # Seeded, so that a dataset which makes up or shuffles its items is the same in every process.
            with PrivateRandomness(derive_seed("dataset", split)).active():
                dataset = plan.source(**arguments)
            return _as_source(dataset, split)
    except ConfigError as error:
        if split == "train" or arguments.get("mode") != split:
            raise
        others = tuple(name for name in plan.own_splits if name != split)
        advice = f"if it has no such split, declare `splits = {others}` in its class"
        raise config_error(node.origin, f"with mode '{split}': {error.problems[0].message}; {advice}") from error


def _takes_preprocessor(plan: DataPlan, split: str) -> bool:
    return "preprocessor" in signature_of(plan.source) and "preprocessor" not in plan.splits[split].arguments


def _as_source(dataset: Any, split: str) -> Source:
    if isinstance(dataset, ArrayDataset):
        images, labels = map(torch.from_numpy, dataset.read(split))
        return array_source(images, labels, dataset.num_classes, dataset.class_names())
    is_plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    if is_plain and len(dataset.tensors) == 2 and not isinstance(dataset, Dataset):
        source = array_source(dataset.tensors[0], dataset.tensors[1], getattr(dataset, "num_classes", None))
        if own := own_preprocessor(dataset):
            source.preprocessor, source.class_names = own, list(map(str, getattr(dataset, "classes", ())))
        return source
    if hasattr(dataset, "__getitem__") or not hasattr(dataset, "data_loader"):
        return ItemSource(dataset)
    # Splitting and resuming need single items, so a loader's own batches are not used as they are.
    loader = dataset.data_loader
    if hasattr(loader, "dataset") and hasattr(loader.dataset, "__len__"):
        return ItemSource(loader.dataset)
    inputs, targets = (torch.cat([torch.as_tensor(part) for part in parts]) for parts in zip(*loader, strict=True))
    return array_source(inputs, targets)


def _without_duplicates(held_out: Part, seen: Sequence[Part]) -> Positions:
    """Return the held-out positions whose image is a copy of no seen one, since duplicates reward memorization."""
    if held_out.source.fingerprints is None or data_preparation() == FIRST:
        return held_out.indices
    is_seen = np.zeros(len(held_out.indices), bool)
    for part in seen:
        own, known = held_out.source.fingerprints_beside(part.source), part.source.fingerprints
        if own is not None and known is not None:
            is_seen |= np.isin(own[held_out.indices], known[part.indices])
    return np.asarray(held_out.indices)[~is_seen]


def _untrained_classes(train: Part) -> str | None:
    """Return a warning if the training split is too small, or its groups too large, to hold every class of images."""
    preprocessor, labels = train.source.preprocessor, train.source.labels
    if labels is None or not isinstance(preprocessor, ImagePreprocessor) or not preprocessor.classes:
        return None
    if not len(lacking := np.setdiff1d(labels, labels[train.indices])):
        return None
    return (
        f"{len(lacking)} class(es), such as '{preprocessor.classes[lacking[0]]}', have no image in the training split"
    )
