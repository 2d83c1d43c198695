"""The records as data frames."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from vega.report.records import StepRecord, TrialRecord
from vega.report.store import RecordStore
from vega.storage.plain_data import to_json


def trials_frame(steps: Iterable[tuple[str, list[int], Iterable[TrialRecord]]]) -> pl.DataFrame:
    """Return a row for each trial. Each step is given as its name, the ids that it chose, and its trials."""
    rows = [
        {"step": step, "id": trial.id, "status": trial.status.value, "chosen": trial.id in chosen}
        | {name: getattr(trial, name) for name in ("seed", "epochs", "seconds", "error")}
        | {f"hps.{name}": value for name, value in trial.hps.items()}
        | {f"performance.{name}": value for name, value in trial.performance.items()}
        | {f"extras.{name}": value for name, value in trial.extras.items() if not isinstance(value, list | dict)}
        for step, chosen, trials in steps
        for trial in trials
    ]
    return _frame(rows, ["step", "id", "status", "chosen", "seed", "epochs", "seconds", "error"])


def epochs_frame(store: RecordStore, steps: Iterable[StepRecord]) -> pl.DataFrame:
    """Return a row for each epoch of each trial of these steps."""
    rows = [
        {"step": step.name, "id": trial.id, "epoch": epoch}
        | {f"performance.{name}": value for name, value in metrics.items()}
        for step in steps
        for trial in store.trials(step.name)
        for epoch, metrics in store.epochs(step.name, trial.id).items()
    ]
    return _frame(rows, ["step", "id", "epoch"])


def _frame(rows: Sequence[Mapping[str, object]], first: list[str]) -> pl.DataFrame:
    names = dict.fromkeys([*first, *(name for row in rows for name in row)])
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, values: list[Any]) -> pl.Series:
    """Lists, mappings and values of mixed kinds become text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({int}, {bool}) and all(abs(value or 0) < 2**63 for value in values):
        return pl.Series(name, values)
    if kinds and kinds <= {int, float}:
        return pl.Series(name, [None if value is None else float(value) for value in values], pl.Float64)
    return pl.Series(name, [v if v is None or isinstance(v, str) else to_json(v) for v in values], pl.String)
