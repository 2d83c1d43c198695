"""The base class of metrics, a trainer's set of them, and the checks on the values that a trainer reports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vega.errors import InputError, TrialFailed
from vega.report.ranking import DeclaredDirections, is_finite
from vega.report.records import Direction, Metrics
from vega.storage.plain_data import plain


class MetricBase:
    """The base class of metrics. One is called with each batch's output and target, and then asked for a summary."""

    __metric_name__: str | None = None  # names a single number; by default the class's name does

    def __call__(self, output: Any, target: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(output, target)")

    def reset(self) -> None:
        """Forget the batches so far."""
        raise NotImplementedError(f"{type(self).__name__} must define reset()")

    def summary(self) -> Any:
        """Return the value over the batches so far: a number, or a dict of them by name."""
        raise NotImplementedError(f"{type(self).__name__} must define summary()")

    @property
    def objective(self) -> str | Mapping[str, str] | None:
        """The better direction: "MAX", "MIN", or one for each key of the summary. None infers it from the name."""
        return None


class MetricSet:
    """Several metrics that see the same batches and report together. An `observer` only sees the batches."""

    def __init__(self, metrics: Sequence[Any], observer: Callable[[Any, Any], None] | None = None) -> None:
        self._metrics, self._observer = metrics, observer

    def __call__(self, output: object, target: object) -> None:
        if self._observer:  # first, since a user's metric may change the batch in place
            self._observer(output, target)
        for metric in self._metrics:
            metric(output, target)

    def observed_by(self, observer: Callable[[Any, Any], None] | None) -> "MetricSet":
        """Return the same metrics with an observer."""
        return MetricSet(self._metrics, observer)

    def reset(self) -> None:
        """Make every metric forget the batches so far."""
        for metric in self._metrics:
            metric.reset()

    @property
    def results(self) -> Metrics:
        """The values of all metrics over the batches so far, by name."""
        return as_metrics({name: value for metric in self._metrics for name, value in _summary(metric).items()})

    def directions(self, with_results: bool = False) -> DeclaredDirections:
        """Return whether each metric is to be minimized or maximized. `with_results` takes the names from summaries."""
        found: DeclaredDirections = {}
        for metric in self._metrics:
            objective = getattr(metric, "objective", None)
            if not isinstance(objective, Mapping):
                objective = dict.fromkeys(_summary(metric) if with_results else [_name(metric)], objective)
            found |= {name: _direction(name, way) for name, way in objective.items()}
        return found


def as_metrics(values: Mapping[str, Any]) -> Metrics:
    """Return a trainer's results as plain data; a tensor of one element becomes a number."""
    sized = {name: value.item() if _has_one_element(value) else value for name, value in values.items()}
    return dict(plain(sized))


def require_finite(metrics: Metrics, names: list[str], when: str = "") -> None:
    """Raise TrialFailed unless each of the named objectives was reported, and is a finite number."""
    for name in names:
        if name not in metrics:
            given = ", ".join(metrics) or "nothing"
            raise TrialFailed(f"the trial gave no '{name}', which is an objective; it gave: {given}")
        if not is_finite(metrics[name]):
            raise TrialFailed(f"{name} is {metrics[name]!r}{when}, not a finite number")


def _has_one_element(value: object) -> bool:
    return hasattr(value, "item") and all(side == 1 for side in getattr(value, "shape", ()))


def _summary(metric: Any) -> Mapping[str, Any]:
    summary = metric.summary()
    return summary if isinstance(summary, Mapping) else {_name(metric): summary}


def _name(metric: object) -> str:
    return getattr(metric, "__metric_name__", None) or type(metric).__name__


def _direction(name: str, word: object) -> Direction | None:
    if word is None:
        return None
    if not str(word).lower().startswith(("min", "max")):
        raise InputError(f"the objective of the metric '{name}' must be 'MIN' or 'MAX', not {word!r}")
    return "min" if str(word).lower().startswith("min") else "max"
