"""A task's records prepared for the HTML report: read at one instant, and made into headline figures and tables."""

import bisect
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from vega.config.node import Node, typed
from vega.errors import InputError
from vega.inference.best_model import BestModel
from vega.problems.base import Target
from vega.problems.choice import PROBLEM_KEY, stored_problem
from vega.report.answer import Answer, Cost
from vega.report.models import Model
from vega.report.ranking import is_finite, main_metric
from vega.report.records import (
    BASELINE_KEY,
    FOUND_BY_KEY,
    PROBE,
    REPEAT_KEY,
    STAGE_KEY,
    Direction,
    Status,
    StepRecord,
    TrialRecord,
)
from vega.report.score import Score
from vega.report.status import effective_status
from vega.report.store import RecordStore
from vega.report.text import show_bytes, show_metric, shown_hps, shown_metrics
from vega.storage.plain_data import to_json

_COSTS = ("parameters", "macs", "latency", "file_bytes", "file_latency")
_MOST_FURTHER = 12
_MOST_ROWS = 20_000
_MOST_COLUMNS = 40  # of metrics, and of hyperparameters
_LONGEST_CELL, _LONGEST_ERROR, _MOST_TRACEBACKS = 200, 6000, 200


@dataclass(frozen=True)
class Step:
    """One step's record, together with its trials."""

    record: StepRecord
    trials: list[TrialRecord]

    @property
    def name(self) -> str:
        """The step's name in the pipeline."""
        return self.record.name

    @property
    def objective(self) -> tuple[str, Direction] | None:
        """The first metric that the step ranks its trials by, with its direction."""
        return next(iter(self.record.objectives.items()), None)

    @cached_property
    def ran(self) -> list[TrialRecord]:
        """The trials that really ran, without the records of models that were only handed on."""
        return [trial for trial in self.trials if trial.started is not None]

    @cached_property
    def discovers(self) -> bool:
        """Whether one of its trials has discovered the others."""
        return any(FOUND_BY_KEY in trial.extras for trial in self.trials)

    @cached_property
    def scored(self) -> list[TrialRecord]:
        """The trials that have the first objective, best first. One that was cut short has its last epoch's value."""
        if self.objective is None:
            return []
        name, direction = self.objective
        usable = (t for t in self.ran if t.status is not Status.FAILED and is_finite(t.performance.get(name)))
        return sorted(usable, key=lambda trial: trial.performance[name], reverse=direction == "max")


class Task:
    """All of a task's steps and trials, held in memory."""

    def __init__(self, store: RecordStore) -> None:
        self.facts = store.task()
        self.last_run = store.last_run()
        self.steps = [Step(step, list(store.trials(step.name))) for step in store.steps()]
        runs = self.facts.get("runs") or [{"started": 0.0, "spent": 0.0}]
        self._starts, self._spent = [run["started"] for run in runs], [run["spent"] for run in runs]

    def running_time(self, moment: float) -> float:
        """Return the seconds that the task had run at a timestamp, without those between a stop and its resume."""
        run = max(bisect.bisect(self._starts, moment) - 1, 0)
        return float(self._spent[run] + moment - self._starts[run])


@dataclass(frozen=True)
class Figure:
    """One of the headline numbers at the top of the HTML report, with its label."""

    value: str
    name: str
    detail: str = ""
    cost: Cost | None = None  # if there may be a limit on it


def main_figures(best: BestModel, answer: Answer) -> list[Figure]:
    """Return the best model's headline figures: its main metric, parameters, size and latency."""
    costs, found = answer.costs, []
    if score := answer.score:
        found.append(Figure(show_metric(score.metric, score.value), score.label, score.shown_interval or ""))
    if cost := costs.get("parameters"):
        macs = best.model.performance.get("macs")
        found.append(Figure(f"{cost.value:,}", "parameters", f"{macs:,} MACs" if is_finite(macs) else "", cost))
    if cost := costs.get("size"):
        found.append(Figure(show_bytes(cost.value), "size", f"{cost.value:,} bytes of ONNX", cost))
    elif best.model.weights:
        found.append(Figure(show_bytes(best.model.weights.stat().st_size), "size", "of the weights"))
    if latency := best.latency:
        found.append(Figure(f"{latency[0]:.3g} ms", "latency", latency[1], costs.get("latency")))
    return found


def further_metrics(best: BestModel, score: Score | None) -> dict[str, str]:
    """Return the other metrics of the model that was scored as text, with the test split's first."""
    metrics = shown_metrics(score.performance if score else best.model.performance)
    main = score and (f"test_{score.metric}" if score.split == "test" else score.metric)
    names = sorted(metrics.keys() - {main, *_COSTS}, key=lambda name: (not name.startswith("test_"), name))
    return {name: show_metric(name, metrics[name]) for name in names[:_MOST_FURTHER]}


def problem_panel(model: Model) -> dict[str, str]:
    """Return labeled facts about what a model predicts, such as its classes, as its problem type describes them."""
    if not model.fitted_to:
        return {}
    try:
        return stored_problem(model.fitted_to).panel(Target.of(model.fitted_to))
    except InputError:  # it is a plug-in, and opening a task imports none
        return {"problem": typed(Node.of(model.fitted_to[PROBLEM_KEY]))["type"].as_text}


def trial_table(step: Step, has_driver: bool) -> dict[str, object]:
    """Return a step's trials for the page's script, best first. A row ends with the index of its error, if any."""
    by_id = {trial.id: trial for trial in step.trials}
    finished_first = sorted(
        step.scored, key=lambda t: (t.status is not Status.FINISHED, t.extras.get(STAGE_KEY) == PROBE)
    )
    order = dict.fromkeys([*step.record.best, *(trial.id for trial in finished_first), *by_id])
    trials = [by_id[number] for number in order if number in by_id]
    if len(trials) > _MOST_ROWS:
        failed = [trial for trial in trials[_MOST_ROWS // 2 :] if trial.status is Status.FAILED][: _MOST_ROWS // 2]
        trials = [*trials[: _MOST_ROWS // 2], *failed]
    seen = shown_metrics(dict.fromkeys(name for trial in trials for name in trial.performance))
    firsts = list(step.record.objectives)
    if not firsts and (found := main_metric(seen, {})):
        firsts = [found[0]]
    mains = [name for main in firsts for name in (main, f"test_{main}") if name in seen]
    metrics = list(dict.fromkeys([*mains, *seen]))[:_MOST_COLUMNS]
    samples = {trial.id: {name: _cell(value) for name, value in shown_hps(trial.hps).items()} for trial in trials}
    shared = _shared(list(samples.values()))
    varied = dict.fromkeys(name for sample in samples.values() for name in sample if name not in shared)
    hps = list(varied)[:_MOST_COLUMNS]
    timing = [] if step.discovers else ["epochs", "seconds"]  # the one trial that ran has spent them on all
    chosen, errors = set(step.record.best), dict[tuple[str, str], int]()

    def row(trial: TrialRecord) -> list[object]:
        results = [_cell(trial.performance.get(name)) for name in metrics]
        values = [samples[trial.id].get(name) for name in hps]
        traceback = (trial.traceback or "")[-_LONGEST_ERROR:] if len(errors) < _MOST_TRACEBACKS else ""
        key = (trial.error or "")[: _LONGEST_ERROR if len(errors) < _MOST_TRACEBACKS else _LONGEST_CELL], traceback
        error = errors.setdefault(key, len(errors)) if trial.error else None
        state = effective_status(trial.status, has_driver) + _role(trial, trial.id in chosen and not step.record.sweeps)
        leading, further = results[: len(mains)], results[len(mains) :]
        return [trial.id, state, *leading, *values, *further, *(_cell(getattr(trial, name)) for name in timing), error]

    counts = Counter(effective_status(trial.status, has_driver) for trial in step.trials)
    cut = f". The best and the failed ones are listed, {len(trials):,} in all" if len(trials) < len(step.trials) else ""
    return {
        "title": f"{'Sweep' if step.record.sweeps else 'Trials of'} {step.name}",
        "counts": ", ".join(f"{count:,} {status}" for status, count in counts.most_common()) + cut,
        "columns": ["trial", "status", *metrics[: len(mains)], *hps, *metrics[len(mains) :], *timing],
        "shared": shared,
        "rows": [row(trial) for trial in trials],
        "errors": list(errors),
    }


def _shared(samples: list[dict[str, object]]) -> dict[str, object]:
    """Return the hyperparameters that several trials all have the same value of, and that therefore need no column."""
    if len(samples) < 2:
        return {}
    return {name: value for name, value in samples[0].items() if all(other.get(name) == value for other in samples)}


def _role(trial: TrialRecord, is_chosen: bool) -> str:
    if BASELINE_KEY in trial.extras:
        return f", {trial.extras[BASELINE_KEY]} baseline"
    if REPEAT_KEY in trial.extras:
        return f", repeats {trial.extras[REPEAT_KEY]}"
    stage = f", {trial.extras[STAGE_KEY]}" if STAGE_KEY in trial.extras else ""
    return stage + (", chosen" if is_chosen else "")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.7g}") if is_finite(value) else str(value)
    if value is None or (type(value) is int and abs(value) < 2**53):
        return value
    return (value if isinstance(value, str) else to_json(value))[:_LONGEST_CELL]
