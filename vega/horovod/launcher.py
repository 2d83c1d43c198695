"""The driver's side of Horovod: checking the hosts, and choosing the shell script that starts the ranks."""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vega.config.general import ClusterSettings, GeneralSettings
from vega.errors import InputError
from vega.execution.ranks.group import LAUNCHER, Capacity, Command, Launcher
from vega.execution.ranks.identity import LOOPBACK, GroupSpec, is_loopback, listen_at, resolve
from vega.execution.resources import Slot
from vega.lazy import is_installed
from vega.trainer.job import StepSetup

SSH = ("ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "StrictHostKeyChecking=accept-new", "--")
_ONE_NODE, _CLUSTER = "run_horovod_train.sh", "run_cluster_horovod_train.sh"


class HorovodLauncher(Launcher):
    """Starts Horovod's ranks on the hosts of `general.cluster`, or through a managed platform's script."""

    def capacity(self, general: GeneralSettings) -> Capacity:
        given = os.environ.get("DLS_TASK_NUMBER", "")
        hosts = max(int(given), 1) if given.isdecimal() else len(general.cluster.hosts)
        return Capacity(hosts, is_exclusive=hosts > 1 or _is_managed())

    def require(self, size: int, general: GeneralSettings) -> None:
        if not is_installed("horovod"):
            raise InputError("Horovod is not installed; run `vega install-horovod`, or choose the launcher 'torch'")
        if _is_managed():
            if not (script := _platform_script(general.cluster)).is_file():
                advice = "name it in general.cluster.platform_launcher"
                raise InputError(f"DLS_TASK_NUMBER is set, but the platform's launcher {script} is missing; {advice}")
            return
        masters_address(general.cluster.hosts)
        for host in general.cluster.slaves:
            try:
                socket.gethostbyname(host)
            except OSError as e:
                raise InputError(f"the host '{host}' of general.cluster.slaves is not known: {e.strerror}") from e

    def prepare(self, planned: GroupSpec, setup: StepSetup) -> GroupSpec:
        has_other_hosts = setup.general.cluster.slaves or _is_managed()
        return replace(planned, driver=None, threads=None if has_other_hosts else planned.threads)

    def commands(self, path: Path, spec: GroupSpec, slot: Slot, setup: StepSetup) -> list[Command]:
        cluster = setup.general.cluster
        if _is_managed():
            return [Command(LAUNCHER, ["bash", _platform_script(cluster), spec.size, path], os.environ)]
        hosts = cluster.hosts[: spec.size]
        environment = os.environ | (slot.environment() if len(hosts) == 1 else {})
        script = Path(__file__).with_name(_CLUSTER if len(hosts) > 1 else _ONE_NODE)
        return [Command(LAUNCHER, ["bash", script, spec.size, path, ",".join(hosts), sys.executable], environment)]


def _platform_script(cluster: ClusterSettings) -> Path:
    return Path(cluster.platform_launcher or Path("/home/work", _ONE_NODE)).absolute()


def masters_address(hosts: Sequence[str]) -> str:
    """Return the address at which the first host, which must be this machine, listens for the ranks of all of them."""
    try:
        address = resolve(hosts[0])
        listen_at(address).close()
    except OSError as error:
        raise InputError(f"general.cluster.master_ip is {hosts[0]}, which is not this machine") from error
    if len(hosts) == 1:
        return LOOPBACK
    if is_loopback(address) and not all(host == "localhost" or host.startswith("127.") for host in hosts[1:]):
        advice = "give the address at which the other hosts reach this machine"
        raise InputError(f"general.cluster.master_ip is {hosts[0]}, which here means {address}; {advice}")
    return address


def _is_managed() -> bool:
    """Tell whether this runs on a managed platform, which has its own script for starting Horovod."""
    return "DLS_TASK_NUMBER" in os.environ
