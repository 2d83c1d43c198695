"""Where torchrun, Slurm or a platform starts the command once for each device, the copies form one run.

Copy 0 is the driver. Each other copy starts a rank whenever the driver posts a snapshot in the store that they share.
"""

import itertools
import os
import select
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from vega.errors import InputError, RunFailed, VegaError
from vega.workers import snapshot
from vega.workers.ranks.faults import Fault
from vega.workers.ranks.group import Command, Followed, Launcher, rank_command, scheduler_commands
from vega.workers.ranks.identity import Copy, is_msruns_scheduler, this_copy
from vega.workers.ranks.mindspore_cluster import with_scheduler
from vega.workers.ranks.rank import Meeting
from vega.workers.resources import Slot

_MEETING_SECONDS = 300
_POLL_SECONDS = 0.2
_PARTING_SECONDS = 10


class CopyLauncher(Launcher):
    """The driver's side."""

    def __init__(self, copy: Copy) -> None:
        self.copy, self._store, self._numbers, self._number, self._heard = (
            copy,
            _open_store(copy),
            itertools.count(),
            -1,
            0,
        )

    def meeting(self, planned: Meeting) -> Meeting:
        self._number, self._heard = next(self._numbers), 0
        if planned.engine == "mindspore":
            table_size = self.copy.size if os.environ.get("RANK_TABLE_FILE") else None
            planned = with_scheduler(planned, self.copy.host, table_size)
        return replace(planned, store=(self.copy.host, self.copy.port, f"{_prefix()}/ranks/{self._number}"))

    def commands(self, path: Path, meeting: Meeting, slot: Slot) -> list[Command]:
        self._store.set(f"faults/{self._number}", "")
        self._store.set(f"start/{self._number}", path.read_bytes())
        own = rank_command(0, self.copy.local_rank, meeting, path, self.copy.environment)
        return [own, *scheduler_commands(meeting, path, self.copy.environment)]

    def faults_elsewhere(self) -> list[Fault]:
        told = self._store.get(f"faults/{self._number}").decode()
        news, self._heard = told[self._heard :], len(told)
        return list(filter(None, map(Fault.in_line, news.splitlines())))

    def stop_elsewhere(self) -> None:
        self._store.set(f"stop/{self._number}", "")

    def dismiss(self, status: int) -> None:
        with suppress(RuntimeError):
            self._store.set("exit", str(status))
            deadline = time.monotonic() + _PARTING_SECONDS
            while self._store.add("gone", 0) < self.copy.size - 1 and time.monotonic() < deadline:
                time.sleep(0.05)


_leading: ContextVar[CopyLauncher | None] = ContextVar("vega_copies", default=None)
copy_launcher = _leading.get


@contextmanager
def leading_the_copies() -> Iterator[None]:
    """In any copy but the first this never enters its block: it serves the driver, and then exits."""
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


def _follow(copy: Copy) -> int:
    store = _open_store(copy)
    try:
        for number in itertools.count():
            while not store.check([f"start/{number}"]):
                if store.check(["exit"]):
                    status = int(store.get("exit"))
                    store.add("gone", 1)
                    time.sleep(_PARTING_SECONDS / 3 * bool(status))  # or the driver may be ended before it has said why
                    return status
                time.sleep(_POLL_SECONDS)
            content = store.get(f"start/{number}")
            if copy.rank < snapshot.unpacked(content).meeting.size:
                _run_rank(copy, store, number, content)
    except RuntimeError as error:
        raise RunFailed(f"copy {copy.rank} has lost the driver at {copy.host}:{copy.port}") from error
    raise AssertionError


def _run_rank(copy: Copy, store: Any, number: int, content: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder, snapshot.written(Path(folder, "snapshot.pkl"), content) as path:
        meeting = snapshot.unpacked(content).meeting
        process = Followed(rank_command(copy.rank, copy.local_rank, meeting, path, copy.environment))
        try:
            while not process.has_ended and not store.check([f"stop/{number}"]):
                if select.select([process], [], [], _POLL_SECONDS)[0]:
                    for fault in process.read(sys.stdout.write):
                        store.append(f"faults/{number}", fault.line)
        except KeyboardInterrupt:
            with suppress(RuntimeError):
                store.append(f"faults/{number}", Fault(copy.rank, "raised", "its copy of the command was ended").line)
            raise
        finally:
            process.end()


def _prefix() -> str:
    return f"vega/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def _open_store(copy: Copy) -> Any:
    from torch import distributed

    serves = copy.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"  # else torchrun does
    try:
        patience = timedelta(seconds=float(os.environ.get("VEGA_MEETING_SECONDS", _MEETING_SECONDS)))
        store = distributed.TCPStore(copy.host, copy.port, is_master=serves, timeout=patience, wait_for_workers=False)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"copy {copy.rank} of {copy.size} cannot meet the others at {copy.host}:{copy.port}: {cause}"
        ) from error
    return distributed.PrefixStore(_prefix(), store)
