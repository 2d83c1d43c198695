"""Everything that a worker needs, in one file: registry, config and environment.

A pickle can run code and suits one version only, so the file is private scratch: it is readable by its owner alone,
removed after the step, and never needed for a resume.
"""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dill

from vega.errors import RunFailed
from vega.registry.plugins import Plugin
from vega.trainer.job import StepSetup
from vega.version import VERSION
from vega.workers.carried import CarriedModules, users_modules
from vega.workers.packing import pack_registry, unpack_registry

# A worker's own values of these win: they say which rank it is, which device it has, or where things are on its host.
_WORKERS_OWN = (
    *("LOCAL_RANK", "RANK_ID", "RANK_SIZE", "RANK_TABLE_FILE", "DEVICE_ID", "NPU-VISIBLE-DEVICES"),
    *("NPU_VISIBLE_DEVICES", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PWD", "ASCEND_OPP_PATH"),
)
_ALSO_WORKERS_OWN = (
    "RANK",
    "WORLD_SIZE",
    "CUDA_VISIBLE_DEVICES",
    "ASCEND_DEVICE_ID",
    "HOME",
    "HOSTNAME",
    "OMP_NUM_THREADS",
)
CARRIED_VARIABLES = (*_WORKERS_OWN, "DLS_JOB_ID", "DLS_TASK_NUMBER", "DEVICE_CATEGORY", "BACKEND_TYPE", "VEGA_INIT_ENV")

_HEADER = f"vega-nas {VERSION} on Python {sys.version_info.major}.{sys.version_info.minor}\n".encode()


@dataclass(frozen=True)
class Snapshot:
    setup: StepSetup
    environment: dict[str, str]
    import_path: list[str]
    plugins: Sequence[Plugin]
    registry: bytes  # opened only once the plug-ins are imported, since it refers to them
    helpers: dict[str, Plugin]  # the user's modules that those import, for hosts that lack them
    home: Path  # the working directory
    meeting: Any = None  # for ranks: how they find each other and the driver


@dataclass(frozen=True)
class Transfer:
    """Tells a warm worker to go on with another step."""

    snapshot: Path
    log: Path
    environment: dict[str, str]
    threads: int


def take(setup: StepSetup, plugins: Sequence[Plugin]) -> Snapshot:
    environment, registry = capture_environment(setup.general.worker.env), pack_registry(plugins)
    return Snapshot(setup, environment, list(sys.path), plugins, registry, users_modules(plugins), Path.cwd())


def packed(snapshot: Snapshot) -> bytes:
    content: bytes = _HEADER + dill.dumps(snapshot)
    return content


@contextmanager
def written(path: Path, content: bytes) -> Iterator[Path]:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        yield path
    finally:
        path.unlink(missing_ok=True)


def unpacked(content: bytes) -> Snapshot:
    header, _, pickled = content.partition(b"\n")
    if header + b"\n" != _HEADER:
        raise RunFailed(
            f"the driver runs {header[:200].decode(errors='replace')}, this worker {_HEADER.decode().strip()}"
        )
    snapshot: Snapshot = dill.loads(pickled)
    return snapshot


def read(path: Path) -> Snapshot:
    return unpacked(path.read_bytes())


def start_from(snapshot: Snapshot, as_rank: bool = False) -> StepSetup:
    """Make this process a worker of the step that took the snapshot."""
    apply_environment(snapshot.environment, os.environ)
    with suppress(OSError):  # another host need not have it
        os.chdir(snapshot.home)
    sys.path[:] = dict.fromkeys([*snapshot.import_path, *sys.path])
    if as_rank and (code := os.environ.get("VEGA_INIT_ENV")):
        exec(compile(code, "VEGA_INIT_ENV", "exec"), {})
    sys.meta_path.append(CarriedModules(snapshot.helpers))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the driver has shown them
        for plugin in snapshot.plugins:
            plugin.load()
        unpack_registry(snapshot.registry)
    return snapshot.setup


def capture_environment(extra: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in (*CARRIED_VARIABLES, *extra) if name in os.environ}


def apply_environment(carried: Mapping[str, str], environment: MutableMapping[str, str]) -> None:
    for name, value in carried.items():
        if name not in environment or name not in (*_WORKERS_OWN, *_ALSO_WORKERS_OWN):
            environment[name] = value
