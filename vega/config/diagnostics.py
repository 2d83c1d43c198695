"""Collecting every mistake in a file, so that all are reported at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from rapidfuzz.distance import OSA

from vega.config.node import Node, Origin
from vega.errors import InputError, SettingError, describe_with_place

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Diagnostic:
    severity: Severity
    origin: Origin
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.severity, str(self.origin), self.message]))

    def to_json(self) -> dict[str, Any]:
        place = {"file": self.origin.source, "line": self.origin.line, "key": self.origin.path}
        return {"severity": self.severity, **place, "message": self.message}


class ConfigError(InputError):
    """Every mistake found in a pipeline; `problems` also holds the warnings."""

    def __init__(self, problems: Iterable[Diagnostic]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def refusal(origin: Origin, message: str) -> ConfigError:
    return ConfigError([Diagnostic("error", origin, message)])


@contextmanager
def blame(node: Node) -> Iterator[None]:
    """Turn whatever the block raises into a ConfigError at `node`."""
    try:
        yield
    except ConfigError:
        raise
    except SettingError as error:
        raise refusal(node[error.key].origin, error.reason) from error
    except Exception as error:
        raise refusal(node.origin, describe_with_place(error)) from error


class Diagnostics:
    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.resuming = False  # whether the task exists already
        self.error_count = 0  # counts repeats too, so a caller can tell whether its own part failed
        self._problems: dict[Diagnostic, None] = {}

    @property
    def problems(self) -> list[Diagnostic]:
        return sorted(self._problems, key=lambda problem: (problem.origin.source, problem.origin.line or 0))

    def add(self, problem: Diagnostic) -> None:
        self.error_count += problem.severity == "error"
        self._problems[problem] = None

    def error(self, node: Node, message: str) -> None:
        self.add(Diagnostic("error", node.origin, message))

    def warn(self, node: Node, message: str) -> None:
        self.add(Diagnostic("warning", node.origin, message))

    def error_unless_resuming(self, node: Node, message: str) -> None:
        """Report what keeps a task from starting. One that has begun may go on, since mending it would restart it."""
        (self.warn if self.resuming else self.error)(node, message)

    def unknown_key(self, node: Node, key: str, known: Iterable[str]) -> None:
        """Report a key that nothing reads: an error if it looks like a slip of the hand."""
        known = list(known)
        if guess := nearest(key, known):
            self.error(node, f"unknown key; did you mean '{guess}'?")
        else:
            (self.error if self.strict else self.warn)(node, f"unknown key. {options(known, 'Known keys')}")

    @contextmanager
    def blaming(self, node: Node) -> Iterator[None]:
        """Report whatever the block raises as a mistake at `node`."""
        try:
            with blame(node):
                yield
        except ConfigError as error:
            for problem in error.problems:
                self.add(problem)

    def raise_errors(self) -> None:
        if self.error_count:
            raise ConfigError(self.problems)


@contextmanager
def raising() -> Iterator[Diagnostics]:
    """Findings for code that runs after the check: errors are raised, and warnings were shown already."""
    diagnostics = Diagnostics()
    yield diagnostics
    if diagnostics.error_count:
        raise ConfigError(problem for problem in diagnostics.problems if problem.severity == "error")


def nearest(word: str, known: Iterable[str], edits: int = 2) -> str | None:
    """Return the known word that is fewest edits away, ignoring letter case, if one is within `edits`."""
    distances = {name: OSA.distance(word.lower(), name.lower(), score_cutoff=edits) for name in known}
    best = min(distances, key=distances.__getitem__, default=None)
    return best if best is not None and distances[best] <= edits else None


def options(known: Iterable[str], label: str = "Known", most: int = 14) -> str:
    names = list(known)
    return f"{label}: {', '.join(names[:most]) or 'none'}{', ...' if len(names) > most else ''}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: a guess, or else the choices."""
    known = list(known)
    guess = nearest(word, known, edits=max(2, len(word) // 3))
    return f"; did you mean '{guess}'?" if guess else f". {options(known)}"
