"""What a process keeps from one trial to the next, such as the data that it has read."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar, cast

from vega.networks.layers import DataShape
from vega.trainer.latency import TimingLock

Value = TypeVar("Value")


@dataclass(frozen=True)
class DataFacts:
    """The shape of a dataset's items, and how many items each split has."""

    shape: DataShape
    samples: dict[str, int]


class Cache:
    """Memoizes datasets, teacher models and other costly objects for the life of a worker or of a pipeline's check.

    `data_facts` may be shared with another cache. That lets a forecast know the data's size without keeping the data.
    """

    def __init__(self, data_facts: dict[str, DataFacts] | None = None, timing_lock: TimingLock | None = None) -> None:
        self.data_facts = {} if data_facts is None else data_facts
        self.timing_lock = timing_lock or TimingLock()
        self._values: dict[Hashable, object] = {}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return the value that is kept under `key`, and call `make` for it the first time."""
        if key not in self._values:
            self._values[key] = make()
        return cast(Value, self._values[key])
