"""`ClassFactory`, the registry of all components: built-in, registered by users, or declared by installed packages."""

import copy
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from vega.errors import InputError
from vega.lazy import aliases, is_installed
from vega.registry.builtins import BORROWED, BUILT_INS, NAMESPACES
from vega.registry.kinds import ClassType, kind_label
from vega.registry.scope import running_scope
from vega.users_code import is_built_in

_GROUP_PREFIX = "vega."
_Part = TypeVar("_Part", bound=Callable[..., object])
Loader = Callable[..., object]
_builders: dict[str, Callable[..., object]] = {}  # by kind; see `set_builder`


class ClassFactory:
    """The registry, which maps a kind of component and a name to a class or function."""

    __registry__: ClassVar[dict[str, dict[str, Any]]] = {}
    _deferred: ClassVar[dict[str, dict[str, Loader]]] = {}

    @classmethod
    def register(cls, type_name: str = ClassType.GENERAL, alias: str | None = None) -> Callable[[_Part], _Part]:
        """Return a decorator that registers a class or function under `alias` or its own name."""
        if not isinstance(type_name, str):
            raise TypeError("register needs a kind, as in @ClassFactory.register(ClassType.NETWORK)")
        return partial(cls.register_cls, type_name=type_name, alias=alias)

    @classmethod
    def register_cls(cls, t_cls: _Part, type_name: str = ClassType.GENERAL, alias: str | None = None) -> _Part:
        """Register a class or function and return it. Warn if it replaces another of that name."""
        name = alias or t_cls.__name__
        entries = cls.__registry__.setdefault(type_name, {})
        reloaded = name in entries and _qualified_name(entries[name]) == _qualified_name(t_cls)
        if not reloaded and (name in entries or name in _built_ins(type_name)):
            message = f"{_qualified_name(t_cls)} replaces the {kind_label(type_name)} already registered as {name!r}"
            warnings.warn(message, stacklevel=2)
        entries[name] = t_cls
        return t_cls

    @classmethod
    def register_from_package(cls, package: ModuleType, type_name: str = ClassType.GENERAL) -> None:
        """Register every public class and function of a module."""
        for name, member in vars(package).items():
            if not name.startswith("_") and (inspect.isclass(member) or inspect.isfunction(member)):
                cls.register_cls(member, type_name, alias=name)

    @classmethod
    def lazy_register(cls, base_pkg: str, pkg_cls_dict: Mapping[str, Iterable[str]]) -> None:
        """Import a module on the first look-up of one of its names, each `name` or `kind:name`."""
        for module, names in pkg_cls_dict.items():
            for entry in names:
                kind, _, name = entry.rpartition(":")
                cls._deferred.setdefault(kind, {})[name] = partial(_import, f"{base_pkg}.{module}", name, kind=kind)

    @classmethod
    def is_exists(cls, type_name: str, cls_name: str | None = None) -> bool:
        """Tell whether a name is registered in any letter case, or without a name whether the kind has any."""
        if cls_name is None:
            return bool(cls.names(type_name))
        return cls._loader(type_name, cls_name) is not None

    @classmethod
    def get_cls(cls, type_name: str, t_cls_name: str | None = None) -> Any:
        """Return a registered class or function, by default the one that the running step names."""
        name = t_cls_name or _name_in_running_step(type_name)
        loader = cls._loader(type_name, name)
        if loader is None:
            raise ValueError(f"no {kind_label(type_name)} is registered as {name!r}")
        component = loader()
        if t_cls_name is None and type_name == ClassType.DATASET and is_built_in(component):
            return partial(_builders[type_name], None)  # Vega's plug-ins call it with `mode`
        return component

    @classmethod
    def get_instance(cls, type_name: str, params: str | Mapping[str, object] | None = None, **kwargs: object) -> Any:
        """Build a component from a name, or from a mapping with `type` and arguments. `kwargs` override those."""
        given = {"type": params} if params and isinstance(params, str) else _copied(dict(params or {}))
        arguments: dict[str, Any] = given | kwargs
        if not arguments:
            return None
        name = arguments.pop("type", None)
        component = cls.get_cls(type_name, name)
        if type_name in _builders and is_built_in(component):
            return _builders[type_name](name, **arguments)
        return component(**arguments)

    @classmethod
    def names(cls, type_name: str) -> list[str]:
        """Return every name of a kind, built-in or not."""
        users = [*cls.__registry__.get(type_name, {}), *cls._deferred.get(type_name, {}), *_installed(type_name)]
        built_in = (name for name in _built_ins(type_name) if not name.startswith("_"))  # `_` marks internal ones
        return sorted({*users, *built_in, *_namespace(type_name)}, key=str.lower)

    @classmethod
    def _loader(cls, kind: str, name: str) -> Loader | None:
        if name in cls.__registry__.get(kind, {}):
            return partial(cls.__registry__[kind].get, name)
        if loader := cls._deferred.get(kind, {}).get(name) or _built_ins(kind).get(name):
            return loader
        if name in cls._deferred.get("", {}):  # of whichever kind its module registers it as
            return partial(cls._deferred[""][name], kind=kind)
        if loader := _namespace(kind).get(name) or _installed(kind).get(name):
            return loader
        other_cases = [known for known in cls.names(kind) if known.lower() == name.lower()]
        return cls._loader(kind, other_cases[0]) if other_cases else _borrowed(kind).get(name.lower())


def set_builder(kind: str, build: Callable[..., object]) -> None:
    """Have `get_instance` call `build(name, **arguments)` for built-ins of a kind whose classes only describe them."""
    _builders[kind] = build


def user_entries() -> tuple[dict[tuple[str, str], Any], dict[tuple[str, str], Loader]]:
    """Return what users have registered, by (kind, name): the components, and the loaders of lazy ones."""
    components, loaders = (
        {(kind, name): entry for kind, entries in table.items() for name, entry in entries.items()}
        for table in (ClassFactory.__registry__, ClassFactory._deferred)
    )
    return components, loaders


def is_users_name(kind: str, name: str) -> bool:
    """Tell whether a plug-in has registered this name, even if a built-in component has it too."""
    wanted = kind, name.strip().lower()
    installed = [(kind, own) for own in _installed(kind) if own not in _built_ins(kind)]
    return any((own_kind, own.lower()) == wanted for table in (*user_entries(), installed) for own_kind, own in table)


def adopt_entries(components: Mapping[tuple[str, str], object], loaders: Mapping[tuple[str, str], Loader]) -> None:
    """Register what `user_entries` returned in another process."""
    for (kind, name), component in components.items():
        ClassFactory.__registry__.setdefault(kind, {})[name] = component
    for (kind, name), loader in loaders.items():
        ClassFactory._deferred.setdefault(kind, {})[name] = loader


def _copied(value: Any) -> Any:
    """Copy containers but not their members, which may be a model's weights."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: _copied(item) for key, item in value.items()})
        return copied
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _qualified_name(component: object) -> str:
    return f"{getattr(component, '__module__', '?')}.{getattr(component, '__qualname__', component)}"


def _import(module_name: str, attribute: str, kind: str | None = None) -> object:
    module = importlib.import_module(module_name)
    registered = ClassFactory.__registry__.get(kind or "", {})
    return registered[attribute] if attribute in registered else getattr(module, attribute)


@cache
def _built_ins(kind: str) -> dict[str, Loader]:
    return {
        name: partial(_import, module, attribute)
        for module, entries in BUILT_INS.get(kind, {}).items()
        for name, attribute in aliases(entries).items()
    }


@cache
def _namespace(kind: str) -> dict[str, Loader]:
    if kind not in NAMESPACES:
        return {}
    module_name, base_name = NAMESPACES[kind]
    module = importlib.import_module(module_name)
    base = getattr(module, base_name)
    return {
        name: partial(getattr, module, name)
        for name, member in vars(module).items()
        if not name.startswith("_") and inspect.isclass(member) and issubclass(member, base) and member is not base
    }


@cache
def _borrowed(kind: str) -> dict[str, Loader]:
    module_name, names = BORROWED.get(kind, ("", ""))
    return {name.lower(): partial(_borrow, module_name, name) for name in names.split()}


def _borrow(module_name: str, name: str) -> object:
    if not is_installed(package := module_name.partition(".")[0]):
        raise InputError(f"{name} comes from {package}; run: pip install {package}")
    return _import(module_name, name)


def _name_in_running_step(kind: str) -> str:
    section = scope.section if (scope := running_scope()) else {}
    for key in kind.split("."):
        section = section.get(key) or {}
        section = {"type": section} if isinstance(section, str) else section
    default = {ClassType.TRAINER: "Trainer", ClassType.HOST_EVALUATOR: "HostEvaluator"}.get(kind)
    if name := section.get("type", default):
        return str(name)
    raise ValueError(f"no name was given, and no running step names a {kind_label(kind)}")


def _installed(kind: str) -> dict[str, Loader]:
    """Return the components that installed packages declare as entry points, in a group such as `vega.network`."""
    entries = _entry_points().get(_GROUP_PREFIX + kind_label(kind), {})
    return {name: partial(_import, module, attribute, kind) for name, (module, attribute) in entries.items()}


@cache
def _entry_points() -> dict[str, dict[str, tuple[str, str]]]:
    import importlib.metadata  # slow, and a run of built-in parts may never need it

    groups: dict[str, dict[str, tuple[str, str]]] = {}
    for distribution in importlib.metadata.distributions():
        for entry in distribution.entry_points:
            if entry.group.startswith(_GROUP_PREFIX):
                groups.setdefault(entry.group, {}).setdefault(entry.name, (entry.module, entry.attr or entry.name))
    return groups
