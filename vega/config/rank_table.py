"""Reading Ascend's rank tables in both of their forms, and finding this server in one."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vega.config.diagnostics import config_error, raising
from vega.config.node import Node, Origin
from vega.config.reader import read_file, read_text
from vega.errors import InputError

HCCN_CONF = Path("/etc/hccn.conf")
_INCOMPLETE = "the rank table is incomplete"
_ADDRESS = re.compile(r"""^\s*(?:ipv6_)?address_\d+\s*=\s*["']?([0-9a-f.:]+)""", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Device:
    """One Ascend device of a server, and the rank that runs on it."""

    id: int
    rank: int
    address: str  # may be empty where there is only one server


@dataclass(frozen=True)
class Server:
    """One machine of a rank table, with its devices."""

    id: str
    devices: tuple[Device, ...]  # in the order of their ranks
    host_ip: str = ""

    @property
    def host(self) -> str:
        """The address at which other servers reach this one. A table without `host_ip` gives it as the id."""
        return self.host_ip or self.id


@dataclass(frozen=True)
class RankTable:
    """A checked rank table, which says on which server and device each rank of a job runs."""

    path: Path
    servers: tuple[Server, ...]  # in the order of their ranks

    @property
    def size(self) -> int:
        """The number of ranks on all servers together."""
        return sum(len(server.devices) for server in self.servers)

    def this_server(self, hccn_conf: Path | None = None) -> Server:
        """Return the server that has one of the addresses in `hccn.conf`."""
        has_addresses = any(device.address for server in self.servers for device in server.devices)
        # Containers often lack the file, and one server leaves no doubt.
        if len(self.servers) == 1 and not (has_addresses and (hccn_conf or HCCN_CONF.exists())):
            return self.servers[0]
        conf = hccn_conf or HCCN_CONF
        ours = _device_addresses(conf)
        found = [server for server in self.servers if any(device.address in ours for device in server.devices)]
        if not found:
            reason = f"no device_ip there is among the addresses in {conf} ({', '.join(ours)})"
            raise InputError(f"{self.path}: this server is not in the rank table: {reason}")
        if len(found) > 1:
            names = " and ".join(server.id for server in found)
            raise InputError(f"{self.path}: cannot tell which server this is: {conf} has addresses of {names}")
        return found[0]


def read_rank_table(path: Path | None = None) -> RankTable:
    """Read and check a table; by default the one that RANK_TABLE_FILE names."""
    if path is None and not os.environ.get("RANK_TABLE_FILE"):
        raise InputError("no rank table: give --rank-table FILE, or set RANK_TABLE_FILE")
    path = path or Path(os.environ["RANK_TABLE_FILE"])
    with raising() as diagnostics:
        table = read_file(path, diagnostics)
    if not table.is_mapping:
        raise config_error(table.origin, "is not a rank table, which is a JSON object with server_list or group_list")
    if (status := table["status"]).given and status.as_text.strip().lower() != "completed":
        raise config_error(status.origin, f"{_INCOMPLETE}: its status is {status.as_text!r}, not 'completed'")
    listed = list(_of_groups(table) if "group_list" in table and "server_list" not in table else _of_servers(table))
    _check_ranks(listed, table)
    by_server: dict[str, list[Device]] = {}
    for entry in sorted(listed, key=lambda entry: entry.device.rank):
        devices = by_server.setdefault(entry.server, [])
        if any(other.id == entry.device.id for other in devices):
            raise config_error(entry.origin, f"server {entry.server} lists device {entry.device.id} twice")
        devices.append(entry.device)
    host_ips = {entry.server: entry.host_ip for entry in listed if entry.host_ip}
    servers = (Server(name, tuple(devices), host_ips.get(name, "")) for name, devices in by_server.items())
    return RankTable(path.absolute(), tuple(servers))


@dataclass(frozen=True)
class _Entry:
    """One device as the file lists it, before the devices are grouped by server."""

    server: str
    host_ip: str
    device: Device
    origin: Origin


def _entry(server: Node, device: Node, rank: int) -> _Entry:
    address = device["device_ip"].as_text.strip().lower() if device["device_ip"].given else ""
    name = _required(server["server_id"]).as_text
    host_ip = server["host_ip"].as_text.strip() if server["host_ip"].given else ""
    return _Entry(name, host_ip, Device(_number(device["device_id"]), rank, address), device.origin)


def _of_servers(table: Node) -> Iterator[_Entry]:
    for server in _members(table["server_list"], table["server_count"]):
        for device in _required(server["device"]).items:
            yield _entry(server, device, _number(device["rank_id"]))


def _of_groups(table: Node) -> Iterator[_Entry]:
    """Read the older form, in which an instance is one rank with its `rank_id`, or a pod with several devices."""
    instances: list[Node] = []
    for group in _members(table["group_list"], table["group_count"]):
        members = _members(group["instance_list"], group["instance_count"]) if group["instance_list"].items else ()
        devices = sum(len(member["devices"].items) for member in members)
        _check_count(group["device_count" if "device_count" in group else "device_num"], devices)
        instances += _in_order([member for member in members if member["devices"].items])
    if not any(instance["rank_id"].given for instance in instances):
        pairs = ((instance, device) for instance in instances for device in instance["devices"].items)
        yield from (_entry(instance, device, rank) for rank, (instance, device) in enumerate(pairs))
        return
    for instance in instances:
        for offset, device in enumerate(instance["devices"].items):
            yield _entry(instance, device, _number(instance["rank_id"]) + offset)


def _in_order(instances: list[Node]) -> list[Node]:
    """Sort pods, which are listed as they come up, by the number that ends their names if they have one."""
    numbers = [re.search(r"(?:^|-)([0-9]{1,9})$", instance["pod_name"].as_text.strip()) for instance in instances]
    if not any(numbers) or any(instance["rank_id"].given for instance in instances):
        return instances
    by_number: dict[int, Node] = {}
    for instance, number in zip(instances, numbers, strict=True):
        if not number or by_number.setdefault(int(number[1]), instance) is not instance:
            message = "cannot rank this pod: its name must end in a number of its own"
            raise config_error(instance["pod_name"].origin, message)
    return [by_number[number] for number in sorted(by_number)]


def _check_ranks(listed: list[_Entry], table: Node) -> None:
    if not listed:
        raise config_error(table.origin, f"{_INCOMPLETE}: it lists no device")
    owners: dict[int, _Entry] = {}
    for entry in listed:
        if (first := owners.setdefault(entry.device.rank, entry)) is not entry:
            owner = f"device {first.device.id} of server {first.server}"
            raise config_error(entry.origin, f"duplicate rank {entry.device.rank}: {owner} has it too")
    if missing := [rank for rank in range(len(listed)) if rank not in owners]:
        raise config_error(table.origin, f"{_INCOMPLETE}: it has rank {max(owners)}, but no rank {missing[0]}")


def _members(listed: Node, count: Node) -> tuple[Node, ...]:
    members = _required(listed).items
    _check_count(count, len(members))
    return members


def _check_count(count: Node, found: int) -> None:
    if count.given and (stated := _number(count)) != found:
        verdict = "is incomplete" if found < stated else "contradicts itself"
        raise config_error(count.origin, f"the rank table {verdict}: this says {stated}, but it lists {found}")


def _required(node: Node) -> Node:
    if node.value in (None, "", ()):
        raise config_error(node.origin, f"{_INCOMPLETE}: this is missing or empty")
    return node


def _number(node: Node) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := _required(node).as_text.strip()):
        raise config_error(node.origin, f"expected a whole number from 0 up, got {text!r}")
    return int(text)


def _device_addresses(hccn_conf: Path) -> list[str]:
    if not hccn_conf.exists():
        raise InputError(f"{hccn_conf}: no such file. It tells which server this is; --hccn-conf gives another path")
    if not (addresses := _ADDRESS.findall(read_text(hccn_conf).lower())):
        raise config_error(Origin(str(hccn_conf)), "has no line such as address_0=192.168.100.101")
    return addresses
