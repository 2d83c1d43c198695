"""The two ways to traverse a description of layers: `Walker` and `rewritten`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar, assert_never

from vega.networks.layers import INPUT, Activation, Chain, Choice, Gate, Graph, Layer, Leaf, Residual, Sum, Vertex

Value = TypeVar("Value")
_SHORTCUT = "downsample"  # torchvision's name for a residual's shortcut


def child_path(path: str, name: str) -> str:
    """Return the dotted name of a layer's child, as a state dict has it."""
    return f"{path}.{name}" if path else name


class Walker(ABC, Generic[Value]):
    """Follows a description as a forward pass would, with any kind of value, such as a shape, in place of a tensor.

    This class routes values through containers. A subclass says what a leaf does to a value, and how values combine.
    """

    def walk(self, layer: Layer | None, value: Value, path: str = "") -> Value:
        """Return the layer's output for this input. `path` is the layer's dotted name."""
        if isinstance(layer, Leaf):
            return self.leaf(layer, value, path)
        match layer:
            case None:
                return value
            case Chain():
                for name, child in layer.layers:
                    value = self.walk(child, value, child_path(path, name))
                return value
            case Residual():
                body = self.walk(layer.body, value, path)
                shortcut = self.walk(layer.shortcut, value, child_path(path, _SHORTCUT))
                return self.after_residual(layer.after, self.add([body, shortcut], path))
            case Gate():
                return self.scale(value, self.walk(layer.body, value, path))
            case Sum(children) | Choice(_, children):
                outputs = [self.walk(child, value, child_path(path, name)) for name, child in children if child]
                return self.mix(layer, outputs, path) if isinstance(layer, Choice) else self.add(outputs, path)
            case Graph():
                values = {INPUT: value}
                for name, vertex in layer.vertices:
                    own_path = child_path(path, name)
                    walk = self.walk_auxiliary if name == layer.auxiliary else self.walk
                    values[name] = value = walk(vertex.layer, self.join(vertex, values, own_path), own_path)
                return value
            case _:
                assert_never(layer)

    def join(self, vertex: Vertex, values: Mapping[str, Value], path: str) -> Value:
        """Return the input of a vertex's layer, given the outputs of the vertices before it."""
        inputs = [values[source] for source in vertex.inputs]
        if vertex.multiplies:
            return self.scale(*inputs)
        return self.concatenate(inputs, path) if vertex.concatenates else self.add(inputs, path)

    @abstractmethod
    def leaf(self, layer: Leaf, value: Value, path: str) -> Value:
        """Return the output of a layer that has no children."""

    @abstractmethod
    def add(self, values: Sequence[Value], path: str) -> Value:
        """Return the elementwise sum of the values."""

    @abstractmethod
    def concatenate(self, values: Sequence[Value], path: str) -> Value:
        """Return the values concatenated along the channels."""

    @abstractmethod
    def scale(self, value: Value, factors: Value) -> Value:
        """Return a value multiplied by one factor for each of its channels."""

    def mix(self, choice: Choice, values: Sequence[Value], path: str) -> Value:
        """Return the weighted sum of a choice's options. `values` has none for an option that is None."""
        return self.add(values, path)

    def after_residual(self, activation: Activation | None, value: Value) -> Value:
        """Apply the activation that ends a residual. It has no weights and keeps the shape, so most walkers skip it."""
        return value

    def walk_auxiliary(self, layer: Layer | None, value: Value, path: str) -> Value:
        """Walk an auxiliary head, which runs only in training."""
        return self.walk(layer, value, path)


def rewritten(layer: Layer, change: Callable[[str, Layer], Layer], path: str = "") -> Layer:
    """Return the description with `change(path, layer)` in place of each layer, children first and in their order."""

    def child(inner: Layer | None, name: str | None = None) -> Any:
        return inner and rewritten(inner, change, path if name is None else child_path(path, name))

    match layer:
        case Chain(children) | Sum(children):
            layer = type(layer)(tuple((name, child(inner, name)) for name, inner in children))
        case Residual():
            layer = Residual(child(layer.body), child(layer.shortcut, _SHORTCUT), child(layer.after, "after"))
        case Gate():
            layer = Gate(child(layer.body))
        case Graph():
            vertices = tuple((name, replace(own, layer=child(own.layer, name))) for name, own in layer.vertices)
            layer = Graph(vertices, layer.auxiliary)
        case Choice():
            layer = Choice(layer.key, tuple((name, child(inner, name)) for name, inner in layer.options))
        case _:
            if not isinstance(layer, Leaf):
                assert_never(layer)
    return change(path, layer)


def all_layers(layer: Layer) -> list[tuple[str, Layer]]:
    """Return every layer of a description, containers included, each with its dotted name."""
    found = []

    def note(path: str, part: Layer) -> Layer:
        found.append((path, part))
        return part

    rewritten(layer, note)
    return found
