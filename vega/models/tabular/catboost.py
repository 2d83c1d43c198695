"""Boosted oblivious trees, fitted by CatBoost. Each level of such a tree has one split, so it is small and fast."""

import json
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from vega.config.binding import Count, NonNegative, Positive
from vega.models.tabular.base import Countdown, Fit, Rows, State, TableEstimator
from vega.networks.onnx_graph import OnnxGraph

_LOSSES = {
    "squared": "RMSE",
    "absolute": "MAE",
    "poisson": "Poisson",
    "binary": "CrossEntropy",
    "labels": "MultiCrossEntropy",
    "softmax": "MultiClass",
}
# The rate times the rounds: what a fit usually needs, and for how long it goes on without a gain.
_USUAL_LENGTH, _PATIENCE = 80.0, 6.0
_HIGHEST_RATE = 0.4
_TIMED_ROUNDS = 6
_FEWEST_TREES = 100  # under a limit of size, the trees get shallower before they get fewer than this
_NODE_BYTES = 1500
_ABSENT = 10.0  # by so much a class with no training row is less likely, in logits


@dataclass(kw_only=True, eq=False)
class CatBoost(TableEstimator):
    """Gradient-boosted oblivious trees from CatBoost. If the time or the size allows few rounds, it raises the rate."""

    rate: Positive = 0.05
    rounds: Count = 4000
    depth: Annotated[int, Field(ge=1, le=10)] = 6
    l2: NonNegative = 3.0
    randomness: NonNegative = 1.0
    bins: Annotated[int, Field(ge=4, le=1024)] = 254

    modules = ("catboost",)
    most_one_hot, splits_by_order = 16, True

    def learn(self, fit: Fit) -> State:
        import catboost

        depth = next((d for d in range(self.depth, 1, -1) if self._most_trees(d) >= _FEWEST_TREES), 1)
        rounds = max(1, int(min(self.rounds, self._most_trees(depth))))
        train, options = self._pool(fit.train), self._options(fit, depth)
        train.quantize(border_count=self.bins, random_seed=0)
        begun = time.monotonic()
        catboost.CatBoost(options | {"iterations": _TIMED_ROUNDS, "learning_rate": self.rate}).fit(train)
        each = (time.monotonic() - begun) / _TIMED_ROUNDS
        self.full_seconds = each * min(rounds, _USUAL_LENGTH / self.rate)
        affordable = max(1.0, min(rounds, fit.time.left / each))
        rate = max(self.rate, min(_USUAL_LENGTH / affordable, _HIGHEST_RATE)) if affordable < self.rounds else self.rate
        if fit.like:
            rounds, rate = min(rounds, len(fit.like["splits"])), int(fit.like["rate"]) / 1e6
        elif not fit.validation:
            rounds = min(rounds, math.ceil(_USUAL_LENGTH / rate))
        model = catboost.CatBoost(options | {"iterations": rounds, "learning_rate": rate})
        stopping = {"eval_set": self._pool(fit.validation)} if fit.validation else {}
        patience = math.ceil(_PATIENCE / rate)
        # Writing the trees out takes about a twentieth of the time that they took to fit.
        model.fit(train, early_stopping_rounds=patience, callbacks=[_OnTime(fit.time.left * 0.95)], **stopping)
        with tempfile.TemporaryDirectory() as folder:
            model.save_model(str(path := Path(folder, "trees.json")), format="json")
            trees = json.loads(path.read_bytes())
        return _as_arrays(trees, depth, self.head.width) | {"rate": np.array(round(rate * 1e6))}

    def _most_trees(self, depth: int) -> float:
        parameters: int = 2**depth * self.head.width + depth
        size = 2 * 2**depth * self.head.width + 5 * depth  # about half of the splits are new, at six bytes each
        return self.room(size / parameters, _NODE_BYTES + 4 * self.head.width) / parameters

    def _pool(self, rows: Rows) -> Any:
        import catboost

        targets = rows.targets[:, 0] if self.head.width == 1 else rows.targets
        return catboost.Pool(np.asfortranarray(rows.features), targets, thread_count=torch.get_num_threads())

    def _options(self, fit: Fit, depth: int) -> dict[str, object]:
        loss, width = _LOSSES[self.head.loss], self.head.width
        if self.head.loss == "labels" and width == 1:
            loss = _LOSSES["binary"]
        elif self.head.loss == "squared" and width > 1:
            loss = "MultiRMSE"
        return ({"classes_count": width} if self.head.loss == "softmax" else {}) | {
            "loss_function": loss,
            "depth": depth,
            "l2_leaf_reg": self.l2,
            "random_strength": self.randomness,
            "leaf_estimation_iterations": 1,
            "allow_const_label": True,
            "random_seed": fit.data.seed % 2**31,
            "thread_count": torch.get_num_threads(),
            "allow_writing_files": False,
            "logging_level": "Silent",
        }

    def write_learned(self, graph: OnnxGraph, features: str, inputs: str) -> str:
        # The items lie along the last axis, so that looking up a split copies a whole row.
        add, state = graph.add, self.state
        values = add("Gather", add("Transpose", features), graph.indices(state["columns"]))
        is_above = graph.cast(add("Greater", values, graph.constant(state["thresholds"][:, None])), np.int32)
        first, count, step = (graph.constant(each, np.int32) for each in (0, len(state["splits"]), 1))
        leaf = add("Unsqueeze", add("Range", first, count, step), graph.integers(1))
        for level in state["splits"].T[::-1]:  # the tree's number, followed by one binary digit for each level
            leaf = add("Add", add("Add", leaf, leaf), add("Gather", is_above, graph.indices(level)))
        sums = add("ReduceSum", add("Gather", graph.weights(state["values"]), leaf), graph.integers(0), keepdims=0)
        return add("Add", sums, graph.constant(state["bias"]))


class _OnTime(Countdown):
    """The callback that ends CatBoost's fit when the time is up."""

    def after_iteration(self, info: object) -> bool:
        """Tell whether to go on."""
        return self.left > 0


def _as_arrays(model: dict[str, Any], depth: int, width: int) -> State:
    """Read CatBoost's JSON. Splits that recur are stored once, and a shallow tree gets splits that never hold."""
    trees, (scale, bias) = model["oblivious_trees"], model["scale_and_bias"]
    splits = np.tile([0.0, np.inf], (len(trees), depth, 1))
    values = np.zeros((len(trees), 2**depth, width))
    for number, tree in enumerate(trees):
        for level, split in enumerate(tree["splits"] or ()):
            splits[number, level] = split["float_feature_index"], split["border"]
        own = np.reshape(tree["leaf_values"], (2 ** len(tree["splits"] or ()), -1))
        values[number, : len(own), _outputs(model, own.shape[1], width)] = own.T * scale
    distinct, places = np.unique(splits.reshape(-1, 2), axis=0, return_inverse=True)
    offsets = np.full(width, -_ABSENT)
    offsets[_outputs(model, len(bias), width)] = bias
    return {
        "columns": distinct[:, 0].astype(np.int32),
        "thresholds": distinct[:, 1].astype(np.float32),
        "splits": places.reshape(len(trees), depth).astype(np.int32),
        "values": values.reshape(-1, width).astype(np.float16),
        "bias": offsets.astype(np.float32),
    }


def _outputs(model: dict[str, Any], count: int, width: int) -> list[int]:
    """Return which outputs the trees give. They leave out a class that no training row has."""
    if count == width:
        return list(range(width))
    return [int(label) for label in model["model_info"]["class_params"]["class_to_label"]]
