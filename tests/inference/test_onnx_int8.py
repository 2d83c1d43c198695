"""Quantizing the graph of a user's own module."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from own_models import digits, trained
from torch import nn

from vega.config.node import Node
from vega.inference.onnx_int8 import in_form
from vega.inference.traced_files import TracedFiles, trace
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


def test_a_file_in_int8_loads_without_warnings(capfd):
    module, images = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU6(), nn.Conv2d(8, 8, 3)), digits()[1].tensors[0].numpy()
    graph = in_form(graph_of(module, images), "int8", [images[:20]])
    capfd.readouterr()
    onnxruntime.InferenceSession(graph)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("aim", "found"), [(None, 1.3), (2.0, 1.3), (0.5, 1.3), (1.1, 1.0)])
def test_a_file_that_seems_just_too_slow_is_timed_until_a_busy_moment_has_passed(aim, found, monkeypatch):
    timings, images = iter([1.3] * 10 + [1.0]), digits()[1].tensors[0].numpy()
    monkeypatch.setattr(OnnxRunner, "latency", lambda self, item: next(timings))
    assert TracedFiles(graph_of(nn.Conv2d(1, 2, 3), images), list, images[:1], 0).latency("float32", aim) == found
