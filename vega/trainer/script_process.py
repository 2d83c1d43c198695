"""A script's process: starting it, answering its reports, and leaving nothing of it behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from vega.trainer.agent import TRIAL_VARIABLE

_LOOK_SECONDS, _GRACE_SECONDS = 0.05, 3.0
_LINES_KEPT = 15


@contextmanager
def listening() -> Iterator[socket.socket]:
    """In a folder that only this user can enter, and whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="vega-", dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/trial")
        listener.listen()
        listener.settimeout(_LOOK_SECONDS)
        yield listener


@contextmanager
def running(
    command: list[str], folder: Path, environment: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], deque[str]]]:
    """Yield the process and the end of its standard error. Its children end with it."""
    process = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    last_words: deque[str] = deque(maxlen=_LINES_KEPT)
    relay = threading.Thread(target=_relay, args=(process.stderr, last_words), daemon=True)
    relay.start()
    try:
        yield process, last_words
    finally:
        script = [psutil.Process(process.pid)] if process.poll() is None else []
        _end([*script, *(script[0].children(recursive=True) if script else ()), *_orphans(environment[TRIAL_VARIABLE])])
        process.wait()
        relay.join(_GRACE_SECONDS)  # a child that has escaped may hold the pipe


def _relay(stream: IO[bytes], last_words: deque[str]) -> None:
    with stream:
        while line := stream.readline(4096).decode(errors="replace"):
            last_words.append(line)
            print(line, end="", file=sys.stderr, flush=True)


def _orphans(trial_file: str) -> Iterator[psutil.Process]:
    """The worker's keeper has adopted them, and their environment tells whose they are."""
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get(TRIAL_VARIABLE) == trial_file:
                yield process


def _end(family: list[psutil.Process]) -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                end(member)
        family = psutil.wait_procs(family, _GRACE_SECONDS)[1]


def serve(listener: socket.socket, process: subprocess.Popen[bytes], answer: Callable[[Any], Any]) -> None:
    """A connection carries one request and its reply, so the script cannot end with a report under way."""
    while process.poll() is None:
        try:
            connection = listener.accept()[0]
        except TimeoutError:
            continue
        with connection, connection.makefile("rb") as stream:
            if (line := stream.readline()).endswith(b"\n"):
                reply = json.dumps(answer(json.loads(line))).encode() + b"\n"
                with suppress(ConnectionError):
                    connection.sendall(reply)
