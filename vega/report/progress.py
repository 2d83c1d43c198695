"""What a run tells whoever watches it.

Learning curves for TensorBoard.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vega.errors import describe
from vega.report.ranking import is_finite
from vega.report.records import Metrics, Status, StepRecord, TimeLeft, TrialRecord
from vega.report.text import printable, show_hps, show_left, show_seconds, show_values, shown_metrics

_LEFT_SECONDS = 15  # between lines that give the time left


class Progress:
    """Ignores everything; displays override what they show."""

    def note(self, text: str) -> None: ...

    def warning(self, text: str) -> None: ...

    def task_started(self, folder: Path, log_level: str) -> None: ...

    def step_started(self, step: StepRecord, earlier: Iterable[TrialRecord]) -> None: ...

    def trial_started(self, step: str, trial: TrialRecord) -> None: ...

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None: ...

    def trial_ended(self, step: str, trial: TrialRecord) -> None: ...

    def time_left(self, step: str, left: TimeLeft) -> None: ...

    def step_ended(self, step: StepRecord) -> None: ...


class Everyone(Progress):
    """Passes each event on to several displays."""

    def __init__(self, *displays: Progress) -> None:
        for event in (name for name in vars(Progress) if not name.startswith("_")):
            setattr(self, event, self._calling([getattr(display, event) for display in displays]))

    @staticmethod
    def _calling(methods: list[Callable[..., None]]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            for method in methods:
                method(*arguments)

        return call


class Lines(Progress):
    """Plain lines, for a pipe or the log. With `brief`, only warnings and failures."""

    def __init__(self, write: Callable[[str], object], brief: bool = False) -> None:
        self._write = write
        self._brief = brief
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
        self.note(f"[{step}] trial {trial.id} epoch {trial.epochs}/{trial.total_epochs}: {show_values(metrics)}")

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        label, settings = (
            f"[{step}] trial {trial.id} {trial.status}",
            f" | {show_hps(trial.hps)}" if trial.hps else "",
        )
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
    """Each trial is one of its runs, in `<step>/<trial>`. The records hold the same, so a fault here stops nothing."""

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
