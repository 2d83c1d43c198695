"""What `vega check` and `vega estimate` print about a pipeline before it is run."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from vega.budget.estimate import Estimate, StepEstimate
from vega.cli.output import print_json, print_line, print_table
from vega.config.diagnostics import ConfigError, Diagnostics
from vega.errors import InputError
from vega.pipeline.check import CheckedStep, check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.report.text import counted, printable, show_bytes, show_seconds

_HEADERS = ["step", "workers", "trials", "epochs", "an epoch", "time", "range", "memory", "disk"]
_PARTS = {"startup": "worker start", "data": "data", "setup": "model", "train": "training", "valid": "validation"}


def check_file(file: Path, options: Options, as_json: bool) -> int:
    """Print a pipeline's errors and warnings, and return the exit status."""
    diagnostics = Diagnostics(options.strict)
    steps: list[CheckedStep] = []
    try:
        with redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
            steps = check_steps(load_pipeline(file, options, diagnostics), diagnostics, reads_data=False)
    except ConfigError as error:
        for problem in error.problems:
            diagnostics.add(problem)
    problems = diagnostics.problems
    errors = sum(problem.severity == "error" for problem in problems)
    if as_json:
        found = [problem.to_json() for problem in problems]
        print_json({"ok": not errors, "problems": found, "steps": [_listed(step) for step in steps]})
    else:
        for problem in problems:
            print(printable(str(problem)), file=sys.stderr)
        verdict = counted(errors, "error") if errors else f"ok, {counted(len(steps), 'step')}"
        warnings = f", {counted(len(problems) - errors, 'warning')}" if len(problems) > errors else ""
        print(f"{file}: {verdict}{warnings}")
    return InputError.exit_status if errors else 0


def _listed(step: CheckedStep) -> dict[str, object]:
    kind, info = step.component.__name__, step.info
    return {"name": step.name, "type": kind, "trials": info.planned_trials, "objectives": info.objectives}


def show_estimate(estimate: Estimate) -> None:
    """Print a forecast as a table of steps, followed by what was measured and what was assumed."""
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
            parts = [f"{_PARTS.get(part, part)} {_show_millis(took)}" for part, took in step.measured.items() if took]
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
    epoch = _show_millis(step.epoch_seconds) if step.epoch_seconds else ""
    return [step.name, *counts, epoch, show_seconds(step.seconds), _range(step), *sizes]


def _range(estimate: Estimate | StepEstimate) -> str:
    return f"{show_seconds(estimate.low or 0)} to {show_seconds(estimate.high)}" if estimate.high else ""


def _show_millis(seconds: float) -> str:
    return f"{seconds * 1000:.3g}ms" if seconds < 0.9995 else show_seconds(seconds)
