import math

from torch import nn


class GatedMLP(nn.Sequential):
    """One hidden layer of gated linear units."""

    def __init__(self, input_shape, num_classes, width: int = 32):
        super().__init__(
            nn.Flatten(), nn.Linear(math.prod(input_shape), 2 * width), nn.GLU(), nn.Linear(width, num_classes)
        )
