"""The context of the running step or job, for plug-ins that get no such argument in their constructors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Scope:
    """What a plug-in can find out about the step or job in which it runs."""

    step_name: str
    section: Mapping[str, Any]
    task_dir: Path | None = None
    # These are typed loosely, since their classes live in higher layers.
    reports: Any = None  # the ReportServer, in the driver
    step: Any = None  # the StepContext, in the driver
    job: Any = None  # what a trainer is to run, in a worker
    general: Any = None  # the GeneralSettings
    pipeline: Any = None  # the whole file's Node, which a worker does not have
    trial: int | None = None  # the running trial's id, in a worker
    reported: dict[str, Any] = field(default_factory=dict)  # what plug-ins add to that trial's record


_current: ContextVar[Scope | None] = ContextVar("vega_scope", default=None)


def running_scope() -> Scope | None:
    """Return the scope of the running step or job, or None if there is none."""
    return _current.get()


def current_scope() -> Scope:
    """Return the scope of the running step or job. Raise LookupError if there is none."""
    if (scope := running_scope()) is None:
        raise LookupError("no pipeline step is running")
    return scope


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    """Make `scope` the current one for the length of a `with` block."""
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)
