"""The interface of a kind of problem. It needs no torch, so that a report can use it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray

Section = str | Mapping[str, Any]  # a component as a file names it: "MSELoss", or {"type": ..., "params": ...}
Columns = dict[str, Sequence[Any]]  # by their headers, each with a value for every item
TargetKind = Literal["class", "quantity", "labels", "mask", "boxes", "image"]
TARGETS: dict[str, str] = {"class": "one class", "quantity": "a number", "labels": "several labels"}
TARGETS |= {"mask": "a mask", "boxes": "boxes", "image": "an image"}


@dataclass(frozen=True)
class Target:
    """What a stored model needs to decode its outputs: the class names, or a regression target's mean and deviation."""

    classes: Sequence[str] = ()
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, fitted_to: Mapping[str, Any]) -> "Target":
        """Read the target from `fitted_to`, the facts about the training data that are stored with a model."""
        preprocessing = fitted_to.get("preprocessing") or {}
        return cls(preprocessing.get("classes") or (), **preprocessing.get("scale") or {})

    def names(self, count: int) -> list[str]:
        """Return a name for each of `count` outputs. Outputs beyond the known classes go by their numbers."""
        return [self.classes[number] if number < len(self.classes) else str(number) for number in range(count)]


class ProblemType(ABC):
    """Says what a target is, how a model learns it, and how the model's outputs become predictions.

    Register a subclass as `ClassType.PROBLEM`, and name it in `dataset.problem`. The arguments of its constructor are
    the keys of that section.
    """

    target: ClassVar[TargetKind]
    """What each item has: one class, a number or several, a 0 or 1 for each of several labels, or a dense target."""
    standardizes_target: ClassVar[bool] = False
    """Whether a table shifts and scales its target to mean 0 and deviation 1 before a model learns it."""
    loss: ClassVar[Section]
    """The loss of a trainer whose section names none."""
    metrics: ClassVar[Sequence[Section]]
    """The metrics of a trainer whose section names none, with the main one first."""
    _section: Mapping[str, Any] | None = None  # the section from which it was built

    @abstractmethod
    def decode(self, outputs: NDArray[Any], target: Target, every_class: bool) -> Columns:
        """Turn a batch of a model's outputs into the columns that `vega predict` writes.

        There must be a column `prediction`, and there may be `probability` and any others.
        """

    @property
    def is_dense(self) -> bool:
        """Whether the target lies on an image, as a mask, boxes or another image, so that a model gives a map."""
        return self.target in ("mask", "boxes", "image")

    def output_size(self, num_classes: int | None, targets: NDArray[Any] | None) -> int | None:
        """Return how many outputs a network's head needs, given the data's count of classes and a few targets."""
        if self.target == "class" or self.is_dense:
            return num_classes
        if targets is None or targets.ndim > 2:  # no head of a fixed size gives a target such as an image
            return None
        return math.prod(targets.shape[1:])

    def check_outputs(self, shape: Sequence[int], size: int) -> None:
        """Raise ValueError if one item's outputs of this shape cannot answer a problem that needs `size` of them."""
        if len(shape) == 1 and shape[0] != size:
            raise ValueError(f"the network gives {shape[0]} values an item, but the target has {size}")

    def keeps_label(self, transform: object) -> bool:
        """Tell whether an item's target is still true after this training transform. If not, the check refuses it."""
        return True

    def agreement(self, outputs: NDArray[Any], reference: NDArray[Any]) -> dict[str, float]:
        """Return any metrics of how often an exported file's `outputs` agree with the original model's `reference`."""
        return {}

    def panel(self, target: Target) -> dict[str, str]:
        """Return text about the target, such as its class names, by heading, for the task's report."""
        return {}

    def to_json(self) -> dict[str, Any]:
        """Return the section that builds this problem again. It is stored with a model."""
        return dict(self._section or {"type": type(self).__name__})
