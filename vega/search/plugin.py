"""The classes that a user's search algorithm builds on, as Vega defined them."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vega.config.attributes import Config, private_config
from vega.config.findings import raising
from vega.config.node import Node, Origin
from vega.registry import ClassFactory, ClassType
from vega.registry.scope import current_scope
from vega.search.space import Sample, Space
from vega.search.space_reader import SpaceReader
from vega.storage.task_ops import TaskOps


class SearchSpace(Config):
    """The `search_space` section, with attribute access and sampling."""

    def __init__(self, desc: Mapping[str, Any] | None = None) -> None:
        super().__init__(desc or {})

    @property
    def _space(self) -> Space:
        if "space" not in vars(self):
            with raising() as findings:
                section = Node.of(self, Origin(path="search_space"))
                vars(self)["space"] = SpaceReader(findings).read(section, elsewhere=tuple(self))
        return vars(self)["space"]  # type: ignore[no-any-return]

    def sample(self) -> Sample:
        """Return a flat mapping of the active keys, drawn with Python's global generator."""
        return self._space.draw(random.Random(random.getrandbits(64)))

    def size(self) -> int:
        """Return the number of hyperparameters."""
        return len(self._space.parameters)

    def contains(self, sample: Mapping[str, Any]) -> bool:
        """Tell whether a sample has exactly the active keys, within their ranges, and is not forbidden."""
        return self._space.contains(dict(sample))

    def get_hp_names(self) -> list[str]:
        return list(self._space.parameters)

    def get_hp(self, name: str) -> Config:
        """Return a hyperparameter's entry, with its key also as `name`."""
        return {entry.name: entry for entry in self.params()}[name]

    def params(self) -> list[Config]:
        return [Config(entry, name=entry["key"]) for entry in self["hyperparameters"]]

    def get_sample_space(self, n: int = 1000, gridding: bool = False) -> Any:
        """Return `n` random rows of numbers, or the grid's, as a NumPy array with a column for each hyperparameter."""
        from vega.search.rows import grid_rows, random_rows

        return (
            grid_rows(self._space) if gridding else random_rows(self._space, n, random.Random(random.getrandbits(64)))
        )

    def decode(self, row: Sequence[float]) -> Sample:
        from vega.search.rows import sample_of

        return sample_of(self._space, row)


def space_method(maker: Any, name: str) -> Callable[[Any], Any]:
    """Return a method of a user's search space class, be it of the class or of an instance."""
    is_of_instances = inspect.isfunction(inspect.getattr_static(maker, name))
    method: Callable[[Any], Any] = getattr(maker() if is_of_instances else maker, name)
    return method


class SearchAlgorithm(TaskOps):
    """Define `search` and `is_completed`, and perhaps `update`. `self.config` holds the algorithm's section."""

    config: Any = None
    search_space_list: list[dict[str, Any]] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "SearchAlgorithm":
        # Here, since Vega fills `config` before the constructor runs.
        algorithm = super().__new__(cls)
        try:
            scope = current_scope()
        except LookupError:
            algorithm.config = private_config(cls.config, {k: v for k, v in kwargs.items() if k != "search_space"})
        else:
            algorithm.config = private_config(cls.config, scope.section.get("search_algorithm"))
            algorithm.search_space_list = [model.desc for model in scope.step.inputs] if scope.step else None
        return algorithm

    def __init__(self, search_space: Any = None, **kwargs: Any) -> None:
        self.search_space = search_space
        if codec := self.config.get("codec"):
            self.codec = ClassFactory.get_cls(ClassType.CODEC, codec)(search_space=search_space)

    def search(self) -> Any:
        """Return `{"worker_id", "encoded_desc"}`, `(id, desc)`, `(id, desc, hps)`, a list of these, or None."""
        raise NotImplementedError(f"{type(self).__name__} must define search()")

    def update(self, record: dict[str, Any]) -> None:
        """Learn from an ended trial. Its `rewards` are None if it failed."""

    @property
    def is_completed(self) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must define the property is_completed")
