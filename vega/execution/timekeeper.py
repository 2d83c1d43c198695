"""What the trial loop tells, and asks of, whoever decides about time. `vega.budget` has the implementations."""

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
    """Hears what happens to a step's trials, and says what there is time for. This base class allows everything."""

    def recall(self, trial: TrialRecord) -> None:
        """Take in a trial of an earlier run, before the loop begins."""

    def admission(self) -> Admission:
        """Say which jobs may start on a worker that is free."""
        return Admission.ANY

    def prepare(self, job: Job) -> Job:
        """Return the job as it is to be run, for instance with a time limit."""
        return job

    def started(self, trial: TrialRecord) -> None:
        """Note that a worker has begun on a trial's job."""

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        """Note what a job has measured by the end of an epoch, or by its own end."""

    def ended(self, trial: TrialRecord) -> None:
        """Note that a trial has finished, paused, failed or been stopped."""

    def overdue(self) -> list[int]:
        """Return the running trials that are to be stopped at once, even within an epoch."""
        return []

    def tick(self) -> None:
        """Look at the clock, several times a second. Raises RunFailed if the run must end now."""
