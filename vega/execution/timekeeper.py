"""What the trial loop tells, and asks of, whoever watches the time."""

from vega.execution.executor import Executor
from vega.report.records import TrialRecord
from vega.trainer.job import Job
from vega.trainer.timing import Timing


class Timekeeper:
    """This one has all the time in the world."""

    def begin(self, executor: Executor) -> None: ...

    def take_up(self, trial: TrialRecord) -> None:
        """Take in a trial of an earlier run."""

    def fit(self, job: Job) -> Job:
        """Return the job as it is to be run."""
        return job

    def started(self, trial: TrialRecord) -> None: ...

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        """An epoch has ended, or the job."""

    def ended(self, trial: TrialRecord) -> None: ...

    def tick(self) -> None:
        """Called several times a second. Raises RunFailed if the run must end now."""

    def is_closing(self) -> bool:
        """Tell whether the time for the strategy's own orders is over."""
        return False

    def lets_leader_finish(self) -> bool:
        """While closing, tell whether one more paused trial may be taken to its end."""
        return False

    def overdue(self) -> list[int]:
        """Return the running trials that are to be stopped now, wherever they are."""
        return []
