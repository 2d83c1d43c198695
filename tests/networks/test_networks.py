import os
from pathlib import Path

import pytest
import torch
from network_helpers import count, spec
from torch import nn

import vega
from vega.networks.assembly import build_module
from vega.networks.layers import DataShape
from vega.networks.spec import describe_layers
from vega.networks.tracing import trace_macs
from vega.networks.weights import load_weights


@pytest.mark.parametrize(
    ("name", "arguments", "parameters"),
    [
        ("ResNet", {"depth": 18}, 11_173_962),
        ("ResNet", {"depth": 50}, 23_520_842),
        ("ResNet", {"depth": 20, "base_channel": 16, "stages": 3}, 272_474),
        ("ResNet", {"depth": 18, "small_input": False, "num_class": 1000}, 11_689_512),
        ("SimpleCnn", {"num_class": 10, "blocks": 2, "channels": 32}, 300_650),
    ],
)
def test_parameter_counts(name, arguments, parameters):
    assert count(vega.get_network(name, **arguments)) == parameters
    assert (
        describe_layers(spec({"type": name, **arguments}), DataShape(input_shape=(3, 32, 32), num_classes=10))[
            1
        ].parameters
        == parameters
    )


BACKBONE = {"type": "ResNetGeneral", "base_depth": 18, "base_channel": 4, "stage": 2}


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 17, 30)])
@pytest.mark.parametrize(
    "desc",
    [
        *(
            {"type": "ConvNet", "block": block, "widths": 4, "kernels": [3, 5, 1]}
            for block in ("plain", "residual", "separable", "inverted")
        ),
        {"type": "ConvNet", "stages": 6, "widths": 1, "head": "flatten", "dropout": 0.1, "activation": "gelu"},
        {"type": "SimpleCnn", "blocks": 1, "channels": 4},
        {"type": "ResNet", "depth": 50, "base_channel": 2, "small_input": False},
        {"type": "ResNet", "base_channel": 2, "stages": 2, "doublechannel": [1, 0, 0, 1], "downsample": [0, 1, 1, 0]},
        {"modules": ["backbone", "head"], "backbone": BACKBONE, "head": {"type": "LinearClassificationHead"}},
    ],
)
def test_arithmetic_agrees_with_the_built_module(desc, shape):
    size = describe_layers(spec(desc), DataShape(input_shape=shape, num_classes=7))[1]
    module, inputs = build_module(spec(desc), DataShape(input_shape=shape, num_classes=7)), torch.randn(2, *shape)
    assert module(inputs).shape == (2, 7) == (2, *size.shape)
    assert (count(module), trace_macs(module, inputs, 2)) == (size.parameters, size.macs)


def test_weight_names_are_stable_and_a_lone_module_is_unwrapped():
    desc = {"modules": ["body"], "body": {"type": "ResNet", "base_channel": 2}}
    names = list(build_module(spec(desc), DataShape(input_shape=(3, 8, 8), num_classes=2)).state_dict())
    assert {"conv1.weight", "layer1.0.bn2.bias", "layer2.0.downsample.0.weight", "fc.bias"} <= set(names)


def test_a_users_module_chains_with_built_in_ones():
    vega.ClassFactory.register_cls(lambda in_channels: nn.Conv2d(in_channels, 5, 1), "network", "Squeeze")
    desc = {"modules": ["a", "b", "c"], "a": BACKBONE, "b": "Squeeze", "c": {"type": "LinearClassificationHead"}}
    module = build_module(spec(desc), DataShape(input_shape=(1, 8, 8), num_classes=3))
    assert (module.b.in_channels, module.c.linear.in_features, module.c.linear.out_features) == (8, 5, 3)


def test_get_network_checks_its_arguments():
    assert vega.get_network("ConvNet", input_shape=(1, 8, 8), num_classes=3)(torch.zeros(2, 1, 8, 8)).shape == (2, 3)
    with pytest.raises(vega.ConfigError, match="did you mean 'depth'"):
        vega.get_network("ResNet", dept=18)
    with pytest.raises(vega.ConfigError, match="layer pool2 gets 1 x 1 pixels"):
        vega.get_network("SimpleCnn", input_shape=(1, 2, 2))


def test_attention_is_counted():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    linear = 5 * (9 * 24 + 9 * 8 + 9 * 16 + 17 * 8)
    assert trace_macs(layer, torch.zeros(1, 5, 8), 1) == pytest.approx(linear + 2 * 5 * 5 * 8, abs=5 * 24)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_weights_load_without_running_code_and_a_mismatch_names_tensors():
    torch.save({"weight": Payload()}, "bad.pth")
    with pytest.raises(vega.InputError, match="could run code"):
        load_weights(nn.Linear(2, 2), Path("bad.pth"))
    assert not Path("ran").exists()

    stored = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    torch.save(stored.state_dict(), "good.pth")
    other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 5))
    with pytest.raises(vega.InputError, match=r"1.weight is \[3, 2\], not \[5, 2\]"):
        load_weights(other, Path("good.pth"))
    load_weights(other, Path("good.pth"), head=["1."])
    assert torch.equal(other[0].weight, stored[0].weight)


def test_pooling_before_the_norm_computes_the_same_with_the_same_weights():
    late, early = (vega.get_network("ConvNet", pooling=order).eval() for order in ("after_norm", "before_norm"))
    early.load_state_dict(late.state_dict())
    sides = []
    early.stage1.blocks[-1].bn.register_forward_pre_hook(lambda norm, inputs: sides.append(inputs[0].shape[-1]))
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(early(images), late(images))
    assert sides == [16]
