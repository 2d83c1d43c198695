"""The command, variables, cores and folder with which each rank on this server starts."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vega.config.rank_table import Device, RankTable, Server
from vega.errors import InputError
from vega.execution.resources import allowed_cores
from vega.storage.files import write_text
from vega.storage.plain_data import masked_environment

TRAINING_LOG, ENVIRONMENT_LOG, MINDSPORE_LOGS = "training_log.txt", "env.log", "ms_log"


@dataclass(frozen=True, kw_only=True)
class LocalRank:
    """The command, environment, cores and folder of the process for one Ascend device."""

    device: Device
    arguments: tuple[str, ...]
    variables: Mapping[str, str]
    cores: tuple[int, ...]
    folder: Path  # its working directory

    @property
    def command(self) -> list[str]:
        """Return the arguments, prefixed so that the process is pinned to its cores."""
        return ["taskset", "-c", ",".join(map(str, self.cores)), *self.arguments]

    @property
    def environment(self) -> dict[str, str]:
        """Return this process's environment with the rank's own variables laid over it."""
        return {**os.environ, **self.variables, "PWD": str(self.folder)}

    @property
    def log(self) -> Path:
        """Return the file that receives the rank's output."""
        return self.folder / TRAINING_LOG

    def prepare_folder(self) -> None:
        """Create the folder and start new logs. Nothing is deleted, since a checkpoint may be there."""
        logs = [self.log, self.folder / ENVIRONMENT_LOG]
        try:
            (self.folder / MINDSPORE_LOGS).mkdir(parents=True, exist_ok=True)
            free = next(n for n in itertools.count(1) if not any(Path(f"{log}.{n}").exists() for log in logs))
            for log in filter(Path.exists, logs):
                log.rename(f"{log}.{free}")
            shown = sorted(masked_environment(self.environment).items())
            write_text(logs[1], "".join(f"{name}={value}\n" for name, value in shown))
            self.log.touch()
        except OSError as error:
            raise InputError(f"{self.folder}: cannot keep logs here: {error.strerror}") from error


def plan_ranks(
    table: RankTable, server: Server, arguments: Callable[[Device], Sequence[object]], logs: Path, timeout: int = 120
) -> list[LocalRank]:
    """Plan one rank for each of the server's devices, without starting or writing anything.

    `arguments` gives a device's command, `logs` holds the ranks' folders, and `timeout` is HCCL's, in seconds.
    """
    ranks = []
    for device, cores in zip(server.devices, share_cores(allowed_cores(), len(server.devices)), strict=True):
        folder = logs.absolute() / f"LOG{device.id}"
        variables = {
            "RANK_TABLE_FILE": str(table.path),
            "RANK_SIZE": str(table.size),
            "RANK_ID": str(device.rank),
            "DEVICE_ID": str(device.id),
            "HCCL_CONNECT_TIMEOUT": str(timeout),
            "DEPLOY_MODE": "0",
            "GE_USE_STATIC_MEMORY": "1",
            "GLOG_log_dir": str(folder / MINDSPORE_LOGS),
            "GLOG_logtostderr": "0",
        }
        words = tuple(map(str, arguments(device)))
        ranks.append(LocalRank(device=device, arguments=words, variables=variables, cores=cores, folder=folder))
    return ranks


def share_cores(cores: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """Cut the cores into `count` runs of neighbors. Where there are too few, neighboring ranks share one."""
    starts = [index * len(cores) // count for index in range(count + 1)]
    return [tuple(cores[start : max(end, start + 1)]) for start, end in itertools.pairwise(starts)]


def describe_cores(cores: Sequence[int]) -> str:
    """Write cores as "4-7" if they are neighbors, and otherwise as "0,2"."""
    are_neighbours = len(cores) > 1 and cores[-1] - cores[0] == len(cores) - 1
    return f"{cores[0]}-{cores[-1]}" if are_neighbours else ",".join(map(str, cores))
