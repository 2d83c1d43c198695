"""Running jobs in the caller's own process."""

from vega.seeding import PrivateRandomness
from vega.trainer.job import Job
from vega.workers.executor import Executor, Listener
from vega.workers.runner import JobRunner


class InlineExecutor(Executor):
    def __init__(self, runner: JobRunner) -> None:
        self._runner = runner
        self._job: Job | None = None

    def has_room(self) -> bool:
        return self._job is None

    def submit(self, job: Job) -> int:
        self._job = job
        return 0

    def wait(self, seconds: float, listener: Listener) -> None:
        job, self._job = self._job, None
        if job is not None:
            with PrivateRandomness(job.seed).active():
                ending = self._runner.run(job, lambda message: listener(job.trial, message))
            listener(job.trial, ending)
