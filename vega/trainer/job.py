"""A unit of work for a trainer, and the messages that it sends back to the driver."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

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
    SEARCH = "search"  # never sees the test split
    TRAIN = "train"
    SWEEP = "sweep"  # a training whose hyperparameters are its own, and which is timed
    EVALUATE = "evaluate"

    @property
    def inherits(self) -> bool:
        """Its trials are an earlier step's models. They are few, so their checkpoints are kept."""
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
        """Of every trial, and not only of the chosen."""
        return self.role.inherits or not self.general.clean_worker_dir


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Makes a job run only as much as it takes to time it."""

    seconds: float  # of training
    patience: float  # for a trainer that may not let itself be shortened


@dataclass(frozen=True, kw_only=True)
class TimeLimit:
    """The time in which a job is to finish, by shortening its training if need be."""

    seconds: float  # from when it is submitted, so a worker's own start counts
    expected: Timing

    def less(self, seconds: float) -> "TimeLimit":
        return TimeLimit(seconds=self.seconds - seconds, expected=self.expected)


@dataclass(frozen=True, kw_only=True)
class Job:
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
    on_the_clock: bool = False  # under a budget, where speed matters more than repeatable sums
    probe: Probe | None = None

    def length(self, configured_epochs: int) -> int:
        epochs = self.total_epochs or configured_epochs
        return min(epochs, self.most_epochs or epochs)

    def less_start_up(self, born: float | None) -> "Job":
        """A process's first job pays for the time since `born`, on the monotonic clock."""
        return (
            replace(self, time_limit=self.time_limit.less(time.monotonic() - born))
            if self.time_limit and born
            else self
        )


@dataclass(frozen=True)
class Started:
    seed: int
    total_epochs: int
    timeout: float | None


@dataclass(frozen=True)
class EpochEnded:
    """The only message that waits for a reply, which comes once the epoch is on record: true to stop."""

    epoch: int
    metrics: Metrics
    timing: Timing | None = None  # of the job so far
    total_epochs: int | None = None  # if its allowance has changed that


@dataclass(frozen=True)
class Finished:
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
    error: str
    traceback: str | None = None

    @property
    def spoils_its_worker(self) -> bool:
        """Every later trial in that process would fail too."""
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
    setup: StepSetup
    job: Job
    send: Callable[[Message], bool]
    cache: Cache  # lives as long as the worker
    stopwatch: Stopwatch
    ranks: Collectives = field(default_factory=Collectives)
    scratch: Path | None = None  # for its files, instead of the trial's folder

    @property
    def seconds_left(self) -> float:
        return self.job.time_limit.seconds - self.stopwatch.elapsed if self.job.time_limit else math.inf

    @property
    def timing_lock(self) -> TimingLock:
        """Ranks stay out of it, since they wait for each other."""
        timing_lock = self.cache.timing_lock
        if self.setup.folder and self.ranks.size == 1:
            timing_lock.join(self.setup.folder)
        return timing_lock

    @property
    def folder(self) -> Path:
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
