"""Turning a model's outputs into final answers, such as probabilities, in an ONNX graph and in NumPy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import singledispatch
from typing import ClassVar

import numpy as np
import onnx

from vega.datasets.tensors import float_type
from vega.errors import InputError
from vega.models.base import Array
from vega.networks.onnx_graph import OnnxGraph, batch_of
from vega.problems.base import ProblemType, Target
from vega.problems.builtin import Classification, MultiLabel, Regression
from vega.problems.dense import BOX_OUTPUTS, PRIOR
from vega.users_code import is_built_in

_LEAST_PROBABILITY = 1e-30  # keeps the logarithm finite
_VISIBLE_CHANGE = 0.1  # of a pixel's range, which counts as a drift of 1


@dataclass(frozen=True)
class FinalAnswer(ABC):
    """The last layer of an end-to-end file, for a model that gives `size` outputs for an item."""

    target: Target
    size: int

    name: ClassVar[str] = "probabilities"
    """The name of the file's output."""

    @property
    def width(self) -> int:
        """How many values the file gives for an item."""
        return self.size

    @property
    def dtype(self) -> type[np.float32 | np.float64]:
        """The type of the file's output."""
        return np.float32

    def append(self, graph: OnnxGraph, outputs: str) -> onnx.ValueInfoProto:
        """Write the nodes from the model's outputs to the answer, and return the declaration of that."""
        graph.name_output(self.write(graph, graph.cast(graph.add("Flatten", outputs), np.float32)), self.name)
        return batch_of(self.name, [self.width], self.dtype)

    @abstractmethod
    def write(self, graph: OnnxGraph, outputs: str) -> str:
        """Write the nodes from the model's outputs, as floats of (item, output), to the answers."""

    @abstractmethod
    def undo(self, answers: Array) -> Array:
        """Return outputs of the model that give these answers, for a problem to decode and for metrics to score."""

    def canonical(self, outputs: Array) -> Array:
        """Return a model's outputs in a form that can be compared, whether or not they have been through the file."""
        return np.exp(-np.logaddexp(0, -outputs.reshape(len(outputs), -1).astype(np.float64)))


class _Softmax(FinalAnswer):
    """The probability of each class. A single output is the logit of the second of two classes."""

    @property
    def width(self) -> int:
        return max(self.size, 2)

    def write(self, graph: OnnxGraph, outputs: str) -> str:
        return graph.add(
            "Softmax", graph.add("Pad", outputs, graph.integers(0, 1, 0, 0)) if self.size == 1 else outputs
        )

    def undo(self, answers: Array) -> Array:
        logits: Array = np.log(answers.clip(_LEAST_PROBABILITY))
        return np.diff(logits) if self.size == 1 else logits

    def canonical(self, outputs: Array) -> Array:
        if self.size == 1:
            return super().canonical(outputs)
        probabilities: Array = np.exp(outputs - np.logaddexp.reduce(outputs, 1, keepdims=True))
        return probabilities


class _Sigmoid(FinalAnswer):
    """The probability of each label."""

    def write(self, graph: OnnxGraph, outputs: str) -> str:
        return graph.add("Sigmoid", outputs)

    def undo(self, answers: Array) -> Array:
        logits: Array = np.log(answers.clip(_LEAST_PROBABILITY)) - np.log((1 - answers).clip(_LEAST_PROBABILITY))
        return logits


class _Value(FinalAnswer):
    """Quantities in the target's own units."""

    name = "value"

    def write(self, graph: OnnxGraph, outputs: str) -> str:
        outputs = outputs if self.dtype is np.float32 else graph.cast(outputs, self.dtype)
        scaled = graph.add("Mul", outputs, graph.constant(self.target.std, self.dtype))
        return graph.add("Add", scaled, graph.constant(self.target.mean, self.dtype))

    @property
    def dtype(self) -> type[np.float32 | np.float64]:
        return float_type(self.target.mean, self.target.std)

    def undo(self, answers: Array) -> Array:
        return ((answers.astype(np.float64) - self.target.mean) / self.target.std).astype(np.float32)

    def canonical(self, outputs: Array) -> Array:
        return outputs.reshape(len(outputs), -1)


@singledispatch
def _answer_class(problem: ProblemType) -> type[FinalAnswer] | None:
    return None


_answer_class.register(Classification, lambda problem: _Softmax)
_answer_class.register(MultiLabel, lambda problem: _Sigmoid)
_answer_class.register(Regression, lambda problem: _Value)


def final_answer(problem: ProblemType, target: Target, size: int | None) -> FinalAnswer:
    """Return the last layer for a kind of problem. Raises InputError for a user's own, which may decode in any way."""
    if not ((kind := _answer_class(problem)) and is_built_in(type(problem))):
        raise InputError(f"the problem {type(problem).__name__} decodes the model's outputs, and has no ONNX form")
    if not size:
        raise InputError("the model must give a fixed number of values for each item")
    return kind(target, size)


def drift(problem: ProblemType, outputs: Array, reference: Array) -> float:
    """Return how far outputs are from a reference: the mean over items of the largest change in any probability.

    For quantities, the change counts in standard deviations of the reference. This needs no labels, and unlike the
    share of changed answers it is precise on a few items, even on those that a model has learned by heart.
    """
    if problem.target == "image":
        return float(abs(outputs - reference).mean()) / _VISIBLE_CHANGE
    if problem.target == "boxes":  # nearly all cells are background, so the change counts against what is found
        found, wanted = (
            _Sigmoid(Target(), 1).canonical(each[:, BOX_OUTPUTS:] - PRIOR) for each in (outputs, reference)
        )
        return float((abs(found - wanted) * wanted).sum() / wanted.sum())
    if problem.target == "mask":  # each pixel counts as an item
        outputs, reference = (np.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in (outputs, reference))
    kinds: dict[str, type[FinalAnswer]] = {"class": _Softmax, "mask": _Softmax, "labels": _Sigmoid, "quantity": _Value}
    answer = kinds[problem.target](Target(), reference[0].size)
    found, wanted = answer.canonical(outputs), answer.canonical(reference)
    unit = float(wanted.std()) if problem.target == "quantity" else 1.0
    return float(abs(found - wanted).max(1).mean()) / (unit or 1.0)
