"""The page's charts as Plotly's data and layout: each step's trials, where the time went, and what was forecast."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from vega.html_report.importance import FEWEST_TRIALS, importances
from vega.html_report.plotting import BAD, MAIN, MUTED, SECOND, Chart, Plotly, axis, label, thinned, thinning_note
from vega.html_report.task import Step, Task
from vega.report.ranking import is_finite, pareto_front
from vega.report.records import BASELINE_KEY, PROBE, STAGE_KEY, Metrics, Objectives, Status, TrialRecord
from vega.report.store import RecordStore
from vega.report.text import show_seconds, show_value, shown_hps, shown_metrics

_Across = Callable[[TrialRecord], float]  # gives a trial's place on the x axis
STEP_COLOURS = (MAIN, "#0d9488", SECOND, "#7c3aed", "#db2777", "#65a30d")
_MOST_CURVES, _MOST_EPOCHS, _MOST_BARS, _HPS_SHOWN = 40, 200, 15, 8
_DIRECTIONS = {"min": "lower is better", "max": "higher is better"}
_MOST_TIMELINE_BARS = 1200
_BARS: Plotly = {"type": "bar", "hoverinfo": "text", "textposition": "none"}


def all_charts(task: Task, store: RecordStore, traded: Step | None) -> dict[str, list[Chart]]:
    """Return the charts under each of the page's headings. A chart is left out where the records give it nothing.

    `traded` is the search whose results the page already draws against their size.
    """
    results: list[Chart] = []
    for step in task.steps:
        results += [*_fronts(step, step is traded), *_progress(step, task), *_curves(step, store), *_importances(step)]
    has_run = any(step.ran for step in task.steps)
    return {"Results": results, "Time": [*_timeline(task), *_forecasts(task)] if has_run else []}


def _fronts(step: Step, is_traded: bool) -> Iterator[Chart]:
    """Yield Pareto charts of the first objective against each other one or, if it is alone, the parameter count."""
    if not (step.record.searches or step.record.sweeps) or step.objective is None:
        return
    (name, direction), *others = step.record.objectives.items()
    for other, other_direction in others or [("parameters", "min")]:
        trials = [trial for trial in step.scored if is_finite(trial.performance.get(other))]
        sizes = [trial.performance[other] for trial in trials]
        if other == name or len(set(sizes)) < 2 or (is_traded and other == "parameters"):
            continue
        objectives: Objectives = {other: other_direction, name: direction}
        front, shown = thinned(pareto_front(trials, objectives, step.record.constraints)), thinned(trials)

        def across(trial: TrialRecord, other: str = other) -> float:
            return float(trial.performance[other])

        line = {"mode": "lines+markers", "line": {"color": MAIN, "shape": "hv"}, "marker": {"color": MAIN, "size": 8}}
        best = [trial for trial in trials if trial.id in step.record.best[:1]]
        star = _points("chosen", best, across, name) | {"marker": {"color": SECOND, "size": 15, "symbol": "star"}}
        yield Chart(
            title=f"Pareto front of {step.name}",
            note=f"No finished trial beats one on the line in both.{thinning_note(len(shown), len(trials))}",
            data=[*_scatter(shown, across, name), _points("front", front, across, name) | line, star],
            layout={"xaxis": axis(other, sizes), "yaxis": _result_axis(step)},
        )


def _progress(step: Step, task: Task) -> Iterator[Chart]:
    # Discovered trials are all recorded at one moment, so they have no order in time.
    if not step.record.searches or step.objective is None or not step.scored or step.discovers:
        return
    name, direction = step.objective
    origin = task.running_time(step.record.started or 0)
    seconds = {trial.id: task.running_time(trial.ended or trial.started or 0) - origin for trial in step.scored}
    unit, unit_name = _time_unit(max(seconds.values()))
    in_order, leaders = sorted(step.scored, key=lambda trial: seconds[trial.id]), list[TrialRecord]()
    for trial in (trial for trial in in_order if trial.status is Status.FINISHED):
        gain = trial.performance[name] - leaders[-1].performance[name] if leaders else None
        is_better = gain is None or (gain > 0 if direction == "max" else gain < 0)
        if is_better and pareto_front([trial], {name: direction}, step.record.constraints):
            leaders.append(trial)

    def when(trial: TrialRecord) -> float:
        return round(seconds[trial.id] / unit, 3)

    line = _points("best so far", [*thinned(leaders[:-1]), *leaders[-1:] * 2], when, name)
    if leaders:
        line["x"][-1] = when(in_order[-1])
    shown = thinned(in_order)
    yield Chart(
        title=f"Best so far in {step.name}",
        note=f"Each trial at the time when it ended.{thinning_note(len(shown), len(in_order))}",
        data=[*_scatter(shown, when, name), line | {"mode": "lines", "line": {"color": MAIN, "shape": "hv"}}],
        layout={"xaxis": axis(unit_name) | {"rangemode": "tozero"}, "yaxis": _result_axis(step)},
    )


def _curves(step: Step, store: RecordStore) -> Iterator[Chart]:
    trained = [trial for trial in step.ran if trial.epochs]
    if not any(trial.epochs > 1 for trial in trained):
        return
    chosen = [trial for trial in trained if trial.id in step.record.best[:5]]
    shown = [*thinned([trial for trial in trained if trial.id not in step.record.best[:5]], _MOST_CURVES), *chosen]
    histories = {trial.id: store.epochs(step.name, trial.id) for trial in shown}
    seen = dict.fromkeys(name for rows in histories.values() for row in rows.values() for name in shown_metrics(row))
    if (name := next((n for n in (*step.record.objectives, "train_loss", *seen) if n in seen), None)) is None:
        return
    data, named = list[Plotly](), set[str]()
    for trial in shown:
        rows = [(epoch + 1, row[name]) for epoch, row in histories[trial.id].items() if is_finite(row.get(name))]
        rows = [*thinned(rows[:-1], _MOST_EPOCHS), *rows[-1:]]
        kind = "baseline" if BASELINE_KEY in trial.extras else "others"
        kind = "chosen" if trial in chosen else kind
        colour = {"chosen": MAIN, "baseline": SECOND}.get(kind, MUTED)
        points: Plotly = {"x": [epoch for epoch, _ in rows], "y": [value for _, value in rows]}
        legend = {"name": kind, "legendgroup": kind, "showlegend": kind not in named}
        line = {"color": colour, "width": 2.5 if kind == "chosen" else 1}
        hover = f"trial {trial.id}, epoch %{{x}}: %{{y:.4g}}<extra></extra>"
        style = {"mode": "lines" if len(rows) > 1 else "markers", "line": line, "hovertemplate": hover}
        data.append(points | legend | style)
        named.add(kind)
    if not step.record.searches:
        data += _kept_epochs(chosen, histories, name)
    longest, values = max(x for curve in data for x in [0, *curve["x"]]), [y for curve in data for y in curve["y"]]
    yield Chart(
        title=f"Learning curves of {step.name}",
        note=f"After each epoch.{thinning_note(len(shown), len(trained))}",
        data=data,
        layout={"xaxis": axis("epoch") | ({"dtick": 1} if longest < 8 else {}), "yaxis": axis(name, values)},
    )


def _kept_epochs(trials: Sequence[TrialRecord], histories: dict[int, dict[int, Metrics]], name: str) -> list[Plotly]:
    """Return a star on each trial's first epoch with the very metrics that the trial ended with."""
    x, y = [], []
    for trial in trials:
        for epoch, row in histories[trial.id].items():
            shared = row.keys() & trial.performance.keys()
            if name in shared and all(row[key] == trial.performance[key] for key in shared):
                x.append(epoch + 1)
                y.append(row[name])
                break
    style = {"mode": "markers", "marker": {"color": SECOND, "size": 15, "symbol": "star"}}
    return [{"name": "kept", "x": x, "y": y, "hovertemplate": "kept: epoch %{x}<extra></extra>"} | style] if x else []


def _importances(step: Step) -> Iterator[Chart]:
    if not step.record.searches or step.objective is None or not any(len(trial.hps) > 1 for trial in step.scored):
        return
    name, title = step.objective[0], f"What mattered in {step.name}"
    # Probed and fine-tuned scores do not compare, and only the probed ones cover the space.
    probed = [trial for trial in step.scored if trial.extras.get(STAGE_KEY) == PROBE]
    trials, among = (probed, " among the probed candidates") if probed else (step.scored, "")
    found = dict(list(importances(trials, name).items())[:_MOST_BARS])
    if len(trials) < FEWEST_TRIALS:
        yield Chart(title=title, note=f"It takes {FEWEST_TRIALS} trials with a result to tell.")
    elif not any(share > 0.01 for share in found.values()):
        yield Chart(title=title, note=f"No single parameter predicts {name} in these {len(trials):,} trials.")
    else:
        bars = _BARS | {"orientation": "h", "marker": {"color": MAIN}}
        ticks = [label(key if len(key) <= 22 else f"…{key[-21:]}") for key in found]
        texts = [f"{label(key)}: {share:.0%}" for key, share in found.items()]
        names = {"tickvals": list(range(len(found))), "ticktext": ticks, "autorange": "reversed"}
        yield Chart(
            title=title,
            note=f"The share of the ranking by {name}{among} that only each predicts. Joint effects do not show.",
            data=[bars | {"x": list(found.values()), "y": names["tickvals"], "text": texts}],
            layout={"xaxis": {"tickformat": ".0%", "rangemode": "tozero"}, "yaxis": names, "showlegend": False},
            height=min(max(70 + 40 * len(found), 160), 360),
        )


def _result_axis(step: Step) -> Plotly:
    assert step.objective is not None
    name, direction = step.objective
    return axis(f"{name} ({_DIRECTIONS[direction]})", [trial.performance[name] for trial in step.scored])


def _scatter(trials: Sequence[TrialRecord], across: _Across, name: str) -> list[Plotly]:
    size = 7 if len(trials) < 200 else 4
    finished = [trial for trial in trials if trial.status is Status.FINISHED]
    cut_short = [trial for trial in trials if trial.status is not Status.FINISHED]
    return [
        _points(kind, members, across, name) | {"marker": {"color": MUTED, "size": size, "symbol": symbol}}
        for kind, members, symbol in (("finished", finished, "circle"), ("cut short", cut_short, "circle-open"))
        if members
    ]


def _points(kind: str, trials: Sequence[TrialRecord], across: _Across, name: str) -> Plotly:
    x, y = [across(trial) for trial in trials], [trial.performance[name] for trial in trials]
    texts = [_hover(trial, name) for trial in trials]
    return {"name": kind, "mode": "markers", "x": x, "y": y, "text": texts, "hoverinfo": "text"}


def _hover(trial: TrialRecord, name: str) -> str:
    values = [(name, trial.performance[name]), *list(shown_hps(trial.hps).items())[:_HPS_SHOWN]]
    return "<br>".join([f"trial {trial.id}", *(label(f"{key} = {show_value(value)}") for key, value in values)])


@dataclass(frozen=True)
class _Bar:
    """A stretch of time in which a worker ran one job, or several short ones."""

    start: float
    end: float
    trial: int
    jobs: int = 1


def _timeline(task: Task) -> Iterator[Chart]:
    lanes: dict[tuple[int, bool, int], list[_Bar]] = defaultdict(list)  # by step, failure and worker
    for position, step in enumerate(task.steps):
        for trial in step.ran:
            for worker, start, end in trial.stints:
                begun, failed = task.running_time(start), trial.status is Status.FAILED
                lanes[position, failed, worker or 0].append(_Bar(begun, begun + end - start, trial.id))
    if not lanes:
        return
    length = max(bar.end for bars in lanes.values() for bar in bars)
    rows = {worker: row for row, worker in enumerate(sorted({worker for *_, worker in lanes}), start=1)}
    is_crowded = sum(map(len, lanes.values())) > _MOST_TIMELINE_BARS
    grain = length * min(len(rows) / _MOST_TIMELINE_BARS * 4, 0.1) if is_crowded else 0.0
    (unit, unit_name), traces = _time_unit(length), dict[int | None, Plotly]()
    for (position, failed, worker), bars in sorted(lanes.items()):
        name = label(task.steps[position].name)
        colour = BAD if failed else STEP_COLOURS[position % len(STEP_COLOURS)]
        trace = traces.setdefault(None if failed else position, _bars("failed" if failed else name, colour, is_crowded))
        for bar in _joined(bars, 0.0 if failed and len(bars) < _MOST_TIMELINE_BARS / len(rows) else grain):
            what = f"trial {bar.trial}" if bar.jobs == 1 else f"{bar.jobs:,} jobs from trial {bar.trial} on"
            trace["base"].append(round(bar.start / unit, 4))
            trace["x"].append(round(max(bar.end - bar.start, length / 1500) / unit, 4))
            trace["y"].append(rows[worker])
            trace["text"].append(f"{name}, {what}: {show_seconds(bar.end - bar.start)}")
    workers = axis("worker") | {"autorange": "reversed", "dtick": math.ceil(len(rows) / 12), "showgrid": False}
    yield Chart(
        title="Workers",
        note="A bar for each job. Gaps are starts of workers, the search's own thinking, and steps without trials."
        + (" Short jobs are joined." if is_crowded else ""),
        data=[traces[key] for key in sorted(traces, key=lambda key: key is None)],
        layout={"barmode": "overlay", "xaxis": axis(unit_name) | {"rangemode": "tozero"}, "yaxis": workers},
        height=min(130 + 30 * len(rows), 480),
        is_wide=True,
    )


def _bars(name: str, colour: str, is_crowded: bool) -> Plotly:
    marker = {"color": colour, "line": {"color": "white", "width": 0 if is_crowded or colour == BAD else 0.5}}
    style = _BARS | {"orientation": "h", "width": 0.7}
    return style | {"name": name, "marker": marker, "base": [], "x": [], "y": [], "text": []}


def _joined(bars: list[_Bar], grain: float) -> list[_Bar]:
    """Join the bars that start within `grain` seconds of each other."""
    found: list[_Bar] = []
    for bar in sorted(bars, key=lambda bar: bar.start):
        if found and bar.start - found[-1].start < grain:
            found[-1] = replace(found[-1], end=bar.end, jobs=found[-1].jobs + 1)
        else:
            found.append(bar)
    return found


def _forecasts(task: Task) -> Iterator[Chart]:
    stored = task.facts.get("forecasts", {})
    first, totals = stored.get("steps", {}), stored.get("totals", [])
    steps = [step.record for step in task.steps if step.name in first]
    title = "Forecast and actual time"
    if not steps:
        yield Chart(title=title, note="No forecast was made. The first comes once a step has run for some seconds.")
        return
    unit, unit_name = _time_unit(max(max(step.seconds, first[step.name]["seconds"]) for step in steps))
    forecasts = [first[step.name] for step in steps]
    made = [f"{show_seconds(own['seconds'])}, forecast after {show_seconds(own['at'])}" for own in forecasts]
    took = [show_seconds(step.seconds) + ("" if step.status is Status.FINISHED else " so far") for step in steps]
    style = _BARS | {"x": list(range(len(steps)))}
    expected = [forecast["seconds"] / unit for forecast in forecasts]
    names = {"tickvals": style["x"], "ticktext": [label(step.name, 20) for step in steps]}
    yield Chart(
        title=title,
        note="Each step's first forecast: a budget's plan, or else from the run's first timings.",
        data=[
            style | {"name": "forecast", "y": expected, "text": made, "marker": {"color": MUTED}},
            style | {"name": "actual", "y": [s.seconds / unit for s in steps], "text": took, "marker": {"color": MAIN}},
        ],
        layout={"xaxis": names, "yaxis": axis(unit_name)},
    )
    if len(totals) > 2:
        yield _totals(task, totals)


def _totals(task: Task, totals: list[list[float]]) -> Chart:
    spent = task.facts.get("seconds", 0.0)
    unit, unit_name = _time_unit(max(spent, *(total for _, total in totals)))
    line = {"x": [at / unit for at, _ in totals], "y": [total / unit for _, total in totals]}
    data = [line | {"name": "forecast", "mode": "lines", "line": {"color": MUTED}}]
    actual = spent if task.facts.get("status") == Status.FINISHED else None
    for name, seconds, dash in (("actual", actual, "solid"), ("budget", task.facts.get("budget"), "dash")):
        if seconds:
            level = {"x": [0, spent / unit], "y": [seconds / unit] * 2}
            data.append(level | {"name": name, "mode": "lines", "line": {"color": MAIN, "dash": dash}})
    return Chart(
        title="Forecast of the whole run",
        note="As it was revised while the run went on.",
        data=data,
        layout={"xaxis": axis(f"{unit_name} spent"), "yaxis": axis(f"{unit_name} in all") | {"rangemode": "tozero"}},
    )


def _time_unit(seconds: float) -> tuple[float, str]:
    if seconds < 300:
        return 1, "seconds"
    return (60, "minutes") if seconds < 5 * 3600 else (3600, "hours")
