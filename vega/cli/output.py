"""Lines and tables: ruled on a terminal, plain on a pipe.

Turning errors and signals into messages and exit statuses.
"""

import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vega.errors import DiskFull, UploadFailed, VegaError
from vega.report.progress import Progress
from vega.report.text import aligned, printable, show_value
from vega.storage.files import nearby
from vega.storage.layout import TaskFolder
from vega.storage.plain_data import to_json

_IMPORTED = time.monotonic()
_ONE_OFF_FLAGS = {
    "--from-step": 1,
    "--retry-failed": 0,
    "--resume": 0,
    "-r": 0,
    "-t": 1,
    "--task-id": 1,
    "--task_id": 1,
}


def print_table(title: str, headers: list[str], rows: list[list[Any]]) -> None:
    if title:
        print_line(title)
    cells = [
        [printable(f"{cell:,}" if type(cell) is int else show_value(cell)) for cell in row] for row in (headers, *rows)
    ]
    if not sys.stdout.isatty():
        print_line("\n".join(aligned(cells)))
        return
    from rich import box, console, table, text

    ruled = table.Table(*(table.Column(text.Text(name), overflow="fold") for name in cells[0]), box=box.ROUNDED)
    for row in cells[1:]:
        ruled.add_row(*map(text.Text, row))
    console.Console().print(ruled)


def print_line(line: str) -> None:
    with suppress(OSError):  # a closed pipe or a full disk under the output is no reason to lose a run
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Outcome(Progress):
    """Remembers the task, to say how it can be resumed."""

    task_dir: Path | None = None

    def task_started(self, folder: Path, log_level: str) -> None:
        self.task_dir = folder

    def resume_command(self) -> str:
        assert self.task_dir is not None
        kept, words = [], iter(sys.argv[1:])
        for word in words:
            flag, equals, _ = word.partition("=")
            if flag not in _ONE_OFF_FLAGS:
                kept.append(word)
            elif _ONE_OFF_FLAGS[flag] and not equals:
                next(words, None)
        program = Path(sys.argv[0]).name
        return shlex.join(
            [program if program.startswith("vega") else "vega", *kept, "-t", self.task_dir.name, "--resume"]
        )


@contextmanager
def exit_statuses() -> Iterator[Outcome]:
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
            sys.exit(128 + (received or [signal.SIGINT])[0])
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
    """On the monotonic clock. The time since then is the user's too, though little of it is ours to see."""
    return time.monotonic() - max(time.process_time(), time.monotonic() - _IMPORTED)


def print_json(value: Any) -> None:
    print(to_json(value, indent=1), flush=True)


def _say(text: str) -> None:
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
