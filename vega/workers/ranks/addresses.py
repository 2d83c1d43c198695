"""Where a run may listen: at loopback on one machine, and across hosts only where the others are told to find it."""

import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"


def resolve(host: str) -> str:
    """Return the one address to listen at for a host's name. "Every interface" is taken to mean loopback."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    return LOOPBACK if ipaddress.ip_address(address).is_unspecified else address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def listen_at(address: str, port: int = 0) -> socket.socket:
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
