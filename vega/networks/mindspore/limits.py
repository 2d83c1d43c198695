"""What MindSpore needs and what it cannot build, found without importing it."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from vega.config.diagnostics import ConfigError, Diagnostics
from vega.errors import InputError
from vega.networks.layers import Bits, Choice, Layer
from vega.networks.marks import CHOICES_KEY
from vega.networks.spec import (
    BuiltIn,
    Compressed,
    Custom,
    Modules,
    NetworkSpec,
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


def _members(spec: NetworkSpec) -> Iterator[BuiltIn | Custom]:
    if isinstance(spec, Modules):
        for member in spec.members.values():
            yield from _members(member)
    elif isinstance(spec, Compressed):
        yield from _members(spec.whole)
    else:
        yield spec


def users_cells(spec: NetworkSpec) -> list[Custom]:
    return [part for part in _members(spec) if isinstance(part, Custom) and extends(part.component, "mindspore")]


def check_network(spec: NetworkSpec, diagnostics: Diagnostics) -> None:
    for member in (member for member in _members(spec) if isinstance(member, Custom)):
        if extends(member.component, "torch") or is_from_a_zoo(member.component):
            diagnostics.error(member.node["type"], "is a torch module; MindSpore needs a built-in network or a Cell")
        elif member.choices:
            diagnostics.error(member.node[CHOICES_KEY], "only the pytorch back end builds marked choices")
    for part in [spec] if isinstance(spec, Compressed) else _members(spec):
        if is_described(part):
            usual = next(m.family.usual_data for m in _members(part) if isinstance(m, BuiltIn))
            with suppress(ConfigError):  # whether it fits is for the real data to show
                if reason := unbuildable(describe_layers(part, usual)[0]):
                    diagnostics.error(part.node["type"], reason)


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
