"""The launcher of `HcclTrainStep`, which takes its ranks from this server's rank table."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vega.ascend.launch_plan import plan_ranks
from vega.config.general import GeneralSettings
from vega.config.rank_table import Device, RankTable, Server, read_rank_table
from vega.errors import InputError
from vega.execution.ranks import group
from vega.execution.ranks.group import Capacity, Command, Launcher, in_cluster
from vega.execution.ranks.identity import LOOPBACK, GroupSpec
from vega.execution.resources import Slot, listed_npus
from vega.report.text import counted
from vega.storage.files import write_text
from vega.trainer.job import StepSetup


class HcclLauncher(Launcher):
    """Starts one MindSpore rank for each Ascend device that this server's rank table lists.

    Without Ascend devices the same ranks start, and all-reduce their gradients on the CPU.
    """

    def capacity(self, general: GeneralSettings) -> Capacity:
        try:
            return Capacity(ranks=local_table().size, is_exclusive=True)
        except InputError:  # `require` reports it before a run, but `vega check` needs no table
            return Capacity(ranks=1, is_exclusive=True)

    def require(self, size: int, general: GeneralSettings) -> None:
        if size > (table := local_table()).size:
            raise InputError(f"asks for {size} ranks, but {table.path} gives {counted(table.size, 'device')}")

    def prepare(self, planned: GroupSpec, setup: StepSetup) -> GroupSpec:
        return group.with_scheduler(planned, LOOPBACK, planned.size)

    def commands(self, path: Path, spec: GroupSpec, slot: Slot, setup: StepSetup) -> list[Command]:
        assert setup.folder is not None
        table = local_table()
        table = _with_devices(table, table.servers[0].devices[: spec.size])
        if table != read_rank_table():
            table = replace(table, path=setup.folder.logs / "rank_table_file.json")
            _write_table(table.servers[0], table.path)
        inherited = os.environ | Slot(slot.threads).environment()
        commands = group.scheduler_commands(spec, path, inherited)
        for rank in plan_ranks(table, table.servers[0], lambda device: group.rank_program(path), setup.folder.logs):
            rank.prepare_folder()
            variables = {**inherited, **rank.variables, "ASCEND_DEVICE_ID": str(rank.device.id)}
            commands.append(Command(rank.device.rank, rank.command, in_cluster(variables, spec, rank.device.rank)))
        return commands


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
    return _with_devices(table, devices)


def _with_devices(table: RankTable, devices: Sequence[Device]) -> RankTable:
    """Return a table of one server with only these devices, whose ranks count from 0."""
    renumbered = tuple(replace(device, rank=rank) for rank, device in enumerate(devices))
    return replace(table, servers=(replace(table.servers[0], devices=renumbered),))


def _write_table(server: Server, path: Path) -> None:
    def given(**fields: object) -> dict[str, object]:
        return {name: value for name, value in fields.items() if value}

    devices = [given(device_id=str(d.id), rank_id=str(d.rank), device_ip=d.address) for d in server.devices]
    servers = [{"server_id": server.id} | given(device=devices, host_ip=server.host_ip)]
    write_text(path, json.dumps({"version": "1.0", "server_count": "1", "server_list": servers, "status": "completed"}))
