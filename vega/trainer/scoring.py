"""One pass of a learner over a loader, which gives its metrics and its loss."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vega.datasets.tensors import is_mps, to_device
from vega.networks.assembly import main_tensor
from vega.report.records import Metrics
from vega.trainer import sharding
from vega.trainer.batches import batch_length, split_batch
from vega.trainer.builtin_metrics import BalancedLogLoss
from vega.trainer.callbacks import CallbackList
from vega.trainer.class_balance import balanced_softmax_in
from vega.trainer.engine import Engine
from vega.trainer.loop import timed
from vega.trainer.metrics import MetricSet
from vega.trainer.pacing import Metered
from vega.trainer.state import Trainable


class _Scored(NamedTuple):
    """One validation batch's output and target, for the metrics, with its loss summed over `items`."""

    output: Any
    target: Any
    loss: float | torch.Tensor = 0.0
    items: int = 0


@dataclass(frozen=True)
class Scorer:
    """Scores an engine's model. `step` returns the `make_batch` or `valid_step` that is in force."""

    learner: Trainable
    engine: Engine
    callbacks: CallbackList
    step: Callable[[str], Callable[[object], Any]]
    is_sharded: bool

    def score(self, loader: object, metrics: MetricSet, batches: int | None = None, hooks: bool = False) -> Metrics:
        """Return the metrics and the loss over a loader. Ranks take its batches in turn, and each sees all outputs."""
        ranks = self.engine.context.ranks
        self.engine.set_training(False)
        metrics.reset()
        own, turns = sharding.for_scoring(loader.unmetered if isinstance(loader, Metered) else loader, batches, ranks)
        in_own_units = self.engine.data.splits.train.parts[0].source.in_own_units
        total: float | torch.Tensor = 0.0
        items = 0
        # A loss that adjusts the scores for training would not measure the model as it is used.
        balanced = BalancedLogLoss() if balanced_softmax_in(self.engine.loss) else None
        with torch.no_grad():
            for turn, raw in enumerate(itertools.islice(timed(self.learner, own, turns), turns)):
                scored = self._score_batch(raw, turn * ranks.size + ranks.rank, hooks)
                if ranks.size > 1 or is_mps(self.engine.data.device):  # metrics compute in float64
                    scored = to_device(scored, torch.device("cpu"))
                for output, target, loss, count in filter(None, ranks.gather(scored)):
                    if balanced and count:
                        balanced(output, target)
                    own_target = in_own_units(target)
                    metrics(output if own_target is target else in_own_units(main_tensor(output)), own_target)
                    total, items = total + loss, items + count
        results = metrics.results
        if not items or "loss" in results:
            return results
        return results | {"loss": balanced.summary() if balanced else float(total) / items}

    def _score_batch(self, raw: object, index: int, hooks: bool) -> _Scored | None:
        engine = self.engine
        if raw is None:  # only other ranks have a batch in this turn
            if self.is_sharded:  # and they need this one's shards for it
                engine.valid_step(engine.data.sample)
            return None
        engine.context.timing_lock.give_way()
        batch = self.step("make_batch")(raw)
        if hooks:
            self.callbacks.fire("before_valid_step", index, {"valid_batch": batch})
        logs = {"valid_batch": batch, **self.step("valid_step")(batch)}
        output, target = logs["valid_batch_output"], split_batch(batch)[1]
        if hooks:
            self.callbacks.fire("after_valid_step", index, logs)
        if any(map(self.callbacks.replacement, ("train_step", "valid_step"))):  # so the loss may not apply
            return _Scored(engine.to_torch(output), engine.to_torch(target))
        items = batch_length(batch)
        weight = 1 if getattr(engine.loss, "reduction", None) == "sum" else items
        loss = engine.valid_loss(output, target) * weight
        return _Scored(engine.to_torch(output), engine.to_torch(target), loss, items)
