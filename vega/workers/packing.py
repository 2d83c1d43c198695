"""Sending users' components to workers. Those of a script travel by value, since a worker does not run the script."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from vega.errors import RunFailed, describe
from vega.registry.by_value import dumps, loads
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
        return dumps((shared, loaders))  # together, so that they still share their globals
    except Exception:
        return dumps(({}, loaders | {key: _loader(key, value) for key, value in shared.items()}))


def unpack_registry(packed: bytes) -> None:
    adopt_entries(*loads(packed))


def _loader(key: tuple[str, str], component: Any) -> Any:
    try:
        return _Unpacked(dumps(component))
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
            self._component = loads(self._packed)
        return self._component


def _refuse(message: str) -> NoReturn:
    raise RunFailed(message)
