"""All that a trainer needs of the other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

Value = TypeVar("Value")


class Collectives:
    """Every rank must make the same calls in the same order. This one is a rank on its own."""

    rank, size = 0, 1

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, on every rank."""
        return [value]

    def agree(self, value: Value) -> Value:
        """Return rank 0's value."""
        return value

    def broadcast(self, tensor: Any) -> None:
        """Overwrite a tensor with rank 0's."""

    def add_up(self, tensor: Any) -> Callable[[], object]:
        """Start to sum a tensor over the ranks, in place. Returns a function that waits for it."""
        return lambda: None

    def total(self, tensor: Any) -> Any:
        """Return the sum of a MindSpore tensor over the ranks."""
        return tensor

    def working_alone(self) -> AbstractContextManager[None]:
        """Mark a block in which this rank may wait long for something else, and must not be taken for hung."""
        return nullcontext()

    def begun(self) -> dict[str, int]:
        """Return how many collectives this rank has begun in each of the engine's groups, if the engine says."""
        return {}
