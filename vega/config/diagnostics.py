"""Collecting every mistake in a file, so that all are reported at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from rapidfuzz.distance import OSA

from vega.config.node import Node, Origin
from vega.errors import InputError, SettingError, describe_with_place


@dataclass(frozen=True)
class Diagnostic:
    """One error or warning, with the place in the file that it is about."""

    severity: Literal["error", "warning"]
    origin: Origin
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.severity, str(self.origin), self.message]))

    def to_json(self) -> dict[str, str | int | None]:
        """Return the diagnostic as `vega check --json` prints it."""
        place = {"file": self.origin.source, "line": self.origin.line, "key": self.origin.path}
        return {"severity": self.severity, **place, "message": self.message}


class ConfigError(InputError):
    """A pipeline has mistakes. `problems` lists them all, and the warnings too."""

    def __init__(self, problems: Iterable[Diagnostic]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Diagnostics:
    """Collects the errors and warnings of a check, each once."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict  # whether every unknown key is an error
        self.resuming = False  # whether the task exists already
        self.error_count = 0  # counts repeats too, so a caller can tell whether its own part failed
        self._problems: dict[Diagnostic, None] = {}

    @property
    def problems(self) -> list[Diagnostic]:
        """All errors and warnings so far, by file and line."""
        return sorted(self._problems, key=lambda problem: (problem.origin.source, problem.origin.line or 0))

    def add(self, problem: Diagnostic) -> None:
        """Report an error or warning that was made elsewhere."""
        self.error_count += problem.severity == "error"
        self._problems[problem] = None

    def error(self, node: Node, message: str) -> None:
        """Report a mistake at the place where `node` was written."""
        self.add(Diagnostic("error", node.origin, message))

    def warn(self, node: Node, message: str) -> None:
        """Report something doubtful at the place where `node` was written."""
        self.add(Diagnostic("warning", node.origin, message))

    def error_unless_resuming(self, node: Node, message: str) -> None:
        """Report an error, or only a warning on a resume, where fixing the mistake would restart the task."""
        self.add(Diagnostic("warning" if self.resuming else "error", node.origin, message))

    def unknown_key(self, node: Node, key: str, known: Iterable[str]) -> None:
        """Report a key that nothing reads: as an error if it looks like a typo, and otherwise as a warning."""
        known = list(known)
        if guess := nearest(key, known):
            self.error(node, f"unknown key; did you mean '{guess}'?")
        else:
            message = f"unknown key. {options(known, 'Known keys')}"
            self.add(Diagnostic("error" if self.strict else "warning", node.origin, message))

    @contextmanager
    def blaming(self, node: Node) -> Iterator[None]:
        """Catch any exception from the block, and report it as a mistake at `node`."""
        try:
            with blame(node):
                yield
        except ConfigError as error:
            for problem in error.problems:
                self.add(problem)

    def raise_errors(self) -> None:
        """Raise a ConfigError with everything reported, if any of that is an error."""
        if self.error_count:
            raise ConfigError(self.problems)


@contextmanager
def raising() -> Iterator[Diagnostics]:
    """Yield a `Diagnostics` whose errors are raised as a ConfigError after the block. Its warnings are dropped."""
    diagnostics = Diagnostics()
    yield diagnostics
    if diagnostics.error_count:
        raise ConfigError(problem for problem in diagnostics.problems if problem.severity == "error")


@contextmanager
def blame(node: Node) -> Iterator[None]:
    """Turn any exception from the block into a ConfigError that points at `node`."""
    try:
        yield
    except ConfigError:
        raise
    except SettingError as error:
        raise config_error(node[error.key].origin, error.reason) from error
    except Exception as error:
        raise config_error(node.origin, describe_with_place(error)) from error


def config_error(origin: Origin, message: str) -> ConfigError:
    """Return a ConfigError of one mistake, to raise where checking cannot go on."""
    return ConfigError([Diagnostic("error", origin, message)])


def nearest(word: str, known: Iterable[str], edits: int = 2) -> str | None:
    """Return the known word that is fewest edits away, ignoring letter case, if one is within `edits`."""
    distances = {name: OSA.distance(word.lower(), name.lower(), score_cutoff=edits) for name in known}
    best = min(distances, key=distances.__getitem__, default=None)
    return best if best is not None and distances[best] <= edits else None


def options(known: Iterable[str], label: str = "Known", most: int = 14) -> str:
    """Return up to `most` known names as a labeled list for a message, such as `Known: a, b, ...`."""
    names = list(known)
    return f"{label}: {', '.join(names[:most]) or 'none'}{', ...' if len(names) > most else ''}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: a guess, or else the choices."""
    known = list(known)
    guess = nearest(word, known, edits=max(2, len(word) // 3))
    return f"; did you mean '{guess}'?" if guess else f". {options(known)}"
