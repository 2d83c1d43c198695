from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from vega.networks.depthwise_gradients import Backward, depthwise_gradients, may_be_slow
from vega.networks.onednn import work_around_onednn

pytestmark = pytest.mark.skipif(not may_be_slow(nn.Conv2d(8, 8, 5, groups=8)), reason="only x86 has the slow routines")


def gradients(conv, images, precision=None):
    images = images.clone().requires_grad_()
    with torch.autocast("cpu", precision, enabled=precision is not None):
        output = conv(images)
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad(output, [images, *conv.parameters()], incoming.to(output.dtype))


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([None, torch.bfloat16]), st.booleans())
def test_every_geometry_gets_the_true_gradients(data, precision, bias):
    kernel, stride, padding = (data.draw(st.tuples(*[st.integers(*ends)] * 2)) for ends in ((1, 7), (1, 3), (0, 3)))
    size = [data.draw(st.integers(max(1, k - 2 * p), 11)) for k, p in zip(kernel, padding, strict=True)]
    channels = data.draw(st.sampled_from([2, 8, 24]))
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels, bias=bias)
    images = torch.randn(3, channels, *size)
    true = gradients(deepcopy(conv).double(), images.double())  # oneDNN takes no doubles
    work_around_onednn(conv).to(memory_format=torch.channels_last)
    for found, expected in zip(
        gradients(conv, images.to(memory_format=torch.channels_last), precision), true, strict=True
    ):
        assert (found - expected).norm() <= (0.03 if precision else 1e-5) * (expected.norm() + 1)


def test_no_call_is_left_that_has_only_a_slow_routine():
    shapes = (2, 8, 4, 4), (2, 8, 8, 8), (8, 1, 5, 5)
    tensors = (torch.randn(shape).to(torch.bfloat16, memory_format=torch.channels_last) for shape in shapes)
    calls = []

    def plain(call):
        calls.append((call.wanted, call.weight.dtype, call.weight.shape[3]))
        return torch.zeros_like(call.images), torch.zeros_like(call.weight), None

    depthwise_gradients(Backward(*tensors, None, (2, 2), (2, 2), (1, 1), False, (0, 0), 8, (True, True, False)), plain)
    of_images, of_weight = (True, False, False), (False, True, False)
    assert calls == [(of_images, torch.float32, 5), (of_weight, torch.bfloat16, 3), (of_weight, torch.bfloat16, 2)]
