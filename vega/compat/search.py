"""Helper classes for search algorithms written for Huawei's Vega, besides `SearchAlgorithm` and `SearchSpace`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from vega.config.attributes import private_config
from vega.config.node import Node
from vega.config.quota import Quota
from vega.registry.scope import current_scope
from vega.report.ranking import pareto_front
from vega.report.records import Objectives, Status, TrialRecord
from vega.search.plugin import SearchSpace
from vega.trainer.cache import Cache


class Codec:
    """Translates between a search algorithm's encoding and a network's description. It is the algorithm's `codec`."""

    config: Any = None

    def __init__(self, search_space: Any = None, **kwargs: object) -> None:
        self.search_space = search_space
        self.config = private_config(type(self).config, kwargs)

    def encode(self, desc: Any) -> Any:
        """Turn a network's description into the algorithm's encoding."""
        raise NotImplementedError(f"{type(self).__name__} must define encode(desc)")

    def decode(self, code: Any) -> Any:
        """Turn the algorithm's encoding into a network's description."""
        raise NotImplementedError(f"{type(self).__name__} must define decode(code)")


class SpaceSet:
    """Builds a search space entry by entry."""

    def __init__(self) -> None:
        self._entries: list[dict[str, object]] = []

    def add(self, key: str, space_type: str, space_range: Sequence[object]) -> Self:
        """Add one hyperparameter, and return the builder so that calls can be chained."""
        self._entries.append({"key": key, "type": space_type, "range": list(space_range)})
        return self

    def load(self, entries: Sequence[Mapping[str, Any] | Sequence[Any]]) -> SearchSpace:
        """Add several hyperparameters, each a mapping or a (key, type, range), and return the search space."""
        for entry in entries:
            self.add(*([entry[key] for key in ("key", "type", "range")] if isinstance(entry, Mapping) else entry))
        return self.search_space

    @property
    def search_space(self) -> SearchSpace:
        """Return the search space of the entries so far."""
        return SearchSpace({"hyperparameters": self._entries})


class ParetoFront:
    """Tracks the Pareto front of scored samples. Scores at `max_object_ids` are maximized, and the others minimized."""

    def __init__(self, object_count: int = 2, max_object_ids: Sequence[int] = ()) -> None:
        self._objectives: Objectives = {str(n): "max" if n in max_object_ids else "min" for n in range(object_count)}
        self._configs: dict[int, object] = {}
        self._scored: dict[int, TrialRecord] = {}

    @property
    def size(self) -> int:
        """Return how many different samples have been added."""
        return len(self._configs)

    def _add_to_board(self, id: int, config: object) -> bool:
        """Add a sample unless it is known, and return whether it was new. Vega's algorithms call this."""
        if is_new := config not in self._configs.values():
            self._configs[id] = config
        return is_new

    def add_pareto_score(self, id: int, score_list: Sequence[float]) -> None:
        """Record a sample's scores, one for each objective."""
        scores = dict(zip(self._objectives, map(float, score_list), strict=True))
        self._scored[id] = TrialRecord(id=id, status=Status.FINISHED, performance=scores)

    def get_pareto_front(self) -> dict[int, Any]:
        """Return the samples on the front, by their ids."""
        front = pareto_front(self._scored.values(), self._objectives)
        return {trial.id: self._configs.get(trial.id) for trial in front}


class StepQuota:
    """Checks candidate networks against `general.quota` for a plug-in."""

    def __init__(self, quota: Quota, section: Node) -> None:
        from vega.steps.screening import QuotaFilter

        self._filter = QuotaFilter(quota, section, Cache())

    def verify_sample(self, model_desc: Mapping[str, object]) -> bool:
        """Tell whether a network is within `general.quota`, on the step's data."""
        return self._filter.admits({}, Node.of(model_desc).plain())


def get_quota() -> StepQuota:
    """Return the checker of networks against `general.quota`. Only a running search algorithm or step can call it."""
    if (step := current_scope().step) is None:
        raise LookupError("the quota is known to search algorithms and steps, once they run")
    return StepQuota(step.quota, step.info.section)
