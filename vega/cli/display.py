"""Showing a run's progress, its results and its status.

The live view of the running step.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from vega.cli.output import print_line, print_table
from vega.errors import InputError
from vega.inference.best_model import BestModel
from vega.inference.export_folder import Export, export_table, exports_in
from vega.report.gain import Comparison
from vega.report.progress import Lines, Progress
from vega.report.ranking import rank_key
from vega.report.records import Metrics, Status, StepRecord, TimeLeft, TrialRecord, passed_on
from vega.report.server import ReportServer
from vega.report.status import task_status
from vega.report.text import counted, printable, show_hps, show_left, show_seconds, show_values, shown_metrics
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder, weights_name

_MODELS_SHOWN = 10
_TRIALS_SHOWN = 15
_RUNNING_SHOWN = 12


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        with LiveProgress() as live:
            yield live
    else:
        yield Lines(print_line)


def show_results(task_dir: Path) -> None:
    """Print each step's chosen models, and where they are."""
    status = task_status(task_dir, only_best=True)
    for step in status["steps"]:
        _show_models(status, step)
    print_line(f"\nTask folder: {nearby(task_dir)}")
    if (page := TaskFolder(task_dir).page).exists():
        print_line(f"Report: {nearby(page)}")
    with ReportServer(task_dir) as reports:
        if (answer := BestModel.of(reports)) and answer.command:
            print_line(f"To use the best model: {answer.command}")


def show_export(export: Export) -> None:
    items = counted(export.card["checked_on"], "validation item")
    print_table(
        f"\nExport of model {export.card['id']}, checked on {items}: {nearby(export.folder)}", *export_table(export)
    )


def show_status(status: dict[str, Any]) -> None:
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
        shown = trials[-_TRIALS_SHOWN:]
        rows = [_trial_row(trial) for trial in shown]
        if rows:
            title = f"The last {len(shown)} trials; --json has them all" if len(shown) < len(trials) else ""
            print_table(title, ["trial", "status", "epochs", "time", "result", "hyperparameters"], rows)
        _show_models(status, step)


def _trial_row(trial: dict[str, Any]) -> list[Any]:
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
    names = list(
        dict.fromkeys([*step["objectives"], *(name for m in models for name in shown_metrics(m["performance"]))])
    )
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
        _show_comparison(step["name"], Comparison.from_json(step["comparison"]))


def _show_comparison(step: str, comparison: Comparison) -> None:
    title = "Was the search worth it?" if comparison.baselines else "Over several seeds"
    rows = [[group.name, group.summary] for group in comparison.groups]
    print_table(f"\n{title}", [f"in {step}", f"{comparison.metric}, mean ± deviation"], rows)
    for group in comparison.baselines:
        print_line(group.sentence)


class LiveProgress(Lines):
    """Notes and failures scroll past as lines; trials and epochs are redrawn in place."""

    def __init__(self) -> None:
        self._step: StepRecord | None = None
        self._running: dict[int, tuple[TrialRecord, Metrics]] = {}
        self._ended: dict[int, Status] = {}
        self._best: TrialRecord | None = None
        self._left: TimeLeft | None = None
        self._begun = time.monotonic()
        self._idle_text = "checking the pipeline and its data"
        self._live = Live(get_renderable=self._render, transient=True, refresh_per_second=4)
        super().__init__(lambda line: self._live.console.print(Text(line), soft_wrap=True))

    def __enter__(self) -> "LiveProgress":
        self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def step_started(self, step: StepRecord, earlier: Iterable[TrialRecord]) -> None:
        self._running, self._ended, self._best, self._left = {}, {}, None, None
        self._begun, self._step = time.monotonic() - step.seconds, step
        for trial in earlier:
            self._count(trial)

    def trial_started(self, step: str, trial: TrialRecord) -> None:
        self._ended.pop(trial.id, None)
        self._running[trial.id] = trial, {}

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        self._running[trial.id] = trial, metrics

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._running.pop(trial.id, None)
        self._count(trial)
        if trial.status is Status.FAILED:
            super().trial_ended(step, trial)

    def time_left(self, step: str, left: TimeLeft) -> None:
        self._left = left

    def step_ended(self, step: StepRecord) -> None:
        self._step, self._idle_text = None, ""
        super().step_ended(step)

    def _count(self, trial: TrialRecord) -> None:
        if trial.status is not Status.INTERRUPTED:  # a paused one counts until it is continued
            self._ended[trial.id] = trial.status
        if trial.status is Status.FINISHED and self._step and (objectives := self._step.objectives):
            self._best = min(self._best or trial, trial, key=lambda t: rank_key(t.performance, objectives))

    def _render(self) -> RenderableType:
        # This runs on rich's thread, so it works on copies.
        step, best, ended = self._step, self._best, list(self._ended.values())
        if step is None:
            return Text(self._idle_text, style="dim")
        failed = ended.count(Status.FAILED)
        count = f"{len(ended)}/{step.planned_trials or '?'} trials" + (f", {failed} failed" if failed else "")
        grid = Table.grid(
            *(Column(no_wrap=True) for _ in range(3)),
            Column(overflow="ellipsis", no_wrap=True, ratio=1),
            padding=(0, 2),
            expand=True,
        )
        elapsed = show_seconds(time.monotonic() - self._begun)
        elapsed += f", {show_left(left.now())}" if (left := self._left) else ""
        grid.add_row(Text(step.name, style="bold"), ProgressBar(step.planned_trials, len(ended), 20), count, elapsed)
        for trial, metrics in list(self._running.values())[:_RUNNING_SHOWN]:
            bar = ProgressBar(trial.total_epochs, trial.epochs, 20, complete_style="cyan")
            grid.add_row(
                f"  trial {trial.id}", bar, f"{trial.epochs}/{trial.total_epochs} epochs", _line(show_values(metrics))
            )
        if best is None:
            return grid
        scores = show_values({name: best.performance.get(name) for name in step.objectives})
        return Group(grid, _line(f"  best so far: trial {best.id}, {scores} | {show_hps(best.hps)}", "green"))


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
