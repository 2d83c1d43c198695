"""What the estimators for tables share: their limits of time and size, and what they learn for each kind of target."""

import math
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

import numpy as np

from vega.config.binding import Count
from vega.datasets.preprocessor import StoredPreprocessing
from vega.models.base import Array, TrainingData, part_of, prefixed
from vega.models.graph import GraphEstimator, graph_of
from vega.models.tabular.features import Features
from vega.networks.onnx_graph import OnnxGraph

RegressionLoss = Literal["squared", "absolute", "poisson"]
Loss = Literal["squared", "absolute", "poisson", "binary", "softmax", "labels"]
State = dict[str, Array]


class Countdown:
    """The time that one fit may take."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        """The seconds until the fit should have ended."""
        return self._end - time.monotonic()


@dataclass(frozen=True)
class Head:
    """How a learner's own outputs relate to the target: by which loss it learns, and how many values it gives."""

    loss: Loss
    width: int
    # With the Poisson loss, the outputs are the logarithm of (target - floor) / scale, up to `top`.
    floor: float = 0.0
    scale: float = 1.0
    top: float = 0.0

    @classmethod
    def of(cls, data: TrainingData, for_quantities: RegressionLoss) -> "Head":
        """Return the head for some data's problem."""
        size = data.output_size or 1
        if data.problem.target == "class":
            return cls("binary", 1) if size == 2 else cls("softmax", size)
        if data.problem.target == "labels":
            return cls("labels", size)
        if for_quantities != "poisson":
            return cls(for_quantities, size)
        floor = float(data.targets.min())
        scale = float(data.targets.mean()) - floor or 1.0
        return cls("poisson", size, floor, scale, math.log1p(2 * (float(data.targets.max()) - floor) / scale))

    def targets(self, given: Array) -> Array:
        """Return targets as a learner takes them: classes or their probabilities for a softmax, and else a matrix."""
        if self.loss == "softmax":
            return given
        matrix = given.reshape(len(given), -1)[:, -self.width :].astype(np.float32)
        return ((matrix - self.floor) / self.scale).clip(0) if self.loss == "poisson" else matrix

    def write(self, graph: OnnxGraph, outputs: str) -> str:
        """Append the nodes from a learner's own outputs to those of a model."""
        if self.loss == "binary":  # the first class has the logit 0
            return graph.add("Pad", outputs, graph.integers(0, 1, 0, 0))
        if self.loss == "poisson":
            rate = graph.add("Exp", graph.add("Min", outputs, graph.constant(self.top)))
            return graph.add("Add", graph.add("Mul", rate, graph.constant(self.scale)), graph.constant(self.floor))
        return outputs

    def stored(self) -> Array:
        """Return the head as numbers."""
        return np.array([get_args(Loss).index(self.loss), self.width, self.floor, self.scale, self.top])

    @classmethod
    def restored(cls, stored: Array) -> "Head":
        """Rebuild the head from what `stored` returned."""
        return cls(get_args(Loss)[int(stored[0])], int(stored[1]), *stored[2:].tolist())


@dataclass(frozen=True)
class Rows:
    """Some rows as a learner gets them."""

    features: Array
    targets: Array  # as `Head.targets` gives them
    inputs: Array  # the preprocessed rows, which hold any token ids


@dataclass(frozen=True)
class Fit:
    """One fit of a learner."""

    data: TrainingData
    train: Rows
    validation: Rows | None
    time: Countdown
    like: State | None  # of the same learner, fitted with validation


@dataclass(kw_only=True, eq=False)
class TableEstimator(GraphEstimator):
    """The base of the estimators for tables. They stop early, end on time, and keep to a size."""

    loss: RegressionLoss = "squared"
    max_parameters: Count | None = None
    max_bytes: Count | None = None

    modules: ClassVar[tuple[str, ...]] = ()  # that a fit imports
    most_one_hot: ClassVar[int] = 64  # values of a categorical column; one with more gets target statistics
    splits_by_order: ClassVar[bool] = False  # as a tree does, which gains from categories in the target's order

    def __post_init__(self) -> None:
        self.state: State = {}
        self.full_seconds = 0.0  # that the last fit would have taken with no limit of time, by its own speed

    @abstractmethod
    def learn(self, fit: Fit) -> State:
        """Fit the learner, and return its state. Its floating-point arrays count as its parameters."""

    @abstractmethod
    def write_learned(self, graph: OnnxGraph, features: str, inputs: str) -> str:
        """Append the nodes that give the learner's own outputs."""

    def require_fit_for(self, preprocessing: StoredPreprocessing) -> None:
        """Raise InputError if the estimator cannot learn from data that is prepared in this way."""

    def fit(self, data: TrainingData) -> None:
        countdown = Countdown(data.seconds)
        self.head = head = Head.of(data, self.loss)
        self.features, features = Features.fit(data, self.most_one_hot, self.splits_by_order)
        train, validation = Rows(features, head.targets(data.targets), data.inputs), None
        if data.validation:
            inputs, targets = data.validation
            validation = Rows(self.features.of(inputs), head.targets(targets), inputs)
        like = data.like.state if isinstance(data.like, TableEstimator) else None
        self.state, self._runner = self.learn(Fit(data, train, validation, countdown, like)), None

    def write(self, graph: OnnxGraph, inputs: str) -> str:
        return self.head.write(graph, self.write_learned(graph, self.features.write(graph, inputs), inputs))

    def cost(self) -> dict[str, float]:
        learned = sum(array.size for array in self.state.values() if array.dtype.kind == "f")
        return {"parameters": learned + self.features.parameters}

    def state_dict(self) -> State:
        parts = prefixed("learner", self.state) | prefixed("features", self.features.stored())
        return parts | {"head": self.head.stored()}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.head, self.features = Head.restored(state["head"]), Features.restored(part_of("features", state))
        self.state, self._runner = part_of("learner", state), None

    def unfitted(self, **changes: object) -> "TableEstimator":
        """Return a new estimator with the same settings, apart from these."""
        return replace(self, **changes)  # type: ignore[arg-type]

    def room(self, bytes_each: float, further_bytes: int) -> float:
        """Return how many parameters the learner may have, if each takes so many bytes, beside those of its nodes."""
        by_count = (self.max_parameters or math.inf) - self.features.parameters
        if self.max_bytes is None:
            return by_count
        spent = graph_of(self.features.write, [1]).ByteSize() + further_bytes
        return min(by_count, (self.max_bytes - spent) / bytes_each)
