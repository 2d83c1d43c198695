"""Sending users' components to workers. Those of a script travel by value, since a worker does not run the script."""

import enum
import inspect
import io
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import dill

from vega.errors import RunFailed, describe
from vega.registry.factory import adopt_entries, user_entries
from vega.registry.plugins import Plugin


def pack_registry(plugins: Sequence[Plugin]) -> bytes:
    """Pickle users' components. One that cannot travel fails only the trials that ask for it."""
    components, loaders = user_entries()
    replayed = {plugin.module for plugin in plugins}  # these register their own when the worker imports them
    components = {key: value for key, value in components.items() if getattr(value, "__module__", None) not in replayed}
    shared = {key: value for key, value in components.items() if getattr(value, "__module__", None) == "__main__"}
    for key in components.keys() - shared.keys():  # opened on first use, so unrelated ones cost no imports
        loaders[key] = _loader(key, components[key])
    try:
        return _dumps((shared, loaders))  # together, so that they still share their globals
    except Exception:
        return _dumps(({}, loaders | {key: _loader(key, value) for key, value in shared.items()}))


def unpack_registry(packed: bytes) -> None:
    adopt_entries(*_loads(packed))


def _loader(key: tuple[str, str], component: Any) -> Any:
    try:
        return _Unpacked(_dumps(component))
    except Exception as error:
        return partial(
            _refuse, f"'{key[1]}' cannot be sent to a worker ({describe(error)}); define it in a plug-in file"
        )


class _Unpacked:
    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._component: Any = None

    def __call__(self) -> Any:
        if self._component is None:
            self._component = _loads(self._packed)
        return self._component


def _refuse(message: str) -> NoReturn:
    raise RunFailed(message)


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


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("error", dill.PicklingWarning)
        _Pickler(file, recurse=True).dump(value)
    return file.getvalue()


def _loads(packed: bytes) -> Any:
    """Also put the script's classes and functions where `pickle` and `multiprocessing` look for them."""
    unpickler = dill.Unpickler(io.BytesIO(packed))
    value = unpickler.load()
    for part in unpickler.memo.copy().values():
        if (inspect.isclass(part) or inspect.isfunction(part)) and part.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(part.__qualname__, part)
    return value
