"""The step or job that is running, for plug-ins whose constructors take no such argument."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Scope:
    step_name: str
    section: Mapping[str, Any]
    task_dir: Path | None = None
    # Typed loosely, since their classes live in higher layers.
    reports: Any = None
    step: Any = None
    job: Any = None
    general: Any = None
    pipeline: Any = None  # the whole file, which a worker does not have
    trial: int | None = None  # in a worker
    reported: dict[str, Any] = field(default_factory=dict)  # what plug-ins add to that trial's record


_current: ContextVar[Scope | None] = ContextVar("vega_scope", default=None)


def running_scope() -> Scope | None:
    return _current.get()


def current_scope() -> Scope:
    if (scope := running_scope()) is None:
        raise LookupError("no pipeline step is running")
    return scope


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)
