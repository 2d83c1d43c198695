"""A small builder of ONNX graphs. Tensors get names of a letter or two, since names count toward a file's size."""

import itertools
import string
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 18
BATCH = "batch"
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes load the file
_MOST_SHARED_VALUES = 8


class OnnxGraph:
    """Collects nodes and constants. Graphs that are to be joined need different `prefix`es for their names."""

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (prefix + name for name in _short_names())
        self._shared: dict[Hashable, str] = {}

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output. Attributes that are None are left out."""
        self.nodes.append(helper.make_node(operator, inputs, [name := next(self._names)], **attributes))
        return name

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
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        model.graph.name = "model"
        model.graph.input.extend(inputs)
        model.graph.output.extend(outputs)
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.constants)
        return model


def batch_of(name: str, shape: Sequence[int | str], dtype: DTypeLike = np.float32) -> onnx.ValueInfoProto:
    """Declare an input or output that holds any number of items. A side that is given as text may have any length."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [BATCH, *shape])


def _short_names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_letters, repeat=length))
