"""The built-in spaces of networks, and choices that a user marks."""

from random import Random

import pytest
import torch
from helpers import nas, problems, run, step_problems, trials, write

import vega
from vega import ClassFactory, ClassType
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.networks.assembly import build_module
from vega.networks.layers import DataShape
from vega.search.setup import read_search, shaped, translated
from vega.steps.screening import SampledNetworks

DENSE = {"SegmenterSpace": (12, 64, 96), "DetectorSpace": (16,), "UpscalerSpace": (3, 128, 192)}  # how outputs begin
SPACES = [name for name in ClassFactory.names(ClassType.SEARCHSPACE) if name not in ("MarkedChoices", *DENSE)]
SMALL = {"ResNetSpace": {"base_channels": [2, 4], "depths": [18, 34]}, "RegNetSpace": {"depth": [2, 5], "w0": [8, 16]}}
NARROW = {"DartsSpace": {"init_channels": 2, "cells": {"modules": 3}}, "NasBench201Space": {"width": 2, "cells": 1}}
DIGITS = DataShape(input_shape=(1, 8, 8), num_classes=10)
CELLS = {"width": 4, "cells": 1, "stages": 1}
MARKED = """
from torch import nn

@ClassFactory.register(ClassType.NETWORK)
class Mine(nn.Sequential):
    def __init__(self, input_shape):
        assert input_shape == (1, 8, 8)
        hidden = [nn.Linear(64, vega.choose("width", [8, 32])), nn.ReLU()] if vega.choose("deep", [False, True]) else []
        super().__init__(nn.Flatten(), *hidden, nn.Linear(hidden[0].out_features if hidden else 64, 10))
"""


def spelt(name, shape=DIGITS, **options):
    with raising() as diagnostics:
        step = nas({"type": "RandomSearch"}, {"type": name, **SMALL.get(name, {}), **options}, NARROW.get(name))
        section = shaped(translated(Node.of(step)), diagnostics, shape)
        return read_search(section, diagnostics)[0].space, SampledNetworks(section, shape)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 27), (3, 100, 100)], ids=str)
@pytest.mark.parametrize("name", SPACES)
def test_a_space_suits_any_input_and_is_counted_exactly(name, shape):
    data = DataShape(input_shape=shape, num_classes=7)
    space, networks = spelt(name, data)
    for seed in range(3):
        sample = space.draw(Random(seed))
        with raising() as diagnostics:
            module = build_module(networks.spec(sample, diagnostics), data)
        assert module.eval()(torch.zeros(1, *shape)).shape == (1, 7)
        assert networks.size(sample)["parameters"] == sum(weights.numel() for weights in module.parameters())


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_space_gives_maps_and_is_counted_exactly(name):
    data = DataShape(input_shape=(3, 64, 96), num_classes=12)
    space, networks = spelt(name, data)
    for seed in range(4):
        sample = space.draw(Random(seed))
        with raising() as diagnostics:
            module = build_module(networks.spec(sample, diagnostics), data)
        assert module.eval()(torch.zeros(1, 3, 64, 96)).shape[1 : 1 + len(DENSE[name])] == DENSE[name]
        assert networks.size(sample)["parameters"] == sum(weights.numel() for weights in module.parameters())


@pytest.mark.parametrize(
    ("name", "arguments", "count"),
    [
        ("NasBench201Network", {}, 1_531_546),
        ("NasBench201Network", {"edges": ["skip_connect"] * 6}, 73_306),
        ("DartsNetwork", {"init_channels": 36, "cells": {"modules": 20}}, 3_349_342),
    ],
)
def test_published_networks_have_their_published_sizes(name, arguments, count):
    with torch.device("meta"):
        assert sum(weights.numel() for weights in vega.get_network(name, **arguments).parameters()) == count


def test_encodings_are_equivalent_only_if_they_compute_the_same():
    _, networks = spelt("NasBench201Space")
    words = {"0": "none", "s": "skip_connect", "c": "nor_conv_3x3", "p": "avg_pool_3x3"}

    def identity(edges):
        return networks.identity({f"network.edges.{place}": words[letter] for place, letter in enumerate(edges)})

    assert identity("000c00") == identity("s000c0") == identity("c000s0") == identity("cp0c00")
    assert identity("c00ps0") == identity("p00cs0")
    assert len({identity(edges) for edges in ("000c00", "c000c0", "c00cs0", "c0s0ss", "c000p0", "p000c0")}) == 6


@pytest.mark.usefixtures("inline")
def test_equivalent_encodings_are_trained_once():
    space = {"type": "NasBench201Space", "operations": ["none", "skip_connect"]}
    write("", search=nas({"type": "RandomSearch", "trials": 64}, space, CELLS, max_train_steps=1))
    run()
    assert len(trials()) == 4  # such a cell only multiplies its input, by its number of paths


@pytest.mark.slow
def test_marked_choices_are_searched_and_one_that_is_switched_off_makes_no_new_network():
    write(MARKED, search=nas({"type": "RandomSearch", "trials": 9}, {"type": "MarkedChoices"}, {"type": "Mine"}))
    assert problems() == []
    best = run().best
    assert sorted(trial["performance"]["parameters"] for trial in trials()) == [610, 650, 2410]
    assert sum(weights.numel() for weights in vega.load_model(best).parameters()) == best.performance["parameters"]


@pytest.mark.usefixtures("inline")
def test_backbone_counts_become_flags_that_mutations_keep():
    choices = {"depth": [18, 34], "doublechannel": [1, 2], "downsample": [2]}
    space = [{"key": f"network.backbone.{key}", "type": "CATEGORY", "range": own} for key, own in choices.items()]
    algorithm = {"type": "BackboneNas", "codec": "BackboneNasCodec", "range": {"max_sample": 6, "min_sample": 2}}
    desc = {"modules": ["backbone"], "backbone": {"type": "ResNet", "base_channel": 2}}
    write("", search=nas(algorithm, {"hyperparameters": space}, desc, max_train_steps=1))
    backbones = [trial.desc["backbone"] for trial in run().trials]
    assert len({str(each) for each in backbones}) == 6
    for each in backbones:
        assert len(each["doublechannel"]) == len(each["downsample"]) == {18: 8, 34: 16}[each["depth"]]
        assert (sum(each["doublechannel"]) in (1, 2), sum(each["downsample"])) == (True, 2)


@pytest.mark.parametrize(
    ("space", "desc", "message"),
    [
        ({"type": "NasBench201Space"}, {"type": "ResNet"}, "NasBench201Space searches NasBench201Network"),
        ({"type": "NasBench201Space", "operations": ["none"]}, None, "needs one besides 'none'"),
        ({"type": "DartsSpace", "operations": ["sep_conv_4x4"]}, None, "sep_conv_3x3"),
        ({"type": "InvertedResidualSpace", "kernels": [2]}, None, "must be odd"),
        ({"type": "InvertedResidualSpace", "kernel": [3]}, None, "did you mean 'kernels'"),
        ({"type": "MarkedChoices"}, {"type": "ResNet"}, "needs a network that calls vega.choose"),
    ],
)
def test_mistakes_in_a_space_are_found_by_the_check(space, desc, message):
    assert message in step_problems(nas({"type": "RandomSearch"}, space, desc))
