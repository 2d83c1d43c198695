"""A worker process: starts from the snapshot, then takes jobs until the driver hangs up."""

import faulthandler
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from vega.errors import DiskFull, RunFailed, describe, describe_with_place
from vega.seeding import seed_torch_on_import
from vega.storage.files import is_disk_full
from vega.trainer.job import EpochEnded, Halted, Message, StepSetup
from vega.workers.runner import JobRunner
from vega.workers.snapshot import Transfer, read, start_from


def serve(descriptor: int, snapshot: str, born: float | None) -> None:
    """`born` is when the process was started for its first job."""
    os.set_inheritable(descriptor, False)
    driver = Connection(descriptor)
    seed_torch_on_import()
    faulthandler.enable()  # a segfault then leaves its Python stack in the trial's log

    def send(message: Message) -> bool:
        try:
            driver.send(message)
            return isinstance(message, EpochEnded) and driver.recv()
        except (EOFError, OSError):
            os._exit(0)  # the driver is gone, and the trial must not go on to catch this and write files

    def take_up(snapshot: Path) -> tuple[StepSetup, JobRunner]:
        try:
            setup = start_from(read(snapshot))
        except (Exception, SystemExit) as error:
            send(Halted(RunFailed(f"a worker could not start: {describe_with_place(error)}")))
            sys.exit()
        return setup, JobRunner(setup)

    (setup, runner), home = take_up(Path(snapshot)), Path.cwd()
    with suppress(EOFError, ConnectionError):
        while True:
            job = driver.recv()
            os.chdir(home)
            if isinstance(job, Transfer):
                _settle_in(job)
                setup, runner = take_up(job.snapshot)
                continue
            job, born = job.less_start_up(born), None
            assert setup.folder is not None
            try:
                with _output_to(setup.folder.trial_log(setup.name, job.trial)):
                    ending = runner.run(job, send)
            except OSError as error:
                ending = Halted(DiskFull() if is_disk_full(error, setup.folder.root) else RunFailed(describe(error)))
            send(ending)


def _settle_in(transfer: Transfer) -> None:
    from threadpoolctl import threadpool_limits

    os.environ.update(transfer.environment)
    threadpool_limits(transfer.threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(transfer.threads)
    with transfer.log.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Catch what a trial prints, from Python or below it. A log that stays empty is not kept."""
    descriptor, earlier = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), os.dup(1)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    try:
        yield
    finally:
        for stream, buffered in ((1, sys.stdout), (2, sys.stderr)):
            buffered.flush()
            os.dup2(earlier, stream)
        empty = os.fstat(descriptor).st_size == 0
        os.close(descriptor)
        os.close(earlier)
        if empty:
            log.unlink(missing_ok=True)
