"""Showing an estimate."""

from vega.cli.output import print_line, print_table
from vega.forecast.estimate import Estimate, StepEstimate
from vega.report.text import show_bytes, show_seconds

_HEADERS = ["step", "workers", "trials", "epochs", "an epoch", "time", "range", "memory", "disk"]
_PARTS = {"startup": "worker start", "data": "data", "setup": "model", "train": "training", "valid": "validation"}


def show_estimate(estimate: Estimate) -> None:
    time = show_seconds(estimate.seconds) + ("" if estimate.high else " or more")
    sizes = map(show_bytes, (estimate.peak_memory_bytes, estimate.disk_bytes))
    total = ["in all", "", sum(s.trials or 0 for s in estimate.steps), "", "", time, _range(estimate), *sizes]
    title = f"Plan for a budget of {show_seconds(estimate.budget_seconds)}" if estimate.budget_seconds else ""
    print_table(title, _HEADERS, [*map(_row, estimate.steps), total])
    print_line("")
    for step in estimate.steps:
        if step.unknown:
            print_line(f"{step.name} is unknown: {step.unknown}")
        elif step.measured:
            parts = (f"{_PARTS.get(name, name)} {_fine(value)}" for name, value in step.measured.items() if value)
            device = f"; {show_bytes(step.peak_device_bytes)} on its GPU" if step.peak_device_bytes else ""
            print_line(f"{step.name}, as measured: {', '.join(parts)}{device}")
    for text in estimate.assumptions:
        print_line(f"assumed: {text}")
    for text in estimate.warnings:
        print_line(f"warning: {text}")


def _row(step: StepEstimate) -> list[object]:
    if step.seconds is None:
        return [step.name, "", "", "", "", "unknown", "", "", ""]
    counts = [count or "" for count in (step.workers, step.trials, step.epochs)]
    sizes = [show_bytes(size or 0) for size in (step.peak_memory_bytes, step.disk_bytes)]
    epoch = _fine(step.epoch_seconds) if step.epoch_seconds else ""
    return [step.name, *counts, epoch, show_seconds(step.seconds), _range(step), *sizes]


def _range(estimate: Estimate | StepEstimate) -> str:
    return f"{show_seconds(estimate.low or 0)} to {show_seconds(estimate.high)}" if estimate.high else ""


def _fine(seconds: float) -> str:
    return f"{seconds * 1000:.3g}ms" if seconds < 0.9995 else show_seconds(seconds)
