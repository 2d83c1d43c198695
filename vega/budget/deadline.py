"""The budget's decisions inside one job: how much more training there is time for.

A `Deadline` travels to the worker in its job, so this module must stay quick to import.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from vega.trainer.job import TimeLimit
from vega.trainer.timing import Timing

_MOST_SLOWDOWN = 3.0  # by which the ending is expected to follow the training
_RESERVE_MARGIN = 1.5
_UNTIMED_RESERVE = 0.1  # of the job's time, if nothing is known about its ending
_LEAST_RESERVE_STEPS = 0.25
_SAFETY_SECONDS = 0.1
_MOST_FOR_GENERATIONS = 0.3  # of the time so far


@dataclass(frozen=True, kw_only=True)
class Deadline(TimeLimit):
    """A job's time limit in seconds, with the forecast timing from which its trainer works out when to stop."""

    seconds: float  # from when it is submitted, so a worker's own start counts
    expected: Timing

    def seconds_left(self, elapsed: float) -> float:
        return self.seconds - elapsed

    def after(self, seconds: float) -> Self:
        return replace(self, seconds=self.seconds - seconds)

    def lasting(self, seconds: float) -> "Deadline":
        return Deadline(seconds=seconds, expected=Timing(train=math.inf))  # known, so no time is held in reserve

    def for_fold(self, elapsed: float, folds_left: int) -> Self:
        return replace(self, seconds=(self.seconds - elapsed) / folds_left)

    def steps_left(self, elapsed: float, step: float, per_epoch: int = 1, index: int = 0, pause: float = 0.0) -> float:
        expected = self.expected
        slowdown = min(step * per_epoch / expected.train, _MOST_SLOWDOWN) if step and expected.train else 1.0
        expected_pause = expected.valid + expected.checkpoint
        pause = max(pause, expected_pause * slowdown)
        if expected_pause:  # the ending is mostly scoring too, which may slow down more than training does
            slowdown = min(pause / expected_pause, _MOST_SLOWDOWN)
        if expected.train:
            reserve = (pause + expected.ending * slowdown) * _RESERVE_MARGIN
        else:
            reserve = self.seconds * _UNTIMED_RESERVE
        seconds = self.seconds - elapsed - max(reserve, step * _LEAST_RESERVE_STEPS) - _SAFETY_SECONDS
        if seconds <= 0:
            return 0.0
        if not step:
            return math.inf
        in_this_epoch = min(per_epoch - index, seconds / step)
        epochs, spare = divmod(max(0.0, seconds - in_this_epoch * step), pause + per_epoch * step)
        return in_this_epoch + epochs * per_epoch + max(0.0, spare - pause) / step

    def epochs_to_plan(self, elapsed: float, wanted: int) -> int:
        if not self.expected.train:
            return wanted
        return min(wanted, max(1, int(self.steps_left(elapsed + self.expected.setup, self.expected.train))))

    def epochs_to_go(self, elapsed: float, wanted: int, last_epoch: float, *, is_first: bool, overruns: bool) -> int:
        epoch = max(last_epoch, self.expected.train if is_first else 0.0, 1e-6)
        affordable = int(self.steps_left(elapsed + epoch if overruns else elapsed, epoch))
        gap = max(0, wanted - affordable)
        # One slow epoch must not decide the length, so until the very end only a third of the gap is given up.
        return wanted - (gap if affordable <= 1 else gap // 3)

    def allows_generation(self, elapsed: float, spent: float) -> bool:
        return spent <= _MOST_FOR_GENERATIONS * elapsed

    def allows_scoring(self, elapsed: float, each: float, kept: int) -> bool:
        return self.seconds - elapsed >= (2 + kept) * each
