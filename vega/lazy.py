"""Names that a module offers, but imports only on first use."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(owner: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module's `__getattr__`. `homes` maps our modules to their names, each `Name` or `Name=theirs`."""

    def look_up(name: str) -> Any:
        for module, entries in homes.items():
            for entry in entries.split():
                if entry.partition("=")[0] == name:
                    return getattr(importlib.import_module(f"vega.{module}"), entry.rpartition("=")[2])
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return look_up
