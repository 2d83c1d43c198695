"""The ONNX graphs that are written from descriptions compute what torch does, in the bytes that were foretold."""

from collections import Counter
from typing import get_args

import onnx
import onnxruntime
import pytest
import torch
from test_walkers import network_around

from vega.errors import InputError
from vega.models.onnx_runner import OnnxRunner
from vega.networks import layers as nn
from vega.networks.folding import Form, fold
from vega.networks.int8_simulation import SimulatedInt8, calibrate
from vega.networks.layers import chain
from vega.networks.onnx_layers import graph_bytes, write_graph
from vega.networks.spec import stored_layers
from vega.networks.torch_builder import build_layer

IMAGE = (3, 12, 12)
HEAD = {"pool": nn.GlobalPool(), "fc": nn.Linear(3)}
FAMILIES = [
    {"type": "ConvNet", "stages": 2, "widths": 8, "block": "inverted", "activation": "hardswish"},
    {"type": "RegNet", "depth": 2, "w0": 8, "wa": 8, "wm": 2, "group_width": 8, "se_ratio": 0.25},
    {"type": "DartsNetwork", "init_channels": 4, "cells": {"modules": ["normal", "reduce"]}},
]
NETWORKS = {
    **{kind.__name__: network_around(kind) for kind in get_args(nn.Layer) if kind is not nn.Choice},
    **{
        name: (chain(nn.Conv(8), nn.Norm(), nn.Activation(name), **HEAD), IMAGE) for name in get_args(nn.ActivationName)
    },
    **{desc["type"]: (stored_layers(desc, {"input_shape": IMAGE, "num_classes": 3})[0], IMAGE) for desc in FAMILIES},
    "flipped": (chain(nn.TwoViews(0, True), nn.Conv(4), nn.Flatten(), nn.MeanOfViews(), nn.Linear(3)), IMAGE),
    "uneven pool": (chain(nn.Conv(4, dilation=2), nn.AveragePool(5), nn.Flatten(), nn.Linear(3)), IMAGE),
    "summed embedding": (chain(nn.Embedding((2, 3), 2, summed=True), nn.Linear(4), nn.Norm(), nn.Linear(3)), (4,)),
    "shared before its norm": (chain(nn.Conv(4), nn.Residual(chain(nn.Norm(), nn.Activation())), **HEAD), IMAGE),
}


def prepared(layer, shape, form):
    """Return a network whose norms are not the identity, its operations, a batch, and its calibration."""
    torch.manual_seed(0)
    module, inputs = build_layer(layer, shape), torch.randn(16, *shape)
    if len(shape) == 1:
        inputs[:, 2:] = torch.randint(2, (16, 2))
    for part in module.modules():
        if hasattr(part, "running_var"):
            part.momentum = 1.0
            torch.nn.init.uniform_(part.weight, -1.5, 1.5)
            torch.nn.init.uniform_(part.bias, -1, 1)
        elif hasattr(part, "offsets"):
            torch.nn.init.normal_(part.weight)
    module(inputs)
    ops = fold(layer, shape)
    return module.eval().requires_grad_(False), ops, inputs, calibrate(module.eval(), ops, form, [inputs])


@pytest.mark.parametrize("form", get_args(Form))
@pytest.mark.parametrize("name", NETWORKS)
def test_a_graph_computes_what_its_simulation_does_and_is_nearly_the_float_network(name, form):
    module, ops, inputs, quantization = prepared(*NETWORKS[name], form)
    graph = write_graph(ops, module, quantization)
    onnx.checker.check_model(graph, full_check=True)
    found = OnnxRunner(graph.SerializeToString()).predict(inputs.numpy())
    largest = float(module(inputs).abs().max())
    simulated = SimulatedInt8(module, ops, quantization)(inputs)
    assert found == pytest.approx(simulated.numpy(), abs=largest * (0.03 if form == "int8" else 1e-5))
    assert found == pytest.approx(module(inputs).numpy(), abs=largest * (1e-5 if form == "float32" else 0.1))
    assert graph.ByteSize() <= graph_bytes(ops, form) <= graph.ByteSize() * 1.25 + 400


@pytest.mark.parametrize("name", ["ConvNet", "RegNet", "silu"])
def test_onnxruntime_runs_an_int8_graph_in_integers_and_unpacks_int8_weights_once(name):
    def operators(form):
        module, ops, _, quantization = prepared(*NETWORKS[name], form)
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
        onnxruntime.InferenceSession(write_graph(ops, module, quantization).SerializeToString(), options)
        return Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)

    assert operators("int8_weights") == operators("float32")
    in_integers = operators("int8")
    assert in_integers["QLinearConv"] > 0
    assert not in_integers.keys() & {"Conv", "FusedConv", "Add", "HardSigmoid", "Sigmoid"}
    assert in_integers["QuantizeLinear"] == in_integers["DequantizeLinear"] == 1


def test_int8_survives_the_largest_products_and_a_dead_channel():
    """Full bytes times equal weights overflow on processors without VNNI, unless the weights leave room."""
    layer, shape = chain(conv=nn.Conv(16, 1, bias=True), **HEAD), (32, 4, 4)
    module, inputs = build_layer(layer, shape).eval().requires_grad_(False), torch.ones(2, *shape)
    module.conv.weight.fill_(0.1)
    module.conv.weight[0], module.conv.bias[0] = 0, 3
    ops = fold(layer, shape)
    graph = write_graph(ops, module, calibrate(module, ops, "int8", [inputs]))
    found = OnnxRunner(graph.SerializeToString()).predict(inputs.numpy())
    assert found == pytest.approx(module(inputs).numpy(), abs=0.05)


@pytest.mark.parametrize("activation", ["relu", "hardswish", "silu"])
def test_a_faint_channel_survives_int8_beside_a_strong_one(activation):
    layer = chain(conv=nn.Conv(2, 1), act=nn.Activation(activation), mix=nn.Conv(1, 1), flat=nn.Flatten())
    module = build_layer(layer, (2, 16, 16)).eval().requires_grad_(False)
    module.conv.weight.copy_(torch.tensor([[100.0, 0], [0, 1]]).view(2, 2, 1, 1))
    module.mix.weight.copy_(torch.tensor([0.0, 1]).view(1, 2, 1, 1))
    inputs, ops = torch.rand(8, 2, 16, 16, generator=torch.Generator().manual_seed(0)), fold(layer, (2, 16, 16))
    graph = write_graph(ops, module, calibrate(module, ops, "int8", [inputs]))
    error = abs(OnnxRunner(graph.SerializeToString()).predict(inputs.numpy()) - module(inputs).numpy())
    assert error.mean() < 0.02  # one step for both channels would give 0.1


def test_calibration_corrects_the_shift_that_rounded_weights_cause():
    layer, inputs = chain(fc=nn.Linear(1)), torch.ones(4, 101)
    module, ops = build_layer(layer, (101,)).eval().requires_grad_(False), fold(layer, (101,))
    module.fc.weight.fill_(0.4)
    module.fc.weight[0, 0], module.fc.bias[0] = 127, 0  # so all the other weights round to 0
    quantization = calibrate(module, ops, "int8_weights", [inputs])
    assert SimulatedInt8(module, ops, quantization)(inputs)[0].item() == pytest.approx(167)


def test_an_unfinished_choice_is_refused():
    with pytest.raises(InputError, match="layer example is still a choice"):
        fold(*network_around(nn.Choice))
