"""`vega ascend-launch`: running a user's script on each device, or writing a shell script that does the same."""

import configparser
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

from vega.ascend.launch_plan import ENVIRONMENT_LOG, MINDSPORE_LOGS, TRAINING_LOG, LocalRank
from vega.config.diagnostics import config_error
from vega.config.node import Origin
from vega.config.rank_table import Device
from vega.config.reader import read_text
from vega.errors import InputError, RunFailed
from vega.execution.local import SupervisedProcess, ending_of, log_tail
from vega.execution.supervisor import SIGNAL_BASE
from vega.storage import plain_data
from vega.storage.files import atomic_write, first_bytes, require_replaceable
from vega.storage.plain_data import masked

_LAUNCHERS_OWN = {
    "device_id": "it comes from the rank table",
    "device_num": "it comes from the rank table",
    "mindrecord_dir": "give --mindrecord-dir instead",
}
# A quoted value or a single word, perhaps with a comment. In longer text, # and ; are taken to belong to it.
_VALUE = re.compile(r"""(?:"([^"]*)"|'([^']*)'|(\S+))(?:\s+[#;].*)?""")
_SHOWN_LINES = 15  # of a failed rank's log

_HEAD = rf"""#!/bin/sh
# Starts this server's ranks, stops them all when one fails, and returns that one's status.

masked_environment() {{
    awk 'BEGIN {{
        for (name in ENVIRON)
            if (toupper(name) ~ "{plain_data.SECRET_NAME}") hidden[name] = ENVIRON[name]
        for (name in ENVIRON) {{
            rest = ENVIRON[name]
            for (other in hidden) {{
                if (length(hidden[other]) < {plain_data.SHORTEST_SECRET}) continue
                for (done = ""; at = index(rest, hidden[other]); rest = substr(rest, at + length(hidden[other])))
                    done = done substr(rest, 1, at - 1) "{plain_data.MASK}"
                rest = done rest
            }}
            gsub("{plain_data.URL_LOGIN}", "://{plain_data.MASK}@", rest)
            gsub("{plain_data.URL_SIGNATURE}", "?{plain_data.MASK}", rest)
            print name "=" (name in hidden ? "{plain_data.MASK}" : rest)
        }}
    }}' | sort
}}

# Makes a rank's folder and enters it. Earlier logs get a number.
enter() {{
    mkdir -p "$1/{MINDSPORE_LOGS}" && cd "$1" || exit 2
    free=1
    while [ -e {TRAINING_LOG}.$free ] || [ -e {ENVIRONMENT_LOG}.$free ]; do free=$((free + 1)); done
    for log in {TRAINING_LOG} {ENVIRONMENT_LOG}; do
        [ ! -e $log ] || mv $log $log.$free || exit 2
    done
    masked_environment >{ENVIRONMENT_LOG}
}}

# Each rank leads a process group, so this also ends what it started.
stop() {{
    for rank in "$@"; do kill -s KILL -- "-${{rank#*:}}" "${{rank#*:}}" 2>/dev/null; done
}}

running=
trap 'stop $running' EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
"""

_TAIL = rf"""
while [ -n "$running" ]; do
    sleep 0.1
    left=
    for rank in $running; do
        if kill -0 "${{rank#*:}}" 2>/dev/null; then
            left="$left $rank"
            continue
        fi
        wait "${{rank#*:}}"
        status=$?
        stop "$rank"
        if [ $status -ne 0 ]; then
            echo "error: a rank exited with status $status; see LOG${{rank%:*}}/{TRAINING_LOG}" >&2
            exit $status
        fi
    done
    running=$left
done
"""


def script_arguments(
    script: Path, size: int, hyperparameters: Mapping[str, str], extra: Sequence[str], paths: Mapping[str, str | None]
) -> Callable[[Device], list[str]]:
    """Return a function that gives the script's command for a device.

    `paths` become flags with absolute paths, since each rank works in its own folder.
    """
    if not script.is_file():
        raise InputError(f"{script}: no such script")
    interpreter = []
    if script.suffix.lower() == ".py" or not os.access(script, os.X_OK):
        interpreter = ["bash"] if script.suffix.lower() == ".sh" else [sys.executable, "-u"]
    given = {key: path if "://" in path else str(Path(path).absolute()) for key, path in paths.items() if path}
    flags = [f"--{key}={value}" for key, value in {**hyperparameters, **given}.items()]
    start = [*interpreter, str(script.absolute()), *flags, *extra]
    return lambda device: [*start, f"--device_id={device.id}", f"--device_num={size}"]


def read_hyperparameters(path: Path) -> dict[str, str]:
    """Return the keys and values of an .ini file's `[config]` section."""
    # An indented key would otherwise become part of the value above it.
    lines = [line.strip() for line in read_text(path).split("\n")]
    parser = configparser.ConfigParser(interpolation=None)
    parser.optionxform = str  # type: ignore[assignment]  # a script's flags are case-sensitive
    try:
        parser.read_file(lines)
    except configparser.MissingSectionHeaderError as error:
        raise config_error(Origin(str(path), error.lineno), "expected [config] above this line") from error
    except configparser.ParsingError as error:
        raise config_error(Origin(str(path), error.errors[0][0]), "expected a line such as key = value") from error
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        repeated = getattr(error, "option", f"[{error.section}]")
        raise config_error(Origin(str(path), error.lineno), f"{repeated} is given twice") from error
    sections = [name for name in parser.sections() if name.strip().lower() == "config"]
    if len(sections) != 1:
        raise config_error(Origin(str(path)), f"expected one [config] section, found {len(sections)}")
    values = {key: _unquoted(value) for key, value in parser[sections[0]].items()}
    for key, remedy in _LAUNCHERS_OWN.items():
        if key in values:
            line = next(n for n, text in enumerate(lines, 1) if text.replace(":", "=").split("=")[0].strip() == key)
            raise config_error(Origin(str(path), line, key), f"the launcher sets this itself; {remedy}")
    return values


def _unquoted(value: str) -> str:
    return "".join(match.groups("")) if (match := _VALUE.fullmatch(value)) else value


class RankFailed(RunFailed):
    """Reports the first rank that failed, with the end of its log. The command exits with that rank's status."""

    def __init__(self, rank: LocalRank, status: int) -> None:
        self.exit_status = status if status > 0 else SIGNAL_BASE - status
        cause = ending_of(status, f"rank {rank.device.rank} (device {rank.device.id})", []).error
        tail = (log_tail([rank.log]) or "").splitlines()[-_SHOWN_LINES:]
        super().__init__(masked("\n    ".join([f"{cause}, so the others were stopped. Its log is {rank.log}", *tail])))


def run_ranks(ranks: Sequence[LocalRank]) -> None:
    """Run the ranks until all have finished or one has failed. Nothing that they start outlives this call."""
    if not shutil.which("taskset"):
        raise InputError("pinning ranks to cores needs `taskset`, which is in the package util-linux")
    for rank in ranks:
        rank.prepare_folder()
    waits = {}
    with ThreadPoolExecutor(len(ranks)) as threads, ExitStack() as running:  # the ranks are ended first
        for rank in ranks:
            with rank.log.open("ab") as log:
                process = SupervisedProcess(["run", *rank.command], log, rank.environment, cwd=rank.folder)
            running.callback(process.end)
            waits[threads.submit(process.supervisor.wait)] = rank
        for ended in as_completed(waits):
            if status := ended.result():
                raise RankFailed(waits[ended], status)


def write_launch_script(ranks: Sequence[LocalRank], path: Path) -> None:
    """Write a POSIX shell script that starts the ranks without this package.

    It holds only the variables that the launcher sets; the rest are those of whoever runs it.
    """
    opening = _HEAD.partition("\n\n")[0].encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        require_replaceable(path, "a launch script", lambda existing: first_bytes(existing).startswith(opening))
        with atomic_write(path) as file:
            file.write(os.fsencode("".join([_HEAD, *map(_start, ranks), _TAIL])))
            os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode | 0o100)
    except OSError as error:
        raise InputError(f"{path}: cannot write the script: {error.strerror}") from error


def _start(rank: LocalRank) -> str:
    lines = [
        *(f"export {name}={shlex.quote(value)}" for name, value in rank.variables.items()),
        f"enter {shlex.quote(str(rank.folder))}",
        f"exec setsid {shlex.join(rank.command)} </dev/null >{TRAINING_LOG} 2>&1",
    ]
    body = "".join(f"    {line}\n" for line in lines)
    return f'\n(\n{body}) &\nrunning="$running {rank.device.id}:$!"\n'
