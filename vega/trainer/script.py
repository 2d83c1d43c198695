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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from vega.config.findings import Findings
from vega.config.node import Node
from vega.errors import InputError, TrialFailed
from vega.report.vega_record import nested_hps
from vega.storage.files import file_digest, to_json
from vega.storage.remote.downloads import with_local_paths
from vega.trainer.agent import TRIAL_FILE, TRIAL_VARIABLE
from vega.trainer.function import FunctionPlan
from vega.trainer.plan import SCRIPT_DIGEST, Rehearsal
from vega.trainer.trial import Trial

_DATA_PLACEHOLDER = "{data_path}"
_LOOK_SECONDS, _GRACE_SECONDS = 0.05, 3.0
_LINES_KEPT = 15


@dataclass(frozen=True, kw_only=True)
class ScriptRunner:
    """Run `script` for each trial, with `params` as `--key=value` arguments."""

    script: str
    params: dict[str, Any] = field(default_factory=dict)

    def __call__(self, trial: Trial) -> None:
        python = _python(trial._context.setup.general.python_command)
        command = [*python, str(Path(self.script).absolute()), *self.arguments(trial._section)]
        with _listening() as listener, _described(trial, listener.getsockname()) as file:
            environment = os.environ | {TRIAL_VARIABLE: str(file), "PYTHONUNBUFFERED": "1"}
            with _running(command, trial.dir, environment) as (process, last_words):
                reports = _Reports(trial)
                _serve(listener, process, reports)
        if process.returncode:
            ending = f"status {process.returncode}" if process.returncode > 0 else f"signal {-process.returncode}"
            said = "".join(last_words).rstrip()
            cause = f": {said.splitlines()[-1]}\n{said}" if "\n" in said else f": {said}" * bool(said)
            raise TrialFailed(f"{Path(self.script).name} ended with {ending}{cause}")
        reports.close()

    def arguments(self, section: Node) -> list[str]:
        texts = {
            key: to_json(v) if isinstance(v, list | dict) else str(v) for key, v in self.params.items() if v is not None
        }
        if any(_DATA_PLACEHOLDER in text for text in texts.values()):
            dataset = with_local_paths(section["dataset"], "dataset")
            if not (place := dataset["common"].entries.get("data_path", dataset["data_path"])).given:
                raise InputError(f"{_DATA_PLACEHOLDER} stands for dataset.data_path, which this step does not give")
            path = str(Path(place.as_text).absolute())
            texts = {key: text.replace(_DATA_PLACEHOLDER, path) for key, text in texts.items()}
        return [f"--{key}={text}" for key, text in texts.items()]


@dataclass(frozen=True)
class ScriptPlan(FunctionPlan):
    def rehearse(self, findings: Findings, cache: dict[str, Any]) -> Rehearsal:
        runner, trainer = self.component(**self.arguments), self.recipe.section["trainer"]
        with findings.blaming(trainer["params"]):
            runner.arguments(self.recipe.section)
        if not (script := Path(runner.script)).is_file():
            findings.error(trainer["script"], f"there is no file {script.absolute()}")
            return Rehearsal()
        return Rehearsal(digests={SCRIPT_DIGEST: file_digest(script)[:16]})


class _Reports:
    """Each of the script's reports ends an epoch."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._next = trial, trial.epochs.start
        self._performance: dict[str, Any] = {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        trial = self._trial
        if performance := request.get("performance"):
            self._performance |= performance
            trial._report(self._next, self._performance)
            self._next += 1
        return {"status": "running", "performance": self._performance, "current_epoch": self._next}

    def close(self) -> None:
        """A script may report less often, and has still run all the epochs that it was given."""
        for epoch in range(self._next, min(self._trial.epochs.stop, self._trial.total_epochs)):
            if self._performance:
                self._trial._report(epoch, self._performance)


def _python(command: str | None) -> list[str]:
    words = shlex.split(command or "") or [sys.executable]
    if (found := shutil.which(words[0])) is None:
        raise TrialFailed(f"general.python_command: there is no program {words[0]}")
    return [str(Path(found).absolute()), *words[1:]]


@contextmanager
def _listening() -> Iterator[socket.socket]:
    """In a folder that only this user can enter, and whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="vega-", dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/trial")
        listener.listen()
        listener.settimeout(_LOOK_SECONDS)
        yield listener


@contextmanager
def _described(trial: Trial, address: str) -> Iterator[Path]:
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
        "weights_file": trial.weights and str(trial.weights),
    }
    (file := trial.dir / TRIAL_FILE).write_text(to_json(facts))
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)


@contextmanager
def _running(
    command: list[str], folder: Path, environment: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], deque[str]]]:
    """Yield the process and the end of its standard error. Its children end with it if it has to be ended."""
    process = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    last_words: deque[str] = deque(maxlen=_LINES_KEPT)
    relay = threading.Thread(target=_relay, args=(process.stderr, last_words), daemon=True)
    relay.start()
    try:
        yield process, last_words
    finally:
        if process.poll() is None:
            _end(psutil.Process(process.pid))
            process.wait()
        relay.join(_GRACE_SECONDS)  # a child that outlives it may hold the pipe


def _relay(stream: IO[bytes], last_words: deque[str]) -> None:
    with stream:
        while line := stream.readline(4096).decode(errors="replace"):
            last_words.append(line)
            print(line, end="", file=sys.stderr, flush=True)


def _end(script: psutil.Process) -> None:
    family = [script, *script.children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                end(member)
        family = psutil.wait_procs(family, _GRACE_SECONDS)[1]


def _serve(listener: socket.socket, process: subprocess.Popen[bytes], reports: _Reports) -> None:
    """A connection carries one request and its reply, so the script cannot end with a report under way."""
    while process.poll() is None:
        try:
            connection = listener.accept()[0]
        except TimeoutError:
            continue
        with connection, connection.makefile("rb") as stream:
            if (line := stream.readline()).endswith(b"\n"):
                reply = json.dumps(reports.answer(json.loads(line))).encode() + b"\n"
                with suppress(ConnectionError):
                    connection.sendall(reply)
