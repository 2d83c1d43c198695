"""A network of your own, with its choices marked."""

from torch import nn

import vega
from vega import ClassFactory, ClassType


def convolution(width, kernel):
    return nn.Sequential(nn.Conv2d(width, width, kernel, padding=kernel // 2), nn.BatchNorm2d(width), nn.ReLU())


@ClassFactory.register(ClassType.NETWORK)
class Marked(nn.Sequential):
    def __init__(self, in_channels, num_classes):
        width = vega.choose("width", [8, 16, 24])
        blocks = [
            vega.choose_layer(
                f"block{number}",
                {"conv3": convolution(width, 3), "conv5": convolution(width, 5), "pool": nn.AvgPool2d(3, 1, 1)},
            )
            for number in range(vega.choose("depth", [1, 2, 3]))
        ]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)]
        super().__init__(nn.Conv2d(in_channels, width, 3, padding=1), *blocks, *head)
