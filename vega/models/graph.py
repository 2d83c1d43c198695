"""Estimators that predict through their own ONNX graph, so that what is scored is exactly what is shipped."""

import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from vega.models.base import Array, Estimator, FittedModel, Inputs
from vega.models.onnx_runner import OnnxRunner
from vega.networks.onnx_graph import OnnxGraph, batch_of

Writer = Callable[[OnnxGraph, str], str]  # appends the nodes from a batch of inputs to a result, and names that
_ROWS_AT_ONCE = 1024


class GraphEstimator(Estimator):
    """An estimator whose fitted state is written as ONNX nodes. It needs no library to predict but onnxruntime."""

    _runner: OnnxRunner | None = None  # to be dropped when the state changes

    @abstractmethod
    def write(self, graph: OnnxGraph, inputs: str) -> str:
        """Append the nodes that compute `predict`, and return the name of their result."""

    def predict(self, inputs: Inputs) -> Array:
        assert isinstance(inputs, np.ndarray)
        self._runner = self._runner or OnnxRunner(graph_of(self.write, inputs.shape[1:]).SerializeToString())
        return in_batches(self._runner, inputs)

    def to_onnx(self, path: Path, sample: Inputs) -> None:
        assert isinstance(sample, np.ndarray)
        path.write_bytes(graph_of(self.write, sample.shape[1:]).SerializeToString())


def graph_of(write: Writer, shape: Sequence[int]) -> onnx.ModelProto:
    """Return the file that applies some nodes to a batch of items of this shape."""
    graph = OnnxGraph()
    graph.name_output(write(graph, "input"), "output")
    return graph.model([batch_of("input", shape)], [batch_of("output", ["outputs"])])


def in_batches(runner: OnnxRunner, inputs: Array, size: int = _ROWS_AT_ONCE) -> Array:
    """Run a file on any number of items, in memory that does not grow with them."""
    return np.concatenate([runner.predict(inputs[start : start + size]) for start in range(0, len(inputs), size)])


def writer_of(model: FittedModel, shape: Sequence[int]) -> Writer:
    """Return what writes any model into a larger graph. `shape` is that of one of its items."""
    if isinstance(model, GraphEstimator):
        return model.write

    def write(graph: OnnxGraph, inputs: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            model.to_onnx(path := Path(folder, "model.onnx"), np.zeros((2, *shape), np.float32))
            return graph.cast(graph.inline(onnx.load(path), inputs), np.float32)

    return write
