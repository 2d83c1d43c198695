"""The events that a run reports as it goes, and the listeners that turn them into log lines and TensorBoard curves."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from vega.errors import describe
from vega.report.ranking import is_finite
from vega.report.records import Metrics, Status, StepRecord, TimeLeft, TrialRecord
from vega.report.text import printable, show_hps, show_left, show_seconds, show_values, shown_metrics

_LEFT_SECONDS = 15  # between lines that give the time left


class Progress:
    """A listener to the events of a run. This one ignores them all, and a subclass overrides those that it shows."""

    def note(self, text: str) -> None:
        """Show a line of information to the user."""

    def warning(self, text: str) -> None:
        """Show a line that even a quiet run shows."""

    def task_started(self, folder: Path, log_level: str) -> None:
        """Called once, when the driver has created and locked the task's folder."""

    def step_started(self, step: StepRecord, earlier: Iterable[TrialRecord]) -> None:
        """Called before a step's first trial, with the trials that earlier runs have left it."""

    def trial_started(self, step: str, trial: TrialRecord) -> None:
        """Called when a trial starts, or goes on after a pause."""

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        """Called with the metrics of each epoch of a trial."""

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        """Called when a trial has finished, failed, been stopped or been paused."""

    def time_left(self, step: str, left: TimeLeft) -> None:
        """Called with each new forecast of the time that is left."""

    def step_ended(self, step: StepRecord) -> None:
        """Called when a step has ended, in whatever way."""


class ProgressGroup(Progress):
    """Passes each event on to several displays."""

    def __init__(self, *displays: Progress) -> None:
        for event in (name for name in vars(Progress) if not name.startswith("_")):
            setattr(self, event, partial(self._call_each, [getattr(display, event) for display in displays]))

    @staticmethod
    def _call_each(methods: list[Callable[..., None]], *arguments: object) -> None:
        for method in methods:
            method(*arguments)


class LineProgress(Progress):
    """Writes events as plain lines, for a pipe or the log. With `brief`, it writes only warnings and failures."""

    def __init__(self, write: Callable[[str], object], brief: bool = False) -> None:
        self._write, self._brief = write, brief
        self._left_shown = 0.0
        self._errors_seen: dict[tuple[str, str], int] = {}

    def task_started(self, folder: Path, log_level: str) -> None:
        self._brief = self._brief or log_level not in ("debug", "info")

    def note(self, text: str) -> None:
        if not self._brief:
            self._write(printable(text))

    def warning(self, text: str) -> None:
        self._write(printable(text))

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        if trial.total_epochs != 1:  # or else the line of its end says the same
            shown = f": {show_values(metrics)}" if metrics else ""
            self.note(f"[{step}] trial {trial.id} epoch {trial.epochs}/{trial.total_epochs}{shown}")

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        label = f"[{step}] trial {trial.id} {trial.status}"
        settings = f" | {show_hps(trial.hps)}" if trial.hps else ""
        if trial.status is Status.FAILED:
            first = self._errors_seen.setdefault((step, trial.error or ""), trial.id)
            reason = (trial.error or "").partition("\n")[0] if first == trial.id else f"as trial {first} did"
            self.warning(f"{label}: {reason}{settings}")
        else:
            self.note(f"{label} in {show_seconds(trial.seconds)}: {show_values(trial.performance)}{settings}")

    def time_left(self, step: str, left: TimeLeft) -> None:
        if time.time() - self._left_shown > max(_LEFT_SECONDS, left.run / 50):
            self._left_shown = time.time()
            self.note(f"[{step}] {show_left(left)}")

    def step_ended(self, step: StepRecord) -> None:
        self.note(f"[{step.name}] {step.status} after {show_seconds(step.seconds)}")


class TensorBoardLog(Progress):
    """Writes each trial as a TensorBoard run, in `<step>/<trial>`. A fault here does not stop the pipeline."""

    def __init__(self, folder: Path, display: Progress) -> None:
        self._folder, self._display = folder, display
        self._writers: dict[tuple[str, int], Any] = {}
        self._has_failed = False

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        self._write(step, trial, "", metrics)

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._write(step, trial, "result/", trial.performance)
        self._close((step, trial.id))

    def close(self) -> None:
        """Close the files of the trials that have not ended."""
        for key in list(self._writers):
            self._close(key)

    def _write(self, step: str, trial: TrialRecord, prefix: str, metrics: Metrics) -> None:
        from tensorboard.summary import Writer

        values = {name: value for name, value in shown_metrics(metrics).items() if is_finite(value)}
        if self._has_failed or not values:
            return
        try:
            if (key := (step, trial.id)) not in self._writers:
                self._writers[key] = Writer(str(self._folder / step / str(trial.id)))
            for name, value in values.items():
                self._writers[key].add_scalar(prefix + name, float(value), step=trial.epochs)
            self._writers[key].flush()
        except Exception as error:
            self._has_failed = True
            self._display.warning(f"warning: nothing more is written for TensorBoard: {describe(error)}")

    def _close(self, key: tuple[str, int]) -> None:
        if writer := self._writers.pop(key, None):
            with suppress(Exception):
                writer.close()
