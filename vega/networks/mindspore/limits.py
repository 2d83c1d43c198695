"""Checking that MindSpore is usable and can build a network, without importing it."""

import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from vega.config.diagnostics import ConfigError, Diagnostics
from vega.errors import InputError
from vega.networks.layers import Choice, Enlarging, Layer, TransformerLayer
from vega.networks.marks import CHOICES_KEY
from vega.networks.measure import weighted_layers
from vega.networks.spec import BuiltIn, Compressed, Custom, Modules, NetworkSpec, describe_layers, is_described
from vega.networks.traversal import all_layers

_INSTALL = "run: pip install 'vega-nas[mindspore]'"


def require_mindspore() -> None:
    """Raise InputError unless MindSpore is installed, with a NumPy that it can use."""
    if importlib.util.find_spec("mindspore") is None:
        raise InputError(f"MindSpore is not installed; {_INSTALL}")
    if not np.__version__.startswith("1."):
        raise InputError(f"MindSpore crashes with NumPy {np.__version__}; {_INSTALL}")


def extends(component: object, package: str) -> bool:
    """Tell whether a component is a class with a base class from this package, without importing the package."""
    return inspect.isclass(component) and any(base.__module__.startswith(f"{package}.") for base in component.__mro__)


def users_cells(spec: NetworkSpec) -> list[Custom]:
    """Return the parts of a network that are a user's own MindSpore cells."""
    return [part for part in _members(spec) if isinstance(part, Custom) and extends(part.component, "mindspore")]


def check_network(spec: NetworkSpec, diagnostics: Diagnostics) -> None:
    """Report each part of a network that MindSpore cannot build."""
    for member in (member for member in _members(spec) if isinstance(member, Custom)):
        if extends(member.component, "torch") or member.is_from_a_zoo:
            diagnostics.error(member.node["type"], "is a torch module; MindSpore needs a built-in network or a Cell")
        elif member.choices:
            diagnostics.error(member.node[CHOICES_KEY], "only the pytorch back end builds marked choices")
    if isinstance(spec, Compressed) and not is_described(spec):
        diagnostics.error(spec.node["type"], "is pruned or quantized, which only the pytorch back end does to your own")
    for part in [spec] if isinstance(spec, Compressed) else _members(spec):
        if is_described(part):
            usual = next(m.family.usual_data for m in _members(part) if isinstance(m, BuiltIn))
            with suppress(ConfigError):  # whether it fits is for the real data to show
                if reason := unbuildable(describe_layers(part, usual)[0]):
                    diagnostics.error(part.node["type"], reason)


def unbuildable(layer: Layer) -> str | None:
    """Return why MindSpore cannot build a description, or None if it can."""
    if any(isinstance(part, Choice) for _, part in all_layers(layer)):
        return "is a weight-sharing supernet, which only the pytorch back end trains"
    if any(isinstance(part, TransformerLayer) for _, part in all_layers(layer)):
        return "is a transformer, which only the pytorch back end trains"
    if any(isinstance(part, Enlarging) for _, part in all_layers(layer)):
        return "enlarges images, which only the pytorch back end does"
    if any(part.bits for part in weighted_layers(layer).values()):
        return "has quantized layers, which only the pytorch back end trains"
    return None


def _members(spec: NetworkSpec) -> Iterator[BuiltIn | Custom]:
    if isinstance(spec, Modules):
        for member in spec.members.values():
            yield from _members(member)
    elif isinstance(spec, Compressed):
        yield from _members(spec.whole)
    else:
        yield spec
