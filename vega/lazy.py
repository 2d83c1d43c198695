"""Importing late: lazy names, hooks that run when a module is imported, and checks for optional dependencies.

Every process of ours starts by importing this file, so it imports next to nothing itself.
"""

import importlib.util
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

ImportWrapper = Callable[[ModuleType], AbstractContextManager[None]]


def aliases(words: str) -> dict[str, str]:
    """Parse a list of names with optional aliases: "a b=c" gives {"a": "a", "b": "c"}."""
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in words.split()}


def lazy_names(owner: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for the module `owner`, which imports each name when it is first asked for.

    `homes` maps a module below `vega` to the names that it supplies, each written `Name` or `Name=NameThere`.
    """

    def look_up(name: str) -> Any:
        for module, entries in homes.items():
            if attribute := aliases(entries).get(name):
                return getattr(importlib.import_module(f"vega.{module}"), attribute)
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return look_up


def wrap_imports(wrappers: Mapping[str, ImportWrapper]) -> None:
    """Install an import hook that runs each named module's code inside the context manager of its wrapper."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _WrappingFinder(wrappers))


class _WrappingFinder:
    """An import finder that runs the code of chosen modules inside a context manager."""

    def __init__(self, wrappers: Mapping[str, ImportWrapper]) -> None:
        self._wrappers = wrappers

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._wrappers else None
        if spec is None or spec.loader is None:
            return None
        spec.loader = copy(spec.loader)  # that of a zip file serves other modules too
        execute = spec.loader.exec_module

        def execute_wrapped(module: ModuleType) -> None:
            with self._wrappers[name](module):
                execute(module)

        spec.loader.exec_module = execute_wrapped  # type: ignore[method-assign]
        return spec


class FilelessModules:
    """An import finder for modules that have no file. It creates each empty, and calls `fill` to populate it.

    Put it last in `sys.meta_path`, so that it supplies only what no file does.
    """

    def __init__(self, names: Collection[str], fill: Callable[[ModuleType], object]) -> None:
        self._names, self._fill = names, fill

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Return a spec for one of the named modules or their parent packages, and None for any other module."""
        is_package = any(other.startswith(f"{name}.") for other in self._names)
        return ModuleSpec(name, self, is_package=is_package) if is_package or name in self._names else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make the empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Populate one of the named modules. A mere parent package stays empty."""
        if module.__name__ in self._names:
            self._fill(module)


def is_installed(module: str) -> bool:
    """Tell whether a module could be imported, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the parent of a dotted name is missing
        return False


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise InputError, with the command that installs the extra, if one of the modules is missing."""
    from vega.errors import InputError

    if missing := [name for name in modules if not is_installed(name)]:
        raise InputError(f"{purpose} needs {missing[0]}; run: pip install 'vega-nas[{extra}]'")
