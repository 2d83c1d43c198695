"""A group of ranks as the driver sees it, and the launchers that start such a group on this machine."""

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

from vega.config.general import GeneralSettings
from vega.execution import snapshot
from vega.execution.local import GRACE_SECONDS, SupervisedProcess
from vega.execution.ranks.faults import Fault, HangDetector
from vega.execution.ranks.identity import DEVICES_VARIABLE, LOOPBACK, GroupSpec, listen_at
from vega.execution.resources import Slot
from vega.execution.snapshot import Snapshot
from vega.quick_start import python_command
from vega.trainer.distribution import Distribution
from vega.trainer.job import Job, StepSetup

_BACKENDS = "vega.execution.ranks.backends"
_MEETING_SECONDS = 300  # for MindSpore's ranks to find each other
_START_SECONDS = 600  # for rank 0 to call the driver
_OF_A_CLUSTER = ("MS_ROLE", "MS_NODE_ID", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE", "RANK")
LAUNCHER = -1  # in place of a rank, for a process that runs several
_SCHEDULER = -2  # MindSpore's, which outlives the ranks by a minute


@dataclass(frozen=True)
class Command:
    """How to start one process of a group: a rank, or a launcher of several."""

    rank: int
    arguments: Sequence[object]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Capacity:
    """How many hosts and ranks a launcher has available."""

    hosts: int = 1
    ranks: int | None = None  # if a rank table decides that, rather than the devices that are visible
    is_exclusive: bool = False  # whether only one group can run at a time


class Launcher:
    """The base launcher, which starts ranks as local torch.distributed processes. Subclasses start them otherwise."""

    def capacity(self, general: GeneralSettings) -> Capacity:
        """Return the hosts and ranks that this launcher has at its disposal."""
        return Capacity()

    def require(self, size: int, general: GeneralSettings) -> None:
        """Raise InputError if this launcher cannot start `size` ranks."""

    def prepare(self, planned: GroupSpec, setup: StepSetup) -> GroupSpec:
        """Return the group's description, with any addresses that this launcher has to add."""
        return planned

    def commands(self, path: Path, spec: GroupSpec, slot: Slot, setup: StepSetup) -> list[Command]:
        """Return the processes to start for a group whose snapshot is at `path`."""
        environment = os.environ | slot.environment()
        return [rank_command(rank, rank, spec, path, environment) for rank in range(spec.size)]

    def faults_elsewhere(self) -> list[Fault]:
        """Return new faults and heartbeats of ranks that are not our child processes, as under torchrun or Slurm."""
        return []

    def stop_elsewhere(self) -> None:
        """Stop the ranks that are not our child processes, as under torchrun or Slurm."""


class Msrun(Launcher):
    """Starts MindSpore's ranks on this machine through its own launcher, msrun."""

    def prepare(self, planned: GroupSpec, setup: StepSetup) -> GroupSpec:
        return replace(planned, scheduler=(LOOPBACK, free_port(LOOPBACK)))

    def commands(self, path: Path, spec: GroupSpec, slot: Slot, setup: StepSetup) -> list[Command]:
        assert spec.scheduler is not None
        logs = Path(spec.socket).parent
        for rank in range(spec.size):  # so that their lines come to us at once, and the last ones too
            (logs / f"worker_{rank}.log").symlink_to("/dev/stdout")
        (host, port), size = spec.scheduler, spec.size
        flags = [f"--worker_num={size}", f"--local_worker_num={size}", f"--master_addr={host}", f"--master_port={port}"]
        flags += [f"--cluster_time_out={_MEETING_SECONDS}", "--join=True", f"--log_dir={logs}"]
        flags.append(f"--tail_worker_log={size}")  # which is no rank's number, so it follows none
        # It starts only the `python3` that it finds on the path.
        program = ["python3", *rank_program(path)[1:]]
        own = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])}
        if slot.npu:
            own[DEVICES_VARIABLE] = slot.npu
        arguments = [sys.executable, "-P", "-m", "mindspore.parallel.cluster.run", *flags, *program]
        return [Command(LAUNCHER, arguments, _without_cluster(os.environ | slot.environment()) | own)]


class RankProcess(SupervisedProcess):
    """A rank's or launcher's process, whose output is read line by line to pick out fault reports and heartbeats."""

    def __init__(self, command: Command) -> None:
        super().__init__(["run", *command.arguments], subprocess.PIPE, command.environment)
        assert self.supervisor.stdout is not None
        self.rank, self.output = command.rank, self.supervisor.stdout
        self._rest = b""  # of a line that is not yet whole
        self.has_ended = False

    def fileno(self) -> int:
        """Return the descriptor of the process's output, so that `select` can wait on the process."""
        return self.output.fileno()

    def read(self, write: Callable[[str], object]) -> list[Fault]:
        """Wait for output, pass its ordinary lines to `write`, and return the faults and heartbeats in the rest."""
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
    """Starts the ranks of one distributed worker, and collects their output and their faults."""

    def __init__(self, how: Distribution, launcher: Launcher, taken: Snapshot, slot: Slot, number: int) -> None:
        assert taken.setup.folder is not None
        self.how, self._launcher = how, launcher
        self._stack = ExitStack()
        self.log = taken.setup.folder.workers_log
        self.faults: list[Fault] = []
        self.channel: Connection | None = None
        self.processes: list[RankProcess] = []
        self.hangs = HangDetector(how.size, how.timeout)
        self.due = time.monotonic() + _START_SECONDS
        try:
            private = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="vega-", dir="/tmp"))  # a short path
            self._listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"{private}/driver")
            self._listener.listen()
            category = taken.setup.general.device_category
            planned = GroupSpec(
                socket=self._listener.getsockname(),
                size=how.size,
                patience=how.timeout,
                use_gpus=category == "GPU",
                use_npus=category == "NPU",
                engine=how.engine,
                threads=slot.threads,
            )
            spec = launcher.prepare(planned, taken.setup)
            content = snapshot.packed(replace(taken, group=spec))
            path = self._stack.enter_context(snapshot.written(taken.setup.folder.temp / f"ranks-{number}.pkl", content))
            self.processes += map(RankProcess, launcher.commands(path, spec, slot, taken.setup))
        except BaseException:
            self.end()
            raise

    @property
    def readable(self) -> list[Connection | socket.socket | RankProcess]:
        """Return what to wait on: first the channel to rank 0, then the output of each living process."""
        return [self.channel or self._listener, *(process for process in self.processes if not process.has_ended)]

    @property
    def has_ended(self) -> bool:
        """Tell whether all of the ranks have exited."""
        died = {fault.rank for fault in self.faults if fault.kind == "died"}
        return died >= set(range(self.how.size)) or all(p.has_ended for p in self.processes if p.rank != _SCHEDULER)

    def accept(self) -> None:
        """Accept rank 0's connection to the driver, which it opens once all ranks have joined the group."""
        self.channel = Connection(self._listener.accept()[0].detach())

    def send(self, job: Job | None) -> None:
        """Give rank 0 a job, and begin to watch for hangs afresh."""
        assert self.channel is not None
        self.hangs = HangDetector(self.how.size, self.how.timeout)
        self.channel.send(job)

    def read_output(self, seconds: float = 0.0) -> None:
        """Log what the ranks have printed and note their reports, waiting at most `seconds` for any."""
        reports = self._launcher.faults_elsewhere()
        for process in select.select([p for p in self.processes if not p.has_ended], [], [], seconds)[0]:
            reports += process.read(self._write)
        for fault in reports:
            if fault.kind == "heartbeat":
                self.hangs.hear(fault)
            else:
                self.faults.append(fault)

    def _write(self, line: str) -> None:
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(line)

    def end(self, grace: float = 0.0) -> None:
        """Give the ranks `grace` seconds to exit by themselves, then kill them and remove their files."""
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


def free_port(address: str) -> int:
    """Return a TCP port on which nothing listens at this address."""
    with listen_at(address) as probe:
        return int(probe.getsockname()[1])


def with_scheduler(spec: GroupSpec, address: str, table_size: int | None) -> GroupSpec:
    """Give `spec` an address for MindSpore's scheduler. Ascend ranks that fill their whole rank table need none."""
    if spec.use_npus and spec.size == table_size:
        return spec
    return replace(spec, scheduler=(address, free_port(address)))


def rank_program(path: Path) -> list[object]:
    """Return the arguments that start a MindSpore rank, or its scheduler, from the snapshot at `path`."""
    return [*python_command(_BACKENDS, "mindspore_main"), path]


def _without_cluster(environment: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables of an enclosing cluster. RANK_TABLE_FILE is left empty, or the snapshot would set it again."""
    return {name: value for name, value in environment.items() if name not in _OF_A_CLUSTER} | {"RANK_TABLE_FILE": ""}


def in_cluster(environment: Mapping[str, str], spec: GroupSpec, rank: int | None) -> dict[str, str]:
    """Add the variables by which a MindSpore rank, or the scheduler if `rank` is None, joins its group."""
    own = {"RANK": str(rank or 0), "RANK_ID": str(rank or 0), "RANK_SIZE": str(spec.size)}
    if spec.scheduler is None:
        return _without_cluster(environment) | own | {"RANK_TABLE_FILE": environment["RANK_TABLE_FILE"]}
    own |= {"MS_ROLE": "MS_SCHED"} if rank is None else {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)}
    own |= {"MS_SCHED_HOST": spec.scheduler[0], "MS_SCHED_PORT": str(spec.scheduler[1])}
    own |= {"MS_WORKER_NUM": str(spec.size), "MS_TOPO_TIMEOUT": str(_MEETING_SECONDS)}
    return _without_cluster(environment) | own


def rank_command(rank: int, local_rank: int, spec: GroupSpec, path: Path, environment: Mapping[str, str]) -> Command:
    """Return the command that starts one rank on the group's engine."""
    if spec.engine == "mindspore":
        return Command(rank, rank_program(path), in_cluster({**environment, "DEVICE_ID": str(local_rank)}, spec, rank))
    own = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(spec.size)}
    return Command(rank, [*python_command(_BACKENDS, "torch_main"), path], {**environment, **own})


def scheduler_commands(spec: GroupSpec, path: Path, environment: Mapping[str, str]) -> list[Command]:
    """Return the command that starts MindSpore's scheduler, in a list that is empty if the group needs none."""
    return [Command(_SCHEDULER, rank_program(path), in_cluster(environment, spec, None))] if spec.scheduler else []
