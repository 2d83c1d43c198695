"""The processes of one group of ranks, and all that they print."""

import os
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vega.trainer.distribution import Distribution
from vega.trainer.job import Job
from vega.workers import snapshot
from vega.workers.process import GRACE_SECONDS, Kept, python_command
from vega.workers.ranks.faults import Fault
from vega.workers.ranks.hangs import HangFinder
from vega.workers.ranks.mindspore_cluster import in_cluster, rank_program
from vega.workers.ranks.rank import Meeting
from vega.workers.resources import Slot

LAUNCHER = -1  # in place of a rank, for a process that runs several
_SCHEDULER = -2  # MindSpore's, which outlives the ranks by a minute


@dataclass(frozen=True)
class Command:
    rank: int
    arguments: Sequence[object]
    environment: Mapping[str, str]


class Launcher:
    """Starts torch's ranks on this machine."""

    start_seconds = 600.0

    def meeting(self, planned: Meeting) -> Meeting:
        return planned

    def commands(self, path: Path, meeting: Meeting, slot: Slot) -> list[Command]:
        environment = os.environ | slot.environment()
        return [rank_command(rank, rank, meeting, path, environment) for rank in range(meeting.size)]

    def faults_elsewhere(self) -> list[Fault]:
        """Of ranks that are not our own processes' doing."""
        return []

    def stop_elsewhere(self) -> None: ...


def rank_command(rank: int, local_rank: int, meeting: Meeting, path: Path, environment: Mapping[str, str]) -> Command:
    if meeting.engine == "mindspore":
        return Command(
            rank, rank_program(path), in_cluster({**environment, "DEVICE_ID": str(local_rank)}, meeting, rank)
        )
    own = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(meeting.size)}
    return Command(rank, [*python_command("vega.workers.ranks.torch_rank"), path], {**environment, **own})


def scheduler_commands(meeting: Meeting, path: Path, environment: Mapping[str, str]) -> list[Command]:
    return (
        [Command(_SCHEDULER, rank_program(path), in_cluster(environment, meeting, None))] if meeting.scheduler else []
    )


class Followed(Kept):
    """A process whose output is read line by line, for its faults."""

    def __init__(self, command: Command) -> None:
        super().__init__(["run", *command.arguments], subprocess.PIPE, command.environment)
        assert self.keeper.stdout is not None
        self.rank, self.output, self._rest = command.rank, self.keeper.stdout, b""
        self.has_ended = False

    def fileno(self) -> int:
        return self.output.fileno()

    def read(self, write: Callable[[str], object]) -> list[Fault]:
        """Pass on the lines that have come, and return the faults among them. It blocks if nothing has."""
        data, faults = os.read(self.fileno(), 2**16), []
        *lines, self._rest = (self._rest + (data or b"\n")).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines if line):
            if fault := Fault.in_line(line):
                faults.append(fault)
            else:
                write(f"[{self.rank}] {line}\n" if self.rank > 0 else f"{line}\n")
        if not data:
            self.has_ended = True
            faults.append(Fault(self.rank, "died", status=self.end(GRACE_SECONDS)))
        return faults


class Group:
    def __init__(
        self, how: Distribution, launcher: Launcher, taken: snapshot.Snapshot, slot: Slot, number: int
    ) -> None:
        assert taken.setup.folder is not None
        self.how, self._launcher, self._stack = how, launcher, ExitStack()
        self.log = taken.setup.folder.workers_log
        self.faults: list[Fault] = []
        self.channel: Connection | None = None
        self.processes: list[Followed] = []
        self.hangs = HangFinder(how.size, how.timeout)
        self.due = time.monotonic() + launcher.start_seconds
        try:
            private = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="vega-", dir="/tmp"))  # a short path
            self._listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(address := f"{private}/driver")
            self._listener.listen()
            category = taken.setup.general.device_category
            planned = Meeting(
                socket=address,
                size=how.size,
                patience=how.timeout,
                use_gpus=category == "GPU",
                use_npus=category == "NPU",
                engine=how.engine,
                threads=slot.threads,
            )
            meeting = launcher.meeting(planned)
            content = snapshot.packed(replace(taken, meeting=meeting))
            path = self._stack.enter_context(snapshot.written(taken.setup.folder.temp / f"ranks-{number}.pkl", content))
            self.processes += map(Followed, launcher.commands(path, meeting, slot))
        except BaseException:
            self.end()
            raise

    @property
    def readable(self) -> list[Any]:
        return [self.channel or self._listener, *(process for process in self.processes if not process.has_ended)]

    @property
    def has_ended(self) -> bool:
        died = {fault.rank for fault in self.faults if fault.kind == "died"}
        return died >= set(range(self.how.size)) or all(p.has_ended for p in self.processes if p.rank != _SCHEDULER)

    def accept(self) -> None:
        self.channel = Connection(self._listener.accept()[0].detach())

    def send(self, job: Job | None) -> None:
        assert self.channel is not None
        self.hangs = HangFinder(self.how.size, self.how.timeout)
        self.channel.send(job)

    def read_output(self, seconds: float = 0.0) -> None:
        told = self._launcher.faults_elsewhere()
        for process in select.select([p for p in self.processes if not p.has_ended], [], [], seconds)[0]:
            told += process.read(self._write)
        for fault in told:
            if fault.kind == "pulse":
                self.hangs.hear(fault)
            else:
                self.faults.append(fault)

    def _write(self, line: str) -> None:
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(line)

    def end(self, grace: float = 0.0) -> None:
        if self.channel:
            self.channel.close()
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and not self.has_ended:
            self.read_output(0.05)
        self._launcher.stop_elsewhere()
        for process in self.processes:
            process.end()
            process.output.close()
        self._stack.close()
