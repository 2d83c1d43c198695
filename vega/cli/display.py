"""Printing a task's progress, results and status, and comparisons of tasks."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vega.cli.output import print_line, print_table
from vega.errors import InputError
from vega.inference.export_folder import Export, export_table, exports_in
from vega.report.gain import Comparison
from vega.report.progress import LineProgress, Progress
from vega.report.records import TimeLeft, passed_on
from vega.report.server import ReportServer
from vega.report.status import status_rows, task_status
from vega.report.text import counted, show_hps, show_left, show_seconds, show_value, show_values, shown_metrics
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder, weights_name

_MODELS_SHOWN = 10
_TRIALS_SHOWN = 15
_DECISIONS_SHOWN = 5
_LONGEST_CELL = 40


def in_notebook() -> bool:
    """Tell whether this process is the kernel of a notebook."""
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")  # type: ignore[union-attr]


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Yield the listener that shows a run: live progress bars on a terminal or in a notebook, and else plain lines."""
    if in_notebook():
        from vega.cli.notebook import NotebookProgress

        with NotebookProgress() as bars:
            yield bars
    elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from vega.cli.live import LiveProgress

        with LiveProgress() as live:
            yield live
    else:
        yield LineProgress(print_line)


def show_results(task_dir: Path) -> None:
    """Print each step's best models, and where their files are."""
    from vega.inference.best_model import BestModel  # it imports NumPy, which `vega status` can do without

    status = task_status(task_dir, only_best=True)
    for step in status["steps"]:
        _show_models(status, step)
    print_line(f"\nTask folder: {nearby(task_dir)}")
    if (page := TaskFolder(task_dir).page).exists():
        print_line(f"Report: {nearby(page)}")
    with ReportServer(task_dir) as reports:
        if (answer := BestModel.of(reports)) and answer.command:
            print_line(f"To use the best model: {answer.command}")


def show_answer(task_dir: Path) -> None:
    """Print the closing lines of `vega fit`: the file to ship, how good it is, and how to use it."""
    from vega.inference.best_model import BestModel
    from vega.report.answer import answer_of

    with ReportServer(task_dir) as reports:
        best = BestModel.of(reports)
        assert best is not None  # the pipeline ends with an export, which fails without a model
        print_line("\n".join(["", *answer_of(reports, best).lines()]))
    if (page := TaskFolder(task_dir).page).exists():
        print_line(f"Report: {nearby(page)}")
    if best.command:
        print_line(f"To predict: {best.command}")


def show_export(export: Export) -> None:
    """Print an export's folder, and how each of its files did on the validation data."""
    items = counted(export.card["checked_on"], "validation item")
    title = f"\nExport of model {export.card['id']}, checked on {items}: {nearby(export.folder)}"
    print_table(title, *export_table(export))
    for line in export.notes:
        print_line(line)


def show_status(status: dict[str, Any]) -> None:
    """Print the result of `task_status`: each step with its last trials and its best models."""
    facts = [status["status"]]
    if status["budget_seconds"]:
        facts.append(f"{show_seconds(status['seconds'])} spent of {show_seconds(status['budget_seconds'])}")
    if status["seconds_left"] is not None:
        step, run, whole = (status[key] for key in ("step_seconds_left", "seconds_left", "seconds_left_is_whole"))
        facts.append(show_left(TimeLeft(step=step, run=run, whole=whole, at=0)))
    print_line(f"Task {status['task_id']}: {'; '.join(facts)}")
    for step in status["steps"]:
        trials = step["trials"]
        counts = ", ".join(f"{count} {name}" for name, count in Counter(trial["status"] for trial in trials).items())
        planned = f" of {step['planned_trials']} planned" if (step["planned_trials"] or 0) > len(trials) else ""
        so_far = f" after {show_seconds(step['seconds'])}; {counts}{planned}" if trials else ""
        print_line(f"\n{step['name']}: {step['status']}{so_far}")
        if step["message"]:
            print_line(f"  {step['message']}")
        title, shown = status_rows(step, _TRIALS_SHOWN)
        rows = [_trial_row(trial) for trial in shown]
        if rows:
            print_table(title, ["trial", "status", "epochs", "time", "result", "hyperparameters"], rows)
        for decision in step.get("decisions", [])[-_DECISIONS_SHOWN:]:
            print_line(f"[{step['name']}] {decision['reason']}")
        _show_models(status, step)


def _trial_row(trial: dict[str, Any]) -> list[object]:
    result = (trial["error"] or show_values(trial["performance"])).partition("\n")[0]
    time = show_seconds(trial["seconds"])
    return [trial["id"], trial["status"], trial["epochs"], time, result, show_hps(trial["hps"])]


def _show_models(status: dict[str, Any], step: dict[str, Any]) -> None:
    trials = {trial["id"]: trial for trial in step["trials"]}
    models = [trials[trial] for trial in step["best"][: 1 if step["type"] == "SweepPipeStep" else _MODELS_SHOWN]]
    folder = TaskFolder(Path(status["task_dir"])).step_output(step["name"])
    with suppress(InputError):  # an export that was damaged since is named when it is used
        for export in exports_in(folder)[:_MODELS_SHOWN]:
            show_export(export)
    if not models or passed_on(step["message"]):
        return
    scored = (name for name in step["objectives"] if any(name in model["performance"] for model in models))
    names = dict.fromkeys([*scored, *(name for m in models for name in shown_metrics(m["performance"]))])
    main = [name for name in names if name in step["objectives"] or not name.endswith("loss") or len(names) < 5]
    more = f", the first {len(models)} of {len(step['best'])}" if len(models) < len(step["best"]) else ""
    rows = [[model["id"], *(model["performance"].get(name) for name in main)] for model in models]
    print_table(f"\nBest of {step['name']}{more}", ["model", *main], rows)
    for model in models:
        weights, hps = folder / weights_name(model["id"]), f"hps_{model['id']}.json"
        print_line(f"  {model['id']}: {nearby(weights if weights.exists() else folder / hps)}")
        if model["hps"]:
            print_line(f"  {' ' * len(str(model['id']))}  {show_hps(model['hps'])}")
    if step["comparison"]:
        _show_baselines(step["name"], Comparison.from_json(step["comparison"]))


def _show_baselines(step: str, comparison: Comparison) -> None:
    title = "Was the search worth it?" if comparison.baselines else "Over several seeds"
    rows = [[group.name, group.summary] for group in comparison.groups]
    print_table(f"\n{title}", [f"in {step}", f"{comparison.metric}, mean ± deviation"], rows)
    for group in comparison.baselines:
        print_line(group.sentence)


def show_task_comparison(comparison: dict[str, Any]) -> None:
    """Print the result of `compare_tasks` as tables with a column for each task."""
    tasks = comparison["tasks"]
    headers = ["", *(task["name"] for task in tasks)]
    main_metrics = [task["metric"] for task in tasks if task["metric"]]
    metrics = dict.fromkeys([*main_metrics, *(name for task in tasks for name in task["performance"])])
    rows = [
        ["status", *(task["status"] for task in tasks)],
        ["time", *(show_seconds(task["seconds"]) for task in tasks)],
        ["trials", *(task["trials"] for task in tasks)],
        ["best", *(f"{task['model']} of {task['step']}" if task["step"] else "" for task in tasks)],
        *([name, *(_cell(task["performance"].get(name)) for task in tasks)] for name in metrics),
    ]
    print_table("", headers, rows)
    for title, part in (("Chosen values", "hps"), ("Settings that differ", "settings")):
        if keys := dict.fromkeys(key for task in tasks for key in task[part]):
            print_table(f"\n{title}", headers, [[key, *(_cell(task[part].get(key)) for task in tasks)] for key in keys])


def _cell(value: object) -> int | str:
    if type(value) is int:
        return value
    text = "" if value is None else show_value(value)
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."
