"""Whatever goes through a description knows every kind of layer, and stops at one that it does not know."""

from dataclasses import dataclass, is_dataclass
from typing import get_args

import pytest
import torch
from network_helpers import count

from vega.html_report import drawing
from vega.networks import layers as nn
from vega.networks.channels import ChannelMap
from vega.networks.layers import chain
from vega.networks.measure import fingerprint, measure, precision_costs, weighted_layers, with_bits
from vega.networks.mindspore.limits import unbuildable
from vega.networks.torch_builder import build_layer
from vega.networks.tracing import trace_macs
from vega.networks.traversal import all_layers

IMAGE, ROW = (4, 6, 6), (4,)
# Each container, with a place for one child.
CONTAINERS = {
    nn.Chain: lambda child: chain(nn.Norm(), child),
    nn.Residual: lambda child: nn.Residual(chain(body=child), chain(child), nn.Activation()),
    nn.Gate: lambda child: nn.Gate(chain(nn.AveragePool(1), child)),
    nn.Sum: lambda child: nn.Sum((("one", nn.Norm()), ("other", child))),
    nn.Choice: lambda child: nn.Choice("edge", (("none", None), ("one", nn.Norm()), ("other", child))),
    nn.Graph: lambda child: nn.Graph(
        (("one", nn.Vertex(("input",), child)), ("both", nn.Vertex(("input", "one"), concatenates=True)))
    ),
}
LEAVES = [
    nn.Conv(6, (1, 3), 2, groups=2, bias=True),
    nn.Norm(),
    nn.Activation("silu"),
    nn.MaxPool(),
    nn.MeanPool(),
    nn.GlobalPool(),
    nn.AveragePool(2),
    nn.Upsample(2),
    nn.PixelShuffle(2),
    nn.Embedding((2, 3), 5),
    nn.Interactions(2, 2),
    nn.Flatten(),
    nn.Dropout(0.5),
    nn.DropPath(0.5),
    nn.Linear(7),
    nn.Tokens(),
    nn.LayerNorm(),
    nn.Attention(2),
    nn.ClassToken(),
    nn.TwoViews(1, mirrors=True),
    nn.MeanOfViews(),
]
EXAMPLES = {type(leaf): leaf for leaf in LEAVES} | {kind: wrap(nn.Conv(4)) for kind, wrap in CONTAINERS.items()}
every_kind = pytest.mark.parametrize("kind", get_args(nn.Layer), ids=lambda kind: kind.__name__)


def network_around(kind):
    """Return a network that has the example of this kind in its middle, and the shape of its input."""
    head = {"flatten": nn.Flatten(), "hidden": nn.Linear(6), "fc": nn.Linear(3)}
    if kind in (nn.Embedding, nn.Interactions, nn.Linear):
        return chain(example=EXAMPLES[kind], **head), ROW
    if kind is nn.TwoViews:
        return chain(example=EXAMPLES[kind], stem=nn.Conv(4), mean=nn.MeanOfViews(), **head), IMAGE
    if kind is nn.MeanOfViews:
        return chain(views=nn.TwoViews(2), stem=nn.Conv(4), example=EXAMPLES[kind], **head), IMAGE
    return chain(stem=nn.Conv(12 if kind is nn.Attention else 4), example=EXAMPLES[kind], **head), IMAGE


def test_every_layer_class_is_part_of_the_union_that_mypy_holds_the_walkers_to():
    classes = {value for value in vars(nn).values() if is_dataclass(value)} - {nn.DataShape, nn.Bits, nn.Vertex}
    assert classes == set(get_args(nn.Layer)) == set(EXAMPLES)


@every_kind
def test_the_measure_is_that_of_the_built_network_also_after_pruning(kind):
    whole, shape = network_around(kind)
    channels = ChannelMap(whole, shape)
    pruned = channels.narrowed([max(group.unit, group.width // 2) for group in channels.groups])
    assert measure(pruned, shape).parameters < measure(whole, shape).parameters
    for layer in (whole, pruned):
        module, size, inputs = build_layer(layer, shape), measure(layer, shape), torch.ones(2, *shape)
        assert (count(module), trace_macs(module, inputs, 2)) == (size.parameters, size.macs)
        assert module(inputs).shape[1:] == size.shape
    built = dict(build_layer(whole, shape).named_modules())
    unpruned = ("Embedding", "Tokens", "LayerNorm")
    assert set(channels.wirings) == {
        name for name, part in built.items() if hasattr(part, "weight") and type(part).__name__ not in unpruned
    }


@every_kind
def test_quantization_reaches_every_matrix_of_weights(kind):
    layer, shape = network_around(kind)
    widths = [4] * len(weighted_layers(layer))
    quantized = with_bits(layer, widths, widths)
    parts = [
        part for part in build_layer(quantized, shape).modules() if isinstance(part, torch.nn.Conv2d | torch.nn.Linear)
    ]
    assert [part.bits.weights for part in parts] == widths
    in_floats = 2 * 4 * 36**2 if kind is nn.Attention else 0
    operations = 16 * (measure(layer, shape).macs - in_floats) + 32**2 * in_floats
    assert precision_costs(quantized, shape) == {"weight_bits": 4, "bit_operations": operations}
    assert unbuildable(quantized)


@every_kind
def test_a_layer_shows_in_the_list_of_layers_the_fingerprint_and_the_drawing(kind):
    layer, _ = network_around(kind)
    assert ("example", EXAMPLES[kind]) in all_layers(layer)
    others = [example for other, example in EXAMPLES.items() if other is not kind]
    assert fingerprint(EXAMPLES[kind]) not in map(fingerprint, [*others, chain()])
    assert drawing._boxes(EXAMPLES[kind])


@dataclass(frozen=True)
class Recurrent:
    steps: int = 2


WALKERS = {
    "all_layers": all_layers,
    "fingerprint": fingerprint,
    "weighted_layers": weighted_layers,
    "unbuildable": unbuildable,
    "drawing": drawing._boxes,
    "with_bits": lambda layer: with_bits(layer, None, None),
    "precision_costs": lambda layer: precision_costs(layer, IMAGE),
    "channels": lambda layer: ChannelMap(layer, IMAGE),
    "measure": lambda layer: measure(layer, IMAGE),
    "build_layer": lambda layer: build_layer(layer, IMAGE),
}


@pytest.mark.parametrize("name", WALKERS)
def test_no_walker_passes_over_an_unknown_layer_in_any_container(name):
    for wrap in CONTAINERS.values():
        with pytest.raises(AssertionError, match="Recurrent"):
            WALKERS[name](wrap(Recurrent()))
