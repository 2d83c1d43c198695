"""Running this server's ranks until all have finished or one has failed.

The ranks of `HcclTrainStep` on one server, as the rank table lists them.
"""

import json
import os
import queue
import shutil
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vega.ascend.launch_plan import LocalRank, plan_ranks
from vega.config.general import GeneralSettings
from vega.config.rank_table import RankTable, Server, read_rank_table
from vega.errors import InputError, RunFailed
from vega.execution.local import SupervisedProcess, ending_of, log_tail
from vega.execution.ranks.group import (
    Capacity,
    Command,
    Launcher,
    in_cluster,
    rank_program,
    scheduler_commands,
    with_scheduler,
)
from vega.execution.ranks.identity import LOOPBACK
from vega.execution.ranks.rank import Meeting
from vega.execution.resources import Slot, listed_npus
from vega.execution.supervisor import SIGNAL_BASE
from vega.report.text import counted
from vega.storage.files import write_text
from vega.storage.plain_data import masked

_SHOWN_LINES = 15


class RankFailed(RunFailed):
    """The first rank that failed. The exit status is that rank's."""

    def __init__(self, rank: LocalRank, status: int) -> None:
        self.exit_status = status if status > 0 else SIGNAL_BASE - status
        cause = ending_of(status, f"rank {rank.device.rank} (device {rank.device.id})", []).error
        tail = (log_tail([rank.log]) or "").splitlines()[-_SHOWN_LINES:]
        super().__init__(masked("\n    ".join([f"{cause}, so the others were stopped. Its log is {rank.log}", *tail])))


def run_ranks(ranks: Sequence[LocalRank]) -> None:
    """Nothing that a rank starts outlives this call, or this process."""
    if not shutil.which("taskset"):
        raise InputError("pinning ranks to cores needs `taskset`, which is in the package util-linux")
    for rank in ranks:
        rank.prepare_folder()
    ended: queue.SimpleQueue[tuple[LocalRank, int]] = queue.SimpleQueue()
    processes: list[SupervisedProcess] = []

    def watch(rank: LocalRank, process: SupervisedProcess) -> None:
        ended.put((rank, process.supervisor.wait()))

    try:
        for rank in ranks:
            with rank.log.open("ab") as log:
                processes.append(SupervisedProcess(["run", *rank.command], log, rank.environment, cwd=rank.folder))
            threading.Thread(target=watch, args=(rank, processes[-1]), daemon=True).start()
        for _ in ranks:
            rank, status = ended.get()
            if status:
                raise RankFailed(rank, status)
    finally:
        for process in processes:
            process.end()


def local_table() -> RankTable:
    """Return the table of RANK_TABLE_FILE, with only the devices that NPU_VISIBLE_DEVICES lists, if it is set."""
    if not os.environ.get("RANK_TABLE_FILE"):
        raise InputError("the launcher 'hccl' needs a rank table; name it in RANK_TABLE_FILE")
    table = read_rank_table()
    if len(table.servers) > 1:
        raise InputError(
            f"{table.path} lists {len(table.servers)} servers, so the command must be started once for each device, "
            "with RANK_ID, RANK_SIZE and DEVICE_ID, as a platform or `vega ascend-launch` does"
        )
    server, visible = table.this_server(), listed_npus()
    devices = [device for device in server.devices if visible is None or str(device.id) in visible]
    if not devices:
        raise InputError(f"{table.path} has none of the devices in NPU_VISIBLE_DEVICES")
    return _renumbered(table, replace(server, devices=tuple(devices)))


def _renumbered(table: RankTable, server: Server) -> RankTable:
    devices = tuple(replace(device, rank=rank) for rank, device in enumerate(server.devices))
    return replace(table, servers=(replace(server, devices=devices),))


class HcclLauncher(Launcher):
    """Starts one MindSpore rank for each Ascend device that this server's rank table lists.

    Without Ascend devices the same ranks start, and add up their gradients on the CPU.
    """

    def __init__(self, logs: Path) -> None:
        self._logs = logs

    @classmethod
    def for_step(cls, general: GeneralSettings, logs: Path) -> Launcher:
        return cls(logs)

    @classmethod
    def capacity(cls, general: GeneralSettings) -> Capacity:
        try:
            return Capacity(ranks=local_table().size, is_exclusive=True)
        except InputError:  # `require` reports it before a run, but `vega check` needs no table
            return Capacity(ranks=1, is_exclusive=True)

    @classmethod
    def require(cls, size: int, general: GeneralSettings) -> None:
        if size > (table := local_table()).size:
            raise InputError(f"asks for {size} ranks, but {table.path} gives {counted(table.size, 'device')}")

    def meeting(self, planned: Meeting) -> Meeting:
        return with_scheduler(planned, LOOPBACK, planned.size)

    def commands(self, path: Path, meeting: Meeting, slot: Slot) -> list[Command]:
        table = local_table()
        table = _renumbered(table, replace(table.servers[0], devices=table.servers[0].devices[: meeting.size]))
        if table != read_rank_table():
            table = _written(table, self._logs / "rank_table_file.json")
        inherited = os.environ | Slot(slot.threads).environment()
        commands = scheduler_commands(meeting, path, inherited)
        for rank in plan_ranks(table, table.servers[0], lambda device: rank_program(path), self._logs):
            rank.prepare_folder()
            own = {**rank.variables, "ASCEND_DEVICE_ID": str(rank.device.id)}
            commands.append(
                Command(rank.device.rank, rank.command, in_cluster(inherited | own, meeting, rank.device.rank))
            )
        return commands


def _written(table: RankTable, path: Path) -> RankTable:
    devices = [
        {"device_id": str(device.id), "rank_id": str(device.rank)}
        | ({"device_ip": device.address} if device.address else {})
        for device in table.servers[0].devices
    ]
    host_ip = table.servers[0].host_ip
    servers = [{"server_id": table.servers[0].id, "device": devices} | ({"host_ip": host_ip} if host_ip else {})]
    write_text(path, json.dumps({"version": "1.0", "server_count": "1", "server_list": servers, "status": "completed"}))
    return replace(table, path=path)
