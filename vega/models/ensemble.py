"""Models that are made of others: a bag has one for each fold, and an ensemble adds up different ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.errors import InputError
from vega.models.base import (
    Array,
    Estimator,
    FittedModel,
    Inputs,
    TrainingData,
    build_estimator,
    names_an_estimator,
    part_of,
    prefixed,
    read_arrays,
)
from vega.models.graph import GraphEstimator, writer_of
from vega.models.network import Network
from vega.networks.onnx_graph import OnnxGraph

_BAG, _SHAPE = "bag/size", "bag/input_shape"
_HELD_OUT, _DIGEST = "bag/held_out", "bag/held_out_digest"


class Bag(GraphEstimator):
    """The mean of the outputs of one estimator, fitted once for each fold.

    A trial's file also holds each fold's outputs on the items that it did not train on, for an ensemble to choose by.
    """

    def __init__(self, members: Sequence[Estimator], shape: Sequence[int]) -> None:
        self.members, self.shape = list(members), tuple(shape)
        self.held_out: Array | None = None
        self.held_out_digest = ""  # of those items

    def fit(self, data: TrainingData) -> None:
        for member in self.members:
            member.fit(data)

    def predict(self, inputs: Inputs) -> Array:
        mean: Array = np.mean([member.predict(inputs) for member in self.members], 0)
        return mean

    def write(self, graph: OnnxGraph, inputs: str) -> str:
        outputs = [writer_of(member, self.shape)(graph, inputs) for member in self.members]
        return outputs[0] if len(outputs) == 1 else graph.add("Mean", *outputs)

    def cost(self) -> dict[str, float]:
        costs = [member.cost() for member in self.members]
        return {name: sum(cost[name] for cost in costs) for name in costs[0]}

    def state_dict(self) -> dict[str, Array]:
        state = {_BAG: np.array(len(self.members)), _SHAPE: np.array(self.shape)}
        for number, member in enumerate(self.members):
            state |= prefixed(number, member.state_dict())
        return state

    def trial_state(self) -> dict[str, Array]:
        """Return the state with the held-out outputs. Those are about single training items, so no export has them."""
        if self.held_out is None:
            return self.state_dict()
        digest = np.frombuffer(self.held_out_digest.encode(), np.uint8)
        return self.state_dict() | {_HELD_OUT: self.held_out, _DIGEST: digest}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        for number, member in enumerate(self.members):
            member.load_state_dict(part_of(number, state))
        self.shape = tuple(state[_SHAPE].tolist())
        self.held_out, self.held_out_digest = state.get(_HELD_OUT), bytes(state.get(_DIGEST, b"")).decode()


class Ensemble(GraphEstimator):
    """A weighted sum of models' outputs, as `EnsemblePipeStep` makes it.

    Each of `members` has a `model`, which is its description. `data` is the shape of the data that they all take.
    """

    def __init__(self, members: list[dict[str, Any]], data: dict[str, Any]) -> None:
        self._descs, self._data = [Node.of(member["model"]) for member in members], data
        self.models: list[FittedModel] = []
        self.weights, self.bias = np.zeros(0, np.float32), np.zeros(0, np.float32)

    def fit(self, data: TrainingData) -> None:
        raise InputError("an ensemble is made by an EnsemblePipeStep, and cannot be trained")

    def predict(self, inputs: Inputs) -> Array:
        outputs = np.stack([model.predict(inputs) for model in self.models])
        total: Array = np.tensordot(self.weights, outputs.astype(np.float32), 1) + self.bias
        return total

    def write(self, graph: OnnxGraph, inputs: str) -> str:
        outputs = [writer_of(model, self._data["input_shape"])(graph, inputs) for model in self.models]
        terms = [graph.add("Mul", name, graph.constant(w)) for name, w in zip(outputs, self.weights, strict=True)]
        return graph.add("Sum", *terms, graph.constant(self.bias))

    def cost(self) -> dict[str, float]:
        return {"parameters": sum(model.cost()["parameters"] for model in self.models)}

    def state_dict(self) -> dict[str, Array]:
        state = {"weights": self.weights, "bias": self.bias}
        for number, model in enumerate(self.models):
            if isinstance(model, Network):
                state |= prefixed(number, {name: value.numpy() for name, value in model.module.state_dict().items()})
            else:
                assert isinstance(model, Estimator)
                state |= prefixed(number, model.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.weights, self.bias, self.models = state["weights"], state["bias"], []
        for number, desc in enumerate(self._descs):
            own = part_of(number, state)
            if names_an_estimator(desc):
                self.models.append(_with_state(desc, own))
            else:
                self.models.append(network := Network(desc, self._data))
                network.module.load_state_dict({name: torch.from_numpy(value) for name, value in own.items()})


def load_estimator(desc: Node, weights: Path) -> Estimator:
    """Return the fitted estimator of a description and a file, or the bag of them that the file holds."""
    return _with_state(desc, read_arrays(weights))


def _with_state(desc: Node, state: Mapping[str, Array]) -> Estimator:
    def unfitted() -> Estimator:
        with raising() as diagnostics:
            estimator = build_estimator(desc, diagnostics)
        assert estimator is not None
        return estimator

    estimator = Bag([unfitted() for _ in range(int(state[_BAG]))], ()) if _BAG in state else unfitted()
    estimator.load_state_dict(state)
    return estimator
