"""The interface of a trained model, and the base class of estimators, which are fitted in one call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vega.config.binding import build, find_component
from vega.config.diagnostics import Diagnostics
from vega.config.node import Node, typed
from vega.errors import InputError, RunFailed, TrialFailed
from vega.problems.base import ProblemType
from vega.registry import ClassFactory, ClassType

Array = NDArray[Any]
# A batch of preprocessed items. Only a user's own dataset gives more than one array.
Inputs = Array | list[Array] | Mapping[str, Array]
Predict = Callable[[Inputs], Array]


class FittedModel(ABC):
    """A trained network or estimator that can predict, be saved and loaded, and be exported to ONNX."""

    is_quantized = False
    """Whether the model quantizes activations. Its ONNX file must then match its metrics, not its exact outputs."""

    @abstractmethod
    def predict(self, inputs: Inputs) -> Array:
        """Return a row of outputs for each item, which the problem decodes: logits for classes, else values."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the model's learned state to a `.pth` or `.safetensors` file."""

    @abstractmethod
    def load(self, path: Path) -> None:
        """Load the state that `save` wrote. Loading never runs code from the file."""

    @abstractmethod
    def cost(self) -> dict[str, float]:
        """Return the model's size, as `parameters` and any further figures of which less is better."""

    def to_onnx(self, path: Path, sample: Inputs) -> None:
        """Write an ONNX file that computes `predict` for a batch of any size. `sample` is a batch of real inputs."""
        raise InputError(f"{type(self).__name__} does not define to_onnx")

    def onnx_exporters(self) -> Mapping[str, Callable[[Path, Inputs], None]]:
        """Return functions that write an ONNX file, by name. An export keeps the first file that matches the model."""
        return {"to_onnx": self.to_onnx}


@dataclass(frozen=True)
class TrainingData:
    """The preprocessed items on which an estimator is fitted."""

    inputs: Array
    targets: Array
    problem: ProblemType
    output_size: int | None  # the number of classes, or of values to predict
    categories: tuple[int, ...]  # the cardinality of each categorical column; a table has those columns last
    seed: int
    validation: tuple[Array, Array] | None = None  # inputs and targets by which to stop early
    seconds: float = math.inf  # by which the fit should have ended
    texts: tuple[int, ...] = ()  # how many token ids each text column has; they come before the categorical columns
    vocabulary: Sequence[str] = ()  # the token of each id
    like: "Estimator | None" = None  # if there is no validation: one that was fitted with it, whose length to copy


class Estimator(FittedModel):
    """A model that fits itself in one call, such as scikit-learn's, and needs no training loop.

    Register a subclass as `ClassType.MODEL`, and name it in `model.model_desc`. The arguments of its constructor are
    the keys of that section.
    """

    targets: ClassVar[tuple[str, ...]] = ("class", "quantity", "labels")
    """The kinds of target that it can learn, as `ProblemType.target` names them."""
    origin: ClassVar[Mapping[str, str] | None] = None
    """The name and the license of any public weights that it starts from."""

    @abstractmethod
    def fit(self, data: TrainingData) -> None:
        """Learn from the training data. The same `data.seed` must give the same model."""

    @abstractmethod
    def state_dict(self) -> Mapping[str, Array]:
        """Return the fitted state that `predict` needs, as arrays of numbers, so that no pickle is ever stored."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restore the arrays that `state_dict` returned, in a new instance with the same settings."""

    def save(self, path: Path) -> None:
        write_arrays(self.state_dict(), path, type(self).__name__)

    def load(self, path: Path) -> None:
        self.load_state_dict(read_arrays(path))


def write_arrays(state: Mapping[str, Array], path: Path, owner: str) -> None:
    """Write an estimator's state. `owner` is its name, for messages."""
    import torch

    arrays = {name: np.array(value, order="C") for name, value in state.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise TrialFailed(f"{owner}.state_dict must give arrays of numbers, and '{name}' is none")
    write_state({name: torch.from_numpy(array) for name, array in arrays.items()}, path)


def read_arrays(path: Path) -> dict[str, Array]:
    """Read an estimator's state."""
    from vega.networks.weights import read_tensors

    return {name: tensor.numpy() for name, tensor in read_tensors(path).items()}


def prefixed(prefix: object, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the state of one part of a model, under names that set it apart from the others."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def part_of(prefix: object, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the part of a state that `prefixed` has added."""
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in state.items() if name.startswith(start)}


def write_state(state: Mapping[str, object], path: Path) -> None:
    """Write a model's tensors in the format that the file's suffix names."""
    import safetensors.torch
    import torch

    from vega.networks.weights import write_tensors

    if path.suffix != ".safetensors":
        write_tensors(path, state)
        return
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    if others := state.keys() - tensors.keys():
        raise RunFailed(f"safetensors holds tensors alone, and the network's state has '{min(others)}'")
    path.write_bytes(safetensors.torch.save(tensors))


def names_an_estimator(desc: Node) -> bool:
    """Tell whether a `model_desc` names a registered estimator, and not a network."""
    named = typed(desc)["type"]
    name = named.as_text.strip()
    # Networks are asked first, since a name that is not found makes the registry search all installed packages.
    if not named.given or ClassFactory.is_exists(ClassType.NETWORK, name):
        return False
    return ClassFactory.is_exists(ClassType.MODEL, name)


def build_estimator(desc: Node, diagnostics: Diagnostics) -> Estimator | None:
    """Return the unfitted estimator that a `model_desc` describes, or None after reporting its mistakes."""
    desc = typed(desc)
    component = find_component(ClassType.MODEL, desc, diagnostics)
    if not (isinstance(component, type) and issubclass(component, Estimator)):
        diagnostics.error(desc["type"], "a model must extend vega.Estimator")
        return None
    estimator: Estimator | None = build(component, desc, diagnostics, elsewhere=["type"])
    return estimator
