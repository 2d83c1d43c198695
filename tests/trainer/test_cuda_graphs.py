"""Replayed passes must compute what plain ones do, whatever happens to the network in between."""

import copy

import pytest
import torch
from helpers import needs
from torch import nn

from vega.networks.families.backbone import Backbone
from vega.networks.families.convnet import ConvNet
from vega.networks.layers import DataShape
from vega.networks.torch_builder import build_layer
from vega.trainer.engines.torch import cuda_graphs

SHAPE = (3, 56, 56)
FAMILIES = {
    "plain": ConvNet(widths=[8, 16], depths=1, dropout=0.2),
    "mobile": Backbone(name="mobilenetv3_small_100", depth=5, pooling="max", dropout=0.2),
    "residual": Backbone(name="resnet18", depth=3, pooling="max"),
    "transformer": Backbone(name="vit_small_patch14_dinov2", depth=1, pooling="token"),
}


def built(name):
    torch.manual_seed(0)
    return build_layer(FAMILIES[name].layers(SHAPE, DataShape(input_shape=SHAPE, num_classes=5)), SHAPE)


def first(model, kind):
    return next(part for part in model.modules() if type(part) is kind)


CHANGES = {
    "frozen": lambda model: first(model, nn.Conv2d).requires_grad_(False),
    "rate": lambda model: setattr(first(model, nn.Dropout), "p", 0.5),
    "mode": lambda model: first(model, nn.BatchNorm2d).eval(),
    "hook": lambda model: first(model, nn.Conv2d).register_forward_hook(lambda layer, inputs, output: 2 * output + 1),
    "data": lambda model: setattr(weight := first(model, nn.Conv2d).weight, "data", weight.data * 2),
    "layer": lambda model: model.append(nn.Sigmoid()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_network_is_noticed_but_training_and_loading_are_none(change):
    model, graphs = built("plain"), cuda_graphs.GraphedTraining()
    graphs.run(model, torch.rand(2, *SHAPE)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    model.eval().train().load_state_dict(copy.deepcopy(model.state_dict()))
    assert not graphs._has_changed()
    CHANGES[change](model)
    assert graphs._has_changed()


@pytest.mark.parametrize("name", FAMILIES)
def test_built_in_networks_can_be_replayed(name):
    assert all(map(cuda_graphs.is_plain, built(name).modules()))


def test_a_users_own_code_is_never_replayed():
    class Own(nn.Linear):
        pass

    (hooked := nn.ReLU()).register_forward_pre_hook(lambda *_: None)
    assert not any(map(cuda_graphs.is_plain, [Own(1, 1), hooked, nn.BatchNorm1d(1, momentum=None)]))


def trained(name, run, change=None, bf16=False):
    """Return all outputs and the last weights. Steps take two batches, and every seventh batch is smaller."""
    model = built(name).to("cuda", memory_format=torch.channels_last)
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for number in range(1, 25):
        if change and number == 15:
            change(model)
        inputs = torch.rand(8 if number % 7 else 5, *SHAPE, device="cuda").to(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            outputs.append(run(model, inputs))
        outputs[-1].float().logsumexp(1).mean().backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return outputs, model.state_dict()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "bf16"),
    [
        *((name, None, bf16) for name in FAMILIES for bf16 in (False, True)),
        *(("plain", change, False) for change in CHANGES),
    ],
)
def test_replays_give_the_bits_of_plain_passes(name, change, bf16, monkeypatch):
    needs(torch.cuda.is_available(), "a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    replayed = trained(name, cuda_graphs.GraphedTraining().run, CHANGES.get(change), bf16)
    plain = trained(name, nn.Module.__call__, CHANGES.get(change), bf16)
    replays = ["Replay" in output.grad_fn.name() for output in replayed[0]]
    assert replays[12]
    assert replays[-1] == (change != "hook")
    torch.testing.assert_close(replayed, plain, rtol=0, atol=0)
