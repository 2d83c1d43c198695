from copy import deepcopy

import pytest
import torch
from torch import nn

from vega.nas.supernet import Supernet
from vega.networks.layers import Bits
from vega.networks.narrow_shortcuts import guard_narrow_shortcuts
from vega.networks.rounding import RoundedConv


def output_and_gradients(network, images):
    images = images.clone().requires_grad_()
    output = network(images)
    return [output, *torch.autograd.grad(output.square().mean(), [images, *network.parameters()])]


@pytest.mark.parametrize(("stride", "size"), [(2, (16, 16)), (2, (7, 8)), ((1, 2), (8, 8)), (3, (12, 12))])
def test_narrow_shortcuts_get_the_true_gradients(stride, size):
    torch.manual_seed(0)
    for channels in (1, 3, 4, 7, 8, 12, 15, 16, 20):
        conv, images = nn.Conv2d(channels, 16, 1, stride), torch.randn(32, channels, *size)
        true = output_and_gradients(deepcopy(conv).double(), images.double())  # oneDNN takes no doubles
        guard_narrow_shortcuts(conv).to(memory_format=torch.channels_last)
        found = output_and_gradients(conv, images.to(memory_format=torch.channels_last))
        torch.testing.assert_close(found, true, check_dtype=False, rtol=1e-3, atol=1e-5)


class Blurring(nn.Conv2d):
    def forward(self, images):
        return super().forward(nn.functional.avg_pool2d(images, 3, 1, 1))


@pytest.mark.parametrize(
    ("conv", "side"),
    [
        (nn.Conv2d(4, 8, 1, 2), 7),
        (RoundedConv(Bits(4, None), 4, 8, 1, 2), 7),
        (nn.Conv2d(4, 8, 1, 2, padding=1), 8),
        (nn.Conv2d(4, 8, 3, 2), 8),
        (Blurring(4, 8, 1, 2), 8),
    ],
)
def test_a_supernets_path_loses_only_edges_that_no_layer_reads(conv, side):
    supernet, seen = Supernet([conv]), []
    supernet.follow(conv)
    conv.register_forward_hook(lambda _, arguments, __: seen.append(arguments[0].shape[-1]))
    images = torch.randn(2, 4, 8, 8)
    with torch.no_grad():
        untrimmed = supernet(images)
    torch.testing.assert_close(supernet(images), untrimmed)
    assert seen == [8, side]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trained_model_can_still_be_scripted_and_traced():
    network, images = guard_narrow_shortcuts(nn.Sequential(nn.Conv2d(4, 8, 1, 2))), torch.randn(2, 4, 8, 8)
    for compiled in (torch.jit.script(network), torch.jit.trace(network, images)):
        torch.testing.assert_close(compiled(images), network(images))
