"""The driver's side: one warm actor for each place that the cluster has, as nodes come and go."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vega.config.node import Node
from vega.errors import RunFailed
from vega.trainer.job import EpochEnded, Job, Killed, Started
from vega.workers import snapshot
from vega.workers.executor import Executor, Listener
from vega.workers.ray import cluster
from vega.workers.ray.files import Mirror
from vega.workers.ray.node import NodeWorker, Parcel, Report

_LOOK_SECONDS = 1.0  # between looks at the cluster's size
_WAIT_NOTED_SECONDS = 20.0
_PARTING_SECONDS = 3.0
_MOST_STILLBORN = 3


@dataclass
class _Actor:
    number: int
    handle: Any
    trial: int | None = None
    ready: bool = False


def _named_files(section: Node) -> dict[str, dict[str, bytes]]:
    """Return each file of weights by its path, with the descriptions that lie beside it."""
    named = section["model"]["pretrained"], section["model"]["pretrained_model_file"]
    files = {}
    for text in (node.as_text for node in (*named, section["trainer"]["distill"]["teacher"])):
        if (path := Path(text)).is_file():
            desc = path.with_name(f"desc_{path.stem.rpartition('_')[2]}.json")
            beside = desc, path.with_name("config.json"), path.with_name("preprocessor_config.json")
            files[text] = {own.name: own.read_bytes() for own in (path, *beside) if own.is_file()}
    return files


class RayExecutor(Executor):
    def __init__(self, taken: snapshot.Snapshot, most: int | None, warn: Callable[[str], None]) -> None:
        setup = taken.setup
        assert setup.folder is not None
        self._ray = ray = cluster.connect(setup.general)
        self._step, self._folder, self._most, self._warn = setup.name, setup.folder, most, warn
        self._request = request = cluster.request_of(setup.general, ray)
        self._class = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus, scheduling_strategy="SPREAD")(NodeWorker)
        files = _named_files(setup.section)
        self._arguments = ray.put(snapshot.packed(taken)), ray.put(files), request.cpus
        self._actors: dict[int, _Actor] = {}
        self._idle: list[_Actor] = []
        self._calls: dict[Any, _Actor] = {}
        self._numbers, self._stillborn = itertools.count(), 0
        self._looked, self._staffed = 0.0, time.monotonic()

    def has_room(self) -> bool:
        return bool(self._idle)

    def submit(self, job: Job) -> int:
        actor = self._idle.pop()
        weights = (job.weights.suffix, job.weights.read_bytes()) if job.weights else None
        parcel = Parcel(job, Mirror(self._folder.trial(self._step, job.trial)).changes(), weights)
        actor.trial, self._calls[actor.handle.start.remote(parcel)] = job.trial, actor
        return actor.number

    def wait(self, seconds: float, listener: Listener) -> None:
        self._follow_the_cluster()
        if not self._calls:
            return time.sleep(seconds if self._idle else _LOOK_SECONDS / 4)
        calls = list(self._calls)
        done = self._ray.wait(calls, timeout=seconds if self._idle else max(seconds, 0.05))[0]
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=0)[0] if done and len(calls) > 2 else done:
            actor = self._calls.pop(call)
            try:
                report = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                self._lose(actor, error, listener)
            else:
                self._take(actor, report, listener)

    def abort(self, trial: int) -> None:
        call, actor = next((call, actor) for call, actor in self._calls.items() if actor.trial == trial)
        del self._calls[call]
        actor.trial, self._calls[actor.handle.stop.remote()] = None, actor

    def close(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            if parting := [actor.handle.close.remote() for actor in self._actors.values() if actor.ready]:
                self._ray.wait(parting, num_returns=len(parting), timeout=_PARTING_SECONDS)
            for actor in self._actors.values():
                self._ray.kill(actor.handle)

    def _take(self, actor: _Actor, report: Report | None, listener: Listener) -> None:
        if (trial := actor.trial) is None or report is None:
            actor.ready, self._stillborn = True, 0
            return self._idle.append(actor)
        # The files first, as on one machine: what is on record must be there to go on from.
        report.folder.apply(self._folder.trial(self._step, trial))
        if report.printed:
            with self._folder.trial_log(self._step, trial).open("ab") as log:
                log.write(report.printed)
        last = report.messages[-1] if report.messages else None
        goes_on = last is None or isinstance(last, Started | EpochEnded)
        if not goes_on:
            actor.trial = None
            self._idle.append(actor)
        replies = [listener(trial, message) for message in report.messages]
        if goes_on:
            self._calls[actor.handle.go_on.remote(replies[-1] if isinstance(last, EpochEnded) else None)] = actor

    def _lose(self, actor: _Actor, error: Exception, listener: Listener) -> None:
        del self._actors[actor.number]
        self._ray.kill(actor.handle)
        self._stillborn += not actor.ready
        if self._stillborn >= _MOST_STILLBORN and not any(other.ready for other in self._actors.values()):
            advice = "every node needs the driver's versions of Python and vega-nas"
            raise RunFailed(f"no worker can start on the cluster ({advice}): {str(error).strip().splitlines()[-1]}")
        if actor.trial is not None:
            cause = (
                str(error).strip().splitlines()[-1]
                if isinstance(error, self._ray.exceptions.RayTaskError)
                else "it was lost"
            )
            listener(actor.trial, Killed(f"its node failed ({cause})"))

    def _follow_the_cluster(self) -> None:
        if (now := time.monotonic()) - self._looked < _LOOK_SECONDS:
            return
        self._looked, room = now, cluster.capacity(self._request, self._ray)
        while len(self._actors) < min(max(room, 1), self._most or room or 1):
            number = next(self._numbers)
            self._actors[number] = actor = _Actor(number, self._class.remote(*self._arguments))
            self._calls[actor.handle.ready.remote()] = actor
        if any(actor.ready for actor in self._actors.values()):
            self._staffed = now
        elif now - self._staffed > _WAIT_NOTED_SECONDS:
            self._staffed = now + 10 * _WAIT_NOTED_SECONDS
            self._warn(f"[{self._step}] waiting for a node of the cluster to have {self._request} free")
