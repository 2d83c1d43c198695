"""A step's trials, as rows for the page's script to sort and show."""

from collections import Counter
from typing import Any

from vega.report.ranking import is_finite, main_metric
from vega.report.records import BASELINE_KEY, REPEAT_KEY, Status, TrialRecord
from vega.report.status import as_seen
from vega.report.text import shown_metrics
from vega.results.page.task import Step
from vega.storage.plain_data import to_json

MOST_ROWS = 20_000
_MOST_COLUMNS = 40  # of metrics, and of hyperparameters
_LONGEST_CELL, _LONGEST_ERROR, _MOST_TRACEBACKS = 200, 6000, 200


def trial_table(step: Step, has_driver: bool) -> dict[str, Any]:
    """Chosen trials come first, then the others by their result. A row ends with the place of its error, if any."""
    by_id = {trial.id: trial for trial in step.trials}
    finished_first = sorted(step.scored, key=lambda trial: trial.status is not Status.FINISHED)
    order = dict.fromkeys([*step.record.best, *(trial.id for trial in finished_first), *by_id])
    trials = [by_id[number] for number in order if number in by_id]
    if len(trials) > MOST_ROWS:
        failed = [trial for trial in trials[MOST_ROWS // 2 :] if trial.status is Status.FAILED][: MOST_ROWS // 2]
        trials = [*trials[: MOST_ROWS // 2], *failed]
    seen = shown_metrics(dict.fromkeys(name for trial in trials for name in trial.performance))
    firsts = step.record.objectives or [name for name, _ in filter(None, [main_metric(seen, {})])]
    mains = [name for main in firsts for name in (main, f"test_{main}") if name in seen]
    metrics = list(dict.fromkeys([*mains, *seen]))[:_MOST_COLUMNS]
    hps = list(shown_metrics(dict.fromkeys(name for trial in trials for name in trial.hps)))[:_MOST_COLUMNS]
    chosen, errors = set(step.record.best), dict[tuple[str, str], int]()

    def row(trial: TrialRecord) -> list[Any]:
        results = [_cell(trial.performance.get(name)) for name in metrics]
        values = [_cell(trial.hps.get(name)) for name in hps]
        traceback = (trial.traceback or "")[-_LONGEST_ERROR:] if len(errors) < _MOST_TRACEBACKS else ""
        key = (trial.error or "")[: _LONGEST_ERROR if len(errors) < _MOST_TRACEBACKS else _LONGEST_CELL], traceback
        error = errors.setdefault(key, len(errors)) if trial.error else None
        state = as_seen(trial.status, has_driver) + _part(trial, trial.id in chosen and not step.sweeps)
        return [
            trial.id,
            state,
            *results[: len(mains)],
            *values,
            *results[len(mains) :],
            trial.epochs,
            _cell(trial.seconds),
            error,
        ]

    counts = Counter(as_seen(trial.status, has_driver) for trial in step.trials)
    return {
        "title": f"{'Sweep' if step.sweeps else 'Trials of'} {step.name}",
        "counts": ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        + f". The best and the failed ones are listed, {len(trials):,} in all" * (len(trials) < len(step.trials)),
        "columns": ["trial", "status", *metrics[: len(mains)], *hps, *metrics[len(mains) :], "epochs", "seconds"],
        "rows": [row(trial) for trial in trials],
        "errors": list(errors),
    }


def _part(trial: TrialRecord, is_chosen: bool) -> str:
    if BASELINE_KEY in trial.extras:
        return f", {trial.extras[BASELINE_KEY]} baseline"
    return f", repeats {trial.extras[REPEAT_KEY]}" if REPEAT_KEY in trial.extras else ", chosen" * is_chosen


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.7g}") if is_finite(value) else str(value)
    if value is None or (type(value) is int and abs(value) < 2**53):
        return value
    return (value if isinstance(value, str) else to_json(value))[:_LONGEST_CELL]
