"""The main loop of a rank, under any launcher. Rank 0 gets jobs from the driver and broadcasts them to the others."""

import faulthandler
import os
import tempfile
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from multiprocessing.connection import Client
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from vega.errors import VegaError, describe_with_place
from vega.execution import snapshot
from vega.execution.ranks.faults import Fault, FaultKind, Watchdog
from vega.execution.ranks.identity import GroupSpec, confine_engines
from vega.execution.worker import JobRunner
from vega.seeding import seed_torch_on_import
from vega.storage.files import remove
from vega.storage.layout import TaskFolder
from vega.trainer.checkpoint import CHECKPOINT_NAME
from vega.trainer.distribution import Collectives, Value
from vega.trainer.job import EpochEnded, Failed, Halted, Job, Message, StepSetup

if TYPE_CHECKING:
    from torch import Tensor


def serve(path: Path, rank: int, join: Callable[[GroupSpec], Collectives]) -> NoReturn:
    """Load the snapshot, `join` the other ranks, and run jobs until there are none or one fails. Then exit."""
    watchdog = Watchdog(rank)
    seed_torch_on_import()
    faulthandler.enable()
    try:
        taken = snapshot.read(path)
        setup = snapshot.start_from(taken, as_rank=True)
        spec = taken.group
        assert spec is not None
        if spec.driver:
            confine_engines(spec.driver)
        ranks = _watched(join(spec), spec.patience, watchdog)
        with tempfile.TemporaryDirectory(prefix="vega-rank-") as scratch:
            own = replace(setup, folder=TaskFolder(Path(scratch))) if rank else setup
            status = _take_jobs(own, spec, ranks, watchdog)
    except (Exception, SystemExit) as error:
        kind: FaultKind = "refused" if isinstance(error, VegaError) else "raised"
        watchdog.tell(Fault(rank, kind, describe_with_place(error), traceback.format_exc()))
        status = 1
    os._exit(status)  # an engine's own shutdown may wait for ranks that have gone


def _watched(ranks: Collectives, patience: float, watchdog: Watchdog) -> Collectives:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ranks.gather(None)  # every rank proves the secret before it is told anything
    watchdog.start_heartbeats(patience, ranks.begun)
    # A sharded model's steps make none of our own collectives.
    register_optimizer_step_post_hook(lambda *_: setattr(watchdog, "stepping", True))
    return _Watched(ranks, watchdog)


def _take_jobs(setup: StepSetup, spec: GroupSpec, ranks: Collectives, watchdog: Watchdog) -> int:
    """Run each job that rank 0 gets from the driver, until one fails. Return the exit status."""
    assert setup.folder is not None
    driver = None if ranks.rank else Client(spec.socket, "AF_UNIX")
    runner = JobRunner(setup, ranks=ranks)

    def send(message: Message) -> bool:
        stop = False
        if driver:
            with ranks.working_alone():
                driver.send(message)
                stop = isinstance(message, EpochEnded) and driver.recv()
        return isinstance(message, EpochEnded) and bool(ranks.agree(stop))

    while True:
        job: Job | None = None
        watchdog.stepping = False
        with suppress(EOFError, ConnectionError), ranks.working_alone():
            job = driver.recv() if driver else None
        checkpoint = setup.folder.trial(setup.name, job.trial) / CHECKPOINT_NAME if job else None
        job, state = ranks.agree((job, checkpoint.read_bytes() if checkpoint and checkpoint.exists() else None))
        if job is None:
            return 0
        if ranks.rank:  # its host may share no folder with the driver's
            remove(setup.folder.workers)
            folder = setup.folder.trial(setup.name, job.trial)
            folder.mkdir(parents=True)
            if state:
                (folder / CHECKPOINT_NAME).write_bytes(state)
        del state
        ending = runner.run(job, send)
        if isinstance(ending, Failed):
            watchdog.tell(Fault(ranks.rank, "raised", ending.error, ending.traceback))
            return 1
        if isinstance(ending, Halted):
            watchdog.tell(Fault(ranks.rank, "halted", str(ending.error)))
            return 1
        ranks.gather(None)  # a trial has succeeded only if every rank has
        send(ending)


class _Watched(Collectives):
    """Wraps the collective operations, so that the watchdog knows when this rank is waiting in one."""

    def __init__(self, ranks: Collectives, watchdog: Watchdog) -> None:
        self._ranks, self._watchdog = ranks, watchdog
        self.rank, self.size = ranks.rank, ranks.size

    def gather(self, value: Value) -> list[Value]:
        with self._watchdog.waiting(is_step=True):
            return self._ranks.gather(value)

    def agree(self, value: Value) -> Value:
        with self._watchdog.waiting():
            return self._ranks.agree(value)

    def broadcast(self, tensor: "Tensor") -> None:
        with self._watchdog.waiting():
            self._ranks.broadcast(tensor)

    def add_up(self, tensor: "Tensor") -> Callable[[], object]:
        started = self._ranks.add_up(tensor)

        def wait() -> None:
            with self._watchdog.waiting(is_step=True):
                started()

        return wait

    def total(self, tensor: Any) -> Any:
        with self._watchdog.waiting(is_step=True):
            return self._ranks.total(tensor)

    def working_alone(self) -> AbstractContextManager[None]:
        return self._watchdog.excused()
