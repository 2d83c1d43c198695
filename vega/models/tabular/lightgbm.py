"""Boosted trees that grow leaf by leaf, fitted by LightGBM and stored as arrays."""

import math
import re
import time
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from onnx import numpy_helper
from pydantic import Field

from vega.config.binding import Count, NonNegative, Positive
from vega.models.base import Array
from vega.models.tabular.base import Countdown, Fit, State, TableEstimator
from vega.networks.onnx_graph import OnnxGraph

Share = Annotated[float, Field(gt=0, le=1)]
_OBJECTIVES = {
    "squared": "l2",
    "absolute": "l1",
    "poisson": "poisson",
    "binary": "binary",
    "labels": "binary",
    "softmax": "multiclass",
}
# The rate times the rounds: what a fit usually needs, and for how long it goes on without a gain.
_USUAL_LENGTH, _PATIENCE = 25.0, 2.0
_HIGHEST_RATE = 0.3
_TIMED_ROUNDS = 4
_BYTES_A_PARAMETER, _NODE_BYTES = 14.5, 600  # a leaf has two parameters


@dataclass(kw_only=True, eq=False)
class LightGBM(TableEstimator):
    """Gradient-boosted trees from LightGBM. If the time or the size allows few rounds, it raises the rate."""

    rate: Positive = 0.05
    rounds: Count = 3000
    leaves: Annotated[int, Field(ge=2, le=4096)] = 31
    min_rows: Count = 20
    column_share: Share = 0.8
    row_share: Share = 0.8
    l2: NonNegative = 1.0
    bins: Annotated[int, Field(ge=4, le=4096)] = 255
    extra_trees: bool = False

    modules = ("lightgbm",)
    most_one_hot, splits_by_order = 16, True

    def learn(self, fit: Fit) -> State:
        head = self.head
        jointly = head.loss == "softmax"
        leaves = self.room(_BYTES_A_PARAMETER, _NODE_BYTES + 4 * head.width) / 2 / head.width  # for each output
        trees, lengths, self.full_seconds = [], [], 0.0
        for column in range(count := 1 if jointly else head.width):
            countdown = Countdown(fit.time.left / (count - column))
            own = self._boost(fit, slice(None) if jointly else (slice(None), column), column, leaves, countdown)
            trees += [(number % head.width if jointly else column, tree) for number, tree in enumerate(own)]
            lengths.append(len(own) // head.width if jointly else len(own))
        return _as_arrays(trees, head.width) | {"rounds": np.array(lengths), "rate": np.array(round(self._rate * 1e6))}

    def _boost(self, fit: Fit, part: Any, column: int, most_leaves: float, countdown: Countdown) -> list[str]:
        """Fit the trees for the `part` of the targets, and return the text of each, up to the best round."""
        import lightgbm

        leaves = int(max(2, min(self.leaves, most_leaves // 50)))
        rounds = max(1, int(min(self.rounds, most_leaves / leaves)))
        self._rate = self._rate_for(rounds) if rounds < self.rounds else self.rate
        if fit.like:
            rounds, self._rate = min(rounds, int(fit.like["rounds"][column])), int(fit.like["rate"]) / 1e6
        elif not fit.validation:
            rounds = min(rounds, math.ceil(_USUAL_LENGTH / self._rate))
        options = self._options(fit, leaves)
        train = lightgbm.Dataset(fit.train.features, fit.train.targets[part].copy(), params=options)
        booster = lightgbm.Booster(options, train)
        if rows := fit.validation:
            booster.add_valid(lightgbm.Dataset(rows.features, rows.targets[part].copy(), train, params=options), "val")
        begun, best, least = time.monotonic(), 1, math.inf
        for done in range(1, rounds + 1):
            is_stuck = booster.update()
            loss = booster.eval_valid()[0][2] if rows else -done
            if loss < least:
                best, least = done, loss
            each = (time.monotonic() - begun) / done
            if is_stuck or (done - best) * self._rate > _PATIENCE:
                break
            if countdown.left < each:
                done = max(done, int(min(rounds, _USUAL_LENGTH / self.rate)))
                break
            if done == _TIMED_ROUNDS and not fit.like:
                self._rate = max(self._rate, self._rate_for(countdown.left / each))
                booster.reset_parameter({"learning_rate": self._rate})
        self.full_seconds += each * done
        return booster.model_to_string(best).partition("end of trees")[0].split("\nTree=")[1:]

    def _rate_for(self, rounds: float) -> float:
        return max(self.rate, min(_USUAL_LENGTH / max(rounds, 1), _HIGHEST_RATE))

    def _options(self, fit: Fit, leaves: int) -> dict[str, object]:
        return {
            "objective": _OBJECTIVES[self.head.loss],
            "num_class": self.head.width if self.head.loss == "softmax" else 1,
            "learning_rate": self._rate,
            "num_leaves": leaves,
            "min_data_in_leaf": max(1, min(self.min_rows, len(fit.train.features) // 20)),
            "min_data_in_bin": 1,
            "feature_fraction": self.column_share,
            "bagging_fraction": self.row_share,
            "bagging_freq": 1,
            "lambda_l2": self.l2,
            "max_bin": self.bins,
            "extra_trees": self.extra_trees,
            "use_missing": False,  # the preprocessor has flagged those cells
            "feature_pre_filter": False,
            "force_col_wise": True,
            "deterministic": True,
            "seed": fit.data.seed % 2**31,
            "num_threads": torch.get_num_threads(),
            "verbosity": -1,
        }

    def write_learned(self, graph: OnnxGraph, features: str, inputs: str) -> str:
        state, children = self.state, {}
        for side, name in (("left", "true"), ("right", "false")):
            is_leaf = state[side] < 0
            children[f"nodes_{name}nodeids"] = np.where(is_leaf, ~state[side], state[side])
            children[f"nodes_{name}leafs"] = is_leaf.astype(np.uint8)
        sums = graph.add(
            "TreeEnsemble",
            features,
            n_targets=self.head.width,
            tree_roots=state["roots"],
            nodes_featureids=state["columns"],
            nodes_splits=numpy_helper.from_array(state["thresholds"]),
            nodes_modes=numpy_helper.from_array(np.zeros(len(state["columns"]), np.uint8)),  # "at most"
            leaf_targetids=state["outputs"],
            leaf_weights=numpy_helper.from_array(state["values"]),
            **children,
        )
        return graph.add("Add", sums, graph.constant(state["bias"]))


def _as_arrays(trees: list[tuple[int, str]], width: int) -> State:
    """Join trees in LightGBM's text, each for one output. A child is a node's place, or the complement of a leaf's."""
    # The first tree adds nothing. It is there since ONNX needs one, and the data may allow no split.
    parts: dict[str, list[Any]] = {"roots": [[0]], "columns": [[0]], "thresholds": [[0.0]], "left": [[-1]]}
    parts |= {"right": [[-2]], "outputs": [[0, 0]], "values": [[0.0, 0.0]]}
    bias, nodes, leaves = np.zeros(width, np.float32), 1, 2
    for output, text in trees:
        values = _numbers(text, "leaf_value")
        if len(values) == 1:
            bias[output] += values[0]
            continue
        own = {"roots": [nodes], "outputs": np.full(len(values), output), "values": values}
        own |= {"columns": _numbers(text, "split_feature"), "thresholds": _numbers(text, "threshold")}
        for side in ("left", "right"):
            child = _numbers(text, f"{side}_child")
            own[side] = np.where(child < 0, child - leaves, child + nodes)
        for name, part in own.items():
            parts[name].append(part)
        nodes, leaves = nodes + len(values) - 1, leaves + len(values)
    joined = {name: np.concatenate(each) for name, each in parts.items()}
    exact = joined.pop("thresholds")
    near = exact.astype(np.float32)
    floats = {"values": joined.pop("values").astype(np.float32), "bias": bias}
    floats["thresholds"] = np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)
    return {name: each.astype(np.int32) for name, each in joined.items()} | floats


def _numbers(tree: str, key: str) -> Array:
    found = re.search(rf"\n{key}=(.*)", tree)
    assert found is not None
    return np.array(found[1].split(), np.float64)
