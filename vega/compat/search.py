"""What search algorithms written for Vega build on, beside `SearchAlgorithm` and `SearchSpace`.

`general.quota`, as Vega's plug-ins ask for it.
"""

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
    """Between an algorithm's own encoding and a description. The algorithm that names it has it as `self.codec`."""

    config: Any = None

    def __init__(self, search_space: Any = None, **kwargs: Any) -> None:
        self.search_space = search_space
        self.config = private_config(type(self).config, kwargs)

    def encode(self, desc: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define encode(desc)")

    def decode(self, code: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define decode(code)")


class SpaceSet:
    """Builds a search space entry by entry."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []

    def add(self, key: str, space_type: str, space_range: Sequence[Any]) -> Self:
        self._entries.append({"key": key, "type": space_type, "range": list(space_range)})
        return self

    def load(self, entries: Sequence[Mapping[str, Any] | Sequence[Any]]) -> SearchSpace:
        for entry in entries:
            self.add(*([entry[key] for key in ("key", "type", "range")] if isinstance(entry, Mapping) else entry))
        return self.search_space

    @property
    def search_space(self) -> SearchSpace:
        return SearchSpace({"hyperparameters": self._entries})


class ParetoFront:
    """Samples and their scores. The scores at `max_object_ids` are maximised, and the others minimised."""

    def __init__(self, object_count: int = 2, max_object_ids: Sequence[int] = ()) -> None:
        self._objectives: Objectives = {str(n): "max" if n in max_object_ids else "min" for n in range(object_count)}
        self._configs: dict[int, Any] = {}
        self._scored: dict[int, TrialRecord] = {}

    @property
    def size(self) -> int:
        return len(self._configs)

    def _add_to_board(self, id: int, config: Any) -> bool:
        """Return whether the sample is new."""
        if is_new := config not in self._configs.values():
            self._configs[id] = config
        return is_new

    def add_pareto_score(self, id: int, score_list: Sequence[float]) -> None:
        scores = dict(zip(self._objectives, map(float, score_list), strict=True))
        self._scored[id] = TrialRecord(id=id, status=Status.FINISHED, performance=scores)

    def get_pareto_front(self) -> dict[int, Any]:
        return {
            trial.id: self._configs.get(trial.id) for trial in pareto_front(self._scored.values(), self._objectives)
        }


class StepQuota:
    def __init__(self, quota: Quota, section: Node) -> None:
        from vega.steps.search.screening import QuotaFilter

        self._screen = QuotaFilter(quota, section, Cache())

    def verify_sample(self, model_desc: Mapping[str, Any]) -> bool:
        """Tell whether a network is within `general.quota`, on the step's data."""
        return self._screen.admits({}, Node.of(model_desc).plain())


def get_quota() -> StepQuota:
    """For a search algorithm or a step."""
    if (step := current_scope().step) is None:
        raise LookupError("the quota is known to search algorithms and steps, once they run")
    return StepQuota(step.quota, step.info.section)
