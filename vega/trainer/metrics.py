"""The base of metrics, and a trainer's set of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from vega.report.records import Direction, Metrics, Objectives
from vega.trainer.reported import as_metrics


class MetricBase:
    """`__call__` takes in a batch, `summary` gives a number or a dict of them, and `reset` starts afresh."""

    __metric_name__: str | None = None  # names a single number; by default the class's name does

    def __call__(self, output: Any, target: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(output, target)")

    def reset(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define reset()")

    def summary(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define summary()")

    @property
    def objective(self) -> str | Mapping[str, str]:
        """ "MAX", "MIN", or one of those for each key of the summary."""
        return "MAX"


class MetricSet:
    def __init__(self, metrics: Sequence[Any]) -> None:
        self._metrics = metrics

    def __call__(self, output: Any, target: Any) -> None:
        for metric in self._metrics:
            metric(output, target)

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset()

    @property
    def results(self) -> Metrics:
        return as_metrics({name: value for metric in self._metrics for name, value in _summary(metric).items()})

    def directions(self, with_results: bool = False) -> Objectives:
        """Return each known name's direction. Results can reveal names that a metric does not declare."""
        found: Objectives = {}
        for metric in self._metrics:
            objective = getattr(metric, "objective", "MAX")
            if not isinstance(objective, Mapping):
                objective = dict.fromkeys(_summary(metric) if with_results else [_name(metric)], objective)
            found |= {name: _direction(way) for name, way in objective.items()}
        return found


def _summary(metric: Any) -> Mapping[str, Any]:
    summary = metric.summary()
    return summary if isinstance(summary, Mapping) else {_name(metric): summary}


def _name(metric: Any) -> str:
    return getattr(metric, "__metric_name__", None) or type(metric).__name__


def _direction(word: str) -> Direction:
    return "min" if word.lower() == "min" else "max"
