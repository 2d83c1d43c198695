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
    """The purpose of a step's trials, which decides the data that they see and the files that are kept."""

    SEARCH = "search"  # never sees the test split
    TRAIN = "train"
    SWEEP = "sweep"  # trains with hyperparameters of its own, and measures throughput
    EVALUATE = "evaluate"

    @property
    def inherits(self) -> bool:
        """Whether the trials are an earlier step's models. Those are few, so their checkpoints are kept."""
        return self in (Role.TRAIN, Role.EVALUATE)


@dataclass(frozen=True, kw_only=True)
class StepSetup:
    """The settings that all jobs of a step share, such as its section, objectives and task folder."""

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
    """Marks a job as a probe: a short run that only measures speed and memory, for a forecast."""

    seconds: float  # of training
    patience: float  # the timeout for a trainer that may not let itself be shortened


class TimeLimit(Protocol):
    """One job's share of the time budget, as a trainer queries it. `elapsed` is always the job's seconds so far."""

    def seconds_left(self, elapsed: float) -> float:
        """Return the time until the job must have ended."""

    def after(self, seconds: float) -> Self:
        """Return the limit that is left once `seconds` have passed."""

    def lasting(self, seconds: float) -> "TimeLimit":
        """Return the limit for a training of `seconds` within the job, which has a clock of its own and no ending."""

    def for_fold(self, elapsed: float, folds_left: int) -> Self:
        """Return the limit for the next fold of a cross-validation."""

    def steps_left(self, elapsed: float, step: float, per_epoch: int = 1, index: int = 0, pause: float = 0.0) -> float:
        """Return how many more training steps fit, from the one at `index` of an epoch's `per_epoch`.

        `step` and `pause` are the measured seconds of one step and between two epochs, or 0 until they are known.
        """

    def epochs_to_plan(self, elapsed: float, wanted: int) -> int:
        """Return how many of the `wanted` epochs to plan for, in a trainer that cannot stop within an epoch."""

    def epochs_to_go(self, elapsed: float, wanted: int, last_epoch: float, *, is_first: bool, overruns: bool) -> int:
        """Return how many more epochs to run, after one of `last_epoch` seconds. `overruns`: it stops an epoch late."""

    def allows_generation(self, elapsed: float, spent: float) -> bool:
        """Tell whether CARS, whose evolution has taken `spent` seconds so far, has time for another generation."""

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
    lineage: dict[str, Any] = field(default_factory=dict)  # their origin and temperature, and what they have seen
    total_epochs: int | None = None  # instead of `trainer.epochs`
    pause_at: int | None = None  # when so many epochs are done
    may_continue: bool = False  # a later job may lengthen it, so its state must be kept at the end too
    history: dict[int, Metrics] = field(default_factory=dict)  # the epochs that the driver has on record
    most_epochs: int | None = None  # a budget's limit; the schedule keeps its whole length, and is run through faster
    time_limit: TimeLimit | None = None
    under_budget: bool = False  # if so, speed matters more than exact reproducibility
    probe: Probe | None = None

    def length(self, configured_epochs: int) -> int:
        """Return the trial's whole number of epochs, given `trainer.epochs`."""
        epochs = self.total_epochs or configured_epochs
        return min(epochs, self.most_epochs or epochs)

    def charged_for_start_up(self, born: float | None) -> "Job":
        """Return the job with the process's start-up time deducted from its limit. `born` is a monotonic time."""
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
    clocked: dict[str, Any] = field(default_factory=dict, compare=False)  # notes of timings, which vary by run


@dataclass(frozen=True)
class Stopped:
    """The last message of a job whose trial has stopped early because the driver told it to."""


class TrialStopped(BaseException):
    """Unwinds a trial that its scheduler has stopped. Not an Exception, so that users' handlers let it pass."""


@dataclass(frozen=True)
class Failed:
    """The last message of a job whose trial has raised an error, or whose worker has crashed."""

    error: str
    traceback: str | None = None

    @property
    def spoils_its_worker(self) -> bool:
        """Whether every later trial in the same process would fail too."""
        return "CUDA error" in self.error


@dataclass(frozen=True)
class Killed:
    """The ending of a job whose worker was killed from outside, so that the job may be retried."""

    error: str


@dataclass(frozen=True)
class Halted:
    """The ending of a job after a fault that is not the trial's and stops all jobs, such as a full disk."""

    error: RunFailed


Ending = Finished | Stopped | Failed | Killed | Halted
Message = Started | EpochEnded | Ending


@dataclass(frozen=True)
class JobContext:
    """The settings and services that a trainer gets for one job, including its channel to the driver."""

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
        """The lock that pauses other trials while latency is measured. Ranks skip it, since they could deadlock."""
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
        """Send an epoch's metrics to the driver. Raises if the trial is to stop, or if an objective is not finite."""
        with self.cache.timing_lock.resting():  # the driver may be timing a network
            stop = self.send(EpochEnded(epoch, metrics, self.stopwatch.timing(), total_epochs))
        if stop:
            raise TrialStopped
        require_finite(metrics, [name for name in self.setup.objectives if name in metrics], f" in epoch {epoch + 1}")
