"""Names that a module offers, but imports only on first use.

Optional parts, which come with an extra of the package.
"""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from vega.errors import InputError


def aliases(words: str) -> dict[str, str]:
    """Read words that are each `name=other`, or a name that stands for itself."""
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in words.split()}


def lazy_names(owner: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module's `__getattr__`. `homes` maps our modules to their names, each `Name` or `Name=theirs`."""

    def look_up(name: str) -> Any:
        for module, entries in homes.items():
            if attribute := aliases(entries).get(name):
                return getattr(importlib.import_module(f"vega.{module}"), attribute)
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return look_up


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of a dotted name's parent
        return False


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raises InputError, with the command that installs it. Nothing is imported."""
    if missing := [name for name in modules if not is_installed(name)]:
        raise InputError(f"{purpose} needs {missing[0]}; run: pip install 'vega-nas[{extra}]'")
