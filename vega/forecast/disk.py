"""Counting what a simulated step would write."""

from vega.costs.timing import Timing
from vega.report.records import Status, TrialRecord

_PAGE = 4096
_LOG_LIMIT = 1000 * _PAGE  # SQLite starts its write-ahead log over at this size
_LOG_PAGES = {"job": 8, "epoch": 2.2, "second": 2}
_TRIAL_BYTES, _EPOCH_BYTES = 2600, 150  # its rows, its JSON files and its line in reports.json


class DiskUse:
    def __init__(self, keeps_checkpoints: bool, keeps_weights: bool, moves_weights: bool = False) -> None:
        self._moves_weights = moves_weights  # to the output folder, rather than copying them
        self._keeps_checkpoints, self._keeps_weights = keeps_checkpoints, keeps_weights
        self._held: dict[int, float] = {}
        self._weights: dict[int, float] = {}
        self._files = self.peak = 0.0
        self.jobs = self.epochs = 0

    def running(self, trial: int, timing: Timing) -> None:
        self.jobs += 1
        self._hold(trial, timing.checkpoint_bytes)

    def ended(self, trial: TrialRecord, timing: Timing) -> None:
        self._weights[trial.id] = timing.weights_bytes if trial.status is Status.FINISHED else 0.0
        self._hold(trial.id, timing.checkpoint_bytes + self._weights[trial.id])
        if trial.status is not Status.PAUSED and not self._keeps_checkpoints:
            self._hold(trial.id, self._weights[trial.id])

    def publish(self, chosen: list[int], scale: float = 1.0) -> tuple[float, float]:
        """Return the most that the step held, and what it leaves. `scale` is the whole over what was simulated."""
        records = _TRIAL_BYTES * len(self._held) + _EPOCH_BYTES * self.epochs
        output = sum(self._weights.get(trial, 0.0) for trial in chosen)
        staying = self._files * scale - (output if self._moves_weights else 0.0)
        kept = staying if self._keeps_weights else 0.0
        return max(self.peak * scale, staying + output) + records * scale, kept + output + records * scale

    def _hold(self, trial: int, size: float) -> None:
        self._files += size - self._held.get(trial, 0.0)
        self._held[trial] = size
        self.peak = max(self.peak, self._files)


def log_bytes(jobs: float, epochs: float, seconds: float) -> float:
    pages = _LOG_PAGES["job"] * jobs + _LOG_PAGES["epoch"] * epochs + _LOG_PAGES["second"] * seconds
    return min(_LOG_LIMIT, (pages + 30) * _PAGE)
