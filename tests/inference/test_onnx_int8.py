"""Quantizing the graph of a user's own module."""

import numpy as np
import onnx
import pytest
import torch
from own_models import digits, trained
from torch import nn

from vega.config.node import Node
from vega.inference.onnx_int8 import in_form
from vega.inference.traced_files import trace
from vega.models.network import Network
from vega.models.onnx_runner import OnnxRunner


def graph_of(module, inputs):
    return trace(Network(Node.of({"type": "<Net>"}), {}, module), inputs[:2])


def error_of(graph, module, inputs):
    wanted = module(torch.from_numpy(inputs)).detach().numpy()
    return float((OnnxRunner(graph).predict(inputs) - wanted).std() / wanted.std())


@pytest.mark.parametrize(("form", "operator"), [("int8_weights", "Cast"), ("int8", "QuantizeLinear")])
def test_a_form_is_a_quarter_of_the_size_and_gives_nearly_the_same(form, operator):
    images = digits()[1].tensors[0].numpy()
    graph = in_form(whole := graph_of(trained(), images), form, [images[:100]])
    assert len(graph) < 0.29 * len(whole)
    assert operator in {node.op_type for node in onnx.load_from_string(graph).graph.node}
    assert 0 < error_of(graph, trained(), images) < 0.03


def test_one_huge_channel_costs_a_linear_layer_no_precision_and_items_do_not_affect_each_other():
    torch.manual_seed(0)
    module, rows = nn.Sequential(nn.Linear(64, 32)), torch.randn(50, 7, 64).numpy()
    rows[..., 0] *= 300
    module[0].weight.data[:, 0] /= 300
    graph = in_form(graph_of(module, rows), "int8", [rows])
    assert "MatMulInteger" in {node.op_type for node in onnx.load_from_string(graph).graph.node}
    assert error_of(graph, module, rows) < 0.03
    assert np.allclose(OnnxRunner(graph).predict(rows)[:1], OnnxRunner(graph).predict(rows[:1]), atol=1e-5)
