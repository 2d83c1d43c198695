"""Any training script as a trainer. It runs in the trial's folder, and reports through a `TrialAgent`."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypedDict

import psutil

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.errors import InputError, TrialFailed
from vega.registry.scope import current_scope
from vega.report.records import Metrics
from vega.report.views import nested_hps
from vega.storage.files import file_digest
from vega.storage.plain_data import to_json
from vega.storage.remote.downloads import with_local_paths
from vega.trainer.agent import TRIAL_FILE, TRIAL_VARIABLE
from vega.trainer.cache import Cache
from vega.trainer.function import FunctionPlan, Trial
from vega.trainer.plan import SCRIPT_DIGEST, DryRun

_POLL_SECONDS, _GRACE_SECONDS = 0.05, 3.0
_LINES_KEPT = 15
_DATA_PLACEHOLDER = "{data_path}"


@dataclass(frozen=True, kw_only=True)
class ScriptRunner:
    """Run `script` for each trial, with `params` as `--key=value` arguments."""

    script: str
    params: dict[str, Any] = field(default_factory=dict)

    def __call__(self, trial: Trial) -> None:
        python = _python(trial._context.setup.general.python_command)
        command = [*python, str(Path(self.script).absolute()), *self.arguments(trial._section)]
        with _listening() as listener, _trial_file(trial, listener.getsockname()) as file:
            environment = os.environ | {TRIAL_VARIABLE: str(file), "PYTHONUNBUFFERED": "1"}
            with _running(command, trial.dir, environment) as (process, stderr_tail):
                reports = _Reports(trial)
                _serve(listener, process, reports.answer)
        if process.returncode:
            ending = f"status {process.returncode}" if process.returncode > 0 else f"signal {-process.returncode}"
            message, said = f"{Path(self.script).name} ended with {ending}", "".join(stderr_tail).rstrip()
            if said:
                message += f": {said.splitlines()[-1]}"
            raise TrialFailed(f"{message}\n{said}" if "\n" in said else message)
        reports.close()

    def arguments(self, section: Node) -> list[str]:
        """Return the script's command-line arguments, with the step's data path in place of `{data_path}`."""
        given = {key: value for key, value in self.params.items() if value is not None}
        texts = {key: to_json(value) if isinstance(value, list | dict) else str(value) for key, value in given.items()}
        if any(_DATA_PLACEHOLDER in text for text in texts.values()):
            dataset = with_local_paths(section["dataset"], "dataset")
            if not (place := dataset["common"].entries.get("data_path", dataset["data_path"])).given:
                raise InputError(f"{_DATA_PLACEHOLDER} stands for dataset.data_path, which this step does not give")
            path = str(Path(place.as_text).absolute())
            texts = {key: text.replace(_DATA_PLACEHOLDER, path) for key, text in texts.items()}
        return [f"--{key}={text}" for key, text in texts.items()]


@dataclass(frozen=True)
class ScriptPlan(FunctionPlan):
    """A trial that runs a script. Its check makes sure that the script exists, and notes its digest for a resume."""

    def try_on_data(self, diagnostics: Diagnostics, cache: Cache) -> DryRun:
        runner, trainer = self.component(**self.arguments), self.trial_config.section["trainer"]
        with diagnostics.blaming(trainer["params"]):
            runner.arguments(self.trial_config.section)
        if not (script := Path(runner.script)).is_file():
            diagnostics.error(trainer["script"], f"there is no file {script.absolute()}")
            return DryRun()
        return DryRun(digests={SCRIPT_DIGEST: file_digest(script)[:16]})


class _Request(TypedDict, total=False):
    """The message that a script's `TrialAgent.update` sends."""

    performance: Metrics
    desc: object


class _Reports:
    """Turns a script's reports into epochs.

    A report with an objective ends an epoch. Other reports add to the current epoch, until a metric's name repeats.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self._next = trial, trial.epochs.start
        history, self._objectives = trial._context.job.history, trial._context.setup.objectives.keys()
        self._performance: Metrics = dict(history[max(history)]) if history else {}
        self._pending: set[str] = set()

    def answer(self, request: _Request) -> dict[str, object]:
        if "desc" in request:
            current_scope().reported["desc"] = request["desc"]
        if performance := request.get("performance"):
            if self._pending & performance.keys():
                self._end_epoch()
            self._performance |= performance
            self._pending |= performance.keys()
            if not self._objectives or self._objectives & performance.keys():
                self._end_epoch()
        return {"status": "running", "performance": self._performance, "current_epoch": self._next}

    def _end_epoch(self) -> None:
        self._trial._report(self._next, self._performance)
        self._next, self._pending = self._next + 1, set()

    def close(self) -> None:
        """Fill in the remaining epochs, since a script that reports less often has still run them all."""
        for epoch in range(self._next, min(self._trial.epochs.stop, self._trial.total_epochs)):
            if self._performance:
                self._trial._report(epoch, self._performance)


def _python(command: str | None) -> list[str]:
    words = shlex.split(command or "") or [sys.executable]
    if (found := shutil.which(words[0])) is None:
        raise TrialFailed(f"general.python_command: there is no program {words[0]}")
    return [str(Path(found).absolute()), *words[1:]]


@contextmanager
def _trial_file(trial: Trial, address: str) -> Iterator[Path]:
    """Write the file from which a `TrialAgent` learns about its trial, for as long as the script runs."""
    hps = nested_hps(trial.hps | {"trainer.epochs": len(trial.epochs)}, trial.desc)
    facts = {
        "address": address,
        "step_name": trial._context.setup.name,
        "worker_id": trial.id,
        "seed": trial.seed,
        "hps": hps,
        "model_desc": trial.desc,
        "epochs": len(trial.epochs),
        "start_epoch": trial.epochs.start,
        "weights_file": str(trial.weights) if trial.weights else None,
    }
    (file := trial.dir / TRIAL_FILE).write_text(to_json(facts))
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)


@contextmanager
def _listening() -> Iterator[socket.socket]:
    """Open the socket for a script's reports, in a private folder whose path is short enough for one."""
    with tempfile.TemporaryDirectory(prefix="vega-", dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/trial")
        listener.listen()
        listener.settimeout(_POLL_SECONDS)
        yield listener


@contextmanager
def _running(
    command: list[str], folder: Path, environment: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], deque[str]]]:
    """Start a script, and yield its process and its last lines of stderr. On exit, end it and its children."""
    process = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    stderr_tail: deque[str] = deque(maxlen=_LINES_KEPT)
    relay = threading.Thread(target=_relay, args=(process.stderr, stderr_tail), daemon=True)
    relay.start()
    try:
        yield process, stderr_tail
    finally:
        family = list(_orphans(environment[TRIAL_VARIABLE]))
        if process.poll() is None:
            script = psutil.Process(process.pid)
            family = [script, *script.children(recursive=True), *family]
        _end(family)
        process.wait()
        relay.join(_GRACE_SECONDS)  # a child that has escaped may hold the pipe


def _relay(stream: IO[bytes], stderr_tail: deque[str]) -> None:
    with stream:
        while line := stream.readline(4096).decode(errors="replace"):
            stderr_tail.append(line)
            print(line, end="", file=sys.stderr, flush=True)


def _orphans(trial_file: str) -> Iterator[psutil.Process]:
    """Find a script's orphans, which the worker's supervisor has adopted, by their environment."""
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


def _serve(listener: socket.socket, process: subprocess.Popen[bytes], answer: Callable[[_Request], object]) -> None:
    """Answer the script's requests until it exits. It waits for each reply, so no report is lost at its exit."""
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
