"""MindSpore's builder is held to every kind of layer, as the other walkers are."""

import pytest
import torch
from on_mindspore import MARKS, ms  # noqa: F401
from test_walkers import Recurrent, every_kind, network_around

from vega.errors import InputError
from vega.networks.layers import Choice, PixelShuffle, TransformerLayer, Upsample, chain
from vega.networks.torch_builder import build_layer

pytestmark = [*MARKS, pytest.mark.usefixtures("ms")]


@every_kind
def test_a_layer_is_built_as_torch_builds_it_or_refused(kind):
    from vega.networks.mindspore.builder import build_layers
    from vega.networks.mindspore.exchange import CellWeights, to_mindspore, to_torch

    layer, shape = network_around(kind)
    if issubclass(kind, Choice | TransformerLayer | Upsample | PixelShuffle):
        with pytest.raises(InputError, match="only the pytorch back end"):
            build_layers(layer, shape)
        return
    module, cell, inputs = build_layer(layer, shape).eval(), build_layers(layer, shape), torch.rand(2, *shape)
    CellWeights(cell).load_state_dict(module.state_dict())
    assert torch.allclose(to_torch(cell.set_train(False)(to_mindspore(inputs))), module(inputs), atol=1e-5)


def test_an_unknown_layer_is_an_error():
    from vega.networks.mindspore.builder import build_layers

    with pytest.raises(AssertionError, match="Recurrent"):
        build_layers(chain(Recurrent()), (4,))
