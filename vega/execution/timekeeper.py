"""The interface through which a time budget controls the trial loop. `vega.budget` has the implementations."""

from collections.abc import Callable
from enum import Enum, auto

from vega.report.records import TrialRecord
from vega.trainer.job import Job
from vega.trainer.timing import Timing

Clock = Callable[[], float]  # in seconds, like time.monotonic


class Admission(Enum):
    """Which jobs there is still time to start."""

    ANY = auto()
    NO_NEW_TRIALS = auto()  # but the strategy may continue those that have paused
    LEADER_ONLY = auto()  # the most promising paused trial, straight to its end
    NONE = auto()


class Timekeeper:
    """Follows a step's trials and decides which jobs fit in the time budget. This base class allows all jobs."""

    def recall(self, trial: TrialRecord) -> None:
        """On a resume, note a trial that is already on record, before the trial loop begins."""

    def admission(self) -> Admission:
        """Say which jobs may start on a worker that is free."""
        return Admission.ANY

    def prepare(self, job: Job) -> Job:
        """Return the job as it is to be run, for instance with a time limit."""
        return job

    def started(self, trial: TrialRecord) -> None:
        """Note that a worker has begun on a trial's job."""

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        """Note the timings that a job reports after an epoch, or when it ends."""

    def ended(self, trial: TrialRecord) -> None:
        """Note that a trial has finished, paused, failed or been stopped."""

    def overdue(self) -> list[int]:
        """Return the running trials that are to be stopped at once, even within an epoch."""
        return []

    def tick(self) -> None:
        """Check the time; the trial loop calls this several times a second. Raises RunFailed to end the run."""
