"""What MindSpore needs and what it cannot build, found without importing it."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from vega.config.diagnostics import ConfigError, Findings
from vega.errors import InputError
from vega.networks.layers import Bits, Choice, Layer
from vega.networks.marks import CHOICES_KEY
from vega.networks.spec import (
    Blueprint,
    BuiltIn,
    Compressed,
    Custom,
    Modules,
    describe_layers,
    is_described,
    is_from_a_zoo,
)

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
    elif isinstance(blueprint, Compressed):
        yield from _members(blueprint.whole)
    else:
        yield blueprint


def users_cells(blueprint: Blueprint) -> list[Custom]:
    return [part for part in _members(blueprint) if isinstance(part, Custom) and extends(part.component, "mindspore")]


def check_network(blueprint: Blueprint, findings: Findings) -> None:
    for member in (member for member in _members(blueprint) if isinstance(member, Custom)):
        if extends(member.component, "torch") or is_from_a_zoo(member.component):
            findings.error(member.node["type"], "is a torch module; MindSpore needs a built-in network or a Cell")
        elif member.choices:
            findings.error(member.node[CHOICES_KEY], "only the pytorch back end builds marked choices")
    for part in [blueprint] if isinstance(blueprint, Compressed) else _members(blueprint):
        if is_described(part):
            usual = next(m.family.usual_data for m in _members(part) if isinstance(m, BuiltIn))
            with suppress(ConfigError):  # whether it fits is for the real data to show
                if reason := unbuildable(describe_layers(part, usual)[0]):
                    findings.error(part.node["type"], reason)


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
