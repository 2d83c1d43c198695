"""Which results are best. One that is missing or not finite never is."""

import itertools
import math
from collections.abc import Iterable, Sequence

from vega.config.bounds import parse_bound
from vega.report.directions import known_direction
from vega.report.records import Direction, Metrics, Objectives, Status, TrialRecord


def main_metric(performance: Metrics, objectives: Objectives) -> tuple[str, Direction | None] | None:
    """Return what to show of a result first: from the test split if possible, which is all that a refit has."""
    tested = (name.removeprefix("test_") for name in performance if name.startswith("test_"))
    if (name := next(itertools.chain(objectives, tested, performance), None)) is None:
        return None
    return f"test_{name}" if f"test_{name}" in performance else name, objectives.get(name) or known_direction(name)


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def costs(performance: Metrics, objectives: Objectives) -> tuple[float, ...] | None:
    """Return the objectives' values, signed so that lower is better, or None if one is unusable."""
    values = [performance.get(name) for name in objectives]
    if not all(map(is_finite, values)):
        return None
    return tuple(performance[name] if way == "min" else -performance[name] for name, way in objectives.items())


def rank_key(performance: Metrics, objectives: Objectives) -> tuple[float, ...]:
    """Sort key that puts the best first and, among equals, the smaller network."""
    size = performance.get("parameters")
    return (*(costs(performance, objectives) or [math.inf] * len(objectives)), size if size is not None else 0)


def pareto_front(
    trials: Iterable[TrialRecord], objectives: Objectives, constraints: Sequence[str] = ()
) -> list[TrialRecord]:
    """Of finished trials within the constraints, return those that no other beats or equals on all objectives."""
    usable = [t for t in trials if t.status is Status.FINISHED and costs(t.performance, objectives) is not None]
    for bound in map(parse_bound, constraints):
        usable = [trial for trial in usable if bound.holds(trial.performance.get(bound.name))]
    front: list[tuple[tuple[float, ...], TrialRecord]] = []
    for trial in sorted(usable, key=lambda trial: (rank_key(trial.performance, objectives), trial.id)):
        cost = rank_key(trial.performance, objectives)[:-1]
        # The newest member is likeliest to dominate, and with two objectives it decides alone.
        rivals = front[-1:] if len(objectives) <= 2 else reversed(front)
        if not any(all(a <= b for a, b in zip(other, cost, strict=True)) for other, _ in rivals):
            front.append((cost, trial))
    return [trial for _, trial in front]
