"""Learning curves for TensorBoard."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from vega.errors import describe
from vega.report.progress import Progress
from vega.report.ranking import is_finite
from vega.report.records import Metrics, TrialRecord
from vega.report.text import shown_metrics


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
