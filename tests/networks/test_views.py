"""A network that answers from two views of an image trains as one that takes a single view."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from vega.networks.families.backbone import Backbone
from vega.networks.families.convnet import ConvNet
from vega.networks.layers import DataShape
from vega.networks.measure import measure
from vega.networks.torch_builder import build_layer

SHAPE = (3, 32, 48)
SINGLE = Backbone(name="mobilenetv3_small_050", depth=4, max_channels=56)


def layers_with(views, family=SINGLE):
    return replace(family, views=views).layers(SHAPE, DataShape(input_shape=SHAPE, num_classes=5))


@pytest.mark.parametrize(
    ("views", "family"), [("shifted", SINGLE), ("mirrored", SINGLE), ("mirrored", ConvNet(widths=4, head="flatten"))]
)
def test_the_answer_is_the_mean_of_those_for_two_opposite_shifts(views, family):
    torch.manual_seed(0)
    single, double = (build_layer(layers_with(each, family), SHAPE) for each in ("single", views))
    double.load_state_dict(single.state_dict())
    images = torch.randn(4, *SHAPE)
    for _ in range(50):  # until the norms have these images' statistics
        torch.testing.assert_close(double(images), single(images))
    first = functional.pad(images[..., :-2, :-2], [2, 0, 2, 0], "replicate")
    second = functional.pad(images[..., 2:, 2:], [0, 2, 0, 2], "replicate")
    answers = single.eval()(first), single(second.flip(3) if views == "mirrored" else second)
    assert not torch.allclose(*answers, atol=0.01)
    torch.testing.assert_close(double.eval()(images), sum(answers) / 2, atol=1e-4, rtol=1e-4)


def test_flipped_views_are_the_image_and_its_mirror_image():
    family, images = ConvNet(widths=4, head="flatten"), torch.randn(4, *SHAPE)
    single, double = (build_layer(layers_with(each, family), SHAPE).eval() for each in ("single", "flipped"))
    double.load_state_dict(single.state_dict())
    expected = ((single(images) + single(images.flip(3))) / 2).detach()
    assert not torch.allclose(expected, single(images), atol=1e-4)
    torch.testing.assert_close(double(images), expected)


def test_two_views_cost_twice_the_arithmetic_and_no_parameter():
    single, double = measure(layers_with("single"), SHAPE), measure(layers_with("shifted"), SHAPE)
    assert (double.parameters, double.views) == (single.parameters, 2)
    assert double.macs == pytest.approx(2 * single.macs, rel=0.001)
