"""Finding a distributed process's rank, its group's addresses, and the network interface on which it may listen.

A run listens at loopback on one machine, and across hosts only at the address where the others are told to find it.
"""

import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from vega.config.general import given_ascend_device
from vega.config.rank_table import read_rank_table
from vega.errors import InputError
from vega.execution.resources import Slot, usable_cores

LOOPBACK = "127.0.0.1"
DEVICES_VARIABLE = "VEGA_DEVICE_IDS"  # tells msrun's ranks their devices, which it would number from 0
_MEETING_SECONDS = 300
_DEVICES_OF_A_SERVER = 8

# Each launcher's variables for the rank, the world size and the local rank. The first set that is present counts.
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_ASCEND = ("RANK_ID", "RANK_SIZE", "DEVICE_ID")
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


@dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """Tells each rank of a group how to find the other ranks and the driver."""

    socket: str  # the driver's Unix socket, in a folder that only its owner can enter
    size: int
    patience: float  # `trainer.distributed.timeout`
    use_gpus: bool
    use_npus: bool = False
    engine: str = "torch"
    scheduler: tuple[str, int] | None = None  # MindSpore's; without one, its ranks meet by their rank table
    threads: int | None = None  # of each rank; else a host's cores are shared among its ranks
    driver: str | None = LOOPBACK  # the address at which this rank reaches the driver's host; Horovod's is told later
    store: tuple[int, str] | None = None  # port and prefix of a torch store there; else a file beside the socket
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)  # signs what the ranks send each other


@dataclass(frozen=True)
class Copy:
    """The rank and rendezvous address of one "copy": one of the processes that torchrun, Slurm or a platform starts."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    is_one_host: bool | None  # whether all copies are on this machine; None if their launcher does not say
    host: str  # copy 0's, as the launcher names it
    port: int
    patience: float  # the seconds within which the copies must meet

    @property
    def driver(self) -> str:
        """Return the host at which the driver listens: loopback if all processes are known to share a machine."""
        return LOOPBACK if self.is_one_host else self.host

    @property
    def environment(self) -> dict[str, str]:
        """Return the environment for the rank that this process starts, with its share of the host's cores."""
        return dict(os.environ) | Slot(max(1, usable_cores() // self.local_size)).environment()


def is_msruns_scheduler() -> bool:
    """Tell whether MindSpore's launcher has started this process as its scheduler, and not as a rank."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def this_copy() -> Copy | None:
    """Read this process's rank as torchrun, Slurm or a platform set it. Return None if alone, or with VEGA_ALONE."""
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
    is_one_host = size <= local_size if here else _platform_has_one_host(given, size)
    return Copy(rank, size, local_rank, local_size, is_one_host, host, port, patience)


def _platform_has_one_host(given: Mapping[str, str], size: int) -> bool | None:
    """Tell whether all copies share a host, or return None unless Slurm, ModelArts or a rank table says."""
    if given.get("SLURM_STEP_NUM_TASKS") == str(size) and (nodes := given.get("SLURM_STEP_NUM_NODES")):
        return nodes == "1"
    if listed := given.get("VC_WORKER_HOSTS"):
        return "," not in listed
    with suppress(InputError):
        if (table := read_rank_table()).size == size:
            return len(table.servers) == 1
    return None


def _first_node(given: Mapping[str, str]) -> str:
    """Return the first host of Slurm's node list, such as gpu03 of `gpu[03-05,09],other`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", given.get("SLURM_STEP_NODELIST", "")).split(",")[0]


def _platforms_first_host(given: Mapping[str, str]) -> str:
    """Return copy 0's host as msrun, ModelArts or a rank table names it, or else an empty string."""
    if named := given.get("MS_SCHED_HOST") or given.get("VC_WORKER_HOSTS", "").split(",")[0]:
        return named
    if not (path := given.get("RANK_TABLE_FILE")):
        return ""
    try:
        servers = read_rank_table(Path(path)).servers
    except InputError as error:
        advice = "correct it, or set MASTER_ADDR"
        raise InputError(f"RANK_TABLE_FILE does not say where the copies meet; {advice}: {error}") from error
    return servers[0].host if len(servers) > 1 else LOOPBACK


def resolve(host: str) -> str:
    """Resolve a host name to one IP address to listen at, preferring IPv4. A wildcard like 0.0.0.0 gives loopback."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    return LOOPBACK if ipaddress.ip_address(address).is_unspecified else address


def is_loopback(address: str) -> bool:
    """Tell whether an IP address can be reached only from this machine."""
    return ipaddress.ip_address(address).is_loopback


def listen_at(address: str, port: int = 0) -> socket.socket:
    """Open a TCP listener at one address, by default on a free port."""
    return socket.create_server((address, port), family=_family(address), backlog=socket.SOMAXCONN)


def confine_engines(driver: str) -> str:
    """Tell Gloo, NCCL, HCCL, Horovod and MindSpore to listen only on the interface that leads to the driver's address.

    Across hosts the user's own choice of interface stands. On one machine it does not, because such variables are
    usually set for a whole cluster, and no other host has any business with these ranks. Returns this host's address
    on that interface.
    """
    own = LOOPBACK if is_loopback(driver) else _own_address_towards(driver)
    interface = next(name for name, held in psutil.net_if_addrs().items() if any(one.address == own for one in held))
    settings = {
        "GLOO_SOCKET_IFNAME": interface,
        "HOROVOD_GLOO_IFACE": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without the sign, these two take the name as a prefix
        "HCCL_SOCKET_IFNAME": f"={interface}",
        "MS_WORKER_IP": own,
    }
    if own == LOOPBACK:
        for name in (*settings, "NCCL_COMM_ID", "NCCL_RAS_ADDR", "HCCL_IF_IP"):  # the last three outrank an interface
            os.environ.pop(name, None)
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    return own


def _own_address_towards(address: str) -> str:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # this only asks the routing table, and sends nothing
        return str(probe.getsockname()[0])


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
