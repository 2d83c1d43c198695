"""Reading from the environment which of several copies of the command this is, and where they meet."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vega.config.ascend_device import given_ascend_device
from vega.config.rank_table import read_rank_table
from vega.errors import InputError
from vega.workers.ranks.addresses import LOOPBACK
from vega.workers.resources import Slot, usable_cores

_MEETING_SECONDS = 300
_DEVICES_OF_A_SERVER = 8

# Rank, size, and the number of the device on this host. The first set that is there counts.
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_ASCEND = ("RANK_ID", "RANK_SIZE", "DEVICE_ID")
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


@dataclass(frozen=True, kw_only=True)
class Copy:
    rank: int
    size: int
    local_rank: int
    local_size: int
    hosts: Literal["one", "several", "unknown"]  # that the copies are on, as far as their launcher says
    host: str  # copy 0's, as the launcher names it
    port: int
    patience: float  # the seconds within which the copies must meet

    @property
    def driver(self) -> str:
        """Where copy 0 listens. On one machine that is loopback, whatever name the launcher has for it."""
        return LOOPBACK if self.hosts == "one" else self.host

    @property
    def environment(self) -> dict[str, str]:
        return dict(os.environ) | Slot(max(1, usable_cores() // self.local_size)).environment()


def is_msruns_scheduler() -> bool:
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def this_copy() -> Copy | None:
    """Return None if this command was started only once, or is told to mind its own business."""
    given = os.environ
    names = next((names for names in (_TORCH, _ASCEND, _SLURM) if names[0] in given and names[1] in given), None)
    if given.get("VEGA_ALONE") or names is None:
        return None
    try:
        rank, size = int(given[names[0]]), int(given[names[1]])
        local_rank = int((given_ascend_device() if names is _ASCEND else given.get(names[2])) or 0)
        patience = float(given.get("VEGA_MEETING_SECONDS", _MEETING_SECONDS))
        usual_port = 20_000 + int(given.get("SLURM_JOB_ID", 9500)) % 10_000
        port = int(given.get("MASTER_PORT") or given.get("MS_SCHED_PORT") or usual_port)
        here = given.get("SLURM_STEP_TASKS_PER_NODE" if names is _SLURM else "LOCAL_WORLD_SIZE")
        usual_here = min(size, _DEVICES_OF_A_SERVER) if names is _ASCEND else 1
        local_size = int(re.split(r"[(,]", here)[0]) if here else usual_here
    except ValueError as error:
        read = f"{', '.join(names)}, MASTER_PORT and VEGA_MEETING_SECONDS"
        raise InputError(f"cannot read {read} from the environment: {error}") from error
    if size <= 1:
        return None
    host = given.get("MASTER_ADDR") or _first_node(given)
    if not host and names is _ASCEND:
        host = _platforms_first_host(given) or (LOOPBACK if size <= local_size else "")
    if not host or not 0 <= rank < size:
        raise InputError(f"this is copy {rank} of {size} ({names[0]}), which needs a rank below that, and MASTER_ADDR")
    on_one_host = size <= local_size if here else _platform_has_one_host(given, size)
    return Copy(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        hosts="unknown" if on_one_host is None else "one" if on_one_host else "several",
        host=host,
        port=port,
        patience=patience,
    )


def _platform_has_one_host(given: Mapping[str, str], size: int) -> bool | None:
    """Return None unless Slurm, ModelArts or a rank table says where all the copies are."""
    if given.get("SLURM_STEP_NUM_TASKS") == str(size) and (nodes := given.get("SLURM_STEP_NUM_NODES")):
        return nodes == "1"
    if listed := given.get("VC_WORKER_HOSTS"):
        return "," not in listed
    with suppress(InputError):
        if (table := read_rank_table()).size == size:
            return len(table.servers) == 1
    return None


def _first_node(given: Mapping[str, str]) -> str:
    """Of Slurm's `gpu[03-05,09],other`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", given.get("SLURM_STEP_NODELIST", "")).split(",")[0]


def _platforms_first_host(given: Mapping[str, str]) -> str:
    """As msrun, ModelArts or a rank table of several servers names it."""
    if named := given.get("MS_SCHED_HOST") or given.get("VC_WORKER_HOSTS", "").split(",")[0]:
        return named
    if not (path := given.get("RANK_TABLE_FILE")):
        return ""
    try:
        servers = read_rank_table(Path(path)).servers
    except InputError as error:
        raise InputError(
            f"RANK_TABLE_FILE does not say where the copies meet; mend it, or set MASTER_ADDR: {error}"
        ) from error
    return servers[0].host if len(servers) > 1 else LOOPBACK
