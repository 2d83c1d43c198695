"""The processes of one group of ranks, and all that they print.

How MindSpore's ranks find each other: at a scheduler process, as under msrun, or on Ascend by a rank table.
Starting MindSpore's ranks on this machine through its own launcher.
"""

import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vega.config.general import GeneralSettings
from vega.execution import snapshot
from vega.execution.local import GRACE_SECONDS, SupervisedProcess, python_command
from vega.execution.ranks.faults import Fault, HangFinder
from vega.execution.ranks.identity import LOOPBACK, listen_at
from vega.execution.ranks.mindspore_rank import DEVICES_VARIABLE
from vega.execution.ranks.rank import Meeting
from vega.execution.resources import Slot
from vega.trainer.distribution import Distribution
from vega.trainer.job import Job

MEETING_SECONDS = 300
_OF_A_CLUSTER = ("MS_ROLE", "MS_NODE_ID", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE", "RANK")
LAUNCHER = -1  # in place of a rank, for a process that runs several
_SCHEDULER = -2  # MindSpore's, which outlives the ranks by a minute


def free_port(address: str) -> int:
    with listen_at(address) as probe:
        return int(probe.getsockname()[1])


def with_scheduler(meeting: Meeting, address: str, table_size: int | None) -> Meeting:
    """HCCL needs none if the group is all of a rank table."""
    if meeting.use_npus and meeting.size == table_size:
        return meeting
    return replace(meeting, scheduler=(address, free_port(address)))


def rank_program(path: Path) -> list[object]:
    return [*python_command("vega.execution.ranks.mindspore_rank"), path]


def without_cluster(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop what tells of the cluster that this command was started in. The snapshot would fill in an unset table."""
    return {name: value for name, value in environment.items() if name not in _OF_A_CLUSTER} | {"RANK_TABLE_FILE": ""}


def in_cluster(environment: Mapping[str, str], meeting: Meeting, rank: int | None) -> dict[str, str]:
    """Return the environment of a rank, or for None of the scheduler."""
    own = {"RANK": str(rank or 0), "RANK_ID": str(rank or 0), "RANK_SIZE": str(meeting.size)}
    if meeting.scheduler is None:
        return without_cluster(environment) | own | {"RANK_TABLE_FILE": environment["RANK_TABLE_FILE"]}
    own |= {"MS_ROLE": "MS_SCHED"} if rank is None else {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)}
    own |= {"MS_SCHED_HOST": meeting.scheduler[0], "MS_SCHED_PORT": str(meeting.scheduler[1])}
    return (
        without_cluster(environment)
        | own
        | {"MS_WORKER_NUM": str(meeting.size), "MS_TOPO_TIMEOUT": str(MEETING_SECONDS)}
    )


@dataclass(frozen=True)
class Command:
    rank: int
    arguments: Sequence[object]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Capacity:
    """What a launcher can start ranks on."""

    hosts: int = 1
    ranks: int | None = None  # if a rank table decides that, rather than the devices that are visible
    is_exclusive: bool = False  # whether only one group can run at a time


class Launcher:
    """Starts the ranks as local processes on torch.distributed."""

    start_seconds = 600.0

    @classmethod
    def for_step(cls, general: GeneralSettings, logs: Path) -> "Launcher":
        """Return a launcher for a step with these settings, whose log files go into the folder `logs`."""
        return cls()

    @classmethod
    def capacity(cls, general: GeneralSettings) -> Capacity:
        """Return the hosts and ranks that this launcher has at its disposal."""
        return Capacity()

    @classmethod
    def require(cls, size: int, general: GeneralSettings) -> None:
        """Raise InputError if this launcher cannot start `size` ranks."""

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
    return Command(rank, [*python_command("vega.execution.ranks.torch_rank"), path], {**environment, **own})


def scheduler_commands(meeting: Meeting, path: Path, environment: Mapping[str, str]) -> list[Command]:
    return (
        [Command(_SCHEDULER, rank_program(path), in_cluster(environment, meeting, None))] if meeting.scheduler else []
    )


class Followed(SupervisedProcess):
    """A process whose output is read line by line, for its faults."""

    def __init__(self, command: Command) -> None:
        super().__init__(["run", *command.arguments], subprocess.PIPE, command.environment)
        assert self.supervisor.stdout is not None
        self.rank, self.output, self._rest = command.rank, self.supervisor.stdout, b""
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


class Msrun(Launcher):
    """Starts MindSpore's ranks on this machine through its own launcher, msrun."""

    def meeting(self, planned: Meeting) -> Meeting:
        return replace(planned, scheduler=(LOOPBACK, free_port(LOOPBACK)))

    def commands(self, path: Path, meeting: Meeting, slot: Slot) -> list[Command]:
        assert meeting.scheduler is not None
        logs = Path(meeting.socket).parent
        for rank in range(meeting.size):  # so that their lines come to us at once, and the last ones too
            (logs / f"worker_{rank}.log").symlink_to("/dev/stdout")
        flags = {
            "worker_num": meeting.size,
            "local_worker_num": meeting.size,
            "master_addr": meeting.scheduler[0],
            "master_port": meeting.scheduler[1],
            "cluster_time_out": MEETING_SECONDS,
            "join": True,
            "log_dir": logs,
            "tail_worker_log": meeting.size,  # no rank's
        }
        # It starts only the `python3` that it finds on the path.
        program = ["python3", *rank_program(path)[1:]]
        own = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])}
        own |= {DEVICES_VARIABLE: slot.npu} if slot.npu else {}
        msrun = [sys.executable, "-P", "-m", "mindspore.parallel.cluster.run"]
        arguments = [*msrun, *(f"--{name}={value}" for name, value in flags.items()), *program]
        return [Command(LAUNCHER, arguments, without_cluster(os.environ | slot.environment()) | own)]
