"""Replacing the Python objects in a pipeline by names, under which they are registered while it runs."""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from vega.config.node import MAX_DEPTH
from vega.datasets.base import SPLITS
from vega.errors import InputError, describe_with_place
from vega.registry import ClassFactory, ClassType
from vega.registry.by_value import dumps
from vega.registry.objects import GivenObject, object_name
from vega.search.distributions import space_section

_KINDS = {  # of the component that a key names
    **dict.fromkeys(["model_desc", "network"], ClassType.NETWORK),
    **{kind.rpartition(".")[2]: kind for kind in (ClassType.METRIC, ClassType.OPTIMIZER, ClassType.LR_SCHEDULER)},
    **{kind.rpartition(".")[2]: kind for kind in (ClassType.LOSS, ClassType.SCHEDULER, ClassType.DEVICE_EVALUATOR)},
    **{kind.rpartition(".")[2]: kind for kind in (ClassType.TRANSFORM, ClassType.PROBLEM, ClassType.DATASET)},
    **{kind: kind for kind in (ClassType.TRAINER, ClassType.SEARCH_ALGORITHM, ClassType.PIPE_STEP)},
    "callbacks": ClassType.CALLBACK,
    "search_space": ClassType.SEARCHSPACE,
}
_CALLED_AS_THEY_ARE = (ClassType.NETWORK, ClassType.DATASET, ClassType.TRAINER, ClassType.LOSS, ClassType.TRANSFORM)
# A stored model is built and read with these, so they stay for `vega.load_model` and `vega.predict`.
_LASTING = (ClassType.NETWORK, ClassType.MODEL, ClassType.TRANSFORM, ClassType.PROBLEM)
_Path = tuple[str, ...]


class Objects:
    """Registers the objects of one run, each once."""

    def __init__(self) -> None:
        # Both go by the ids of the objects, and so must keep those alive.
        self._names: dict[tuple[str, int], tuple[str, object]] = {}
        self._data_names: dict[object, tuple[str, dict[str, dict[str, int]], object]] = {}
        self.entries: dict[tuple[str, str], object] = {}

    def named(self, value: Any, path: _Path = ()) -> Any:
        """Return a part of a pipeline with a name in the place of each object. `path` has the keys to that part."""
        key = path[-1] if path else ""
        if len(path) > MAX_DEPTH:
            return value  # to be refused when it is read
        if key == "search_space":
            value = space_section(value)
        if key == "model" and len(path) == 2 and _is_object(value):
            value = {"model_desc": value}
        if key == "dataset" and (section := self._data(value, path)):
            value = section
        if isinstance(value, Mapping):
            # The choices of a hyperparameter are of the kind that its key names.
            own = ("", *str(value["key"]).split(".")) if "key" in value and "hyperparameters" in path else None
            return {
                k: self.named(v, own if own and k == "range" else (*path, *str(k).split("."))) for k, v in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.named(each, (*path, "")) for each in value]
        return self._name(value, path) if _is_object(value) and _kind_at(path) else value

    def _name(self, value: Any, path: _Path) -> str:
        kind = _kind_at(path)
        assert kind is not None
        if (known := self._names.get((kind, id(value)))) is None:
            try:
                known = self._names[kind, id(value)] = self.add(*_component(kind, value), like=value), value
            except InputError as error:
                raise InputError(f"{'.'.join(filter(None, path))}: {error}") from error
        return known[0]

    def add(self, kind: str, component: object, like: object) -> str:
        """Register a component under a name that is made from `like`, and return that name."""
        try:
            dumps(component)
        except Exception as error:
            reason = f"cannot be sent to a worker ({describe_with_place(error)})"
            raise InputError(
                f"{object_name(like)} {reason}; it must not hold an open file, a lock or the like"
            ) from error
        names = (object_name(like, number) for number in range(1, len(self.entries) + 2))
        name = next(name for name in names if (kind, name) not in self.entries)
        self.entries[kind, name] = ClassFactory.__registry__.setdefault(kind, {})[name] = component
        return name

    def _data(self, section: Any, path: _Path) -> dict[str, Any] | None:
        """Return a `dataset` section for one that holds data sets or loaders, or None if it holds none."""
        section = dict(section) if isinstance(section, Mapping) else {"type": section}
        if _is_data(section.get("type")):
            section["train"] = section.pop("type")
        if not (given := {split: section.pop(split) for split in SPLITS if _is_data(section.get(split))}):
            return None
        try:
            return self.data_section(given, section)
        except InputError as error:
            raise InputError(f"{'.'.join(path)}: {error}") from error

    def data_section(
        self, given: Mapping[str, object], keys: Mapping[str, Any], needs_labels: bool = True
    ) -> dict[str, Any]:
        """Register the objects of some splits, and return their section. `keys` override what their loaders imply."""
        from vega.datasets.given import given_data  # which imports torch

        if "type" in keys:
            raise InputError("has both a `type` and objects for its splits; keep one")
        identity = tuple((split, id(value)) for split, value in given.items())
        if identity not in self._data_names:
            component, implied = given_data(given, needs_labels)
            self._data_names[identity] = self.add(ClassType.DATASET, component, like=given["train"]), implied, given
        name, implied, _ = self._data_names[identity]
        stated = {*keys, *keys.get("common", ())}
        own = {split: {k: v for k, v in each.items() if k not in stated} for split, each in implied.items()}
        return {"type": name, **{split: each for split, each in own.items() if each}, **keys}


@contextmanager
def registering_objects() -> Iterator[Objects]:
    """Yield an `Objects`, and afterwards let go of what it holds, or later runs would send it to their workers too."""
    objects = Objects()
    try:
        yield objects
    finally:
        for (kind, name), component in objects.entries.items():
            if isinstance(component, GivenObject) or kind not in _LASTING:
                ClassFactory.__registry__[kind].pop(name, None)
            if isinstance(component, GivenObject):
                component.value = None  # caches of signatures still hold the component


@contextmanager
def standing_in(name: str, network: object) -> Iterator[None]:
    """Within the block, have a module, or the class or function that makes it, stand for a stored model's network."""
    entries = ClassFactory.__registry__.setdefault(ClassType.NETWORK, {})
    earlier, entries[name] = entries.get(name), _component(ClassType.NETWORK, network)[1]
    try:
        yield
    finally:
        if isinstance(component := entries.pop(name), GivenObject):
            component.value = None
        entries |= {name: earlier} if earlier else {}


def _is_object(value: object) -> bool:
    is_plain = value is None or isinstance(value, str | bool | int | float | PurePath | range | Mapping | list | tuple)
    return not is_plain and not hasattr(value, "tolist")


def _is_data(value: object) -> bool:
    return isinstance(value, list | tuple) or (_is_object(value) and not callable(value))


def _kind_at(path: _Path) -> str | None:
    keys = [key for key in path[1:] if key and not key.isdecimal()]
    if keys[-1:] == ["type"]:
        keys.pop()
    if {"model_desc", "network"} & {*keys[:-1]} and path[-1] == "type":  # a member of `modules`
        return ClassType.NETWORK
    return _KINDS.get(keys[-1]) if keys else None


def _component(kind: str, value: Any) -> tuple[str, object]:
    """Return the kind and the registered form of an object."""
    from vega.models.base import Estimator

    if inspect.isclass(value) or isinstance(value, GivenObject):
        return ClassType.MODEL if inspect.isclass(value) and issubclass(value, Estimator) else kind, value
    torch = sys.modules.get("torch")  # without which the value is no module
    if kind == ClassType.METRIC and (callable(value) or hasattr(value, "compute")):
        from vega.trainer.given_metrics import as_metric

        return kind, GivenObject(as_metric(value), value if inspect.isfunction(value) else type(value))
    if torch and isinstance(value, torch.nn.Module) and kind in (ClassType.NETWORK, ClassType.LOSS):
        from vega.datasets.tensors import digest_of

        try:
            module = copy.deepcopy(value).cpu().float()  # so that the user's own is never changed
        except Exception as error:
            raise InputError(f"{object_name(value)} cannot be copied: {describe_with_place(error, True)}") from error
        module.zero_grad()
        known = {name: each for name, each in module.state_dict().items() if not torch.nn.parameter.is_lazy(each)}
        return kind, GivenObject(module, type(value), digest_of(known))
    if callable(value) and kind in _CALLED_AS_THEY_ARE and not hasattr(value, "for_evaluation"):
        return kind, value
    raise InputError(f"each trial builds its own, so give the class {type(value).__name__} and not an instance of it")
