"""What all commands share: declaring flags, printing, and turning errors and signals into exit statuses."""

import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from vega.errors import DiskFull, UploadFailed, VegaError
from vega.report.progress import Progress
from vega.report.text import aligned, printable, show_value
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json

INFERENCE_FILE = "result.csv"  # what `vega-inference` writes by default
_IMPORTED = time.monotonic()
# The command that resumes a task repeats all flags except these.
_DROPPED_SWITCHES = ("--retry-failed", "--resume", "-r")
_DROPPED_OPTIONS = ("--from-step", "-t", "--task-id", "--task_id")


def argument(help: str) -> object:
    """Declare a command's positional argument for Typer."""
    return typer.Argument(help=help, show_default=False)


def option(metavar: str, help: str, *flags: str, min: int | None = None, max: int | None = None) -> object:
    """Declare a flag that takes a value. Without `flags` it is named after its parameter."""
    return typer.Option(*flags, metavar=metavar, help=help, min=min, max=max)


def switch(help: str, *flags: str) -> object:
    """Declare a flag that takes no value."""
    return typer.Option(*flags, help=help)


def print_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table under its title: with rules on a terminal, and as aligned text on a pipe."""
    if title:
        print_line(title)
    cells = [[printable(f"{c:,}" if type(c) is int else show_value(c)) for c in row] for row in (headers, *rows)]
    if not sys.stdout.isatty():
        print_line("\n".join(aligned(cells)))
        return
    from rich import box, console, table, text

    ruled = table.Table(*(table.Column(text.Text(name), overflow="fold") for name in cells[0]), box=box.ROUNDED)
    for row in cells[1:]:
        ruled.add_row(*map(text.Text, row))
    console.Console().print(ruled)


def print_line(line: str) -> None:
    """Print a line with control characters escaped, in whatever encoding the output has."""
    with suppress(OSError):  # a closed pipe or a full disk under the output is no reason to lose a run
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Outcome(Progress):
    """Notes which task a run has started, so that an error or an interrupt can say how to resume it."""

    task_dir: Path | None = None

    def task_started(self, folder: Path, log_level: str) -> None:
        self.task_dir = folder

    def resume_command(self) -> str:
        """Return this process's command line, changed so that it resumes the task."""
        assert self.task_dir is not None
        kept, words = [], iter(sys.argv[1:])
        for word in words:
            flag, equals, _ = word.partition("=")
            if flag not in _DROPPED_SWITCHES + _DROPPED_OPTIONS:
                kept.append(word)
            elif flag in _DROPPED_OPTIONS and not equals:
                next(words, None)
        name = Path(sys.argv[0]).name
        return shlex.join([name if name.startswith("vega") else "vega", *kept, "-t", self.task_dir.name, "--resume"])


@contextmanager
def exit_statuses() -> Iterator[Outcome]:
    """End the process with a message and an exit status if the block raises a VegaError or is interrupted."""
    outcome, received = Outcome(), []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the clean-up short
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        yield outcome
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except BaseException as error:
        # Libraries sometimes turn the interrupt into an error of their own.
        if received or isinstance(error, KeyboardInterrupt):
            _say("interrupted" + (f". To continue: {outcome.resume_command()}" if outcome.task_dir else ""))
            sys.exit(128 + (received[0] if received else signal.SIGINT))
        if not isinstance(error, VegaError):
            raise
        _say(str(error) if hasattr(error, "problems") else f"error: {error}")
        if outcome.task_dir:
            retry = "" if isinstance(error, DiskFull | UploadFailed) else " --retry-failed"
            if (page := TaskFolder(outcome.task_dir).page).exists():
                _say(f"\nReport: {nearby(page)}")
            _say(f"\nOnce the cause is fixed: {outcome.resume_command()}{retry}")
        sys.exit(error.exit_status)


def process_start() -> float:
    """Estimate when this process started, on the monotonic clock. A budget counts from then."""
    return time.monotonic() - max(time.process_time(), time.monotonic() - _IMPORTED)


def print_json(value: object) -> None:
    """Print a value as strict JSON, in which NaN and infinity are null."""
    print(to_json(value, indent=1), flush=True)


def _say(text: str) -> None:
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
