"""The step or job that is running, for plug-ins whose constructors take no such argument."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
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


_current: ContextVar[Scope | None] = ContextVar("vega_scope", default=None)


def current_scope() -> Scope:
    scope = _current.get()
    if scope is None:
        raise LookupError("no pipeline step is running")
    return scope


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)
