"""Choosing and calling the shell launcher."""

import importlib.util
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

from vega.config.general import GeneralSettings
from vega.errors import InputError
from vega.horovod.hosts import masters_address
from vega.workers.ranks.group import LAUNCHER, Command, Launcher
from vega.workers.ranks.rank import Meeting
from vega.workers.resources import Slot

_ONE_NODE, _CLUSTER = "run_horovod_train.sh", "run_cluster_horovod_train.sh"


def is_managed() -> bool:
    return "DLS_TASK_NUMBER" in os.environ


class HorovodLauncher(Launcher):
    def __init__(self, general: GeneralSettings) -> None:
        self._cluster = general.cluster

    def check(self) -> None:
        """Raises InputError for what would keep it from starting."""
        if importlib.util.find_spec("horovod") is None:
            raise InputError("Horovod is not installed; run `vega install-horovod`, or choose the launcher 'torch'")
        if is_managed():
            if not self._platforms.is_file():
                advice = "name it in general.cluster.platform_launcher"
                raise InputError(
                    f"DLS_TASK_NUMBER is set, but the platform's launcher {self._platforms} is missing; {advice}"
                )
            return
        masters_address(self._cluster.hosts)
        for host in self._cluster.slaves:
            try:
                socket.gethostbyname(host)
            except OSError as error:
                raise InputError(
                    f"the host '{host}' of general.cluster.slaves is not known: {error.strerror}"
                ) from error

    @property
    def _platforms(self) -> Path:
        return Path(self._cluster.platform_launcher or Path("/home/work", _ONE_NODE)).absolute()

    def meeting(self, planned: Meeting) -> Meeting:
        return replace(planned, driver=None, threads=None if self._cluster.slaves or is_managed() else planned.threads)

    def commands(self, path: Path, meeting: Meeting, slot: Slot) -> list[Command]:
        if is_managed():
            return [Command(LAUNCHER, ["bash", self._platforms, meeting.size, path], os.environ)]
        hosts = self._cluster.hosts[: meeting.size]
        environment = os.environ | (slot.environment() if len(hosts) == 1 else {})
        script = Path(__file__).with_name(_CLUSTER if len(hosts) > 1 else _ONE_NODE)
        return [Command(LAUNCHER, ["bash", script, meeting.size, path, ",".join(hosts), sys.executable], environment)]
