"""Names that a module offers, but imports only on first use."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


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
