"""The life of a rank, whatever launched it. Rank 0 speaks to the driver, and the others follow it."""

import faulthandler
import os
import secrets
import tempfile
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NoReturn

from vega.errors import describe_with_place
from vega.execution import snapshot
from vega.execution.ranks.faults import Fault, Watchdog
from vega.execution.ranks.identity import LOOPBACK, confine_engines
from vega.execution.worker import JobRunner
from vega.seeding import seed_torch_on_import
from vega.storage.files import remove
from vega.storage.layout import TaskFolder
from vega.trainer.distribution import Collectives, Value
from vega.trainer.job import EpochEnded, Failed, Halted, Job, Message, StepSetup
from vega.trainer.loop import CHECKPOINT_NAME


@dataclass(frozen=True, kw_only=True)
class Meeting:
    socket: str  # the driver's, in a folder that only its owner can enter
    size: int
    patience: float
    use_gpus: bool
    use_npus: bool = False
    engine: str = "torch"
    scheduler: tuple[str, int] | None = None  # MindSpore's; without one, its ranks meet by their rank table
    threads: int | None = None  # else a host's cores are shared among its ranks
    driver: str | None = LOOPBACK  # the address at which this rank reaches the driver's host; Horovod's is told later
    store: tuple[int, str] | None = None  # port and prefix of a torch store there; else a file beside the socket
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)  # signs what the ranks send each other


class _Watched(Collectives):
    def __init__(self, ranks: Collectives, watchdog: Watchdog) -> None:
        self._ranks, self._watchdog, self.rank, self.size = ranks, watchdog, ranks.rank, ranks.size

    def gather(self, value: Value) -> list[Value]:
        with self._watchdog.waiting():
            gathered = self._ranks.gather(value)
        self._watchdog.stepping = True
        return gathered

    def agree(self, value: Value) -> Value:
        with self._watchdog.waiting():
            return self._ranks.agree(value)

    def broadcast(self, tensor: Any) -> None:
        with self._watchdog.waiting():
            self._ranks.broadcast(tensor)

    def add_up(self, tensor: Any) -> Callable[[], object]:
        started = self._ranks.add_up(tensor)

        def wait() -> None:
            with self._watchdog.waiting():
                started()
            self._watchdog.stepping = True

        return wait

    def total(self, tensor: Any) -> Any:
        with self._watchdog.waiting():
            summed = self._ranks.total(tensor)
        self._watchdog.stepping = True
        return summed

    def working_alone(self) -> AbstractContextManager[None]:
        return self._watchdog.excused()


def serve(path: Path, rank: int, join: Callable[[Meeting], Collectives]) -> NoReturn:
    watchdog = Watchdog(rank)
    seed_torch_on_import()
    faulthandler.enable()
    try:
        taken = snapshot.read(path)
        setup = snapshot.start_from(taken, as_rank=True)
        if taken.meeting.driver:
            confine_engines(taken.meeting.driver)
        ranks = _watched(join(taken.meeting), taken.meeting.patience, watchdog)
        with tempfile.TemporaryDirectory(prefix="vega-rank-") as scratch:
            own = replace(setup, folder=TaskFolder(Path(scratch))) if rank else setup
            fault = _take_jobs(own, taken.meeting, ranks, watchdog)
    except (Exception, SystemExit) as error:
        fault = Fault(rank, "raised", describe_with_place(error), traceback.format_exc())
        watchdog.tell(fault)
    os._exit(int(fault is not None))  # an engine's own shutdown may wait for ranks that have gone


def _watched(ranks: Collectives, patience: float, watchdog: Watchdog) -> Collectives:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ranks.gather(None)  # every rank proves the secret before it is told anything
    watchdog.start_pulses(patience, ranks.begun)
    # A sharded model's steps make none of our own collectives.
    register_optimizer_step_post_hook(lambda *_: setattr(watchdog, "stepping", True))
    return _Watched(ranks, watchdog)


def _take_jobs(setup: StepSetup, meeting: Meeting, ranks: Collectives, watchdog: Watchdog) -> Fault | None:
    assert setup.folder is not None
    driver = None if ranks.rank else Client(meeting.socket, "AF_UNIX")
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
            return None
        if ranks.rank:  # its host may share no folder with the driver's
            remove(setup.folder.workers)
            (folder := setup.folder.trial(setup.name, job.trial)).mkdir(parents=True)
            if state:
                (folder / CHECKPOINT_NAME).write_bytes(state)
        del state
        ending = runner.run(job, send)
        if isinstance(ending, Failed | Halted):
            kind: Any = "raised" if isinstance(ending, Failed) else "halted"
            watchdog.tell(fault := Fault(ranks.rank, kind, str(ending.error), getattr(ending, "traceback", None)))
            return fault
        ranks.gather(None)  # a trial has succeeded only if every rank has
        send(ending)
