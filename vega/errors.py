"""The errors that we raise on purpose. Each is complete enough to be shown without a traceback."""

import traceback
from collections.abc import Iterator
from pathlib import Path

from vega.users_code import is_users_file


class VegaError(Exception):
    """The base of every error that vega-nas raises on purpose. A command exits with its `exit_status`."""

    exit_status = 1


class InputError(VegaError):
    """A file, flag, dataset or task folder cannot be used. This is found before any work starts."""

    exit_status = 2


class RunFailed(VegaError):
    """A step could not deliver its result."""


class UploadFailed(RunFailed):
    """The task's results are on this machine, but their upload to the backup is incomplete."""


class DiskFull(RunFailed):
    """The run stopped for lack of space, and can be resumed as it is."""


class TrialFailed(VegaError):
    """A trial ran, but has no usable result."""


class SettingError(InputError, ValueError):
    """Raised by a component's constructor for a bad argument; the pipeline's check adds the file and line."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.key}: {self.reason}"


def describe(error: BaseException) -> str:
    """Return an error's message for the user, prefixed with its type unless it is a VegaError."""
    if isinstance(error, VegaError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def describe_with_place(error: BaseException, first_line: bool = False) -> str:
    """Say what went wrong, and name the last line of the user's own code that the error passed through."""
    text, place = describe(error), None if isinstance(error, VegaError) else users_place(error)
    return (text.strip().partition("\n")[0] if first_line else text) + (f" (at {place})" if place else "")


def users_place(error: BaseException) -> str | None:
    """Return the last line of the user's own code that an error passed through, if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    if not frames:
        return None
    place, code = f"{frames[-1].filename}:{frames[-1].lineno}", frames[-1].line
    # A notebook's cell has the name of a file that does not exist, so only its text tells the user which line it is.
    return f"{place}: `{code}`" if code and not Path(frames[-1].filename).exists() else place


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, and then each exception in its chain of causes."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__
