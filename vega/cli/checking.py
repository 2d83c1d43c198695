"""`vega check`.

Showing an estimate.
`vega ascend-launch`.
"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from vega.ascend.launch import run_ranks
from vega.ascend.launch_plan import LocalRank
from vega.ascend.launch_script import write_launch_script
from vega.budget.estimate import Estimate, StepEstimate
from vega.cli.output import print_json, print_line, print_table
from vega.config.diagnostics import ConfigError, Diagnostics
from vega.config.rank_table import RankTable, Server
from vega.errors import InputError
from vega.pipeline.check import CheckedStep, check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.report.text import counted, printable, show_bytes, show_seconds

_HEADERS = ["step", "workers", "trials", "epochs", "an epoch", "time", "range", "memory", "disk"]
_PARTS = {"startup": "worker start", "data": "data", "setup": "model", "train": "training", "valid": "validation"}


def check_file(file: Path, options: Options, as_json: bool) -> int:
    """Print what was found, and return the exit status."""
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
        listed = [
            {
                "name": s.name,
                "type": s.component.__name__,
                "trials": s.info.planned_trials,
                "objectives": s.info.objectives,
            }
            for s in steps
        ]
        print_json({"ok": not errors, "problems": [problem.to_json() for problem in problems], "steps": listed})
    else:
        for problem in problems:
            print(printable(str(problem)), file=sys.stderr)
        verdict = counted(errors, "error") if errors else f"ok, {counted(len(steps), 'step')}"
        print(
            f"{file}: {verdict}" + (f", {counted(len(problems) - errors, 'warning')}" if len(problems) > errors else "")
        )
    return InputError.exit_status if errors else 0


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


def launch(ranks: Sequence[LocalRank], table: RankTable, server: Server, cmd_file: Path | None) -> None:
    rows = [[rank.device.rank, rank.device.id, _span(rank.cores), str(rank.log)] for rank in ranks]
    title = f"Server {server.id} has {len(ranks)} of {counted(table.size, 'rank')}"
    print_table(title, ["rank", "device", "cores", "log"], rows)
    if cmd_file:
        write_launch_script(ranks, cmd_file)
        print_line(f"Wrote {cmd_file}; nothing was started.")
    else:
        run_ranks(ranks)
        print_line(f"{counted(len(ranks), 'rank')} finished.")


def _span(cores: Sequence[int]) -> str:
    is_run = len(cores) > 1 and cores[-1] - cores[0] == len(cores) - 1
    return f"{cores[0]}-{cores[-1]}" if is_run else ",".join(map(str, cores))
