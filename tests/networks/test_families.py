"""The published families, networks by import path, and pretrained weights."""

import importlib.util
from pathlib import Path

import pytest
import torch
from helpers import TINY, digits, needs, one_trial, performance, step_problems
from network_helpers import count, spec
from safetensors.torch import save_file

import vega
from vega.networks.assembly import build_module
from vega.networks.families import IMAGENET
from vega.networks.hub import find_weights
from vega.networks.layers import DataShape
from vega.networks.spec import describe_layers
from vega.networks.tracing import trace_macs
from vega.networks.weights import load_weights

# Parameters and MACs as published with pycls.
REGNETS = {
    "regnet_x_200mf": (2_684_792, 199_040_872),
    "regnet_x_400mf": (5_157_512, 397_678_568),
    "regnet_x_600mf": (6_196_040, 600_891_112),
    "regnet_x_800mf": (7_259_656, 799_700_712),
    "regnet_x_1_6gf": (9_190_136, 1_602_850_792),
    "regnet_x_3_2gf": (15_296_552, 3_176_622_952),
    "regnet_x_4_0gf": (22_118_248, 3_964_499_816),
    "regnet_x_6_4gf": (26_209_256, 6_460_292_264),
    "regnet_x_8_0gf": (39_572_648, 7_995_133_416),
    "regnet_x_12gf": (46_106_056, 12_086_679_016),
    "regnet_x_16gf": (54_278_536, 15_940_756_456),
    "regnet_x_32gf": (107_811_560, 31_735_930_792),
    "regnet_y_200mf": (3_162_996, 199_519_076),
    "regnet_y_400mf": (4_344_144, 401_849_056),
    "regnet_y_600mf": (6_055_160, 601_227_608),
    "regnet_y_800mf": (6_263_168, 797_183_328),
    "regnet_y_1_6gf": (11_202_430, 1_612_087_326),
    "regnet_y_3_2gf": (19_436_338, 3_176_496_162),
    "regnet_y_4_0gf": (20_646_656, 3_973_301_344),
    "regnet_y_6_4gf": (30_583_252, 6_355_221_876),
    "regnet_y_8_0gf": (39_180_068, 7_963_074_196),
    "regnet_y_12gf": (51_822_544, 12_092_395_504),
    "regnet_y_16gf": (83_590_140, 15_911_534_044),
    "regnet_y_32gf": (145_046_770, 32_279_583_362),
}
PUBLISHED = {
    "vgg11": 132_863_336,
    "vgg13": 133_047_848,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
    "vgg11_bn": 132_868_840,
    "vgg13_bn": 133_053_736,
    "vgg16_bn": 138_365_992,
    "vgg19_bn": 143_678_248,
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "MobileNetV2": 3_504_872,
    "MobileNetV3Small": 2_542_856,
    "MobileNetV3Large": 5_483_032,
}


@pytest.mark.parametrize("name", REGNETS)
def test_regnets_match_their_table_by_arithmetic(name):
    size = describe_layers(spec({"type": name}), IMAGENET)[1]
    assert (size.parameters, size.macs) == REGNETS[name]


@pytest.mark.parametrize("name", ["regnet_x_400mf", "regnet_y_400mf"])
def test_both_kinds_of_regnet_match_it_when_built(name):
    with torch.device("meta"):
        module = vega.get_network(name)
        assert (count(module), trace_macs(module, torch.empty(1, 3, 224, 224), 1)) == REGNETS[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_parameter_counts(name):
    assert describe_layers(spec({"type": name}), IMAGENET)[1].parameters == PUBLISHED[name]
    with torch.device("meta"):
        assert count(vega.get_network(name, num_classes=1000)) == PUBLISHED[name]


def test_regnet_by_its_numbers_and_vegas_mobilenet():
    numbers = {"depth": 16, "w0": 48, "wa": 27.89, "wm": 2.09, "group_width": 8, "se_ratio": 0.25}
    assert count(vega.get_network("RegNet", **numbers)) == REGNETS["regnet_y_400mf"][0]
    assert count(vega.get_network("MobileNetV2")) == 2_236_682
    stage = {"layer_6": {"channels": 16, "repetitions": 2}}
    assert count(vega.get_network("MobileNetV2", desc=stage)) == count(vega.get_network("MobileNetV2", **stage)) < 2e6


IMAGES, ROWS = (
    DataShape(input_shape=(1, 9, 12), num_classes=3),
    DataShape(input_shape=(5,), num_classes=3, categories=(4, 9)),
)


@pytest.mark.parametrize(
    ("desc", "data"),
    [
        ({"type": "RegNet", "depth": 3, "se_ratio": 0.25}, IMAGES),
        ({"type": "vgg11", "base_channel": 2, "hidden": 8, "pooled_side": 2}, IMAGES),
        ({"type": "MobileNetV2", "width_mult": 0.25, "last_channel": 16}, IMAGES),
        ({"type": "MobileNetV3Small", "width_mult": 0.25}, IMAGES),
        ({"type": "MLP", "batch_norm": True}, IMAGES),
        ({"type": "MLP", "depth": 0}, ROWS),
        ({"type": "WideDeep", "widths": [6, 5]}, ROWS),
    ],
)
def test_small_members_agree_with_their_arithmetic_and_every_weight_learns(desc, data):
    torch.manual_seed(0)
    size, module = describe_layers(spec(desc), data)[1], build_module(spec(desc), data)
    inputs = torch.rand(4, *data.input_shape) * 4
    assert (count(module), trace_macs(module, inputs, 4)) == (size.parameters, size.macs)
    module(inputs).square().sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_any_module_by_its_import_path(monkeypatch):
    Path("mine.py").write_text(
        "from torch import nn\ndef net(num_classes, width=3):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, num_classes))"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    assert performance(digits(desc={"type": "mine:net", "width": 5}))["parameters"] == 65 * 5 + 60
    assert count(vega.get_network("torch.nn.Linear", in_features=2, out_features=3)) == 9
    assert "neither a torch.nn.Module" in step_problems(digits(desc={"type": "os.system", "command": "touch ran"}))
    assert "install that package" in step_problems(digits(desc={"type": "no_such.Net"}))


@pytest.mark.parametrize("file", ["w.pth", "w.safetensors"])
def test_fine_tuning_gets_a_new_head_and_freezes_the_rest(file):
    stored = vega.get_network(
        "ConvNet", input_shape=(1, 8, 8), **{k: v for k, v in TINY.items() if k != "type"}, num_classes=77
    )
    (save_file if "safe" in file else torch.save)(stored.state_dict(), file)
    section = digits(max_train_steps=3)
    section["model"] |= {"pretrained": file, "freeze": True}
    one_trial(section)
    trained = torch.load("here/workers/step/1/model_1.pth")
    assert trained["fc.weight"].shape[0] == 10
    assert all(torch.equal(value, trained[name]) for name, value in stored.state_dict().items() if "fc" not in name)
    section["model"] |= {"model_desc": TINY | {"widths": 5}}
    assert "stage1.blocks.0.conv.weight is [4, 1, 3, 3], not [5, 1, 3, 3]" in step_problems(section, reads_data=True)
    section["model"] |= {"model_desc": TINY, "freeze": ["stag1"]}
    assert "did you mean 'stage1'" in step_problems(section, reads_data=True)
    section["model"] |= {"pretrained": "gone/w.pth"}
    assert "there is no file" in step_problems(section, reads_data=True)


@pytest.mark.slow
def test_timms_resnet18_gives_the_same_logits_in_ours():
    needs(importlib.util.find_spec("timm"), "timm")
    theirs = vega.get_network("timm.create_model", model_name="resnet18.a1_in1k", pretrained=True).eval()
    ours = vega.get_network("resnet18").eval()
    load_weights(ours, find_weights("timm/resnet18.a1_in1k"))
    images = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        assert theirs(images).std() > 0.5
        assert (ours(images) - theirs(images)).abs().max() < 1e-4


@pytest.mark.slow
def test_zoos_take_their_classes_from_the_data():
    needs(importlib.util.find_spec("timm"), "timm")
    section = digits(desc={"type": "timm.create_model", "model_name": "resnet10t"}, max_train_steps=1)
    performance(section)
    assert torch.load("here/workers/step/1/model_1.pth")["fc.weight"].shape[0] == 10


@pytest.mark.slow
@pytest.mark.parametrize("size", ["Small", "Large"])
def test_mobilenet_v3_computes_what_timms_does(size):
    needs(importlib.util.find_spec("timm"), "timm")
    theirs = vega.get_network("timm.create_model", model_name=f"mobilenetv3_{size.lower()}_100").train()
    ours = vega.get_network(f"MobileNetV3{size}", num_classes=1000, special_stride=2).train()
    pairs = zip(ours.state_dict().items(), theirs.state_dict().values(), strict=True)
    ours.load_state_dict({name: given.view(own.shape) for (name, own), given in pairs})
    ours.classifier.eval()
    images = torch.randn(4, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=1e-3)
