"""The driver's side of Ray: connecting to a cluster or starting one, and running jobs on as many actors as fit."""

import importlib
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.errors import InputError, RunFailed, describe
from vega.execution import snapshot
from vega.execution.executor import Executor, Listener
from vega.execution.ray.node import FolderSync, NodeWorker, Update
from vega.execution.resources import usable_cores
from vega.lazy import require_extra
from vega.trainer.job import EpochEnded, Job, Killed, Started

_CONNECT_SECONDS = 5
_LOOK_SECONDS = 1.0  # between looks at the cluster's size
_WAIT_NOTED_SECONDS = 20.0  # without any worker, after which the user is told why
_EXIT_SECONDS = 3.0
_MOST_FAILED_STARTS = 3


@dataclass(frozen=True)
class _Request:
    """The resources that Ray reserves for each trial."""

    cpus: int
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus} CPU(s) and {self.gpus:g} GPU(s)" if self.gpus else f"{self.cpus} CPU(s)"


@dataclass
class _Actor:
    """The driver's handle on one `NodeWorker`, with the trial that it is running."""

    number: int
    handle: Any
    trial: int | None = None
    ready: bool = False


class RayExecutor(Executor):
    """Runs jobs on up to `most` long-lived Ray actors, adding and replacing them as the cluster's nodes come and go."""

    def __init__(self, taken: snapshot.Snapshot, most: int | None, warn: Callable[[str], None]) -> None:
        setup = taken.setup
        assert setup.folder is not None
        self._ray = ray = _connect(setup.general)
        self._step, self._folder = setup.name, setup.folder
        self._most, self._warn = most, warn
        self._request = request = _request_of(setup.general)
        self._class = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus, scheduling_strategy="SPREAD")(NodeWorker)
        self._arguments = ray.put(snapshot.packed(taken)), ray.put(_named_files(setup.section)), request.cpus
        self._actors: dict[int, _Actor] = {}
        self._idle: list[_Actor] = []
        self._calls: dict[object, _Actor] = {}  # by Ray's reference to the answer
        self._numbers, self._failed_starts = itertools.count(), 0
        self._looked, self._last_ready = 0.0, time.monotonic()

    def has_room(self) -> bool:
        return bool(self._idle)

    def submit(self, job: Job) -> int:
        actor = self._idle.pop()
        weights = job.weights.read_bytes() if job.weights else None
        files = FolderSync(self._folder.trial(self._step, job.trial)).changes()
        actor.trial = job.trial
        self._calls[actor.handle.start.remote(job, files, weights)] = actor
        return actor.number

    def wait(self, seconds: float, listener: Listener) -> None:
        self._match_cluster_size()
        if not self._calls:
            return time.sleep(seconds if self._idle else _LOOK_SECONDS / 4)
        calls = list(self._calls)
        done = self._ray.wait(calls, timeout=seconds if self._idle else max(seconds, 0.05))[0]
        if done and len(calls) > 2:  # that gave only the first
            done = self._ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        for call in done:
            actor = self._calls.pop(call)
            try:
                update = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                self._lose(actor, error, listener)
            else:
                self._deliver(actor, update, listener)

    def abort(self, trial: int) -> None:
        call, actor = next((call, actor) for call, actor in self._calls.items() if actor.trial == trial)
        del self._calls[call]
        actor.trial = None
        self._calls[actor.handle.stop.remote()] = actor

    def close(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            if closing := [actor.handle.close.remote() for actor in self._actors.values() if actor.ready]:
                self._ray.wait(closing, num_returns=len(closing), timeout=_EXIT_SECONDS)
            for actor in self._actors.values():
                self._ray.kill(actor.handle)

    def _deliver(self, actor: _Actor, update: Update | None, listener: Listener) -> None:
        if (trial := actor.trial) is None or update is None:
            actor.ready, self._failed_starts = True, 0
            return self._idle.append(actor)
        # The files come first, as on one machine: a recorded epoch must have its checkpoint.
        update.folder.apply(self._folder.trial(self._step, trial))
        if update.printed:
            with self._folder.trial_log(self._step, trial).open("ab") as log:
                log.write(update.printed)
        last = update.messages[-1] if update.messages else None
        goes_on = last is None or isinstance(last, Started | EpochEnded)
        if not goes_on:
            actor.trial = None
            self._idle.append(actor)
        replies = [listener(trial, message) for message in update.messages]
        if goes_on:
            self._calls[actor.handle.proceed.remote(replies[-1] if isinstance(last, EpochEnded) else None)] = actor

    def _lose(self, actor: _Actor, error: Exception, listener: Listener) -> None:
        del self._actors[actor.number]
        self._ray.kill(actor.handle)
        self._failed_starts += not actor.ready
        last_line = str(error).strip().rpartition("\n")[2]
        if self._failed_starts >= _MOST_FAILED_STARTS and not any(other.ready for other in self._actors.values()):
            advice = "every node needs the driver's versions of Python and vega-nas"
            raise RunFailed(f"no worker can start on the cluster ({advice}): {last_line}")
        if actor.trial is not None:
            cause = last_line if isinstance(error, self._ray.exceptions.RayTaskError) else "it was lost"
            listener(actor.trial, Killed(f"its node failed ({cause})"))

    def _match_cluster_size(self) -> None:
        if (now := time.monotonic()) - self._looked < _LOOK_SECONDS:
            return
        self._looked = now
        room = _capacity(self._request)
        while len(self._actors) < min(max(room, 1), self._most or room or 1):
            number = next(self._numbers)
            self._actors[number] = actor = _Actor(number, self._class.remote(*self._arguments))
            self._calls[actor.handle.ready.remote()] = actor
        if any(actor.ready for actor in self._actors.values()):
            self._last_ready = now
        elif now - self._last_ready > _WAIT_NOTED_SECONDS:
            self._last_ready = now + 10 * _WAIT_NOTED_SECONDS
            self._warn(f"[{self._step}] waiting for a node of the cluster to have {self._request} free")


def _connect(general: GeneralSettings) -> ModuleType:
    """Connect to the cluster, and return the module `ray`. A session that the user has opened is used as it is."""
    require_extra("ray", "a cluster", "ray")
    address = general.cluster.ray_address
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = importlib.import_module("ray")
    if ray.is_initialized():
        return ray
    if address != "local" and os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        raise InputError(
            f"RAY_AUTH_MODE is 'disabled', so anyone who reaches the Ray cluster at {address} could run code here. "
            "Unset it, run `ray get-auth-token --generate`, copy ~/.ray/auth_token to every node, and restart Ray"
        )
    try:
        if address and ":" in address:  # Ray itself would go on trying for minutes
            host, _, port = address.partition(":")
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        own: dict[str, Any] = {"include_dashboard": False, "num_cpus": usable_cores()} if address == "local" else {}
        handler = signal.getsignal(signal.SIGTERM)
        with _on_loopback() if address == "local" else nullcontext():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"cannot reach the Ray cluster at {address}: {describe(error)}") from error
    return ray


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Make a Ray cluster that is started in the block listen only on loopback.

    Ray replaces an address of 127.0.0.1 by the machine's own unless it is in its mode for one machine. Its processes
    read that from a variable when they import it, which the user's script may have done long ago.
    """
    from ray._private import ray_constants

    variable = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    os.environ[variable] = "0"
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, os.environ[variable] = before, str(int(before))


@contextmanager
def own_session() -> Iterator[None]:
    """Shut down any Ray session that the block opens, and leave one that was open before."""
    theirs = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    try:
        yield
    finally:
        if not theirs and (ray := sys.modules.get("ray")):
            with suppress(Exception):
                ray.shutdown()


def _request_of(general: GeneralSettings) -> _Request:
    gpus = general.worker.gpus
    if gpus is None:
        gpus = int(general.device_category == "GPU" and any(node.get("GPU") for node in _nodes()))
    return _Request(general.worker.cpus, gpus)


def _capacity(request: _Request) -> int:
    """Return how many trials the nodes that are up can run at once."""
    wanted = {name: amount for name, amount in (("CPU", request.cpus), ("GPU", request.gpus)) if amount}
    return sum(min(int(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items()) for node in _nodes())


def require_room(general: GeneralSettings) -> int:
    """Return how many trials the cluster can run at once, and raise InputError if it cannot run one."""
    _connect(general)
    request = _request_of(general)
    if not (count := _capacity(request)):
        most = _Request(*(int(max(node.get(name, 0) for node in _nodes())) for name in ("CPU", "GPU")))
        raise InputError(f"a trial asks for {request} (general.worker), but no Ray node has more than {most}")
    return count


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _named_files(section: Node) -> dict[str, dict[str, bytes]]:
    """Read the pretrained and teacher weights that a step names, with their JSON descriptions, to send to nodes."""
    named = section["model"]["pretrained"], section["model"]["pretrained_model_file"]
    files = {}
    for text in (node.as_text for node in (*named, section["trainer"]["distill"]["teacher"])):
        if (path := Path(text)).is_file():
            desc = path.with_name(f"desc_{path.stem.rpartition('_')[2]}.json")
            beside = desc, path.with_name("config.json"), path.with_name("preprocessor_config.json")
            files[text] = {own.name: own.read_bytes() for own in (path, *beside) if own.is_file()}
    return files
