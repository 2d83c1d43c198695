"""What a search's models pay in error for being smaller or faster, and the commands that export another of them."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from vega.config.limits import Limits
from vega.html_report.plotting import BAD, MAIN, MUTED, SECOND, Chart, Plotly, axis, label, thinned, thinning_note
from vega.html_report.task import Step, Task
from vega.report.answer import depth_of, limits_of, network_name, show_cost
from vega.report.ranking import is_finite, pareto_front
from vega.report.records import EXPORTABLE_KEY, PROBE, STAGE_KEY, TUNED, Status, TrialRecord, passed_on
from vega.report.server import ReportServer
from vega.report.text import is_fraction, resized_to, show_metric, show_value, shown_hps
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder, weights_name

_MEASURES = {"parameters": "parameters", "size": "file_bytes", "latency": "file_latency"}  # by the name of the limit
_STAGES = {PROBE: "probed", TUNED: "fine-tuned"}
_MOST_POINTS, _HPS_SHOWN = 30, 8


@dataclass(frozen=True, kw_only=True)
class Point:
    """A model of the search that can still be exported, as a row of a table."""

    id: int
    network: str
    stage: str
    score: str
    costs: dict[str, tuple[str, bool]]  # each as text, and whether it is over its limit
    is_chosen: bool
    trained_in: str | None  # the last step after the search that has trained it further
    export: str  # the command
    limit: str  # its parameters rounded up, for `vega fit --max-parameters`


@dataclass(frozen=True, kw_only=True)
class Tradeoff:
    """The section of the report that sets a search's scores against its models' costs."""

    step: Step
    score_name: str
    has_stages: bool  # some candidates were only probed, and others fine-tuned
    fit: str  # the command that made the task, without its limits
    charts: list[Chart]
    points: list[Point]  # none if there is only the chosen one


@dataclass(frozen=True)
class _Scores:
    """Reads a search's first objective from its trials, as an error if it is an accuracy."""

    step: Step
    metric: str
    is_error: bool

    @property
    def name(self) -> str:
        """What `of` gives, in words."""
        errors = {"accuracy": "error", "balanced_accuracy": "balanced error"}
        return errors.get(self.metric, f"1 \N{MINUS SIGN} {self.metric}") if self.is_error else self.metric

    def of(self, trial: TrialRecord) -> float:
        """Return a trial's score."""
        value = float(trial.performance[self.metric])
        return round(1 - value, 6) if self.is_error else value

    def shown(self, trial: TrialRecord) -> str:
        """Return a trial's score as text."""
        return f"{self.of(trial):.1%}" if self.is_error else show_metric(self.metric, self.of(trial))


def tradeoff_of(task: Task, reports: ReportServer, final_id: int | None) -> Tradeoff | None:
    """Return the trade-off of the last search whose models differ in size. `final_id` is the task's final model."""
    step = next((s for s in reversed(task.steps) if s.record.searches and _varies(s, "parameters")), None)
    if step is None or step.objective is None or (metric := step.objective[0]) == "parameters":
        return None
    assert reports.folder is not None
    scores = _Scores(step, metric, all(is_fraction(metric, trial.performance[metric]) for trial in step.scored))
    limits, best = limits_of(reports.store), step.record.best
    chosen = final_id if final_id in best else next(iter(best), None)
    costs = [cost for cost, measure in _MEASURES.items() if _varies(step, measure)]
    drawn = list(costs)
    if "size" in costs and not (limits.parameters and limits.size):  # the two give nearly the same curve
        drawn.remove("size" if limits.parameters else "parameters")
    exportable = sorted(_exportable(step, reports.folder), key=lambda trial: trial.performance["parameters"])
    listed = [*thinned([trial for trial in exportable if trial.id != chosen], _MOST_POINTS)]
    listed = [trial for trial in exportable if trial in listed or (listed and trial.id == chosen)]
    later = _trained_further(task, step)
    return Tradeoff(
        step=step,
        score_name=scores.name,
        has_stages=any(STAGE_KEY in trial.extras for trial in step.scored),
        fit=shlex.join(["vega", "fit", *task.last_run.get("fit_arguments", ["DATA"])]),
        charts=[_chart(scores, cost, getattr(limits, cost), chosen, listed) for cost in drawn],
        points=[_point(trial, scores, costs, limits, chosen, later, reports.folder) for trial in listed],
    )


def _measured(step: Step, measure: str) -> list[TrialRecord]:
    return [trial for trial in step.scored if is_finite(trial.performance.get(measure))]


def _varies(step: Step, measure: str) -> bool:
    return len({trial.performance[measure] for trial in _measured(step, measure)}) > 1


def _exportable(step: Step, folder: TaskFolder) -> list[TrialRecord]:
    measured = _measured(step, "parameters")
    kept = (trial for trial in measured if trial.extras.get(EXPORTABLE_KEY) or trial.id in step.record.best)
    return [t for t in kept if t.desc and (folder.weights_folder(step.name, t.id) / weights_name(t.id)).is_file()]


def _trained_further(task: Task, search: Step) -> dict[int, str]:
    """Return the last step that has made a new model of each of a search's models, by the model's id."""
    found, source = dict[int, str](), search.name
    for record in (step.record for step in task.steps):
        if record.input_step == source and not (record.searches or record.sweeps):
            source = record.name
            found |= {} if passed_on(record.message) else dict.fromkeys(record.best, record.name)
    return found


def _point(
    trial: TrialRecord,
    scores: _Scores,
    costs: list[str],
    limits: Limits,
    chosen: int | None,
    later: dict[int, str],
    folder: TaskFolder,
) -> Point:
    def cell(cost: str) -> tuple[str, bool]:
        if not is_finite(value := trial.performance.get(_MEASURES[cost], math.nan)):
            return "", False
        return show_cost(cost, value), value > (getattr(limits, cost) or math.inf)

    task = nearby(folder.root)
    if str(task).startswith("-"):  # it would be read as a flag
        task = folder.root
    form = ["--end-to-end"] if STAGE_KEY in trial.extras else []
    step = later.get(trial.id, scores.step.name)
    flags = ["--step", step, "--model", str(trial.id), *form, "-o", str(task / f"export-{trial.id}")]
    size = next(filter(None, map(resized_to, trial.hps.values())), None)
    depth = depth_of(trial)
    return Point(
        id=trial.id,
        network=", ".join(filter(None, (network_name(trial), f"to block {depth}" if depth else None, size))),
        stage=_STAGES.get(trial.extras.get(STAGE_KEY, ""), ""),
        score=scores.shown(trial),
        costs={cost: cell(cost) for cost in costs},
        is_chosen=trial.id == chosen,
        trained_in=later.get(trial.id),
        export=shlex.join(["vega", "export", str(task), *flags]),
        limit=_rounded_up(int(trial.performance["parameters"])),
    )


def _rounded_up(count: int) -> str:
    """Return a count rounded up to three digits, as in `313k`, so that the model meets it as a limit."""
    unit = 10 ** max(len(str(count)) - 3, 0)
    return _short(-(-count // unit) * unit)


def _short(count: float) -> str:
    unit, letter = next(((unit, letter) for unit, letter in ((10**6, "M"), (1000, "k")) if count >= unit), (1, ""))
    return f"{count / unit:g}{letter}"


_AXES: dict[str, tuple[str, Callable[[float], str]]] = {  # each with its title, and the text of a tick
    "parameters": ("parameters", _short),
    "size": ("bytes of the file", lambda size: f"{_short(size)}B"),
    "latency": ("ms for one item on one thread", "{:g}".format),
}


def _chart(scores: _Scores, cost: str, limit: float | None, chosen: int | None, listed: list[TrialRecord]) -> Chart:
    trials = _measured(scores.step, _MEASURES[cost])
    trace = partial(_trace, scores, cost)
    probed = [trial for trial in trials if trial.extras.get(STAGE_KEY) == PROBE]
    trained = [trial for trial in trials if trial.extras.get(STAGE_KEY) != PROBE]
    full = [trial for trial in trained if STAGE_KEY in trial.extras or trial.status is Status.FINISHED]
    cut_short = [trial for trial in trained if STAGE_KEY not in trial.extras and trial.status is not Status.FINISHED]
    full_name = _STAGES[TUNED] if any(STAGE_KEY in trial.extras for trial in full) else "finished"
    shown = [thinned(group) for group in (probed, cut_short, full)]
    # Each kind of score has a front of its own, since a probe's score and a trained model's do not compare.
    data = [
        trace(_STAGES[PROBE], shown[0], color=MUTED, size=5, opacity=0.6),
        trace("front of the probed", _front(scores, cost, probed)) | _stairs(MUTED, "dot") | {"showlegend": False},
        trace("cut short", shown[1], color=MUTED, size=7, symbol="circle-open"),
        trace(full_name, shown[2], color=MAIN, size=8 if len(full) < 200 else 4),
        trace("front", _front(scores, cost, full)) | _stairs(MAIN, "solid") | {"showlegend": False},
        trace("exportable", [t for t in listed if t in trials], color="#0d9488", size=14, symbol="circle-open"),
        trace("chosen", [trial for trial in trials if trial.id == chosen], color=SECOND, size=17, symbol="star"),
    ]
    across = [trial.performance[_MEASURES[cost]] for trial in trials]
    title, show = _AXES[cost]
    layout = {"xaxis": _ticked_axis(title, [*across, *([limit] if limit else [])], show), "yaxis": _score_axis(scores)}
    return Chart(
        title=f"Validation {scores.name} against {cost}",
        note="The line joins those that no other beats in both." + thinning_note(sum(map(len, shown)), len(trials)),
        data=[line for line in data if line["x"]],
        layout=layout | (_limit_marks(cost, limit, layout["xaxis"]) if limit else {}),
        height=340,
    )


def _trace(scores: _Scores, cost: str, name: str, trials: Sequence[TrialRecord], **marker: object) -> Plotly:
    def hover(trial: TrialRecord) -> str:
        figures = {name: trial.performance.get(measure) for name, measure in _MEASURES.items()}
        lines = [
            ", ".join(filter(None, (f"trial {trial.id}", _STAGES.get(trial.extras.get(STAGE_KEY, ""))))),
            f"{scores.name}: {scores.shown(trial)}",
            *(f"{name}: {show_cost(name, value or 0)}" for name, value in figures.items() if is_finite(value)),
            *(f"{key} = {show_value(value)}" for key, value in list(shown_hps(trial.hps).items())[:_HPS_SHOWN]),
        ]
        return "<br>".join(map(label, lines))

    places = {"x": [trial.performance[_MEASURES[cost]] for trial in trials], "y": list(map(scores.of, trials))}
    texts = {"text": list(map(hover, trials)), "hoverinfo": "text"}
    return {"name": name, "mode": "markers", "marker": marker, **places, **texts}


def _front(scores: _Scores, cost: str, trials: list[TrialRecord]) -> list[TrialRecord]:
    record = scores.step.record
    as_finished = (replace(trial, status=Status.FINISHED) for trial in trials)
    objectives = {_MEASURES[cost]: "min", scores.metric: record.objectives[scores.metric]}
    return pareto_front(as_finished, objectives, record.constraints)


def _stairs(color: str, dash: str) -> Plotly:
    return {"mode": "lines", "line": {"color": color, "shape": "hv", "dash": dash}, "hoverinfo": "skip", "text": []}


def _score_axis(scores: _Scores) -> Plotly:
    values = [scores.of(trial) for trial in scores.step.scored]
    if scores.is_error:
        return _ticked_axis(f"validation {scores.name}", values, lambda share: f"{100 * share:g}%", ".1~%")
    way = "higher" if scores.step.record.objectives[scores.metric] == "max" else "lower"
    return axis(f"{scores.name} ({way} is better)", values)


def _ticked_axis(title: str, values: Sequence[float], show: Callable[[float], str], linear: str = "") -> Plotly:
    """Return an axis over the values, which is logarithmic and has round ticks if they span a decade."""
    low, high = min(values), max(values)
    if low <= 0 or high < 10 * low:
        margin = (high - low) / 12 or 0.01
        return axis(title) | {"range": [low - margin, high + margin], "tickformat": linear}
    first, last = math.log10(low), math.log10(high)
    steps = (1, 2, 5) if last - first < 1.7 else (1, 3) if last - first < 3 else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(first), math.ceil(last) + 1) for step in steps]
    margin = (last - first) / 16
    spread = {"type": "log", "range": [first - margin, last + margin]}
    return axis(title) | spread | {"tickvals": ticks, "ticktext": list(map(show, ticks))}


def _limit_marks(cost: str, limit: float, across: Plotly) -> Plotly:
    """Return the part of a layout that draws a limit, and shades what is over it."""
    is_log = across["type"] == "log"
    end = 10 ** across["range"][1] if is_log else across["range"][1]
    upright = {"x0": limit, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    shade = upright | {"type": "rect", "x1": end, "fillcolor": BAD, "opacity": 0.06, "line": {"width": 0}}
    line = upright | {
        "type": "line",
        "x1": limit,
        "layer": "above",
        "opacity": 0.8,
        "line": {"color": BAD, "width": 1.5, "dash": "dash"},
    }
    # Plotly places a shape by its value, and an annotation on a logarithmic axis by the value's logarithm.
    x = math.log10(limit) if is_log else limit
    place = {"x": x, "yref": "paper", "y": 1, "yanchor": "top", "borderpad": 5}
    side = "right" if x > sum(across["range"]) / 2 else "left"
    text = {"text": f"limit {show_cost(cost, limit)}", "showarrow": False, "font": {"color": BAD}, "xanchor": side}
    return {"shapes": [shade, line], "annotations": [place | text]}
