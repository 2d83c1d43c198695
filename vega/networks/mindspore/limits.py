"""What MindSpore needs and what it cannot build, found without importing it."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from vega.config.findings import ConfigError, Findings
from vega.errors import InputError
from vega.networks.blueprint import Blueprint, BuiltIn, Custom, Modules, describe_layers
from vega.networks.import_path import is_from_a_zoo
from vega.networks.layers import Bits, Choice, Layer

_INSTALL = "run: pip install 'vega-nas[mindspore]'"


def require_mindspore() -> None:
    if importlib.util.find_spec("mindspore") is None:
        raise InputError(f"MindSpore is not installed; {_INSTALL}")
    if not np.__version__.startswith("1."):
        raise InputError(f"MindSpore crashes with NumPy {np.__version__}; {_INSTALL}")


def extends(component: Any, package: str) -> bool:
    return inspect.isclass(component) and any(base.__module__.startswith(f"{package}.") for base in component.__mro__)


def _members(blueprint: Blueprint) -> Iterator[BuiltIn | Custom]:
    if isinstance(blueprint, Modules):
        for member in blueprint.members.values():
            yield from _members(member)
    else:
        yield blueprint


def users_cells(blueprint: Blueprint) -> list[Custom]:
    return [part for part in _members(blueprint) if isinstance(part, Custom) and extends(part.component, "mindspore")]


def check_network(blueprint: Blueprint, findings: Findings) -> None:
    for member in _members(blueprint):
        if isinstance(member, Custom):
            if extends(member.component, "torch") or is_from_a_zoo(member.component):
                findings.error(member.node["type"], "is a torch module; MindSpore needs a built-in network or a Cell")
            continue
        try:
            layer = describe_layers(member, member.family.usual_data)[0]
        except ConfigError:  # whether it fits is for the real data to show
            continue
        if reason := unbuildable(layer):
            findings.error(member.node["type"], reason)


def unbuildable(layer: Layer) -> str | None:
    for part in _parts(layer):
        if isinstance(part, Choice):
            return "is a weight-sharing supernet, which only the pytorch back end trains"
        if isinstance(part, Bits):
            return "has quantised layers, which only the pytorch back end trains"
    return None


def _parts(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        yield value
        value = tuple(vars(value).values())
    for member in value if isinstance(value, tuple) else ():
        yield from _parts(member)
