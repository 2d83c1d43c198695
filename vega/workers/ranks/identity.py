"""Reading from the environment which of several copies of the command this is, and where they meet."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vega.config.rank_table import read_rank_table
from vega.errors import InputError
from vega.workers.resources import Slot, usable_cores

_LOOPBACK = "127.0.0.1"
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
    host: str
    port: int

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
        rank, size, local_rank = int(given[names[0]]), int(given[names[1]]), int(given.get(names[2], 0))
        usual_port = 20_000 + int(given.get("SLURM_JOB_ID", 9500)) % 10_000
        port = int(given.get("MASTER_PORT") or given.get("MS_SCHED_PORT") or usual_port)
        here = given.get("SLURM_STEP_TASKS_PER_NODE" if names is _SLURM else "LOCAL_WORLD_SIZE")
        usual_here = min(size, _DEVICES_OF_A_SERVER) if names is _ASCEND else 1
        local_size = int(re.split(r"[(,]", here)[0]) if here else usual_here
    except ValueError as error:
        raise InputError(f"cannot read {', '.join(names)} and MASTER_PORT from the environment: {error}") from error
    if size <= 1:
        return None
    host = given.get("MASTER_ADDR") or _first_node(given)
    if not host and names is _ASCEND:
        host = _platforms_first_host(given) or (_LOOPBACK if size <= local_size else "")
    if not host or not 0 <= rank < size:
        raise InputError(f"this is copy {rank} of {size} ({names[0]}), which needs a rank below that, and MASTER_ADDR")
    return Copy(rank=rank, size=size, local_rank=local_rank, local_size=local_size, host=host, port=port)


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
    return servers[0].id if len(servers) > 1 else _LOOPBACK
