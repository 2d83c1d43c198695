"""A network. `in_channels`, `input_shape` and `num_classes` come from the data unless the file gives them."""

from torch import nn

from vega import ClassFactory, ClassType


@ClassFactory.register(ClassType.NETWORK)
class TwoLayers(nn.Module):
    def __init__(self, in_channels: int, num_classes: int, channels: int = 8):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(in_channels, channels, 5, padding=2), nn.ReLU(), nn.AdaptiveMaxPool2d(1))
        self.head = nn.Linear(channels, num_classes)

    def forward(self, images):
        return self.head(self.body(images).flatten(1))
