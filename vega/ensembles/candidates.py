"""The models that an ensemble may be made of, with their outputs on held-out items and their costs."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from vega.datasets.loaders import make_loader
from vega.datasets.splits import Data, Part, Split
from vega.ensembles.selection import Blend
from vega.errors import RunFailed
from vega.inference.stored_model import StoredModel, load_fitted
from vega.models.base import Array, FittedModel
from vega.models.ensemble import Bag
from vega.models.graph import graph_of, writer_of
from vega.models.network import as_arrays
from vega.models.onnx_runner import OnnxRunner
from vega.report.models import Model
from vega.trainer.batches import split_batch
from vega.trainer.folds import Folds
from vega.trainer.lineage import has_seen

_JOINING_BYTES = 120  # of the nodes that add a model to the others


@dataclass(frozen=True)
class Cost:
    """What a part of a file takes, or how much room there is for one."""

    parameters: float = math.inf
    bytes: float = math.inf
    latency: float = math.inf  # in milliseconds

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        """Add costs up."""
        return cls(*map(sum, zip((0, 0, 0), *((c.parameters, c.bytes, c.latency) for c in costs), strict=True)))

    def holds(self, other: "Cost") -> bool:
        """Tell whether the other cost is within this one."""
        return other.parameters <= self.parameters and other.bytes <= self.bytes and other.latency <= self.latency


def cost_of(model: FittedModel, item: Array) -> Cost:
    """Measure a model as a part of a file, on one preprocessed item."""
    content = graph_of(writer_of(model, item.shape[1:]), item.shape[1:]).SerializeToString()
    latency = OnnxRunner(content, threads=1).latency(item, rounds=1)
    return Cost(model.cost()["parameters"], len(content) + _JOINING_BYTES, latency)


@dataclass
class Candidate:
    """An input model, with one fitted model for each of its folds."""

    model: Model
    copies: list[FittedModel]
    item: Array  # on which its latency is measured

    @cached_property
    def cost(self) -> Cost:
        """That of the first fold's model."""
        return cost_of(self.copies[0], self.item)

    def cost_of_copy(self, number: int) -> Cost:
        """Return the cost of one fold's model. Its latency is taken to follow its size."""
        if not number:
            return self.cost
        parameters = self.copies[number].cost()["parameters"]
        ratio = max(parameters / self.cost.parameters, 1)  # the nodes around the parameters do not shrink with them
        return Cost(parameters, self.cost.bytes * ratio, self.cost.latency * ratio)


@dataclass(frozen=True)
class Candidates:
    """The candidates, and each one's outputs on the same items, on which it has not trained."""

    all: list[Candidate]
    outputs: Array  # (candidate, item, output)
    targets: Array
    split: Split  # of those items, in that order
    folds: Folds | None  # if all are estimators that were fitted on these folds

    @classmethod
    def of(cls, models: Sequence[Model], data: Data, read_folds: Callable[[], Folds]) -> "Candidates":
        """Load the models, and take the held-out outputs that their trials stored, or else compute them."""
        fitted = [load_fitted(StoredModel.of(model)) for model in models]
        inputs = as_arrays(split_batch(make_loader(data.val, training=False).sample(1))[0])
        if not isinstance(inputs, np.ndarray) or any(model.is_quantized for model in fitted):
            raise RunFailed("an ensemble takes models with one input, and takes them before any quantization")
        own = [
            Candidate(model, list(each.members) if isinstance(each, Bag) else [each], inputs[:1])
            for model, each in zip(models, fitted, strict=True)
        ]
        bags = [each for each in fitted if isinstance(each, Bag) and each.held_out is not None]
        if len(bags) == len(models) and {bag.held_out_digest for bag in bags} == {(folds := read_folds()).digest}:
            split, (part, *others) = data.val, data.refit.parts
            if not others:
                split = replace(split, parts=(Part(part.source, np.asarray(part.indices)[folds.held_out]),))
            outputs = np.stack([np.asarray(bag.held_out) for bag in bags])
            return cls(own, outputs, folds.everything.targets[folds.held_out], split, folds)
        if seen := [model.id for model in models if has_seen(model.fitted_to, data, "val")]:
            raise RunFailed(f"model {seen[0]} has trained on the validation items, so there are none to choose by")
        batches = map(split_batch, make_loader(data.val, training=False))
        parts = [(np.stack([each.predict(as_arrays(items)) for each in fitted]), wanted) for items, wanted in batches]
        outputs = np.concatenate([each for each, _ in parts], 1).astype(np.float32)
        return cls(own, outputs, torch.cat([wanted for _, wanted in parts]).numpy(), data.val, None)

    def fit_into(self, room: Cost) -> Callable[[Collection[int]], bool]:
        """Return the test of whether one model of each of some candidates fits into the room."""
        return lambda numbers: room.holds(Cost.total(self.all[number].cost for number in numbers))

    def packed(self, blend: Blend, room: Cost) -> dict[int, list[FittedModel]]:
        """Return the folds' models to ship for each member: one, and then more as long as there is room."""
        counts = dict.fromkeys(blend.members, 1)
        spent = [self.all[number].cost for number in counts]
        while open_ := [
            number
            for number, count in counts.items()
            if count < len(self.all[number].copies)
            and room.holds(Cost.total([*spent, self.all[number].cost_of_copy(count)]))
        ]:
            # One more model takes a part of its member's variance away, which counts by the square of its share.
            best = max(open_, key=lambda n: blend.shares[n] ** 2 / counts[n] / (counts[n] + 1) / self.all[n].cost.bytes)
            spent.append(self.all[best].cost_of_copy(counts[best]))
            counts[best] += 1
        return {number: self.all[number].copies[:count] for number, count in counts.items()}

    def of_fold(self, blend: Blend, fold: int) -> Callable[[Array], Array]:
        """Return the prediction of a blend's models that have not trained on one fold's validation items."""

        def predict(inputs: Array) -> Array:
            outputs = [self.all[number].copies[fold].predict(inputs) for number in blend.members]
            total: Array = np.tensordot(blend.weights[blend.members], outputs, 1)
            return total

        return predict
