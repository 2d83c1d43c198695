"""The hosts of `general.cluster`: how the others are reached, and where this one listens for them."""

from collections.abc import Sequence

from vega.errors import InputError
from vega.workers.ranks.addresses import LOOPBACK, is_loopback, listen_at, resolve

SSH = ("ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "StrictHostKeyChecking=accept-new", "--")


def masters_address(hosts: Sequence[str]) -> str:
    """Return the address at which the first host, which must be this machine, listens for the ranks of all of them."""
    try:
        listen_at(address := resolve(hosts[0])).close()
    except OSError as error:
        raise InputError(f"general.cluster.master_ip is {hosts[0]}, which is not this machine") from error
    if len(hosts) == 1:
        return LOOPBACK
    if is_loopback(address) and not all(host == "localhost" or host.startswith("127.") for host in hosts[1:]):
        raise InputError(
            f"general.cluster.master_ip is {hosts[0]}, which here means {address}; "
            "give the address at which the other hosts reach this machine"
        )
    return address
