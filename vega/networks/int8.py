"""The plan of an int8 file: which tensors are bytes, and on what grid. Needs no torch.

Integer kernels take one step for a whole tensor, but the channels of a trained network differ up to a hundredfold in
scale. So where it is possible, a convolution divides each of its output channels by a factor of its own, and the
readers multiply by it again. Both fold into weights, except before the gate of a SiLU or a hardswish.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vega.networks import layers as nn
from vega.networks.folding import Form, Join, Op, Pooling, Range

Grid = tuple[float, int]  # a step and a zero point
QUANTIZATION_KEY = "quantization"  # in a model's `fitted_to`
TOP = 255  # of a quantized activation
HARDSIGMOID = nn.Activation("hardsigmoid")
# The grids on which gates get their input, once its channels are multiplied back.
GATE_GRIDS: dict[object, Grid] = {HARDSIGMOID: (6 / TOP, 128), nn.Activation("sigmoid"): (16 / TOP, 128)}
_NARROWEST_RANGE = 1e-3


@dataclass(frozen=True)
class Quantization:
    """The form of a model's file and, for `int8`, what calibration has found."""

    form: Form = "float32"
    ranges: Sequence[Range] = ()  # of each of the `quantized_tensors`, after its channels' factors
    factors: Sequence[bytes] = ()  # in 255ths, for each of the `scaled_groups`

    @classmethod
    def of(cls, fitted_to: Mapping[str, Any]) -> "Quantization":
        """Read it from a stored model's `fitted_to`."""
        stored = fitted_to.get(QUANTIZATION_KEY) or {}
        factors = [bytes.fromhex(text) for text in stored.get("factors", ())]
        return cls(stored.get("form", "float32"), stored.get("ranges", ()), factors)

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored in a model's `fitted_to`."""
        found = {"ranges": [list(pair) for pair in self.ranges], "factors": [each.hex() for each in self.factors]}
        return {"form": self.form} | (found if self.ranges else {})

    def grids(self, ops: Sequence[Op]) -> dict[Op, Grid]:
        """Return the grid of each quantized tensor."""
        return dict(zip(quantized_tensors(ops, self.form), map(grid_for, self.ranges), strict=True))

    def channel_factors(self, ops: Sequence[Op]) -> dict[Op, NDArray[np.float32]]:
        """Return the factors of (channel, 1, 1) by which each scaled tensor is divided in the file."""
        factors = (np.array(list(each), np.float32).reshape(-1, 1, 1) / np.float32(TOP) for each in self.factors)
        return {op: own for group, own in zip(scaled_groups(ops, self.form), factors, strict=True) for op in group}


def without_calibration(fitted_to: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's `fitted_to` as its ONNX file stores it, whose graph has the ranges and factors already."""
    if not (stored := fitted_to.get(QUANTIZATION_KEY)):
        return dict(fitted_to)
    return {**fitted_to, QUANTIZATION_KEY: {key: stored[key] for key in stored if key not in ("ranges", "factors")}}


def grid_for(bounds: Range) -> Grid:
    """Return the grid of 256 values that covers a range, which must include zero."""
    step = max(bounds[1] - bounds[0], _NARROWEST_RANGE) / TOP
    return step, round(-bounds[0] / step)


def quantized_tensors(ops: Sequence[Op], form: Form) -> list[Op]:
    """Return the operations whose outputs are bytes in this form.

    Category codes stay floats. So do the head of a convolutional network, and a stem that a depthwise convolution
    follows, which cost little time in floats and lose the most in bytes. All of a transformer stays in floats, since
    its layers have no integer form here.
    """
    if form != "int8" or any(isinstance(op.kind, nn.TransformerLayer) for op in ops):
        return []
    floats = {op.inputs[0] for op in ops if isinstance(op.kind, nn.Embedding)}
    if isinstance(ops[-1].kind, nn.Linear):
        floats.add(ops[-1])
    convolutions = [op for op in ops if isinstance(op.kind, nn.Conv)]
    if len(convolutions) > 2 and convolutions[1].is_depthwise:
        floats.update(ops[: ops.index(convolutions[1])])
    if convolutions:
        floats.update(itertools.takewhile(lambda op: math.prod(op.shape[1:]) == 1, reversed(ops)))
    if convolutions and any(isinstance(op.kind, nn.Enlarging) for op in ops):  # its head gives an image
        floats.update(ops[ops.index(convolutions[-1]) :])
    return [op for op in ops if op not in floats]


def scaled_groups(ops: Sequence[Op], form: Form) -> list[list[Op]]:
    """Return the groups of tensors that share factors for their channels. Each begins with a convolution's output."""
    rounded, readers = set(quantized_tensors(ops, form)), defaultdict(list)
    for op in ops if rounded else ():
        for source in op.inputs:
            readers[source].append(op)

    def group_from(first: Op) -> list[Op] | None:
        group = [first]
        for member in group:  # which grows meanwhile
            if member is ops[-1]:
                return None
            for reader in readers[member]:
                if isinstance(reader.kind, Pooling) or (
                    reader.kind is Join.MULTIPLY and reader.inputs[1] is not member
                ):
                    group.append(reader)
                elif reader in rounded and not (isinstance(reader.kind, nn.Conv) or reader.kind in GATE_GRIDS):
                    return None  # it would have to leave the integers to multiply by the factors
        return group

    firsts = (op for op in ops if op in rounded and isinstance(op.kind, nn.Conv) and math.prod(op.shape[1:]) > 1)
    return list(filter(None, map(group_from, firsts)))


def keeps_grid(op: Op) -> bool:
    """Tell whether an operation only moves its input's values, which then need not be rounded again."""
    return isinstance(op.kind, nn.MaxPool | nn.Flatten | nn.TwoViews)


def largest_weight(op: Op, rounded: Container[Op]) -> int:
    """Return the integer to which each output channel's largest weight is scaled, given the `quantized_tensors`.

    An x86 processor without VNNI adds two products of bytes in 16 bits, which overflows above 64. Depthwise
    convolutions are computed in another way.
    """
    return 64 if op.inputs[0] in rounded and not op.is_depthwise else 127
