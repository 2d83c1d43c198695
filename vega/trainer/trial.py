"""What a function trainer is handed."""

import copy
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

from vega.config.attributes import Config
from vega.config.node import Node
from vega.report.records import Metrics
from vega.seeding import derive_seed, seed_globals
from vega.trainer.job import JobContext, as_metrics
from vega.trainer.saved_state import SavedState


class Epochs(Sequence[int]):
    """A range that seeds the global generators as each epoch begins, so a resumed epoch draws the same numbers."""

    def __init__(self, numbers: range, seed: int) -> None:
        self._numbers, self._seed = numbers, seed
        self.start, self.stop = numbers.start, numbers.stop
        self._current: int | None = None

    def __iter__(self) -> Iterator[int]:
        for epoch in self._numbers:
            seed_globals(derive_seed(self._seed, "epoch", epoch))
            self._current = epoch
            yield epoch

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
        self._context, self._section = context, section
        self._state = SavedState(context.folder) if context.setup.folder else None
        # The last epoch always runs, since what follows the loop may need its variables.
        self._stop = min(job.pause_at or total_epochs, total_epochs)
        start = max(job.history, default=-1) + 1
        start -= start == self._stop
        if self._state and job.attempt > 1:
            start = self._state.restore(start)
        self._history: dict[int, Metrics] = {epoch: m for epoch, m in job.history.items() if epoch < start}
        self.epochs = Epochs(range(start, self._stop), seed)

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
        if (epoch := operator.index(epoch)) < 0:
            raise ValueError(f"epochs count from 0, got {epoch}")
        if self.epochs._current == epoch - 1:  # counted from 1, which must not make a resume skip an epoch
            epoch -= 1
        self._history[epoch] = as_metrics(metrics)
        saved = self._state is not None and epoch + 1 != self._stop and self._state.save(epoch + 1)
        self._context.report(epoch, self._history[epoch])
        if saved and self._state:
            self._state.forget_before(epoch + 1)

    def _close(self) -> tuple[dict[int, Metrics], bool]:
        """Once the function has returned, return every epoch's metrics and whether the trial has only paused."""
        done = max([*self._history, -1 if self.epochs._current is None else self.epochs._current]) + 1
        paused = self._stop <= done < self.total_epochs  # not if it ignored `epochs`, or broke off
        if self._state and done and (paused or self._context.job.may_continue):
            self._state.save(done)
        return self._history, paused
