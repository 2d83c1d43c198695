"""What each rank on this server is started with. Planning starts nothing and writes nothing.

A script's arguments, from the `[config]` section of an .ini file.
"""

import configparser
import itertools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vega.config.diagnostics import refusal
from vega.config.node import Origin
from vega.config.rank_table import Device, RankTable, Server
from vega.config.reader import read_text
from vega.errors import InputError
from vega.storage.files import write_text
from vega.storage.plain_data import masked_environment

_LAUNCHERS_OWN = {
    "device_id": "it comes from the rank table",
    "device_num": "it comes from the rank table",
    "mindrecord_dir": "give --mindrecord-dir instead",
}
# A quoted value or a single word, perhaps with a comment. In longer text, # and ; are taken to belong to it.
_VALUE = re.compile(r"""(?:"([^"]*)"|'([^']*)'|(\S+))(?:\s+[#;].*)?""")
HCCL_TIMEOUT_SECONDS = 120
TRAINING_LOG, ENVIRONMENT_LOG, MINDSPORE_LOGS = "training_log.txt", "env.log", "ms_log"


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr  # a script's flags are case-sensitive


def read_hyperparameters(path: Path) -> dict[str, str]:
    # An indented key would otherwise become part of the value above it.
    lines = [line.strip() for line in read_text(path).split("\n")]
    parser = _Parser(interpolation=None)
    try:
        parser.read_file(lines)
    except configparser.MissingSectionHeaderError as error:
        raise refusal(Origin(str(path), error.lineno), "expected [config] above this line") from error
    except configparser.ParsingError as error:
        raise refusal(Origin(str(path), error.errors[0][0]), "expected a line such as key = value") from error
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        repeated = getattr(error, "option", f"[{error.section}]")
        raise refusal(Origin(str(path), error.lineno), f"{repeated} is given twice") from error
    sections = [name for name in parser.sections() if name.strip().lower() == "config"]
    if len(sections) != 1:
        raise refusal(Origin(str(path)), f"expected one [config] section, found {len(sections)}")
    values = {key: _bare(value) for key, value in parser[sections[0]].items()}
    for key, remedy in _LAUNCHERS_OWN.items():
        if key in values:
            line = next(n for n, text in enumerate(lines, 1) if text.replace(":", "=").split("=")[0].strip() == key)
            raise refusal(Origin(str(path), line, key), f"the launcher sets this itself; {remedy}")
    return values


def _bare(value: str) -> str:
    return "".join(match.groups("")) if (match := _VALUE.fullmatch(value)) else value


@dataclass(frozen=True, kw_only=True)
class LocalRank:
    device: Device
    arguments: tuple[str, ...]
    variables: Mapping[str, str]  # that are laid over the launcher's own environment
    cores: tuple[int, ...]
    folder: Path  # its working directory

    @property
    def command(self) -> list[str]:
        """The arguments, pinned to the cores."""
        return ["taskset", "-c", ",".join(map(str, self.cores)), *self.arguments]

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.variables, "PWD": str(self.folder)}

    @property
    def log(self) -> Path:
        return self.folder / TRAINING_LOG

    def prepare_folder(self) -> None:
        """Earlier logs get a number. The folder itself stays, since it may hold the checkpoint to continue from."""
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
    table: RankTable,
    server: Server,
    arguments: Callable[[Device], Sequence[object]],
    logs: Path,
    hccl_timeout: int = HCCL_TIMEOUT_SECONDS,
) -> list[LocalRank]:
    """Return the server's ranks. `arguments` gives a device's command, and `logs` is the parent of their folders."""
    ranks, shares = [], share_cores(_allowed_cores(), len(server.devices))
    for device, cores in zip(server.devices, shares, strict=True):
        folder = logs.absolute() / f"LOG{device.id}"
        variables = {
            "RANK_TABLE_FILE": str(table.path),
            "RANK_SIZE": str(table.size),
            "RANK_ID": str(device.rank),
            "DEVICE_ID": str(device.id),
            "HCCL_CONNECT_TIMEOUT": str(hccl_timeout),
            "DEPLOY_MODE": "0",
            "GE_USE_STATIC_MEMORY": "1",
            "GLOG_log_dir": str(folder / MINDSPORE_LOGS),
            "GLOG_logtostderr": "0",
        }
        words = tuple(map(str, arguments(device)))
        ranks.append(LocalRank(device=device, arguments=words, variables=variables, cores=cores, folder=folder))
    return ranks


def share_cores(cores: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """Cut the cores into `count` runs of neighbours. Where there are too few, neighbouring ranks share one."""
    starts = [index * len(cores) // count for index in range(count + 1)]
    return [tuple(cores[start : max(end, start + 1)]) for start, end in itertools.pairwise(starts)]


def _allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def script_arguments(
    script: Path, size: int, hyperparameters: Mapping[str, str], extra: Sequence[str], paths: Mapping[str, str | None]
) -> Callable[[Device], list[str]]:
    """Return the command of a user's script. `paths` are made absolute, since each rank works in its own folder."""
    if not script.is_file():
        raise InputError(f"{script}: no such script")
    if script.suffix.lower() == ".sh" and not os.access(script, os.X_OK):
        interpreter = ["bash"]
    else:
        interpreter = [sys.executable, "-u"] if script.suffix.lower() == ".py" or not os.access(script, os.X_OK) else []
    given = {key: path if "://" in path else str(Path(path).absolute()) for key, path in paths.items() if path}
    flags = [f"--{key}={value}" for key, value in {**hyperparameters, **given}.items()]
    start = [*interpreter, str(script.absolute()), *flags, *extra]
    return lambda device: [*start, f"--device_id={device.id}", f"--device_num={size}"]
