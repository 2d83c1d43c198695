"""The file from which a worker starts: the step's config, the user's components and modules, and the environment.

A pickle can run code and suits one version only, so the file is private scratch: it is readable by its owner alone,
removed after the step, and never needed for a resume.
"""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import dill

from vega.errors import RunFailed, describe
from vega.lazy import FilelessModules
from vega.registry.by_value import dumps, loads
from vega.registry.factory import adopt_entries, user_entries
from vega.registry.plugins import Plugin
from vega.trainer.job import StepSetup
from vega.users_code import is_users_file
from vega.version import VERSION

if TYPE_CHECKING:
    from vega.execution.ranks.identity import GroupSpec

# A worker's own values of these win: they say which rank it is, which device it has, or where things are on its host.
_WORKERS_OWN = (
    *("LOCAL_RANK", "RANK_ID", "RANK_SIZE", "RANK_TABLE_FILE", "DEVICE_ID", "NPU-VISIBLE-DEVICES"),
    *("NPU_VISIBLE_DEVICES", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "PWD", "ASCEND_OPP_PATH"),
)
_CARRIED = (*_WORKERS_OWN, "DLS_JOB_ID", "DLS_TASK_NUMBER", "DEVICE_CATEGORY", "BACKEND_TYPE", "VEGA_INIT_ENV")
# These travel only if `general.worker.env` names them, and then too a worker's own values win.
_ALSO_OWN = ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "ASCEND_DEVICE_ID", "HOME", "HOSTNAME", "OMP_NUM_THREADS")

_HEADER = f"vega-nas {VERSION} on Python {sys.version_info.major}.{sys.version_info.minor}\n".encode()


@dataclass(frozen=True)
class Snapshot:
    """Everything that a new process needs in order to run a step's trials, even on another host."""

    setup: StepSetup
    environment: dict[str, str]
    import_path: list[str]
    plugins: Sequence[Plugin]
    registry: bytes  # opened only once the plug-ins are imported, since it refers to them
    helpers: dict[str, Plugin]  # the user's modules that those import, for hosts that lack them
    home: Path  # the working directory
    group: "GroupSpec | None" = None  # for ranks: how they find each other and the driver


@dataclass(frozen=True)
class NextStep:
    """Tells a worker that was kept from an earlier step to load the next step's snapshot and serve that step."""

    snapshot: Path
    log: Path
    environment: dict[str, str]
    threads: int


def take(setup: StepSetup, plugins: Sequence[Plugin]) -> Snapshot:
    """Collect what a step's workers need from this process: settings, plug-ins, import path and environment."""
    environment = {name: os.environ[name] for name in (*_CARRIED, *setup.general.worker.env) if name in os.environ}
    registry = _pack_registry(plugins)
    return Snapshot(setup, environment, list(sys.path), plugins, registry, _users_modules(plugins), Path.cwd())


def packed(snapshot: Snapshot) -> bytes:
    """Pickle a snapshot, behind a line that names the versions of the package and of Python."""
    return _HEADER + bytes(dill.dumps(snapshot))


@contextmanager
def written(path: Path, content: bytes) -> Iterator[Path]:
    """Keep a packed snapshot at `path` during the block, readable by its owner alone."""
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        yield path
    finally:
        path.unlink(missing_ok=True)


def unpacked(content: bytes) -> Snapshot:
    """Unpickle a snapshot, or raise RunFailed if another version has packed it."""
    header, _, pickled = content.partition(b"\n")
    if header + b"\n" != _HEADER:
        theirs = header[:200].decode(errors="replace")
        raise RunFailed(f"the driver runs {theirs}, but this worker runs {_HEADER.decode().strip()}")
    snapshot: Snapshot = dill.loads(pickled)
    return snapshot


def read(path: Path) -> Snapshot:
    """Load the snapshot that is kept in a file."""
    return unpacked(path.read_bytes())


def start_from(snapshot: Snapshot, as_rank: bool = False) -> StepSetup:
    """Make this process a worker of the step that took the snapshot."""
    apply_environment(snapshot.environment, os.environ)
    with suppress(OSError):  # another host need not have it
        os.chdir(snapshot.home)
    sys.path[:] = dict.fromkeys([*snapshot.import_path, *sys.path])
    if as_rank and (code := os.environ.get("VEGA_INIT_ENV")):
        exec(compile(code, "VEGA_INIT_ENV", "exec"), {})
    helpers = snapshot.helpers
    sys.meta_path.append(FilelessModules(helpers, lambda module: helpers[module.__name__].execute(module)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the driver has shown them
        for plugin in snapshot.plugins:
            plugin.load()
        adopt_entries(*loads(snapshot.registry))
    return snapshot.setup


def apply_environment(carried: Mapping[str, str], environment: MutableMapping[str, str]) -> None:
    """Copy the driver's variables into `environment`, except where a worker's own value has to stay."""
    for name, value in carried.items():
        if name not in environment or name not in (*_WORKERS_OWN, *_ALSO_OWN):
            environment[name] = value


def _users_modules(plugins: Sequence[Plugin]) -> dict[str, Plugin]:
    """Return the imported modules that lie with the plug-ins, the script or the working directory."""
    found = {}
    own = {"__main__", *(plugin.module for plugin in plugins if plugin.path)}
    script = getattr(sys.modules["__main__"], "__file__", None) or "."
    homes = [Path.cwd(), Path(script).absolute().parent, *(plugin.path.parent for plugin in plugins if plugin.path)]
    near = tuple(f"{home}/" for home in homes)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(near) and name not in own and "-packages/" not in file:
            with suppress(OSError, SyntaxError, ValueError):
                if is_users_file(file):
                    found[name] = Plugin(name, Path(file), importlib.util.decode_source(Path(file).read_bytes()))
    return found


def _pack_registry(plugins: Sequence[Plugin]) -> bytes:
    """Pickle users' components. One that cannot be pickled fails only the trials that ask for it.

    Those of the user's script travel by value, since a worker does not run the script.
    """
    components, loaders = user_entries()
    replayed = {plugin.module for plugin in plugins}  # these register their own when the worker imports them
    components = {key: value for key, value in components.items() if getattr(value, "__module__", None) not in replayed}
    shared = {key: value for key, value in components.items() if getattr(value, "__module__", None) == "__main__"}
    for key in components.keys() - shared.keys():  # opened on first use, so unrelated ones cost no imports
        loaders[key] = _loader(key, components[key])
    try:
        return dumps((shared, loaders))  # together, so that they still share their globals
    except Exception:
        return dumps(({}, loaders | {key: _loader(key, value) for key, value in shared.items()}))


def _loader(key: tuple[str, str], component: object) -> Callable[[], object]:
    try:
        return _LazyComponent(dumps(component))
    except Exception as error:
        message = f"'{key[1]}' cannot be sent to a worker ({describe(error)}); define it in a plug-in file"
        return partial(_refuse, message)


@dataclass
class _LazyComponent:
    """A pickled component that is unpickled when it is first asked for."""

    packed: bytes
    component: object = None

    def __call__(self) -> object:
        if self.component is None:
            self.component = loads(self.packed)
        return self.component


def _refuse(message: str) -> NoReturn:
    raise RunFailed(message)
