"""Keeping what was forecast, so that it can be set beside what happened."""

from collections.abc import Mapping

from vega.report.store import RecordStore

_MOST_TOTALS = 200


class ForecastLog:
    """Times are seconds of the task's running time."""

    def __init__(self, store: RecordStore) -> None:
        self._store, stored = store, store.task().get("forecasts", {})
        begun = {step.name for step in store.steps() if step.started is not None}
        self._steps = {name: first for name, first in stored.get("steps", {}).items() if name in begun}
        self._totals = stored.get("totals", []) if begun else []

    def note(self, at: float, steps: Mapping[str, float], total: float | None) -> None:
        """Of each step the first forecast is kept, and of the whole run all, thinned out."""
        for name, seconds in steps.items():
            self._steps.setdefault(name, {"seconds": seconds, "at": at})
        if total is not None:
            self._totals = self._totals[:: 2 if len(self._totals) >= _MOST_TOTALS else 1]
            self._totals.append([round(at, 2), round(total, 2)])
        with self._store.transaction():
            self._store.save_task(forecasts={"steps": self._steps, "totals": self._totals})
