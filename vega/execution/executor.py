"""The `Executor` interface, through which the trial loop runs jobs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from vega.trainer.job import Job, Message

Listener = Callable[[int, Message], bool]  # takes a trial's id and message, and returns whether to stop the trial


class Executor(ABC):
    """Runs jobs somewhere, such as on local workers, ranks or a Ray cluster, and delivers their messages."""

    @abstractmethod
    def has_room(self) -> bool:
        """Tell whether a worker is free to take a job."""

    @abstractmethod
    def submit(self, job: Job) -> int:
        """Start a job, and return the number of the worker that has it."""

    @abstractmethod
    def wait(self, seconds: float, listener: Listener) -> None:
        """Pass running jobs' messages to `listener`, waiting up to `seconds`. Each job ends with one `Ending`."""

    def abort(self, trial: int) -> None:
        """Kill a trial's job at once. No further message from that job is delivered."""
        raise NotImplementedError(f"{type(self).__name__} cannot end a job")

    def close(self) -> None:  # noqa: B027
        """End all jobs, and release the workers."""

    def now(self) -> float:
        """Return the time in seconds on this executor's clock, which may be a simulated one."""
        return time.monotonic()
