"""The torch modules of a transformer. Its tokens are the pixels of an image that is one column wide.

So its linear layers are 1 x 1 convolutions, which can be counted, frozen and quantized like any other. On an AMD
processor, torch also runs those twice as fast as its matrix products.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vega.networks.layers import LAYER_NORM_EPSILON, Shape


class Tokens(nn.Module):
    """Lines up an image's pixels after an empty class token, and adds a learned vector at each position."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.weight = nn.Parameter(torch.randn(channels, 1 + rows * columns, 1) * 0.02)

    def forward(self, features: Tensor) -> Tensor:
        tokens = functional.pad(features.flatten(2), (1, 0))[..., None] + self.weight
        return tokens.contiguous(memory_format=torch.channels_last)


class LayerNorm(nn.LayerNorm):
    """Normalizes the channels of each pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, LAYER_NORM_EPSILON)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)


class Attention(nn.Module):
    """Self-attention among the pixels, whose channels are the queries, then the keys, and then the values."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self._heads = heads

    def forward(self, features: Tensor) -> Tensor:
        tokens = features.movedim(1, -1).flatten(1, 2)
        queries, keys, values = tokens.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        return torch.unflatten(mixed, 1, features.shape[2:]).movedim(-1, 1)


class ClassToken(nn.Module):
    """Keeps only the first pixel."""

    def forward(self, features: Tensor) -> Tensor:
        return features[..., :1, :1]
