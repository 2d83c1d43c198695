"""The same launch as a POSIX shell script, which needs nothing of ours to run."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from vega.ascend.launch_plan import ENVIRONMENT_LOG, MINDSPORE_LOGS, TRAINING_LOG, LocalRank
from vega.errors import InputError
from vega.storage import plain_data
from vega.storage.files import atomic_write, first_bytes, require_replaceable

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


def write_launch_script(ranks: Sequence[LocalRank], path: Path) -> None:
    """It holds only the variables that the launcher sets; the rest are those of whoever runs it."""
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
