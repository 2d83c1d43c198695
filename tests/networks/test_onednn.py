import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn

from vega.nas.supernet import Supernet
from vega.networks.layers import AveragePool, Bits
from vega.networks.onednn import work_around_onednn
from vega.networks.quantization import QuantizedConv
from vega.networks.torch_builder import build_layer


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
        work_around_onednn(conv).to(memory_format=torch.channels_last)
        found = output_and_gradients(conv, images.to(memory_format=torch.channels_last))
        torch.testing.assert_close(found, true, check_dtype=False, rtol=1e-3, atol=1e-5)


class Blurring(nn.Conv2d):
    def forward(self, images):
        return super().forward(nn.functional.avg_pool2d(images, 3, 1, 1))


@pytest.mark.parametrize(
    ("conv", "side"),
    [
        (nn.Conv2d(4, 8, 1, 2), 7),
        (QuantizedConv(Bits(4, None), 4, 8, 1, 2), 7),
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
    network, images = work_around_onednn(nn.Sequential(nn.Conv2d(4, 8, 1, 2))), torch.randn(2, 4, 8, 8)
    for compiled in (torch.jit.script(network), torch.jit.trace(network, images)):
        torch.testing.assert_close(compiled(images), network(images))


OWN_CONVOLUTIONS = """
import torch, vega
from torch import nn
from torch.nn import functional
from vega.testing.trainers import finished, one_trial

class Subclass(nn.Conv2d):
    def forward(self, images):
        return self._conv_forward(images, self.weight * 2, None)

class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.kernel = nn.Conv2d(1, 4, 3, padding=1), nn.Parameter(torch.randn(16, 4, 3, 3))
        self.subclass, self.line = Subclass(1, 16, 1, 2, bias=False), nn.Conv1d(1, 16, 1, 2)
        self.up, self.wide_line = nn.ConvTranspose2d(16, 4, 1, 2, output_padding=1), nn.Conv1d(4, 16, 1, 2)

    def forward(self, images):
        images = functional.interpolate(images, scale_factor=2)
        features = self.stem(images)
        small = functional.conv2d(features, self.kernel[..., 1:2, 1:2], stride=2) + self.subclass(images)
        lines = self.line(images.flatten(2)) + self.wide_line(self.up(small).flatten(2))
        return lines.tanh().mean(2)

@vega.ClassFactory.register("trainer.callback")
class Compare(vega.Callback):
    def train_step(self, batch):
        model, exact = self.trainer.model, Own().double()  # oneDNN takes no doubles
        exact.load_state_dict(model.state_dict())
        assert model.kernel.is_contiguous(memory_format=torch.channels_last)
        images = batch[0].clone(memory_format=torch.channels_last)
        found, true = (
            torch.autograd.grad(network(inputs).square().sum(), list(network.parameters()))
            for network, inputs in ((model, images), (exact, images.double()))
        )
        torch.testing.assert_close(found, true, check_dtype=False, rtol=1e-3, atol=1e-3)
        return {"loss": 0.0}

vega.ClassFactory.register_cls(Own, "network")
trainer = {"callbacks": "Compare", "max_train_steps": 3}
finished(one_trial({"dataset": {"type": "Digits"}, "model": {"model_desc": "Own"}, "trainer": trainer})[0])
"""


@pytest.mark.slow
def test_a_users_own_convolutions_get_the_true_gradients():
    """This has a process of its own, because the fault corrupts memory."""
    done = subprocess.run([sys.executable, "-c", OWN_CONVOLUTIONS], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def test_the_gradient_of_a_pooling_keeps_the_layout_of_its_images():
    images = torch.randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    pooled = build_layer(AveragePool(1), (8, 5, 5))(images)
    torch.testing.assert_close(pooled, images.mean((2, 3), keepdim=True))
    (gradient,) = torch.autograd.grad(pooled, images, torch.randn(2, 8, 1, 1))
    assert gradient.is_contiguous(memory_format=torch.channels_last)
