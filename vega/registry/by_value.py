"""Pickling what another process cannot import, such as the classes and functions of a script."""

import enum
import importlib
import inspect
import io
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import dill

from vega.registry.plugins import Plugin
from vega.users_code import is_users_file


def dumps(value: object, copies_users_modules: bool = True) -> bytes:
    """Pickle a value together with those of its classes and functions that another process could not import."""
    file = io.BytesIO()
    pickler = _Pickler(file, recurse=True)
    pickler.copies_users_modules = copies_users_modules
    with warnings.catch_warnings(action="error", category=dill.PicklingWarning):
        pickler.dump(value)
    return file.getvalue()


def loads(packed: bytes) -> Any:
    """Unpickle what `dumps` made, and put the script's classes and functions where `pickle` looks for them."""
    unpickler = dill.Unpickler(io.BytesIO(packed))
    value = unpickler.load()
    for part in unpickler.memo.copy().values():
        if (inspect.isclass(part) or inspect.isfunction(part)) and part.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(part.__qualname__, part)
    return value


class SentByValue:
    """Base for objects that must survive pickling to a process that `multiprocessing` starts by spawn or forkserver.

    Plain pickles name a class and leave the other process to import it. That fails for a script's own classes, and
    for a plug-in file whose name is not that of a module.
    """

    def __reduce__(self) -> tuple[object, ...]:
        renamed = [module for name, module in list(sys.modules.items()) if name.startswith("vega_plugin_")]
        plugins = [Plugin.from_file(Path(module.__file__)) for module in renamed if module.__file__]
        return _rebuild, (type(self), plugins, dumps(vars(self)))


def _rebuild(kind: type[SentByValue], plugins: list[Plugin], packed: bytes) -> SentByValue:
    for plugin in plugins:
        if plugin.module not in sys.modules:
            plugin.load()
    rebuilt = object.__new__(kind)
    vars(rebuilt).update(loads(packed))
    return rebuilt


class _Pickler(dill.Pickler):  # type: ignore[misc]
    """A dill pickler that also copes with a script's enums and generic classes, and with the user's modules."""

    copies_users_modules = True

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        """Keep dill from rebuilding a class on the bases of a generic ancestor, such as torch's `Dataset`.

        It takes `__orig_bases__` for the class's own even where that is inherited, and so loses the true parents.
        """
        is_copied = isinstance(value, type) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__)
        if is_copied and hasattr(value, "__orig_bases__") and "__orig_bases__" not in vars(value):
            value.__orig_bases__ = value.__bases__
            try:
                super().save(value, save_persistent_id)
            finally:
                del value.__orig_bases__
        else:
            super().save(value, save_persistent_id)

    def reducer_override(self, value: object) -> object:
        if isinstance(value, ModuleType) and value.__name__ != "__main__" and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,), self._variables_of(value)
        if isinstance(value, enum.EnumType) and value.__module__ == "__main__":  # dill cannot copy these itself
            members = {name: member._value_ for name, member in vars(value)["_member_map_"].items()}
            written = {k: v for k, v in vars(value).items() if inspect.isfunction(v) and v.__module__ == "__main__"}
            return _rebuild_enum, (value.__name__, value.__bases__, members, written)
        return NotImplemented

    def _variables_of(self, module: ModuleType) -> dict[str, object] | None:
        """Return the variables to send with one of the user's own modules, since the script may have changed them.

        The worker's own import supplies the rest, such as a lock. Left to itself, dill copies all of every module
        that is outside site-packages, even of this package.
        """
        if not (self.copies_users_modules and is_users_file(vars(module).get("__file__") or "")):
            return None
        return {name: value for name, value in vars(module).items() if not name.startswith("__") and _can_pickle(value)}


def _rebuild_enum(name: str, bases: tuple[Any, ...], members: dict[str, object], methods: dict[str, object]) -> object:
    rebuilt = bases[-1](name, members, module="__main__", type=bases[0] if len(bases) > 1 else None)
    for method, function in methods.items():
        setattr(rebuilt, method, function)
    return rebuilt


def _can_pickle(value: object) -> bool:
    try:
        dumps(value, copies_users_modules=False)
    except Exception:
        return False
    return True
