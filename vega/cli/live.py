"""The live progress bars of a running step. This module and rich are imported only for a terminal or a notebook."""

import time
from collections.abc import Callable, Iterable

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from vega.report.progress import LineProgress
from vega.report.ranking import rank_key
from vega.report.records import Metrics, Status, StepRecord, TimeLeft, TrialRecord
from vega.report.text import printable, show_hps, show_left, show_seconds, show_values

_RUNNING_SHOWN = 12


class ProgressBars(LineProgress):
    """Follows the running step and its trials, for a subclass to draw. Notes and failures are written as lines."""

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__(write)
        self._step: StepRecord | None = None
        self._running: dict[int, tuple[TrialRecord, Metrics]] = {}
        self._ended: dict[int, Status] = {}
        self._best: TrialRecord | None = None
        self._left: TimeLeft | None = None
        self._begun = time.monotonic()
        self._idle_text = "checking the pipeline and its data"

    def _changed(self) -> None:
        """Called when there is something new to draw."""

    def step_started(self, step: StepRecord, earlier: Iterable[TrialRecord]) -> None:
        self._running, self._ended, self._best, self._left = {}, {}, None, None
        self._begun = time.monotonic() - step.seconds
        self._step = step
        for trial in earlier:
            self._count(trial)
        self._changed()

    def trial_started(self, step: str, trial: TrialRecord) -> None:
        self._ended.pop(trial.id, None)
        self._running[trial.id] = trial, {}
        self._changed()

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        self._running[trial.id] = trial, metrics
        self._changed()

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._running.pop(trial.id, None)
        self._count(trial)
        if trial.status is Status.FAILED:
            super().trial_ended(step, trial)
        self._changed()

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
        columns = [*(Column(no_wrap=True) for _ in range(3)), Column(overflow="ellipsis", no_wrap=True, ratio=1)]
        grid = Table.grid(*columns, padding=(0, 2), expand=True)
        elapsed = show_seconds(time.monotonic() - self._begun)
        if left := self._left:
            elapsed += f", {show_left(left.now())}"
        grid.add_row(Text(step.name, style="bold"), ProgressBar(step.planned_trials, len(ended), 20), count, elapsed)
        for trial, metrics in list(self._running.values())[:_RUNNING_SHOWN]:
            bar = ProgressBar(trial.total_epochs, trial.epochs, 20, complete_style="cyan")
            epochs = f"{trial.epochs}/{trial.total_epochs} epochs"
            grid.add_row(f"  trial {trial.id}", bar, epochs, _line(show_values(metrics)))
        if best is None:
            return grid
        scores = show_values({name: best.performance.get(name) for name in step.objectives})
        return Group(grid, _line(f"  best so far: trial {best.id}, {scores} | {show_hps(best.hps)}", "green"))


class LiveProgress(ProgressBars):
    """Redraws the bars in place on a terminal, while the lines scroll past."""

    def __init__(self) -> None:
        super().__init__(lambda line: self._live.console.print(Text(line), soft_wrap=True))
        self._live = Live(get_renderable=self._render, transient=True, refresh_per_second=4)

    def __enter__(self) -> "LiveProgress":
        self._live.start(refresh=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
