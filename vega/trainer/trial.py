"""What a function trainer is handed."""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from vega.config.attributes import Config
from vega.config.node import Node
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.job import JobContext
from vega.trainer.reported import as_metrics
from vega.trainer.saved_state import SavedState

_ENDING_EPOCHS = 0.25  # the time that is kept for what follows the loop, unless that is known to be more


class CutShort(BaseException):
    """Unwinds a function that counts its epochs itself, when its time is up."""


class Epochs(Sequence[int]):
    """A range that seeds the global generators as each epoch begins, so a resumed epoch draws the same numbers."""

    def __init__(self, numbers: range, seed: int, goes_on: Callable[[int], bool]) -> None:
        self._numbers, self._seed, self._goes_on = numbers, seed, goes_on
        self.start, self.stop = numbers.start, numbers.stop
        self._current: int | None = None

    def __iter__(self) -> Iterator[int]:
        for epoch in self._numbers:
            seed_globals(derive_seed(self._seed, "epoch", epoch))
            self._current = epoch
            yield epoch
            if not self._goes_on(epoch):
                return

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, epoch: object) -> bool:
        return epoch in self._numbers

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> range: ...
    def __getitem__(self, index: int | slice) -> int | range:
        return self._numbers[index]

    def __eq__(self, other: object) -> bool:
        return self._numbers == getattr(other, "_numbers", other)

    def __repr__(self) -> str:
        return repr(self._numbers)


class Trial:
    """One run of a function trainer.

    id, seed: the trial's number, and a seed that depends only on the task's seed, the step and that number.
    hps, desc: the flat hyperparameters, and the network description if the step has one.
    weights: the file that an earlier step left for this model, or None.
    epochs: the epochs to run now, out of `total_epochs`. After a pause or an interruption they start above 0.
    """

    def __init__(self, context: JobContext, section: Node, seed: int, total_epochs: int) -> None:
        job = context.job
        self.id, self.seed, self.weights = job.trial, seed, job.weights
        self.hps: dict[str, Any] = copy.deepcopy(job.hps)
        self.desc: dict[str, Any] = copy.deepcopy(job.desc)
        self.total_epochs = total_epochs
        self._asked_epochs = math.inf if job.most_epochs == total_epochs else total_epochs
        self._context, self._section = context, section
        self._state = SavedState(context.folder) if context.setup.folder else None
        # The last epoch always runs, since what follows the loop may need its variables.
        self._stop = min(job.pause_at or total_epochs, total_epochs)
        start = max(job.history, default=-1) + 1
        start -= start == self._stop
        if self._state and job.attempt > 1:
            start = self._state.restore(start)
        self._history: dict[int, Metrics] = {epoch: m for epoch, m in job.history.items() if epoch < start}
        self._start, self._timed, self._lap_ended = start, start - 1, 0.0
        if job.allowance and job.allowance.expected.train:
            self._fit(start, job.allowance.expected.train, job.allowance.expected.setup)
        self.epochs = Epochs(range(start, self._stop), seed, self._goes_on)

    @cached_property
    def dir(self) -> Path:
        """The trial's folder. After an interruption it is as it was at the last `report`."""
        self._context.folder.mkdir(parents=True, exist_ok=True)
        return self._context.folder

    @cached_property
    def config(self) -> Config:
        """The step's sections, with this trial's hyperparameters in place."""
        return Config(self._section.plain())

    def report(self, epoch: int, **metrics: Any) -> None:
        """Record an epoch's metrics. Save any state in `dir` first. Does not return if the trial is stopped."""
        self._report(epoch, metrics)

    def _report(self, epoch: int, metrics: Metrics) -> None:
        if (epoch := operator.index(epoch)) < 0:
            raise ValueError(f"epochs count from 0, got {epoch}")
        if self.epochs._current == epoch - 1:  # counted from 1, which must not make a resume skip an epoch
            epoch -= 1
        if epoch >= self.total_epochs and self.total_epochs < self._asked_epochs:
            raise CutShort
        self._history[epoch] = as_metrics(metrics)
        saved = self._state is not None and epoch + 1 != self._stop and self._state.save(epoch + 1)
        self._goes_on(epoch)
        self._context.report(epoch, self._history[epoch], self.total_epochs)
        if saved and self._state:
            self._state.forget_before(epoch + 1)

    def _goes_on(self, epoch: int) -> bool:
        """Time an epoch that has ended, and tell whether there is to be another."""
        stopwatch, job = self._context.stopwatch, self._context.job
        if epoch > self._timed:
            self._timed, lap, self._lap_ended = epoch, stopwatch.elapsed - self._lap_ended, stopwatch.elapsed
            laps = epoch + 1 - self._start
            # A function that reports more epochs than it was given has its own idea of them.
            stopwatch.switch("train", lap=laps <= max(self.total_epochs - self._start, 1))
            if laps == 1:
                stopwatch.move(lap, "setup", "train")
            elif laps == 2:  # only now can the first epoch be told from the function's own setting up
                stopwatch.move(max(0.0, self._lap_ended - 2 * lap), "train", "setup")
            if job.probe and stopwatch.has_seen_enough and (laps > 1 or lap > job.probe.patience / 3):
                self._stop = self.total_epochs = min(epoch + 1, self.total_epochs)
            if job.allowance and epoch + 1 < self._stop:
                self._fit(epoch + 1, max(lap, job.allowance.expected.train if laps == 1 else 0.0), ended=True)
        return epoch + 1 < self._stop

    def _fit(self, done: int, epoch_seconds: float, setup: float = 0.0, ended: bool = False) -> None:
        """Lower the length to what there is time for."""
        allowance = self._context.job.allowance
        assert allowance is not None
        reserve = setup + max(allowance.expected.ending, _ENDING_EPOCHS * epoch_seconds)
        # A function that counts its epochs itself is stopped only at the report after its last.
        reserve += epoch_seconds * (ended and self.epochs._current is None)
        affordable = max(int((self._context.seconds_left - reserve) / max(epoch_seconds, 1e-6)), 0 if ended else 1)
        # One slow epoch must not decide the length, so once under way it is lowered by a third of the gap at a time.
        gap = max(0, self._stop - done - affordable)
        self._stop -= gap if not ended or affordable <= 1 else gap // 3
        self.total_epochs = self._stop

    def _close(self) -> tuple[dict[int, Metrics], bool]:
        """Once the function has returned, return every epoch's metrics and whether the trial has only paused."""
        stopwatch = self._context.stopwatch
        stopwatch.switch("ending")
        if self._timed >= self._start:
            stopwatch.move(stopwatch.elapsed - self._lap_ended, "train", "ending")
        if self._context.job.probe:
            kept = sum(path.stat().st_size for path in self._context.folder.glob("*") if path.is_file())
            stopwatch.note_size("weights_bytes", kept)
            stopwatch.note_size("checkpoint_bytes", kept * (self._timed > self._start))
        done = max([*self._history, -1 if self.epochs._current is None else self.epochs._current]) + 1
        paused = self._stop <= done < self.total_epochs  # not if it ignored `epochs`, or broke off
        if self._state and done and (paused or self._context.job.may_continue):
            self._state.save(done)
        return self._history, paused
