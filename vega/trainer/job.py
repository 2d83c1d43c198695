"""A unit of work for a trainer, and the messages that it sends back to the driver."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol, Self

from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.errors import RunFailed
from vega.report.records import Metrics, Objectives
from vega.storage.layout import TaskFolder
from vega.trainer.cache import Cache
from vega.trainer.distribution import Collectives
from vega.trainer.latency import TimingLock
from vega.trainer.metrics import require_finite
from vega.trainer.timing import Stopwatch, Timing


class Role(StrEnum):
    """What a step runs its trials for, which decides the data that they see and the files that are kept."""

    SEARCH = "search"  # never sees the test split
    TRAIN = "train"
    SWEEP = "sweep"  # a training whose hyperparameters are its own, and which is timed
    EVALUATE = "evaluate"

    @property
    def inherits(self) -> bool:
        """Whether the trials are an earlier step's models. Those are few, so their checkpoints are kept."""
        return self in (Role.TRAIN, Role.EVALUATE)


@dataclass(frozen=True, kw_only=True)
class StepSetup:
    """What all jobs of a step share."""

    name: str
    role: Role
    section: Node
    general: GeneralSettings
    objectives: Objectives
    folder: TaskFolder | None
    limited: Collection[str] = ()  # further metrics that the search needs, for a constraint or a target

    @property
    def keeps_files(self) -> bool:
        """Whether every trial's files are kept, and not only those of the chosen ones."""
        return self.role.inherits or not self.general.clean_worker_dir


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Makes a job run only as much as it takes to time it."""

    seconds: float  # of training
    patience: float  # the timeout for a trainer that may not let itself be shortened


class TimeLimit(Protocol):
    """What a trainer asks of the budget, which answers for one job. `elapsed` is always the job's seconds so far."""

    def seconds_left(self, elapsed: float) -> float:
        """Return the time until the job must have ended."""

    def after(self, seconds: float) -> Self:
        """Return the limit that is left once so many seconds have passed."""

    def for_fold(self, elapsed: float, folds_left: int) -> Self:
        """Return the limit for the next fold of a cross-validation."""

    def steps_left(self, elapsed: float, step: float, per_epoch: int = 1, index: int = 0, pause: float = 0.0) -> float:
        """Return how many more training steps fit, from the one at `index` of an epoch's `per_epoch`.

        `step` and `pause` are the measured seconds of one step and between two epochs, or 0 until they are known.
        """

    def epochs_to_plan(self, elapsed: float, wanted: int) -> int:
        """Return how many of the wanted epochs a trainer that cannot split an epoch is to set out on."""

    def epochs_to_go(self, elapsed: float, wanted: int, last_epoch: float, *, is_first: bool, overruns: bool) -> int:
        """Revise that count after an epoch of `last_epoch` seconds. A trainer that `overruns` stops an epoch late."""

    def allows_generation(self, elapsed: float, spent: float) -> bool:
        """Tell whether a search between epochs, which has `spent` so many seconds, may run another generation."""

    def allows_scoring(self, elapsed: float, each: float, kept: int) -> bool:
        """Tell whether to score another network, at `each` seconds, when the `kept` best are still to be saved."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One stretch of a trial on one worker: from its start or its last checkpoint, to a pause or its end."""

    trial: int
    seed: int
    attempt: int = 1
    hps: dict[str, Any] = field(default_factory=dict)
    desc: dict[str, Any] = field(default_factory=dict)
    weights: Path | None = None  # to start from
    preprocessing: dict[str, Any] = field(default_factory=dict)  # what those weights were trained with
    total_epochs: int | None = None  # instead of `trainer.epochs`
    pause_at: int | None = None  # when so many epochs are done
    may_continue: bool = False  # a later job may lengthen it, so its state must be kept at the end too
    history: dict[int, Metrics] = field(default_factory=dict)  # the epochs that the driver has on record
    most_epochs: int | None = None  # a budget's limit; the schedule keeps its whole length, and is run through faster
    time_limit: TimeLimit | None = None
    under_budget: bool = False  # under a budget, where speed matters more than repeatable sums
    probe: Probe | None = None

    def length(self, configured_epochs: int) -> int:
        """Return the trial's whole number of epochs, given `trainer.epochs`."""
        epochs = self.total_epochs or configured_epochs
        return min(epochs, self.most_epochs or epochs)

    def charged_for_start_up(self, born: float | None) -> "Job":
        """Charge a process's first job for the time since the process was `born`, on the monotonic clock."""
        if not (self.time_limit and born):
            return self
        return replace(self, time_limit=self.time_limit.after(time.monotonic() - born))


@dataclass(frozen=True)
class Started:
    """The first message of a job: the worker has read the trial's settings and begins to train."""

    seed: int
    total_epochs: int
    timeout: float | None


@dataclass(frozen=True)
class EpochEnded:
    """An epoch's metrics. Only this message waits for a reply, which is true if the trial is to stop."""

    epoch: int
    metrics: Metrics
    timing: Timing | None = None  # of the job so far
    total_epochs: int | None = None  # if the time limit has changed that


@dataclass(frozen=True)
class Finished:
    """The result of a job that has reached its trial's end, or its pause."""

    performance: Metrics
    fitted_to: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    paused: bool = False  # then the performance is the latest epoch's, not the best's
    timing: Timing | None = field(default=None, compare=False)
    desc: dict[str, Any] | None = None  # in place of the job's, if a plug-in has changed the network
    clocked: dict[str, Any] = field(default_factory=dict, compare=False)  # further notes, which no two runs share


@dataclass(frozen=True)
class Stopped:
    """The trial has obeyed a reply to stop."""


class TrialStopped(BaseException):
    """Unwinds a trial that its scheduler has stopped. Not an Exception, so that users' handlers let it pass."""


@dataclass(frozen=True)
class Failed:
    """The trial has raised an error, or its worker has crashed."""

    error: str
    traceback: str | None = None

    @property
    def spoils_its_worker(self) -> bool:
        """Whether every later trial in the same process would fail too."""
        return "CUDA error" in self.error


@dataclass(frozen=True)
class Killed:
    """The worker was ended from outside, so the job deserves another go."""

    error: str


@dataclass(frozen=True)
class Halted:
    """No job can run, for instance because the disk is full. No trial is to blame."""

    error: RunFailed


Ending = Finished | Stopped | Failed | Killed | Halted
Message = Started | EpochEnded | Ending


@dataclass(frozen=True)
class JobContext:
    """All that a trainer is given to run one job, and its way of reporting to the driver."""

    setup: StepSetup
    job: Job
    send: Callable[[Message], bool]
    cache: Cache  # lives as long as the worker
    stopwatch: Stopwatch
    ranks: Collectives = field(default_factory=Collectives)
    scratch: Path | None = None  # for its files, instead of the trial's folder

    @property
    def seconds_left(self) -> float:
        """The time until the job's limit, which is infinite without a budget."""
        return self.job.time_limit.seconds_left(self.stopwatch.elapsed) if self.job.time_limit else math.inf

    @property
    def timing_lock(self) -> TimingLock:
        """The lock that keeps other trials still while a network is timed. Ranks do not take it, lest they hang."""
        timing_lock = self.cache.timing_lock
        if self.setup.folder and self.ranks.size == 1:
            timing_lock.join(self.setup.folder)
        return timing_lock

    @property
    def folder(self) -> Path:
        """Where the job keeps its files."""
        if self.scratch:
            return self.scratch
        if self.setup.folder is None:
            raise LookupError("this search keeps no files")
        return self.setup.folder.trial(self.setup.name, self.job.trial)

    def report(self, epoch: int, metrics: Metrics, total_epochs: int | None = None) -> None:
        """Record an epoch, and fail the trial if an objective has stopped being a number."""
        with self.cache.timing_lock.resting():  # the driver may be timing a network
            stop = self.send(EpochEnded(epoch, metrics, self.stopwatch.timing(), total_epochs))
        if stop:
            raise TrialStopped
        require_finite(metrics, [name for name in self.setup.objectives if name in metrics], f" in epoch {epoch + 1}")
