"""Charts of one step's trials."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vega.report.ranking import is_finite, pareto_front
from vega.report.records import BASELINE_KEY, Metrics, Objectives, Status, TrialRecord
from vega.report.text import show_value, shown_metrics
from vega.results.page.chart import MAIN, MUTED, SECOND, Chart, axis, label, thinned, thinning_note, time_unit
from vega.results.page.importance import FEWEST_TRIALS, importances
from vega.results.page.task import Step, Task

_MOST_CURVES, _MOST_EPOCHS, _MOST_BARS, _HPS_SHOWN = 40, 200, 15, 8
_WAYS = {"min": "lower is better", "max": "higher is better"}


def fronts(step: Step) -> Iterator[Chart]:
    """The first objective against each other one or, if it is alone, against the networks' size."""
    if not (step.searches or step.sweeps) or step.objective is None:
        return
    (name, way), *others = step.record.objectives.items()
    for other, other_way in others or [("parameters", "min")]:
        trials = [trial for trial in step.scored if is_finite(trial.performance.get(other))]
        sizes = [trial.performance[other] for trial in trials]
        if other == name or len(set(sizes)) < 2:
            continue
        objectives: Objectives = {other: other_way, name: way}
        front, shown = thinned(pareto_front(trials, objectives, step.record.constraints)), thinned(trials)

        def across(trial: TrialRecord, other: str = other) -> float:
            return float(trial.performance[other])

        line = {"mode": "lines+markers", "line": {"color": MAIN, "shape": "hv"}, "marker": {"color": MAIN, "size": 8}}
        yield Chart(
            title=f"Pareto front of {step.name}",
            note=f"No finished trial beats one on the line in both.{thinning_note(len(shown), len(trials))}",
            data=[
                *_clouds(shown, across, name),
                _points("front", front, across, name) | line,
                _chosen(step, trials, across, name),
            ],
            layout={"xaxis": axis(other, sizes), "yaxis": _result_axis(step)},
        )


def progress(step: Step, task: Task) -> Iterator[Chart]:
    if not step.searches or step.objective is None or not step.scored:
        return
    name, way = step.objective
    origin = task.running_time(step.record.started or 0)
    seconds = {trial.id: task.running_time(trial.ended or trial.started or 0) - origin for trial in step.scored}
    unit, unit_name = time_unit(max(seconds.values()))
    in_order, leaders = sorted(step.scored, key=lambda trial: seconds[trial.id]), list[TrialRecord]()
    for trial in (trial for trial in in_order if trial.status is Status.FINISHED):
        gain = trial.performance[name] - leaders[-1].performance[name] if leaders else None
        if (gain is None or (gain > 0 if way == "max" else gain < 0)) and pareto_front(
            [trial], {name: way}, step.record.constraints
        ):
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
        data=[*_clouds(shown, when, name), line | {"mode": "lines", "line": {"color": MAIN, "shape": "hv"}}],
        layout={"xaxis": axis(unit_name) | {"rangemode": "tozero"}, "yaxis": _result_axis(step)},
    )


def curves(step: Step, epochs_of: Callable[[int], dict[int, Metrics]]) -> Iterator[Chart]:
    trained = [trial for trial in step.ran if trial.epochs]
    if not any(trial.epochs > 1 for trial in trained):
        return
    chosen = [trial for trial in trained if trial.id in step.record.best[:5]]
    shown = [*thinned([trial for trial in trained if trial.id not in step.record.best[:5]], _MOST_CURVES), *chosen]
    histories = {trial.id: epochs_of(trial.id) for trial in shown}
    seen = dict.fromkeys(name for rows in histories.values() for row in rows.values() for name in shown_metrics(row))
    if (name := next((n for n in (*step.record.objectives, "train_loss", *seen) if n in seen), None)) is None:
        return
    data, named = list[dict[str, Any]](), set[str]()
    for trial in shown:
        rows = [(epoch + 1, row[name]) for epoch, row in histories[trial.id].items() if is_finite(row.get(name))]
        rows = [*thinned(rows[:-1], _MOST_EPOCHS), *rows[-1:]]
        kind = "chosen" if trial in chosen else "baseline" if BASELINE_KEY in trial.extras else "others"
        colour = {"chosen": MAIN, "baseline": SECOND}.get(kind, MUTED)
        data.append(
            {
                "x": [epoch for epoch, _ in rows],
                "y": [value for _, value in rows],
                "name": kind,
                "legendgroup": kind,
                "showlegend": kind not in named,
                "mode": "lines" if len(rows) > 1 else "markers",
                "line": {"color": colour, "width": 2.5 if kind == "chosen" else 1},
                "hovertemplate": f"trial {trial.id}, epoch %{{x}}: %{{y:.4g}}<extra></extra>",
            }
        )
        named.add(kind)
    longest, values = max(trial.epochs for trial in shown), [value for line in data for value in line["y"]]
    yield Chart(
        title=f"Learning curves of {step.name}",
        note=f"After each epoch.{thinning_note(len(shown), len(trained))}",
        data=data,
        layout={"xaxis": axis("epoch") | ({"dtick": 1} if longest < 8 else {}), "yaxis": axis(name, values)},
    )


def mattered(step: Step) -> Iterator[Chart]:
    if not step.searches or step.objective is None or not any(len(trial.hps) > 1 for trial in step.scored):
        return
    name, title = step.objective[0], f"What mattered in {step.name}"
    found = dict(list(importances(step.scored, name).items())[:_MOST_BARS])
    if len(step.scored) < FEWEST_TRIALS:
        yield Chart(title=title, note=f"It takes {FEWEST_TRIALS} trials with a result to tell.")
    elif not any(share > 0.01 for share in found.values()):
        yield Chart(title=title, note=f"No single parameter predicts {name} in these {len(step.scored):,} trials.")
    else:
        bars = {
            "type": "bar",
            "orientation": "h",
            "marker": {"color": MAIN},
            "hoverinfo": "text",
            "textposition": "none",
        }
        ticks = [label(key if len(key) <= 22 else f"…{key[-21:]}") for key in found]
        texts = [f"{label(key)}: {share:.0%}" for key, share in found.items()]
        yield Chart(
            title=title,
            note=f"The share of the ranking by {name} that only each predicts. Joint effects do not show.",
            data=[bars | {"x": list(found.values()), "y": list(range(len(found))), "text": texts}],
            layout={
                "xaxis": {"tickformat": ".0%", "rangemode": "tozero"},
                "yaxis": {"tickvals": list(range(len(found))), "ticktext": ticks, "autorange": "reversed"},
                "showlegend": False,
            },
            height=min(max(70 + 40 * len(found), 160), 360),
        )


def _result_axis(step: Step) -> dict[str, Any]:
    assert step.objective is not None
    name, way = step.objective
    return axis(f"{name} ({_WAYS[way]})", [trial.performance[name] for trial in step.scored])


def _clouds(trials: Sequence[TrialRecord], across: Callable[[TrialRecord], float], name: str) -> list[dict[str, Any]]:
    size = 7 if len(trials) < 200 else 4
    groups = {
        "finished": ([trial for trial in trials if trial.status is Status.FINISHED], "circle"),
        "cut short": ([trial for trial in trials if trial.status is not Status.FINISHED], "circle-open"),
    }
    return [
        _points(kind, members, across, name) | {"marker": {"color": MUTED, "size": size, "symbol": symbol}}
        for kind, (members, symbol) in groups.items()
        if members
    ]


def _chosen(step: Step, trials: Sequence[TrialRecord], across: Callable[[TrialRecord], float], name: str) -> Any:
    best = [trial for trial in trials if trial.id in step.record.best[:1]]
    return _points("chosen", best, across, name) | {"marker": {"color": SECOND, "size": 15, "symbol": "star"}}


def _points(
    kind: str, trials: Sequence[TrialRecord], across: Callable[[TrialRecord], float], name: str
) -> dict[str, Any]:
    return {
        "name": kind,
        "mode": "markers",
        "x": [across(trial) for trial in trials],
        "y": [trial.performance[name] for trial in trials],
        "text": [_hover(trial, name) for trial in trials],
        "hoverinfo": "text",
    }


def _hover(trial: TrialRecord, name: str) -> str:
    values = [(name, trial.performance[name]), *list(shown_metrics(trial.hps).items())[:_HPS_SHOWN]]
    return "<br>".join([f"trial {trial.id}", *(label(f"{key} = {show_value(value)}") for key, value in values)])
