"""A small builder of ONNX graphs. Tensors get names of a letter or two, since names count toward a file's size."""

import itertools
import string
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET, _INT4_OPSET = 18, 21
BATCH = "batch"
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes load the file
_MOST_SHARED_VALUES = 8
_ML_DOMAIN = "ai.onnx.ml"
# The operators that need more than OPSET, each with its domain and the version of that.
_LATER = {"LabelEncoder": (_ML_DOMAIN, 2), "TreeEnsemble": (_ML_DOMAIN, 5)}
_LATER |= dict.fromkeys(("StringSplit", "StringConcat", "RegexFullMatch"), ("", 20))


class OnnxGraph:
    """Collects nodes and constants. Graphs that are to be joined need different `prefix`es for their names."""

    def __init__(self, prefix: str = "", reserved: Collection[str] = ()) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (prefix + name for name in _short_names() if prefix + name not in reserved)
        self.opsets = {"": OPSET}
        self._shared: dict[Hashable, str] = {}

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output. Attributes that are None are left out."""
        domain, version = _LATER.get(operator, ("", OPSET))
        self._require(domain, version)
        # `make_node` checks each entry of a list, which is slow for the long ones of trees.
        long = {key: value for key, value in attributes.items() if isinstance(value, np.ndarray)}
        others = {key: value for key, value in attributes.items() if key not in long}
        outputs = [next(self._names) for _ in range(2 if operator == "StringSplit" else 1)]
        self.nodes.append(node := helper.make_node(operator, inputs, outputs, domain=domain or None, **others))
        for key, integers in long.items():
            node.attribute.add(name=key, type=onnx.AttributeProto.INTS).ints.extend(integers.tolist())
        return outputs[0]

    def inline(self, model: onnx.ModelProto, value: str) -> str:
        """Append the nodes of a model with one input, which is to be `value`, and return its first output."""
        graph, names = model.graph, {model.graph.input[0].name: value}
        own = [*(each.name for each in graph.initializer), *(name for node in graph.node for name in node.output)]
        names |= {name: next(self._names) for name in own if name}
        rename(graph, names)
        for node in graph.node:
            node.ClearField("name")
        self.nodes += graph.node
        self.constants += graph.initializer
        for entry in model.opset_import:
            self._require(entry.domain, entry.version)
        return str(graph.output[0].name)

    def _require(self, domain: str, version: int) -> None:
        self.opsets[domain] = max(version, self.opsets.get(domain, 0))

    def cast(self, value: str, dtype: DTypeLike) -> str:
        """Append a conversion to another type."""
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """Store values in the file, and return their name. Small ones that are equal are stored once."""
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= _MOST_SHARED_VALUES else object()
        if key not in self._shared:
            self._shared[key] = next(self._names)
            self.constants.append(numpy_helper.from_array(array, self._shared[key]))
        return self._shared[key]

    def text(self, value: str) -> str:
        """Store a string."""
        if value not in self._shared:
            self._shared[value] = next(self._names)
            self.constants.append(numpy_helper.from_array(np.array(value, object), self._shared[value]))
        return self._shared[value]

    def weights(self, values: np.ndarray) -> str:
        """Store numbers in their own type, such as float16, and return their name as float32."""
        stored = self.constant(values, values.dtype)
        return stored if values.dtype == np.float32 else self.cast(stored, np.float32)

    def indices(self, values: ArrayLike) -> str:
        """Store positions in the smallest type that holds them, and return their name as int32."""
        array = np.asarray(values)
        return self.cast(self.constant(array, np.min_scalar_type(int(array.max(initial=0)))), np.int32)

    def columns(self, rows: str, start: int, end: int) -> str:
        """Append the selection of a range of a matrix's columns."""
        return self.add("Slice", rows, self.integers(start), self.integers(end), self.integers(1))

    def joined(self, matrices: Sequence[str]) -> str:
        """Append the concatenation of matrices, side by side."""
        return matrices[0] if len(matrices) == 1 else self.add("Concat", *matrices, axis=1)

    def integers(self, *values: int) -> str:
        """Store a list of whole numbers, such as sizes or axes."""
        return self.constant(values, np.int64)

    def name_output(self, value: str, name: str) -> None:
        """Give the graph's result a name by which others know it."""
        if not (self.nodes and self.nodes[-1].output[0] == value):
            self.add("Identity", value)
        self.nodes[-1].output[0] = name

    def model(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """Return the graph as the content of a file."""
        model = onnx.ModelProto(ir_version=_IR_VERSION)
        require_opsets(model, self.opsets)
        model.graph.name = "model"
        model.graph.input.extend(inputs)
        model.graph.output.extend(outputs)
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.constants)
        return model


def require_opsets(model: onnx.ModelProto, opsets: Mapping[str, int]) -> None:
    """Raise the versions of the operator sets that a model imports to at least these."""
    own = {entry.domain: entry.version for entry in model.opset_import}
    own |= {domain: max(version, own.get(domain, 0)) for domain, version in opsets.items()}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in own.items())
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Give some of a graph's tensors other names."""
    declared: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for entry in declared:
        entry.name = names.get(entry.name, entry.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename(attribute.g, names)


def set_properties(path: Path, properties: Mapping[str, str]) -> None:
    """Store texts in an ONNX file's metadata."""
    model = onnx.load(path)
    helper.set_model_props(model, dict(properties))
    onnx.save(model, path)


def shorten_names(graph: onnx.GraphProto) -> None:
    """Take out the long names and the notes that an exporter leaves, which can be a tenth of a small file."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a branch has names of its own, with which short ones could clash
    ends = {entry.name for entry in (*graph.input, *graph.output)}
    inner = [*(each.name for each in graph.initializer), *(name for node in graph.node for name in node.output)]
    short = (name for name in _short_names() if name not in ends)
    graph.ClearField("value_info")
    rename(graph, {name: next(short) for name in inner if name and name not in ends})
    for node in graph.node:
        for note in ("name", "doc_string", "metadata_props"):
            node.ClearField(note)


def pack_nibbles(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model in which the stored bytes that are only cast to floats take four bits, if their values fit."""
    others = {name for node in model.graph.node if node.op_type != "Cast" for name in node.input}
    stored = (each for each in model.graph.initializer if each.data_type == onnx.TensorProto.INT8)
    arrays = {each.name: numpy_helper.to_array(each) for each in stored if each.name not in others}
    small = {name: array for name, array in arrays.items() if array.size and -8 <= array.min() <= array.max() <= 7}
    if not small:
        return model
    model = onnx.version_converter.convert_version(model, _INT4_OPSET)
    model.graph.ClearField("value_info")  # which still says int8
    require_opsets(model, {})
    for tensor in model.graph.initializer:
        if (array := small.get(tensor.name)) is not None:
            pairs = np.pad(array.ravel().view(np.uint8) & 15, (0, array.size % 2)).reshape(-1, 2)
            tensor.data_type, tensor.raw_data = onnx.TensorProto.INT4, (pairs[:, 0] | pairs[:, 1] << 4).tobytes()
    return model


def batch_of(name: str, shape: Sequence[int | str], dtype: DTypeLike = np.float32) -> onnx.ValueInfoProto:
    """Declare an input or output that holds any number of items. A side that is given as text may have any length."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [BATCH, *shape])


def _short_names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_letters, repeat=length))
