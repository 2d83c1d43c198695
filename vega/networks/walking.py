"""Going through the leaves of a description, under the names that their weights have."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, assert_never

from vega.networks.layers import Chain, Choice, Gate, Graph, Layer, Leaf, Residual, Sum

SHORTCUT = "downsample"  # the name of a residual's shortcut


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def rewritten(layer: Layer, change: Callable[[str, Leaf], Leaf], path: str = "") -> Layer:
    """Return the description with each leaf changed. A residual's body comes before its shortcut."""

    def part(inner: Layer | None, name: str | None = None) -> Any:
        return inner and rewritten(inner, change, path if name is None else below(path, name))

    match layer:
        case Chain(members) | Sum(members):
            return type(layer)(tuple((name, part(inner, name)) for name, inner in members))
        case Residual():
            return replace(layer, body=part(layer.body), shortcut=part(layer.shortcut, SHORTCUT))
        case Gate():
            return Gate(part(layer.body))
        case Graph():
            vertices = tuple((name, replace(v, layer=part(v.layer, name))) for name, v in layer.vertices)
            return replace(layer, vertices=vertices)
        case Choice():
            return replace(layer, options=tuple((name, part(inner, name)) for name, inner in layer.options))
    if not isinstance(layer, Leaf):
        assert_never(layer)
    return change(path, layer)


def leaves(layer: Layer) -> dict[str, Leaf]:
    found: dict[str, Leaf] = {}
    rewritten(layer, found.setdefault)
    return found
