"""Quantizing an ONNX graph of which nothing else is known, such as that of a user's own module."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from vega.models.base import Array, Inputs
from vega.models.network import without_converter_noise
from vega.models.onnx_runner import OnnxRunner
from vega.networks.folding import Form
from vega.networks.int8 import grid_for
from vega.networks.onnx_graph import OnnxGraph, shorten_names

_FEWEST_WEIGHTS = 512  # of a tensor that is worth its scales and nodes
# x86 processors without VNNI add two products of bytes in 16 bits, which overflows with weights of over seven bits.
_LARGEST_IN_PRODUCTS, _LARGEST_STORED = 64, 127
_TINY = 1e-12


def in_form(graph: bytes, form: Form, batches: Iterable[Inputs]) -> bytes:
    """Return a graph of floats in another form. For `int8`, the ranges of its tensors are taken from `batches`."""
    model = onnx.load_from_string(graph)
    if form == "int8":
        operators = {node.op_type for node, _ in _weighted(model)}
        # A transformer's residual stream has outliers that no byte holds, so only its products are in integers.
        is_convolutional = "Conv" in operators and "MatMul" not in operators
        model = with_integer_tensors(model, batches) if is_convolutional else _with_integer_products(model, batches)
    if form != "float32":
        _store_weights_in_bytes(model)
    shorten_names(model.graph)
    return bytes(model.SerializeToString())


def with_integer_tensors(model: onnx.ModelProto, batches: Iterable[Inputs]) -> onnx.ModelProto:
    """Have onnxruntime quantize the weights channel by channel, and the activations to the ranges of these batches."""
    from onnxruntime import quantization

    runner = OnnxRunner(model.SerializeToString())

    class Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
        """Hands the batches to onnxruntime's calibration, one at a time."""

        feeds = map(runner.feed, batches)

        def get_next(self) -> dict[str, Array] | None:
            """Return the next batch, or None after the last."""
            return next(self.feeds, None)

    # Depthwise convolutions are computed in a way that cannot overflow, and they need all eight bits the most.
    depthwise = [node.input[1] for node, weight in _weighted(model) if node.op_type == "Conv" and weight.dims[1] == 1]
    full_range = {name: [{"axis": 0, "reduce_range": False}] for name in depthwise if _is_grouped(model, name)}
    with tempfile.TemporaryDirectory() as scratch, without_converter_noise():
        onnx.save(model, path := Path(scratch, "model.onnx"))
        quantization.quantize_static(
            path,
            path,
            Batches(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,
            # A table's category codes share a row with its numbers, and must reach their embedding exactly.
            op_types_to_quantize=None if runner.takes_images else ["Conv", "Gemm", "MatMul"],
            extra_options={"TensorQuantOverrides": full_range},
        )
        return onnx.load(path)


def _is_grouped(model: onnx.ModelProto, weight: str) -> bool:
    return all(_attribute(node, "group", 1) > 1 for node in model.graph.node if weight in node.input)


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _weighted(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, onnx.TensorProto]]:
    """Yield each node that multiplies by, or looks up in, a matrix of stored floats, together with that matrix."""
    floats = {each.name: each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    for node in model.graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"):
            weight = floats.get(node.input[0 if node.op_type == "Gather" else 1])
            if weight is not None and len(weight.dims) > 1:
                yield node, weight


def _with_integer_products(model: onnx.ModelProto, batches: Iterable[Inputs]) -> onnx.ModelProto:
    """Compute each large linear layer in integers, and leave all that lies between them in floats."""
    layers = {
        node.output[0]: (node, numpy_helper.to_array(weight))
        for node, weight in _weighted(model)
        if node.op_type in ("Gemm", "MatMul") and len(weight.dims) == 2 and np.prod(weight.dims) >= _FEWEST_WEIGHTS
        if _attribute(node, "alpha", 1) == _attribute(node, "beta", 1) == 1 and not _attribute(node, "transA", 0)
    }
    ranges = _channel_ranges(model, [node.input[0] for node, _ in layers.values()], batches) if layers else {}
    graph = OnnxGraph("int8/")
    for node in model.graph.node:
        if node.output[0] not in layers:
            graph.nodes.append(node)
            continue
        weight = layers[node.output[0]][1]
        weight = weight.T if _attribute(node, "transB", 0) else weight
        product = _integer_product(graph, node.input[0], weight, ranges[node.input[0]])
        graph.name_output(graph.add("Add", product, node.input[2]) if node.input[2:] else product, node.output[0])
    _replace_nodes(model, graph, graph.nodes)
    return model


def _channel_ranges(model: onnx.ModelProto, names: Sequence[str], batches: Iterable[Inputs]) -> dict[str, Array]:
    """Return the lowest and the highest value of each channel of some tensors, as two rows. Both include zero."""
    watched, names = onnx.ModelProto(), list(dict.fromkeys(names))
    watched.CopyFrom(model)
    watched.graph.ClearField("output")
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner, ranges = OnnxRunner(watched.SerializeToString()), dict[str, Array]()
    for batch in batches:
        for name, values in zip(names, runner.run_all(batch), strict=True):
            rows = values.reshape(-1, values.shape[-1])
            low, high = ranges.get(name, (0, 0))
            ranges[name] = np.stack([np.minimum(rows.min(0), low), np.maximum(rows.max(0), high)])
    return ranges


def _integer_product(graph: OnnxGraph, value: str, weight: Array, ranges: Array) -> str:
    """Append a product with a matrix of (input, output), in bytes.

    A few input channels are often far larger than the rest. So each is divided by a factor by which its weights are
    multiplied, until both have the same share of the outliers (SmoothQuant; Xiao and others, 2023).
    """
    reach, largest = (np.maximum(each, 1e-3 * each.max() + _TINY) for each in (abs(ranges).max(0), abs(weight).max(1)))
    factors = np.sqrt(reach / largest)
    step, zero = grid_for((float((ranges[0] / factors).min()), float((ranges[1] / factors).max())))
    weight = weight * factors[:, None]
    steps = np.maximum(abs(weight).max(0), _TINY) / _LARGEST_IN_PRODUCTS
    point, integers = graph.constant(zero, np.uint8), graph.constant((weight / steps).round(), np.int8)
    rounded = graph.add(
        "QuantizeLinear", graph.add("Mul", value, graph.constant(1 / factors)), graph.constant(step), point
    )
    product = graph.cast(graph.add("MatMulInteger", rounded, integers, point), np.float32)
    return graph.add("Mul", product, graph.add("Mul", graph.constant(step), graph.constant(steps)))


def _store_weights_in_bytes(model: onnx.ModelProto) -> None:
    """Store the weights that are still floats as bytes, with a scale for each output. Loading undoes that."""
    graph, done = OnnxGraph("stored/"), set[str]()
    for node, tensor in _weighted(model):
        if tensor.name in done or np.prod(tensor.dims) < _FEWEST_WEIGHTS:
            continue
        weight, is_by_column = numpy_helper.to_array(tensor), node.op_type in ("MatMul", "Gemm")
        axis = weight.ndim - 1 if is_by_column and not _attribute(node, "transB", 0) else 0
        others = tuple(each for each in range(weight.ndim) if each != axis)
        steps = np.maximum(abs(weight).max(others, keepdims=True), _TINY) / _LARGEST_STORED
        integers = graph.cast(graph.constant((weight / steps).round(), np.int8), np.float32)
        graph.name_output(graph.add("Mul", integers, graph.constant(steps)), tensor.name)
        done.add(tensor.name)
    _replace_nodes(model, graph, [*graph.nodes, *model.graph.node])


def _replace_nodes(model: onnx.ModelProto, graph: OnnxGraph, nodes: Sequence[onnx.NodeProto]) -> None:
    """Give a model these nodes and the graph's constants, and drop the stored values that none of them reads."""
    written = {name for node in nodes for name in node.output}
    read = {name for node in nodes for name in node.input} | {each.name for each in model.graph.output}
    has_branches = any(attribute.HasField("g") for node in nodes for attribute in node.attribute)  # which read too
    kept = [
        each for each in model.graph.initializer if each.name not in written and (has_branches or each.name in read)
    ]
    # The bounds of a folded Clip are left over, and onnxruntime would warn of each one whenever it loads the file.
    nodes = [node for node in nodes if has_branches or node.op_type != "Constant" or node.output[0] in read]
    ends = model.graph.input, model.graph.output
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "model", *ends, initializer=[*kept, *graph.constants]))
