"""A dataset in memory, with the training and validation items of each fold, on which estimators are fitted."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from vega.datasets.loaders import make_loader
from vega.datasets.sources import ArraySource, Indices
from vega.datasets.splits import Data, Split
from vega.datasets.tensors import digest_of
from vega.models.base import Array, Estimator, TrainingData
from vega.models.ensemble import Bag
from vega.networks.layers import DataShape
from vega.problems.base import ProblemType
from vega.seeding import derive_seed
from vega.trainer.batches import split_batch

_USUAL_SCORING = 0.1  # of a fold's time, until it has been measured


@dataclass(frozen=True)
class Folds:
    """All training and validation items, and which of them each fold trains and validates on."""

    everything: TrainingData
    rows: list[tuple[Indices, Indices]]

    @classmethod
    def of(cls, data: Data, shape: DataShape, problem: ProblemType, seed: int) -> "Folds":
        """Read the items of `data.refit`."""
        return cls(training_data(data.refit, data, shape, problem, seed), data.fold_rows())

    @cached_property
    def held_out(self) -> Indices:
        """The validation items of all folds, one fold after another."""
        return np.concatenate([val for _, val in self.rows])

    @cached_property
    def digest(self) -> str:
        """A hash of the folds, which is the same wherever held-out outputs are for the same items."""
        sampled = self.held_out[:: len(self.held_out) // 256 + 1]
        return digest_of([self.held_out, len(self.rows), self.everything.inputs[sampled], self.everything.targets])

    def fold(self, number: int, seconds: float = math.inf) -> TrainingData:
        """Return one fold's data."""
        inputs, targets = self.everything.inputs, self.everything.targets
        train, val = self.rows[number]
        seed = derive_seed(self.everything.seed, "fold", number) if number else self.everything.seed
        own = replace(self.everything, inputs=inputs[train], targets=targets[train], seconds=seconds, seed=seed)
        return replace(own, validation=(inputs[val], targets[val]))

    def bag(self, unfitted: Callable[[], Estimator], seconds: float) -> Bag:
        """Fit an estimator on each fold within so many seconds, and keep its outputs on the fold's validation items."""
        end, members, outputs, scoring = time.monotonic() + seconds, [], [], None
        for number in range(len(self.rows)):
            share = max(end - time.monotonic(), 0.0) / (len(self.rows) - number)
            data = self.fold(number, share * (1 - _USUAL_SCORING) if scoring is None else share - scoring)
            assert data.validation is not None
            (member := unfitted()).fit(data)
            fitted = time.monotonic()
            members.append(member)
            outputs.append(np.asarray(member.predict(data.validation[0]), np.float32))
            scoring = time.monotonic() - fitted
        bag = Bag(members, self.everything.inputs.shape[1:])
        bag.held_out, bag.held_out_digest = np.concatenate(outputs), self.digest
        return bag


def training_data(split: Split, data: Data, shape: DataShape, problem: ProblemType, seed: int) -> TrainingData:
    """Read a split for an estimator to be fitted on."""
    source = split.parts[0].source
    vocabulary = (getattr(source.preprocessor, "vocabulary", None) or "").split(" ") if source.texts else ()
    inputs, targets = in_memory(split, data)
    plain = TrainingData(inputs, targets, problem, shape.num_classes, shape.categories, seed)
    return replace(plain, texts=source.texts, vocabulary=vocabulary)


def in_memory(split: Split, data: Data) -> tuple[Array, Array]:
    """Return a split's inputs and targets. Its items get the transforms of validation, since each is seen only once."""
    source, plan = split.parts[0].source, data.plan.splits["val"]
    is_whole = len(split.parts) == 1 and len(split) == len(source) and not plan.transforms
    if is_whole and isinstance(source, ArraySource) and source.inputs.dtype == torch.float32:  # so no copy is needed
        return source.inputs.numpy(), source.targets.numpy()
    inputs, targets = zip(*map(split_batch, make_loader(Split(split.parts, plan), training=False)), strict=True)
    return torch.cat(inputs).numpy(), torch.cat(targets).numpy()
