"""Lowering a description to the list of operations that inference needs, with batch norms folded. Needs no torch.

The ONNX writer, the simulation of its int8 arithmetic and the count of its bytes all follow this one list.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, TypeAlias, assert_never

from vega.errors import InputError
from vega.networks import layers as nn
from vega.networks.layers import Layer, Leaf, Shape
from vega.networks.measure import measure
from vega.networks.traversal import Walker, child_path

Form = Literal["float32", "int8_weights", "int8"]  # of a file, from the least lossy to the most
Range = tuple[float, float]

_GATES: dict[str, nn.ActivationName] = {"silu": "sigmoid", "hardswish": "hardsigmoid"}  # these are x * gate(x)
# Outside these inputs an activation is constant, or nearly so.
_SENSITIVE_RANGES: dict[str, Range] = {
    "relu": (0, math.inf),
    "relu6": (0, 6),
    "silu": (-8, math.inf),
    "gelu": (-4, math.inf),
    "hardswish": (-3, math.inf),
    "sigmoid": (-8, 8),
    "hardsigmoid": (-3, 3),
}


class Join(Enum):
    """The ways in which an operation combines several tensors."""

    ADD = auto()
    CONCATENATE = auto()
    MULTIPLY = auto()


Weighted: TypeAlias = nn.Conv | nn.Linear | nn.Embedding
Pooling: TypeAlias = nn.MaxPool | nn.MeanPool | nn.GlobalPool | nn.AveragePool
_Moving: TypeAlias = nn.Flatten | nn.Enlarging | nn.Viewing
_Other: TypeAlias = nn.Norm | nn.Activation | nn.Interactions | nn.TransformerLayer | _Moving
# `Bits` stands for the simulated rounding of a layer's inputs, and None for the network's input.
Computation: TypeAlias = Weighted | Pooling | _Other | nn.Bits | Join | None


@dataclass(eq=False)
class Op:
    """One operation of a folded network, which also stands for the tensor that it puts out."""

    kind: Computation
    shape: Shape
    inputs: list["Op"] = field(default_factory=list)
    path: str = ""  # of the module that has its weights
    norm: str | None = None  # the path of the batch norm that is folded into it
    activation: nn.Activation | None = None  # a ReLU or ReLU6 that is fused with it
    sensitive: Range = (-math.inf, math.inf)  # its reader cannot tell apart the values beyond these

    @property
    def weight_shape(self) -> Shape:
        """The shape of a weighted operation's weights, with the output channels first."""
        incoming = self.inputs[0].shape[0]
        if isinstance(self.kind, nn.Conv):
            kernel = (self.kind.kernel,) * 2 if isinstance(self.kind.kernel, int) else self.kind.kernel
            return self.shape[0], incoming // self.kind.group_count(incoming), *kernel
        if isinstance(self.kind, nn.Embedding):
            return self.kind.width, sum(self.kind.categories)
        return self.shape[0], incoming

    @property
    def is_depthwise(self) -> bool:
        """Whether it convolves each channel by itself."""
        return isinstance(self.kind, nn.Conv) and self.weight_shape[1] == 1 and self.shape[0] == self.inputs[0].shape[0]

    @property
    def has_bias(self) -> bool:
        """Whether a weighted operation adds a bias, of its own or from its batch norm."""
        has_own = self.kind.bias if isinstance(self.kind, nn.Conv) else isinstance(self.kind, nn.Linear)
        return has_own or self.norm is not None


def fold(layer: Layer, shape: Shape) -> list[Op]:
    """Return a network's operations in the order in which they run. The first is its input, and the last its output."""
    recorder = _Recorder(shape)
    needed = {recorder.walk(layer, recorder.ops[0])}
    for op in reversed(recorder.ops):  # this leaves out an auxiliary head
        if op in needed:
            needed.update(op.inputs)
    return _fused([op for op in recorder.ops if op in needed])


def _fused(ops: list[Op]) -> list[Op]:
    """Merge each batch norm and ReLU into the operation before it, and split SiLU and hardswish into two."""
    readers = Counter(source for op in ops for source in op.inputs)
    merged: dict[Op, Op] = {}
    kept = []
    for op in ops:
        is_only_reader = len(op.inputs) == 1 and readers[op.inputs[0]] == 1
        op.inputs = [merged.get(source, source) for source in op.inputs]
        if is_only_reader and _absorbs(op.inputs[0], op):
            merged[op] = op.inputs[0]
            continue
        if isinstance(op.kind, nn.Activation):
            if is_only_reader:
                op.inputs[0].sensitive = _SENSITIVE_RANGES[op.kind.name]
            if op.kind.name in _GATES:
                kept.append(gate := Op(nn.Activation(_GATES[op.kind.name]), op.shape, op.inputs))
                op.kind, op.inputs = Join.MULTIPLY, [*op.inputs, gate]
        kept.append(op)
    return kept


def _absorbs(source: Op, reader: Op) -> bool:
    """Merge an operation into the one whose only reader it is, and tell whether that was possible."""
    is_linear = isinstance(source.kind, nn.Conv | nn.Linear)
    if source.activation:
        return False
    if isinstance(reader.kind, nn.Norm) and is_linear and source.norm is None:
        source.norm = reader.path
        return True
    if reader.kind in (nn.Activation("relu"), nn.Activation("relu6")) and (is_linear or source.kind is Join.ADD):
        assert isinstance(reader.kind, nn.Activation)
        source.activation = reader.kind
        return True
    return False


class _Recorder(Walker[Op]):
    """Walks a description, and notes an operation for each layer that does something in inference."""

    def __init__(self, shape: Shape) -> None:
        self.ops = [Op(None, shape)]

    def _note(self, kind: Computation, shape: Shape, inputs: Sequence[Op], path: str = "") -> Op:
        self.ops.append(Op(kind, shape, list(inputs), path))
        return self.ops[-1]

    def leaf(self, layer: Leaf, value: Op, path: str) -> Op:
        match layer:
            case nn.Dropout() | nn.DropPath():
                return value
            case nn.Norm() | nn.Activation():
                return self._note(layer, value.shape, [value], path)
            case nn.GlobalPool() | nn.Flatten() if len(value.shape) == 1:
                return value
            case nn.GlobalPool():
                pooled = self._note(layer, (value.shape[0], 1, 1), [value])
                return self._note(nn.Flatten(), value.shape[:1], [pooled])
            case nn.Conv() | nn.Linear():
                if layer.bits and layer.bits.inputs:
                    value = self._note(layer.bits, value.shape, [value], child_path(path, "inputs"))
            case nn.AveragePool(side=1):
                return self._note(nn.GlobalPool(), (value.shape[0], 1, 1), [value])
            case nn.MaxPool() | nn.MeanPool() | nn.AveragePool() | nn.Embedding() | nn.Flatten():
                pass
            case nn.Upsample() | nn.PixelShuffle() | nn.TwoViews() | nn.MeanOfViews():
                pass
            case nn.Interactions() | nn.Tokens() | nn.LayerNorm() | nn.Attention() | nn.ClassToken():
                pass
            case _:
                assert_never(layer)
        return self._note(layer, measure(layer, value.shape, path).shape, [value], path)

    def add(self, values: Sequence[Op], path: str) -> Op:
        total = values[0]
        for value in values[1:]:
            total = self._note(Join.ADD, total.shape, [total, value])
        return total

    def concatenate(self, values: Sequence[Op], path: str) -> Op:
        shape = sum(value.shape[0] for value in values), *values[0].shape[1:]
        return self._note(Join.CONCATENATE, shape, values) if len(values) > 1 else values[0]

    def scale(self, value: Op, factors: Op) -> Op:
        return self._note(Join.MULTIPLY, value.shape, [value, factors])

    def mix(self, choice: nn.Choice, values: Sequence[Op], path: str) -> Op:
        raise InputError(f"layer {path} is still a choice among operations, so the network is not finished")

    def after_residual(self, activation: nn.Activation | None, value: Op) -> Op:
        return self.walk(activation, value)
