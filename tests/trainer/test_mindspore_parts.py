"""MindSpore's networks, optimizers and losses against torch's."""

import inspect

import pytest
import torch
from network_helpers import spec
from on_mindspore import MARKS, ms  # noqa: F401
from torch import nn

from vega import ClassFactory, ClassType
from vega.config.node import Node
from vega.errors import InputError
from vega.networks import layers
from vega.networks.assembly import build_module
from vega.networks.layers import DataShape, Family, Vertex, chain
from vega.networks.mindspore.limits import unbuildable
from vega.networks.spec import describe_layers
from vega.networks.torch_builder import build_layer
from vega.trainer.batches import compute_loss
from vega.trainer.engines.mindspore.plan import LOSSES, OPTIMIZERS
from vega.trainer.parts import BoundComponent, CrossEntropyLabelSmooth, MixAuxiliaryLoss

pytestmark = [*MARKS, pytest.mark.usefixtures("ms")]

IMAGES = DataShape(input_shape=(3, 32, 32), num_classes=5)
TABLE = DataShape(input_shape=(5,), num_classes=5, categories=(3, 4))
# A family that is not here is tried as it comes.
SMALL = {
    "Backbone": [
        {"name": "mobilenetv3_small_050", "depth": 5, "max_channels": 64},
        {"name": "regnety_002", "depth": 2, "pooling": "max"},
        *(
            {"name": "mobilenetv3_small_050", "depth": 1, "views": views}
            for views in ("shifted", "mirrored", "flipped")
        ),
        {"name": "vit_small_patch14_dinov2", "depth": 1},
    ],
    "ConvNet": [
        *({"stages": 2, "widths": 4, "block": block} for block in ("plain", "residual", "separable", "inverted")),
        {"stages": 2, "widths": 4, "pooling": "before_norm"},
    ],
    "DartsNetwork": [{"init_channels": 4, "cells": {"modules": ["normal", "reduce"]}}],
    "InvertedResidualNet": [{"widths": [4, 4, 8, 8], "operations": ["inverted", "inverted_se", "fused", "separable"]}],
    "NasBench201Network": [{"width": 4, "cells": 1, "edges": ["avg_pool_3x3", "none", "nor_conv_1x1"] * 2}],
    "MobileNetV2": [{"width_mult": 0.1}],
    "RegNet": [{"depth": 4, "w0": 8, "wa": 8, "wm": 2, "group_width": 4, "se_ratio": 0.25}],
    "ResNet": [{"depth": 18, "base_channel": 4, "small_input": False}, {"depth": 50, "base_channel": 2}],
    "ResNetGeneral": [{"base_depth": 18, "base_channel": 4}],
    "VGG": [{"base_channel": 2, "hidden": 8, "pooled_side": 2}],
    "resnet18": [{"base_channel": 4}],
}


def families():
    """One name for each way of making layers; presets only change the defaults."""
    found = {}
    for name in sorted(ClassFactory.names(ClassType.NETWORK), key=lambda name: name not in SMALL):
        family = ClassFactory.get_cls(ClassType.NETWORK, name)
        if inspect.isclass(family) and issubclass(family, Family) and name not in ("Segmenter", "Detector", "Upscaler"):
            found.setdefault(family.layers, name)
    return list(found.values())


def assert_same_outputs(module, cell, inputs):
    from vega.networks.mindspore.exchange import CellWeights, to_mindspore, to_torch

    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.momentum = 1.0  # real statistics, or a deep network's output would hardly depend on its input
            nn.init.uniform_(part.weight, 0.5, 1.5), nn.init.normal_(part.bias, std=0.3)
        elif type(part).__name__ == "Embedding":
            nn.init.normal_(part.weight)
    module.train()(inputs)
    weights = CellWeights(cell)
    weights.load_state_dict(module.state_dict())
    assert {k: v.shape for k, v in weights.state_dict().items()} == {k: v.shape for k, v in module.state_dict().items()}
    wanted = module.eval()(inputs[:3])
    assert (wanted[0] - wanted[1]).abs().max() > 1e-3
    assert (to_torch(cell.set_train(False)(to_mindspore(inputs[:3]))) - wanted).abs().max() < 1e-4


@pytest.mark.parametrize("name", families())
def test_a_small_member_of_every_family_gives_torchs_outputs(name):
    from vega.networks.mindspore.builder import build_cell

    torch.manual_seed(0)
    data = TABLE if ClassFactory.get_cls(ClassType.NETWORK, name).__module__.endswith("tabular") else IMAGES
    inputs = torch.randn(32, *data.input_shape)
    if data.categories:
        inputs[:, -2:] = torch.randint(3, (32, 2))
    for options in SMALL.get(name, [{}]):
        network = spec({"type": name, **options})
        if unbuildable(describe_layers(network, data)[0]):
            with pytest.raises(InputError, match="only the pytorch back end"):
                build_cell(network, data)
        else:
            assert_same_outputs(build_module(network, data), build_cell(network, data), inputs)


def test_the_rarer_layers_agree_too_when_compiled_and_so_do_their_gradients_at_every_step(ms):  # noqa: F811
    from vega.networks.mindspore.builder import build_layers
    from vega.networks.mindspore.exchange import to_mindspore, to_torch
    from vega.trainer.engines.mindspore.device import executing

    vertices = {
        "cells": Vertex(("input",), chain(layers.Conv(4, (1, 3), dilation=2, groups=2), layers.Activation("gelu"))),
        "mean": Vertex(("input", "cells"), chain(layers.MeanPool(), layers.MaxPool(3, 1, 1), layers.DropPath(0.5))),
        "side": Vertex(("mean",), chain(layers.GlobalPool(), layers.Linear(2))),
        "both": Vertex(("mean", "cells"), chain(layers.MeanPool(3, 2), layers.Activation("hardswish")), True),
        "head": Vertex(("both",), chain(layers.AveragePool(2), layers.Flatten(), layers.Linear(3))),
    }
    graph, inputs = layers.Graph(tuple(vertices.items()), "side"), torch.randn(4, 4, 6, 6)
    with executing("graph"):
        assert_same_outputs(module := build_layer(graph, (4, 6, 6)), cell := build_layers(graph, (4, 6, 6)), inputs)
        gradient = ms.grad(cell)
        for _ in range(4):
            module(images := torch.randn(32, 4, 6, 6, requires_grad=True)).sum().backward()
            assert torch.allclose(to_torch(gradient(to_mindspore(images))), images.grad, atol=1e-5)
        assert [output.shape for output in cell.set_train(True)(to_mindspore(inputs))] == [(4, 3), (4, 2)]


OPTIONS = {
    "SGD": [{"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.8, "nesterov": True, "maximize": True}],
    "Adam": [{"amsgrad": True, "betas": (0.5, 0.6), "eps": 0.1}],
    "RMSprop": [{"centered": True, "momentum": 0.5}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.3}],
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer.__name__)
def test_an_optimizer_takes_its_namesakes_steps(optimizer, ms):  # noqa: F811
    from vega.networks.mindspore.exchange import to_mindspore, to_torch
    from vega.trainer.engines.mindspore.optimizers import FlatOptimizer

    torch.manual_seed(0)
    for options in [{}, *({"lr": 0.1, "weight_decay": 0.1} | more for more in OPTIONS.get(optimizer.__name__, [{}]))]:
        theirs = nn.Parameter(torch.randn(2, 3))
        ours = ms.Parameter(to_mindspore(theirs.clone()), "weight")
        reference, flat = (
            optimizer([theirs], **options),
            FlatOptimizer(BoundComponent(Node(), optimizer, options), [ours], 2),
        )
        for step in range(3):
            theirs.grad = torch.randn(2, 3) / (step + 1)
            flat.step(to_mindspore(theirs.grad.flatten() * 4), 0.25)
            nn.utils.clip_grad_norm_([theirs], 2)
            reference.step()
        assert torch.allclose(to_torch(ours), theirs, atol=1e-6), options


def test_every_loss_has_its_namesakes_value_and_gradient(ms):  # noqa: F811
    from vega.networks.mindspore.exchange import to_mindspore, to_torch
    from vega.trainer.engines.mindspore.cells import translate_loss

    torch.manual_seed(0)
    classes, chances, weight = torch.tensor([0, 2, 1, 2]), torch.rand(4, 3).softmax(1), torch.tensor([0.5, 1, 2])
    cases = [
        (nn.CrossEntropyLoss(weight, ignore_index=1, label_smoothing=0.1), classes),
        (nn.CrossEntropyLoss(weight, label_smoothing=0.1), chances),
        (nn.NLLLoss(reduction="sum"), classes),
        (CrossEntropyLabelSmooth(), classes),
        (MixAuxiliaryLoss(), classes),
        (nn.BCEWithLogitsLoss(pos_weight=weight), chances),
        *((loss, chances) for loss in (nn.MSELoss(), nn.L1Loss(), nn.SmoothL1Loss(beta=0.2), nn.HuberLoss(delta=0.2))),
        (nn.BCELoss(weight), chances),
    ]
    assert {type(loss) for loss, _ in cases} == set(LOSSES)
    for loss, target in cases:
        output, cell = torch.rand(4, 3, requires_grad=True), translate_loss(loss)
        paired = (lambda x: (x, x * 2)) if isinstance(loss, MixAuxiliaryLoss) else (lambda x: x)
        (wanted := compute_loss(loss, paired(output), target)).backward()
        both = ms.value_and_grad(lambda x, y, cell=cell, paired=paired: cell(paired(x), y))
        value, gradient = to_torch(both(to_mindspore(output), to_mindspore(target)))
        assert torch.allclose(value, wanted, atol=1e-5), loss
        assert torch.allclose(gradient, output.grad, atol=1e-5), loss
