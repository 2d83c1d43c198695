"""The user's own modules travel in the snapshot, for a host that cannot import them."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from vega.registry.plugins import Plugin
from vega.users_code import is_users_file


def users_modules(plugins: Sequence[Plugin]) -> dict[str, Plugin]:
    """Return the imported modules that lie with the plug-ins, the script or the working directory."""
    found, own = {}, {"__main__", *(plugin.module for plugin in plugins if plugin.path)}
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


class CarriedModules:
    """The last of Python's finders, so it is asked only for what no file here provides."""

    def __init__(self, modules: Mapping[str, Plugin]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self._modules)
        return ModuleSpec(name, self, is_package=is_package) if is_package or name in self._modules else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if carried := self._modules.get(module.__name__):
            carried.execute(module)
