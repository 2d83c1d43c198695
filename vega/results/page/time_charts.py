"""Charts of where the time went, and of what was forecast."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vega.report.records import Status
from vega.report.text import show_seconds
from vega.results.page.chart import BAD, MAIN, MUTED, STEP_COLOURS, Chart, axis, label, time_unit
from vega.results.page.task import Task

_MOST_BARS = 1200


@dataclass(frozen=True)
class _Bar:
    start: float
    end: float
    trial: int
    jobs: int = 1


def timeline(task: Task) -> Iterator[Chart]:
    lanes: dict[tuple[int, bool, int], list[_Bar]] = defaultdict(list)  # by step, failure and worker
    for position, step in enumerate(task.steps):
        for trial in step.ran:
            for worker, start, end in trial.stints:
                begun = task.running_time(start)
                lanes[position, trial.status is Status.FAILED, worker or 0].append(
                    _Bar(begun, begun + end - start, trial.id)
                )
    if not lanes:
        return
    length = max(bar.end for bars in lanes.values() for bar in bars)
    rows = {worker: row for row, worker in enumerate(sorted({worker for *_, worker in lanes}), start=1)}
    is_crowded = sum(map(len, lanes.values())) > _MOST_BARS
    grain = length * min(len(rows) / _MOST_BARS * 4, 0.1) if is_crowded else 0.0
    (unit, unit_name), traces = time_unit(length), dict[int | None, dict[str, Any]]()
    for (position, failed, worker), bars in sorted(lanes.items()):
        name = label(task.steps[position].name)
        colour = BAD if failed else STEP_COLOURS[position % len(STEP_COLOURS)]
        trace = traces.setdefault(None if failed else position, _bars("failed" if failed else name, colour, is_crowded))
        for bar in _joined(bars, 0.0 if failed and len(bars) < _MOST_BARS / len(rows) else grain):
            what = f"trial {bar.trial}" if bar.jobs == 1 else f"{bar.jobs:,} jobs from trial {bar.trial} on"
            trace["base"].append(round(bar.start / unit, 4))
            trace["x"].append(round(max(bar.end - bar.start, length / 1500) / unit, 4))
            trace["y"].append(rows[worker])
            trace["text"].append(f"{name}, {what}: {show_seconds(bar.end - bar.start)}")
    yield Chart(
        title="Workers",
        note="A bar for each job. Gaps are starts of workers, the search's own thinking, and steps without trials."
        + " Short jobs are joined." * is_crowded,
        data=[traces[key] for key in sorted(traces, key=lambda key: key is None)],
        layout={
            "barmode": "overlay",
            "xaxis": axis(unit_name) | {"rangemode": "tozero"},
            "yaxis": axis("worker") | {"autorange": "reversed", "dtick": -(-len(rows) // 12), "showgrid": False},
        },
        height=min(130 + 30 * len(rows), 480),
        is_wide=True,
    )


def _bars(name: str, colour: str, is_crowded: bool) -> dict[str, Any]:
    marker = {"color": colour, "line": {"color": "white", "width": 0 if is_crowded or colour == BAD else 0.5}}
    style = {"type": "bar", "orientation": "h", "width": 0.7, "hoverinfo": "text", "textposition": "none"}
    return style | {"name": name, "marker": marker, "base": [], "x": [], "y": [], "text": []}


def _joined(bars: list[_Bar], grain: float) -> list[_Bar]:
    """Join those that start within one grain of each other."""
    found: list[_Bar] = []
    for bar in sorted(bars, key=lambda bar: bar.start):
        if found and bar.start - found[-1].start < grain:
            found[-1] = replace(found[-1], end=bar.end, jobs=found[-1].jobs + 1)
        else:
            found.append(bar)
    return found


def forecasts(task: Task) -> Iterator[Chart]:
    stored = task.facts.get("forecasts", {})
    first, totals = stored.get("steps", {}), stored.get("totals", [])
    steps = [step.record for step in task.steps if step.name in first]
    title = "Forecast and actual time"
    if not steps:
        yield Chart(title=title, note="No forecast was made. The first comes once a step has run for some seconds.")
        return
    unit, unit_name = time_unit(max(max(step.seconds, first[step.name]["seconds"]) for step in steps))
    made = [
        f"{show_seconds(first[s.name]['seconds'])}, forecast after {show_seconds(first[s.name]['at'])}" for s in steps
    ]
    took = [show_seconds(step.seconds) + " so far" * (step.status is not Status.FINISHED) for step in steps]
    style = {"type": "bar", "x": list(range(len(steps))), "hoverinfo": "text", "textposition": "none"}
    expected = [first[step.name]["seconds"] / unit for step in steps]
    yield Chart(
        title=title,
        note="Each step's first forecast: a budget's plan, or else from the run's first timings.",
        data=[
            style | {"name": "forecast", "y": expected, "text": made, "marker": {"color": MUTED}},
            style | {"name": "actual", "y": [s.seconds / unit for s in steps], "text": took, "marker": {"color": MAIN}},
        ],
        layout={
            "xaxis": {"tickvals": style["x"], "ticktext": [label(step.name, 20) for step in steps]},
            "yaxis": axis(unit_name),
        },
    )
    if len(totals) > 2:
        yield _totals(task, totals)


def _totals(task: Task, totals: list[list[float]]) -> Chart:
    spent = task.facts.get("seconds", 0.0)
    unit, unit_name = time_unit(max(spent, *(total for _, total in totals)))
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
