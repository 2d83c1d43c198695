"""Joins the processes that torchrun, Slurm or a platform started, one per device ("copies"), into a single run.

Copy 0 is the driver. It says three things to each other copy: `start` with a snapshot, for which that copy starts a
rank, `stop`, and `exit` with a status. The other copy passes its rank's faults back, under the number of its group.
"""

import os
import select
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vega.errors import RunFailed, VegaError
from vega.execution import snapshot
from vega.execution.ranks.faults import Fault
from vega.execution.ranks.group import Command, Launcher, RankProcess, rank_command, scheduler_commands, with_scheduler
from vega.execution.ranks.handshake import CopyServer, Link, reach_the_driver
from vega.execution.ranks.identity import Copy, GroupSpec, is_msruns_scheduler, listen_at, this_copy
from vega.execution.ranks.signing import WrongSecret, derive
from vega.execution.resources import Slot
from vega.trainer.job import StepSetup

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_EXIT_SECONDS = 10


class CopyLauncher(Launcher):
    """Launches ranks under torchrun or Slurm, by having each process that they started (a "copy") start one rank."""

    def __init__(self, copy: Copy) -> None:
        self.copy, self._server = copy, CopyServer(copy)
        self._number = 0  # of the present group of ranks
        self._salt = b""
        self._working: dict[int, Link] = {}

    @cached_property
    def _store(self) -> "TCPStore":
        """Open the TCPStore for the ranks' rendezvous, at one address. torch would listen on every interface."""
        from torch.distributed import TCPStore

        listener = listen_at(self._server.address)
        host, port = listener.getsockname()[:2]
        return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    def prepare(self, planned: GroupSpec, setup: StepSetup) -> GroupSpec:
        self._server.require(planned.size)
        self._number, self._salt = self._number + 1, planned.secret
        if planned.engine == "mindspore":
            table_size = self.copy.size if os.environ.get("RANK_TABLE_FILE") else None
            planned = with_scheduler(planned, self._server.address, table_size)
        secret = _groups_secret(self._server.secret, self._salt)
        store = self._store.port, f"ranks/{self._number}"
        return replace(planned, driver=self._server.address, store=store, secret=secret)

    def commands(self, path: Path, spec: GroupSpec, slot: Slot, setup: StepSetup) -> list[Command]:
        # A link is not encrypted, so only the salt is sent, and each copy derives the group's secret from that.
        content = snapshot.packed(replace(snapshot.read(path), group=replace(spec, secret=self._salt)))
        self._working = {rank: self._server.links[rank] for rank in range(1, spec.size)}
        self._tell(self._working, "start", b"%d %b" % (self._number, content))
        own = rank_command(0, self.copy.local_rank, spec, path, self.copy.environment)
        return [own, *scheduler_commands(spec, path, self.copy.environment)]

    def faults_elsewhere(self) -> list[Fault]:
        faults: list[Fault] = []
        for rank, link in list(self._working.items()):
            try:
                while link.has_news():
                    number, line = link.receive()
                    is_current = int(number) == self._number  # else it is a late report on an earlier group
                    if is_current and (fault := Fault.in_line(line.decode())):
                        faults.append(fault)
            except (OSError, WrongSecret) as error:
                del self._working[rank]
                cause = str(error) if isinstance(error, WrongSecret) else "its copy of the command was ended"
                faults.append(Fault(rank, "raised", cause))
        return faults

    def stop_elsewhere(self) -> None:
        working, self._working = self._working, {}
        self._tell(working, "stop")

    def dismiss(self, status: int) -> None:
        """Tell the other processes that torchrun or Slurm started to exit with `status`, and wait briefly for them."""
        deadline = time.monotonic() + _EXIT_SECONDS
        with closing(self._server):
            self._server.wait_for(self.copy.size, _EXIT_SECONDS)
            links = self._server.links.copy()
            self._tell(links, "exit", b"%d" % status)
            for link in links.values():
                with suppress(OSError, WrongSecret):  # they hang up once they have heard it
                    while link.has_news(max(0.0, deadline - time.monotonic())):
                        link.receive()

    def _tell(self, links: dict[int, Link], word: str, content: bytes = b"") -> None:
        for link in links.values():
            with suppress(OSError):  # that copy has gone, which `faults_elsewhere` will find
                link.send(word, content)


_leading: ContextVar[CopyLauncher | None] = ContextVar("vega_copies", default=None)
copy_launcher = _leading.get  # returns None unless this process is copy 0 of several


@contextmanager
def leading_the_copies() -> Iterator[None]:
    """Under torchrun or Slurm, run the block only in process 0. The others run ranks for that driver, then exit."""
    if is_msruns_scheduler():
        sys.exit(0)  # it would pass for a second copy 0, and each group of ranks gets a scheduler of its own
    if (copy := this_copy()) is None:
        yield
        return
    if copy.rank:
        sys.exit(_follow(copy))
    launcher = CopyLauncher(copy)
    token, status = _leading.set(launcher), 1
    try:
        yield
        status = 0
    except VegaError as error:
        status = error.exit_status
        raise
    finally:
        _leading.reset(token)
        launcher.dismiss(status)


def _groups_secret(runs_secret: bytes, salt: bytes) -> bytes:
    return derive(runs_secret, b"ranks " + salt)


def _follow(copy: Copy) -> int:
    """Run a rank each time the driver asks for one, and return the exit status that the driver finally sends."""
    link = reach_the_driver(copy)
    try:
        with link.connection:
            while (message := link.receive())[0] != "exit":
                if message[0] == "start":
                    number, _, content = message[1].partition(b" ")
                    _run_rank(copy, link, number.decode(), snapshot.unpacked(content))
    except (ConnectionError, TimeoutError) as error:
        raise RunFailed(f"copy {copy.rank} has lost the driver at {copy.driver}") from error
    if status := int(message[1]):
        time.sleep(_EXIT_SECONDS / 3)  # or the launcher may end the driver before it has said why
    return status


def _run_rank(copy: Copy, link: Link, number: str, taken: snapshot.Snapshot) -> None:
    """Run a rank until it ends, or until the driver sends a message, which always means the end of its group."""
    assert taken.group is not None
    secret = _groups_secret(link.secret, taken.group.secret)
    spec = replace(taken.group, driver=link.connection.getpeername()[0], secret=secret)
    content = snapshot.packed(replace(taken, group=spec))
    with tempfile.TemporaryDirectory() as folder, snapshot.written(Path(folder, "snapshot.pkl"), content) as path:
        process = RankProcess(rank_command(copy.rank, copy.local_rank, spec, path, copy.environment))
        readable = [process.fileno(), link.fileno()]
        try:
            while not process.has_ended and link.fileno() not in select.select(readable, [], [])[0]:
                for fault in process.read(sys.stdout.write):
                    link.send(number, fault.line.strip().encode())
        finally:
            process.end()
