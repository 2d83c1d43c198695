"""Pickling what another process cannot import, such as the classes and functions of a script."""

import enum
import inspect
import io
import sys
import warnings
from pathlib import Path
from typing import Any

import dill

from vega.registry.plugins import Plugin


class SentByValue:
    """Base for what `multiprocessing` may have to send to a process that it starts by spawn or forkserver.

    Plain pickles name a class and leave the other process to import it. That fails for a script's own classes, and
    for a plug-in file whose name is not that of a module.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        renamed = [module for name, module in list(sys.modules.items()) if name.startswith("vega_plugin_")]
        plugins = [Plugin.from_file(Path(module.__file__)) for module in renamed if module.__file__]
        return _rebuild, (type(self), plugins, dumps(vars(self)))


def _rebuild(kind: type[Any], plugins: list[Plugin], packed: bytes) -> Any:
    for plugin in plugins:
        if plugin.module not in sys.modules:
            plugin.load()
    rebuilt = object.__new__(kind)
    vars(rebuilt).update(loads(packed))
    return rebuilt


class _Pickler(dill.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, enum.EnumType) and value.__module__ == "__main__":  # dill cannot copy these itself
            members: dict[str, Any] = {name: member._value_ for name, member in vars(value)["_member_map_"].items()}
            written = {k: v for k, v in vars(value).items() if inspect.isfunction(v) and v.__module__ == "__main__"}
            return _rebuild_enum, (value.__name__, value.__bases__, members, written)
        return NotImplemented


def _rebuild_enum(name: str, bases: tuple[Any, ...], members: dict[str, Any], methods: dict[str, Any]) -> Any:
    rebuilt = bases[-1](name, members, module="__main__", type=bases[0] if len(bases) > 1 else None)
    for method, function in methods.items():
        setattr(rebuilt, method, function)
    return rebuilt


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("error", dill.PicklingWarning)
        _Pickler(file, recurse=True).dump(value)
    return file.getvalue()


def loads(packed: bytes) -> Any:
    """Also put the script's classes and functions where `pickle` and `multiprocessing` look for them."""
    unpickler = dill.Unpickler(io.BytesIO(packed))
    value = unpickler.load()
    for part in unpickler.memo.copy().values():
        if (inspect.isclass(part) or inspect.isfunction(part)) and part.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(part.__qualname__, part)
    return value
