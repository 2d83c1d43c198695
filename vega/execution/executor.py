"""What the trial loop asks of anything that runs jobs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from vega.trainer.job import Job, Message

Listener = Callable[[int, Message], bool]  # called with the trial's id; what it returns is the reply


class Executor(ABC):
    @abstractmethod
    def has_room(self) -> bool: ...

    @abstractmethod
    def submit(self, job: Job) -> int:
        """Start a job, and return the number of the worker that has it."""

    @abstractmethod
    def wait(self, seconds: float, listener: Listener) -> None:
        """Deliver messages, waiting so long at most for the first. Every job ends with exactly one `Ending`."""

    def abort(self, trial: int) -> None:
        """End a job now. No more is heard of it."""
        raise NotImplementedError(f"{type(self).__name__} cannot end a job")

    def close(self) -> None:  # noqa: B027
        """End all jobs and workers."""

    def now(self) -> float:
        return time.monotonic()
