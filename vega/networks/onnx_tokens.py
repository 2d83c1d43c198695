"""Writing the layers of a transformer as ONNX nodes, and counting their bytes."""

import math
from typing import Any, assert_never

from vega.networks import layers
from vega.networks.layers import LAYER_NORM_EPSILON, Shape, TransformerLayer
from vega.networks.onnx_graph import OnnxGraph


def write(graph: OnnxGraph, layer: TransformerLayer, module: Any, value: str, shape: Shape) -> str:
    """Append a layer with the weights of its torch module, and return its output, which has this shape."""
    channels = shape[0]
    match layer:
        case layers.Tokens():
            column = graph.add("Reshape", value, graph.integers(0, channels, -1, 1))
            padded = graph.add("Pad", column, graph.integers(0, 0, 1, 0, 0, 0, 0, 0))
            return graph.add("Add", padded, graph.constant(module.weight.detach()))
        case layers.LayerNorm():
            pixels = graph.add("Transpose", value, perm=[0, 2, 3, 1])
            weights = graph.constant(module.weight.detach()), graph.constant(module.bias.detach())
            normed = graph.add("LayerNormalization", pixels, *weights, epsilon=LAYER_NORM_EPSILON)
            return graph.add("Transpose", normed, perm=[0, 3, 1, 2])
        case layers.Attention():
            width = channels // layer.heads
            thirds = graph.add("Reshape", value, graph.integers(0, 3, layer.heads, width, -1))
            queries, keys, values = (graph.add("Gather", thirds, graph.constant(n, "int64"), axis=1) for n in range(3))
            scores = graph.add("MatMul", graph.add("Transpose", queries, perm=[0, 1, 3, 2]), keys)
            shares = graph.add("Softmax", graph.add("Mul", scores, graph.constant(width**-0.5)))
            mixed = graph.add("MatMul", values, graph.add("Transpose", shares, perm=[0, 1, 3, 2]))
            return graph.add("Reshape", mixed, graph.integers(0, *shape))
        case layers.ClassToken():
            return graph.add("Slice", value, graph.integers(0, 0), graph.integers(1, 1), graph.integers(2, 3))
        case _:
            assert_never(layer)


def most_bytes(layer: TransformerLayer, shape: Shape) -> int:
    """Return an upper bound on the bytes of a layer whose output has this shape."""
    match layer:
        case layers.Tokens():
            return 230 + 4 * math.prod(shape)
        case layers.LayerNorm():
            return 190 + 8 * shape[0]
        case layers.Attention():
            return 500
        case layers.ClassToken():
            return 130
        case _:
            assert_never(layer)
