"""Pruning modules that we know nothing about."""

import copy

import numpy as np
import pytest
import torch
from own_models import Net, accuracy, digits, parameters, trained
from torch import nn

from vega.compression.pruner import Pruner, Selection, distortion, outputs_of
from vega.errors import InputError
from vega.networks.cuts import cut_as_recorded
from vega.networks.spec import PruningRecord


class Branches(nn.Module):
    """A concatenation, a depthwise and a transposed convolution, a gate, and a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 16, 1), nn.Conv2d(3, 24, 3, padding=1)
        self.mix = nn.Sequential(
            nn.Conv2d(40, 40, 3, groups=40), nn.BatchNorm2d(40), nn.PReLU(40), nn.Conv2d(40, 16, 1)
        )
        self.gate, self.scale = nn.Conv2d(16, 16, 1), nn.Parameter(torch.ones(16, 1, 1))
        self.up, self.out = nn.ConvTranspose2d(16, 16, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, images):
        features = self.mix(torch.cat([self.left(images), self.right(images)], 1))
        features = features * self.gate(features.mean((2, 3), True)).sigmoid() * self.scale
        return self.out(self.up(features).relu())


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(16, 96), nn.Linear(32, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, tokens, mask=None):
        queries, keys, values = self.qkv(tokens).unflatten(2, (3, -1, 4)).permute(2, 0, 3, 1, 4)
        tokens = tokens + self.proj(((queries @ keys.mT).softmax(-1) @ values).transpose(1, 2).flatten(2)) / 4
        return (tokens + self.mlp(tokens) / 4,)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layers, self.head = nn.Embedding(50, 16), nn.ModuleList([Heads(), Heads()]), nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        tokens = self.words(input_ids)
        for layer in self.layers:
            tokens = layer(tokens, mask=attention_mask)[0]
        return {"logits": self.head(tokens[:, 0])}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.free, self.before = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1)
        self.grouped, self.fixed, self.head = nn.Conv2d(16, 16, 1, groups=4), nn.Conv2d(16, 8, 8), nn.Linear(8, 2)

    def forward(self, images):
        return self.head(self.fixed(self.grouped(self.before(self.free(images).relu()))).view(len(images), 8))


IMAGES = torch.rand(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": torch.arange(80).view(16, 5) % 50, "attention_mask": torch.ones(16, 5)}
CASES = [(Net, IMAGES[:, :1]), (Branches, IMAGES), (Text, TOKENS), (Awkward, IMAGES)]


def analyzed(module, inputs):
    torch.manual_seed(0)
    pruner = Pruner(copy.deepcopy(module), inputs)
    pruner.analyze(iter([inputs]), [inputs])
    return pruner


def even(pruner):
    return np.ones(len(pruner.groups) + len(pruner.blocks))


@pytest.mark.parametrize(("kind", "inputs"), CASES)
def test_a_cut_network_runs_has_the_counted_size_and_is_rebuilt_from_its_record(kind, inputs):
    pruner = analyzed(kind(), inputs)
    whole = pruner.costs(pruner.whole)["parameters"]
    assert whole == parameters(kind())
    for selection in (pruner.select({"parameters": 0.98 * whole}, even(pruner)), pruner.smallest):
        module = pruner.cut(selection)
        assert parameters(module) == pruner.costs(selection)["parameters"] <= 0.98 * whole
        cut_as_recorded(rebuilt := kind(), pruner.record(selection, PruningRecord()))
        rebuilt.load_state_dict(module.state_dict())
        assert outputs_of(rebuilt, [inputs]).equal(outputs_of(module, [inputs]))
        assert outputs_of(module, [inputs]).shape == outputs_of(pruner.module, [inputs]).shape


def test_layers_that_cannot_be_cut_are_kept_and_named_with_the_reason():
    pruner = Pruner(Awkward(), IMAGES)
    assert [group.layers for group in pruner.groups] == [("free",)]
    assert pruner.kept["before"] == pruner.kept["grouped"] == "it is tied to a grouped convolution"
    assert pruner.kept["head"] == "it gives the network's output"
    assert f"{__file__}:" in pruner.kept["fixed"]


def test_heads_stay_whole_even_where_the_network_would_run_without_some():
    pruner = Pruner(Text(), TOKENS)
    assert "attention" in pruner.kept["layers.0.qkv"]
    assert [(block.name, block.in_tuple) for block in pruner.blocks] == [("layers.0", True), ("layers.1", True)]


def test_shared_weights_stay_shared():
    module = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 2))
    module[3].weight = module[1].weight
    assert not Pruner(module, torch.rand(4, 4)).groups


def test_a_channel_that_copies_another_is_cut_at_no_cost():
    torch.manual_seed(0)
    module, rows = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 3)), torch.randn(2000, 30)
    with torch.no_grad():
        module[0].weight[16:], module[0].bias[16:] = 3 * module[0].weight[:16], 3 * module[0].bias[:16]
    pruner = analyzed(module, rows)
    assert distortion(outputs_of(pruner.cut(Selection((16,))), [rows]), outputs_of(module, [rows])) < 1e-3


def test_half_of_a_trained_network_keeps_its_accuracy_without_any_training():
    pruner = analyzed(trained(), digits()[0].tensors[0][:256])
    halved = pruner.cut(pruner.select({"parameters": parameters(trained()) / 2}, even(pruner)))
    assert accuracy(halved) > accuracy(trained()) - 0.03


def test_a_record_of_another_network_is_refused():
    with pytest.raises(InputError, match="not the one that was pruned: 'stem'"):
        cut_as_recorded(Net(width=8), PruningRecord(sizes=[("stem", 0, 16)]))
