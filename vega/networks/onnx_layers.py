"""Writing a built-in network as an ONNX graph straight from its description, and counting that graph's bytes.

This takes a few hundredths of a second, where torch's exporters take seconds. Only standard operators are used: int8
is written as QuantizeLinear and DequantizeLinear around float operators, which runtimes fuse into integer kernels.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, assert_never

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

from vega.networks import int8, layers, onnx_tokens
from vega.networks.folding import Form, Join, Op, Range, Weighted
from vega.networks.int8 import GATE_GRIDS, HARDSIGMOID, TOP, Quantization, largest_weight
from vega.networks.int8_simulation import folded_weights, input_factors, norm_factors, weight_steps
from vega.networks.measure import padding
from vega.networks.onnx_graph import OnnxGraph, batch_of, pack_nibbles
from vega.networks.quantization import integer_weights
from vega.networks.torch_builder import build_leaf

INPUT, OUTPUT = "input", "output"
_JOINS = {Join.ADD: "Add", Join.MULTIPLY: "Mul", Join.CONCATENATE: "Concat"}
_LARGEST_BIAS = 2**30  # as an integer, which leaves room in 32 bits for the products
# The most bytes that protocol buffers need around the numbers: for names, attributes, shapes and lengths.
_GRAPH_BYTES, _TENSOR_BYTES, _RELU_BYTES = 220, 24, 22
_ROUNDING_BYTES, _INTEGER_BYTES, _SCALING_BYTES = 102, 140, 74
_GATE_BYTES, _SCALED_GATE_BYTES = 25, 135


def write_graph(ops: Sequence[Op], module: nn.Module, quantization: Quantization) -> onnx.ModelProto:
    """Return the ONNX graph of a folded network, with the weights of the module that was built from its description."""
    with torch.no_grad():
        return pack_nibbles(_Writer(ops, module, quantization).write())


def blank_graph(ops: Sequence[Op], form: Form) -> onnx.ModelProto:
    """Return a graph that runs as fast as the trained network's will, but whose weights are zeros."""
    # No two ranges are the same, as in a real network, so that the runtime finds nothing to merge.
    ranges: dict[Op, Range] = {}
    for number, op in enumerate(int8.quantized_tensors(ops, form)):
        own = 0.0 if op.activation else -3.0, 6.0 + number / 1000
        ranges[op] = ranges.get(op.inputs[0], own) if int8.keeps_grid(op) else own
    factors = [bytes([TOP // 2] * group[0].shape[0]) for group in int8.scaled_groups(ops, form)]
    return _Writer(ops, None, Quantization(form, list(ranges.values()), factors)).write()


class _Writer:
    """Writes the operations of a folded network one after another."""

    def __init__(self, ops: Sequence[Op], module: nn.Module | None, quantization: Quantization) -> None:
        self._ops, self._module, self._form = ops, module, quantization.form
        self._grids, self._factors = quantization.grids(ops), quantization.channel_factors(ops)
        self._graph = OnnxGraph()

    def write(self) -> onnx.ModelProto:
        """Return the whole graph."""
        names: dict[Op, str] = {}
        for op in self._ops:
            inputs = [self._read(op, source, names[source]) for source in op.inputs]
            if op.kind in GATE_GRIDS and op in self._grids:
                names[op] = self._integer_gate(op, inputs[0])
            elif op in self._grids:  # its range begins at 0 after a ReLU, so rounding does the ReLU's work
                names[op] = self._rounded(self._compute(op, inputs), *self._grids[op])
            else:
                value = self._compute(op, inputs)
                names[op] = self._activation(op.activation.name, value) if op.activation else value
        self._graph.name_output(names[self._ops[-1]], OUTPUT)
        taken: Sequence[int | str] = self._ops[0].shape
        given: Sequence[int | str] = self._ops[-1].shape
        if _takes_any_size(self._ops):
            taken, given = (taken[0], "height", "width"), (given[0], "rows", "columns")
        return self._graph.model([batch_of(INPUT, taken)], [batch_of(OUTPUT, given)])

    def _read(self, op: Op, source: Op, name: str) -> str:
        """Return an operation's input, multiplied by its channels' factors if the operation cannot deal with them."""
        if source in self._factors and _needs_true_scale(op, self._grids, self._factors):
            return self._graph.add("Mul", name, self._graph.constant(self._factors[source]))
        return name

    def _compute(self, op: Op, inputs: list[str]) -> str:
        graph, kind = self._graph, op.kind
        match kind:
            case None:
                return INPUT
            case Join():
                return graph.add(_JOINS[kind], *inputs, axis=1 if kind is Join.CONCATENATE else None)
            case layers.Conv():
                groups = kind.group_count(op.inputs[0].shape[0])
                geometry = {
                    "group": groups if groups > 1 else None,
                    "strides": [kind.stride] * 2 if kind.stride > 1 else None,
                    "dilations": [kind.dilation] * 2 if kind.dilation > 1 else None,
                    "pads": padding(kind) * 2 if any(padding(kind)) else None,
                }
                return graph.add("Conv", inputs[0], *self._weights(op), **geometry)
            case layers.Linear():
                return graph.add("Gemm", inputs[0], *self._weights(op), transB=1)
            case layers.Embedding():
                return self._embedding(op, kind, inputs[0])
            case layers.Interactions():
                return self._interactions(kind, inputs[0])
            case layers.Norm():
                return self._norm(op, inputs[0])
            case layers.Bits():
                return self._few_bits(op, kind, inputs[0])
            case layers.Activation():
                return self._activation(kind.name, inputs[0])
            case layers.MaxPool() | layers.MeanPool():
                window = {"kernel_shape": [kind.kernel] * 2, "strides": [kind.stride] * 2, "pads": [kind.padding] * 4}
                return graph.add("MaxPool" if isinstance(kind, layers.MaxPool) else "AveragePool", inputs[0], **window)
            case layers.GlobalPool():
                return graph.add("GlobalAveragePool", inputs[0])
            case layers.AveragePool():
                rows, columns = (_pooling_matrix(side, kind.side) for side in op.inputs[0].shape[1:])
                narrowed = graph.add("MatMul", inputs[0], graph.constant(columns.T))
                return graph.add("MatMul", graph.constant(rows), narrowed)
            case layers.Upsample():
                return enlarged(graph, inputs[0], kind.factor)
            case layers.PixelShuffle():
                return graph.add("DepthToSpace", inputs[0], blocksize=kind.factor, mode="CRD")
            case layers.TwoViews():
                return _two_views(graph, kind, inputs[0], op.shape)
            case layers.MeanOfViews():
                by_view = graph.add("Reshape", inputs[0], graph.integers(2, -1, *op.shape))
                return graph.add("ReduceMean", by_view, graph.integers(0), keepdims=0)
            case layers.Flatten():
                return graph.add("Flatten", inputs[0])
            case layers.Tokens() | layers.LayerNorm() | layers.Attention() | layers.ClassToken():
                part = (
                    self._module.get_submodule(op.path)
                    if self._module is not None
                    else build_leaf(kind, op.inputs[0].shape)
                )
                return onnx_tokens.write(graph, kind, part, inputs[0], op.shape)
            case _:
                assert_never(kind)

    def _activation(self, name: layers.ActivationName, value: str) -> str:
        graph = self._graph
        match name:
            case "relu":
                return graph.add("Relu", value)
            case "relu6":
                return graph.add("Clip", value, graph.constant(0), graph.constant(6))
            case "sigmoid":
                return graph.add("Sigmoid", value)
            case "hardsigmoid":
                return graph.add("HardSigmoid", value, alpha=1 / 6)
            case "gelu":  # the operator Gelu is newer than our opset, and onnxruntime fuses this pattern
                erf = graph.add("Erf", graph.add("Div", value, graph.constant(math.sqrt(2))))
                doubled = graph.add("Mul", value, graph.add("Add", erf, graph.constant(1)))
                return graph.add("Mul", doubled, graph.constant(0.5))
            case "silu" | "hardswish":
                raise AssertionError("folding splits these into a gate and a product")
            case _:
                assert_never(name)

    def _rounded(self, value: str, step: float, zero: int) -> str:
        grid = self._graph.constant(step), self._graph.constant(zero, np.uint8)
        return self._graph.add("DequantizeLinear", self._graph.add("QuantizeLinear", value, *grid), *grid)

    def _integer_gate(self, op: Op, value: str) -> str:
        """Write a sigmoid or a hardsigmoid. No runtime has the latter for integers, so saturation does its clipping."""
        graph, (step, zero) = self._graph, GATE_GRIDS[op.kind]

        def from_bytes(name: str, step: float) -> str:
            return graph.add("DequantizeLinear", name, graph.constant(step), graph.constant(0, np.uint8))

        if is_scaled := op.inputs[0] in self._factors:
            factors = graph.constant((self._factors[op.inputs[0]][None] * TOP).round(), np.uint8)
            value = graph.add("Mul", value, from_bytes(factors, 1 / TOP))
        if op.kind != HARDSIGMOID:
            value = self._rounded(value, step, zero) if is_scaled else value
            return self._rounded(graph.add("Sigmoid", value), *self._grids[op])
        if not is_scaled:
            value, zero = graph.add("Add", value, from_bytes(graph.constant(TOP, np.uint8), 3 / TOP)), 0
        clipped = graph.add("QuantizeLinear", value, graph.constant(step), graph.constant(zero, np.uint8))
        return from_bytes(clipped, 1 / TOP)

    def _weights(self, op: Op) -> list[str]:
        """Store an operation's weights and its bias, if it has one, and return their names as floats."""
        graph = self._graph
        if self._module is None:
            weight, bias = torch.zeros(op.weight_shape), torch.zeros(op.shape[0]) if op.has_bias else None
        else:
            weight, bias = folded_weights(self._module, op)
        weight = weight * input_factors(op, self._factors)
        if op in self._factors:
            own = torch.from_numpy(self._factors[op])
            weight, bias = weight / own[:, None], None if bias is None else bias / own.flatten()
        if op.inputs[0] in self._grids:
            return self._integer_weights(op, weight, bias)
        if self._module is not None and (bits := _stored_bits(op, self._form)):
            levels = integer_weights(self._module.get_parameter(f"{op.path}.weight".lstrip(".")), bits)[0]
            others = tuple(range(1, weight.dim()))
            # Each channel's step, as folding the batch norm has left it.
            steps = (weight * levels).sum(others, True) / levels.float().square().sum(others, True).clamp_min(1)
            name = graph.add("Mul", graph.weights(levels.numpy()), graph.constant(steps))
        elif self._form == "float32":
            name = graph.constant(weight.detach())
        else:  # a runtime computes this product once, when it loads the file, which it does not for DequantizeLinear
            steps = weight_steps(weight, largest_weight(op, self._grids))
            integers = graph.constant((weight / steps).round(), np.int8)
            name = graph.add("Mul", graph.cast(integers, np.float32), graph.constant(steps))
        return [name] if bias is None else [name, graph.constant(bias.detach())]

    def _integer_weights(self, op: Op, weight: torch.Tensor, bias: torch.Tensor | None) -> list[str]:
        graph, input_step = self._graph, self._grids[op.inputs[0]][0]
        steps = weight_steps(weight, largest_weight(op, self._grids))
        if self._module is None:
            steps = torch.ones_like(steps)
        if bias is not None:  # a dead channel has tiny weights, in whose steps its bias would overflow
            steps = steps.maximum(bias.abs().view_as(steps) / (input_step * _LARGEST_BIAS))
        integers, scales = graph.constant((weight / steps).round(), np.int8), graph.constant(steps.flatten())
        # Zero points are optional, but onnxruntime leaves a Gemm in floats without them.
        zeros = [graph.constant(np.zeros(len(weight)), np.int8)] if isinstance(op.kind, layers.Linear) else []
        names = [graph.add("DequantizeLinear", integers, scales, *zeros, axis=0)]
        if bias is not None:
            integers = graph.constant((bias.double() / (steps.flatten() * input_step)).round(), np.int32)
            scales = graph.add("Mul", scales, graph.constant(input_step))
            names.append(graph.add("DequantizeLinear", integers, scales, axis=0))
        return names

    def _embedding(self, op: Op, layer: layers.Embedding, rows: str) -> str:
        graph, width = self._graph, op.inputs[0].shape[0]
        count, axis = width - len(layer.categories), graph.integers(1)
        numbers = graph.add("Slice", rows, graph.integers(0), graph.integers(count), axis)
        codes = graph.cast(graph.add("Slice", rows, graph.integers(count), graph.integers(width), axis), np.int64)
        places = graph.add("Add", codes, graph.integers(*np.cumsum([0, *layer.categories[:-1]])))
        vectors = graph.add("Gather", graph.add("Transpose", *self._weights(op)), places)
        joined = graph.add("ReduceSum", vectors, axis, keepdims=0) if layer.summed else graph.add("Flatten", vectors)
        return graph.add("Concat", numbers, joined, axis=1)

    def _interactions(self, layer: layers.Interactions, rows: str) -> str:
        graph, across = self._graph, self._graph.integers(1)
        last = graph.columns(rows, -layer.fields * layer.width, 2**31)
        vectors = graph.add("Reshape", last, graph.integers(0, layer.fields, layer.width))
        total, squares = (graph.add(name, vectors, across, keepdims=0) for name in ("ReduceSum", "ReduceSumSquare"))
        return graph.add("Mul", graph.add("Sub", graph.add("Mul", total, total), squares), graph.constant(0.5))

    def _norm(self, op: Op, value: str) -> str:
        graph, shape = self._graph, (-1, *[1] * (len(op.shape) - 1))
        factor, shift = torch.full([2, op.shape[0]], 0.5).unbind()
        if self._module is not None:
            factor, shift = norm_factors(self._module.get_submodule(op.path))
        scaled = graph.add("Mul", value, graph.constant(factor.view(shape)))
        return graph.add("Add", scaled, graph.constant(shift.view(shape)))

    def _few_bits(self, op: Op, bits: layers.Bits, value: str) -> str:
        """Write an `InputQuantizer` in floats, since QuantizeLinear takes eight bits only."""
        assert bits.inputs is not None
        part: Any = None if self._module is None else self._module.get_submodule(op.path)
        low, high = (0.0, 1.0) if part is None else part.bounds.tolist()
        if low == high:  # it has seen no data
            return value
        graph, top = self._graph, 2**bits.inputs - 1
        step = (high - low) / top
        zero = round(-low / step)
        steps = graph.add("Round", graph.add("Mul", value, graph.constant(1 / step)))
        clipped = graph.add("Clip", steps, graph.constant(-zero), graph.constant(top - zero))
        return graph.add("Mul", clipped, graph.constant(step))


def enlarged(graph: OnnxGraph, images: str, factor: int) -> str:
    """Append a bilinear enlargement of a batch of (item, channel, row, column)."""
    return graph.add("Resize", images, "", graph.constant([1, 1, factor, factor]), mode="linear")


def _two_views(graph: OnnxGraph, layer: layers.TwoViews, images: str, shape: layers.Shape) -> str:
    (_, rows, columns), far, axes = shape, 2 * layer.shift, graph.integers(2, 3)
    padded = graph.add("Pad", images, graph.integers(*[0, 0, layer.shift, layer.shift] * 2), mode="edge")
    first = graph.add("Slice", padded, graph.integers(0, 0), graph.integers(rows, columns), axes)
    start, end, step = (-1, -columns - 1, -1) if layer.mirrors else (far, far + columns, 1)
    bounds = graph.integers(far, start), graph.integers(far + rows, end)
    return graph.add("Concat", first, graph.add("Slice", padded, *bounds, axes, graph.integers(1, step)), axis=0)


def _takes_any_size(ops: Sequence[Op]) -> bool:
    """Tell whether a network turns an image into an image, with no layer that is made for one size."""
    is_bound = any(isinstance(op.kind, layers.AveragePool | layers.Flatten | layers.Tokens) for op in ops)
    return len(ops[0].shape) == len(ops[-1].shape) == 3 and not is_bound


def _stored_bits(op: Op, form: Form) -> int | None:
    """Return the bit width of an operation's weights, if a search has given it one and the file's form leaves that."""
    bits = op.kind.bits if isinstance(op.kind, layers.Conv | layers.Linear) and form == "float32" else None
    return bits.weights if bits else None


def _needs_true_scale(op: Op, rounded: Container[Op], scaled: Container[Op]) -> bool:
    """Tell whether an operation runs in floats, and neither passes its input's factors on nor folds them in."""
    return op not in rounded and op not in scaled and not isinstance(op.kind, layers.Conv)


def _pooling_matrix(side: int, wanted: int) -> NDArray[np.float32]:
    """Return the weight of each input position in each output position, as adaptive average pooling has them."""
    return nn.functional.adaptive_avg_pool1d(torch.eye(side), wanted).T.numpy()


def graph_bytes(ops: Sequence[Op], form: Form) -> int:
    """Return an upper bound on the bytes of a network's graph, from its shapes alone."""
    rounded = set(int8.quantized_tensors(ops, form))
    scaled = {op for group in int8.scaled_groups(ops, form) for op in group}
    total = _GRAPH_BYTES + len(rounded) * _ROUNDING_BYTES
    for op in ops:
        total += _structure_bytes(op) + (_RELU_BYTES if op.activation and op not in rounded else 0)
        if isinstance(op.kind, Weighted):
            weights, channels = math.prod(op.weight_shape), op.weight_shape[0]
            total += op.has_bias * (4 * channels + _TENSOR_BYTES) + _TENSOR_BYTES
            if bits := _stored_bits(op, form):
                total += (
                    math.ceil(weights * (0.5 if bits <= 4 else 1 if bits <= 8 else 2)) + 4 * channels + _SCALING_BYTES
                )
            elif form == "float32":
                total += 4 * weights
            elif op.inputs[0] in rounded:
                zero_points = channels + _TENSOR_BYTES if isinstance(op.kind, layers.Linear) else 0
                total += weights + 4 * channels + zero_points + _INTEGER_BYTES
            else:
                total += weights + 4 * channels + _SCALING_BYTES
        elif op.kind in GATE_GRIDS and op in rounded:
            total += op.shape[0] + _SCALED_GATE_BYTES if op.inputs[0] in scaled else _GATE_BYTES
        if _needs_true_scale(op, rounded, scaled):
            total += sum(4 * source.shape[0] + _SCALING_BYTES for source in op.inputs if source in scaled)
    return total


def _structure_bytes(op: Op) -> int:
    """Return the most bytes of an operation's nodes and constants, other than its weights and bias."""
    match op.kind:
        case None:
            return 0
        case layers.Conv():
            grouped = op.kind.group_count(op.inputs[0].shape[0]) > 1
            return (
                26 + 16 * grouped + 18 * (op.kind.stride > 1) + 20 * (op.kind.dilation > 1) + 19 * any(padding(op.kind))
            )
        case Join():
            return 34 + 5 * len(op.inputs) if op.kind is Join.CONCATENATE else 21
        case layers.Embedding():
            return 350 + 8 * len(op.kind.categories)
        case layers.Interactions():
            return 340
        case layers.Norm():
            return 90 + 8 * op.shape[0]
        case layers.AveragePool():
            return 90 + 4 * op.kind.side * sum(op.inputs[0].shape[1:])
        case layers.Activation():
            return 160 if op.kind.name == "gelu" else 42
        case layers.Bits() | layers.MeanOfViews():
            return 150
        case layers.TwoViews():
            return 420
        case layers.MaxPool() | layers.MeanPool() | layers.Upsample() | layers.PixelShuffle():
            return 86
        case layers.Linear() | layers.GlobalPool() | layers.Flatten():
            return 42
        case layers.Tokens() | layers.LayerNorm() | layers.Attention() | layers.ClassToken():
            return onnx_tokens.most_bytes(op.kind, op.shape)
        case _:
            assert_never(op.kind)
