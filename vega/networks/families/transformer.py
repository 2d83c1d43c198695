"""The vision transformer (Dosovitskiy and others, 2021)."""

from dataclasses import dataclass

from vega.config.binding import Count, Positive
from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.families import IMAGENET, DropRate, classifier
from vega.networks.layers import Chain, DataShape, Family, Shape, chain
from vega.networks.measure import require_image


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(Family):
    """A transformer whose tokens are squares of the image. The defaults are those of ViT-B/16."""

    img_size: Count | None = None  # these two follow the data, and are only compared with it
    in_chans: Count | None = None
    patch_size: Count = 16
    embed_dim: Count = 768
    depth: Count = 12
    num_heads: Count = 12
    mlp_ratio: Positive = 4.0
    drop_rate: DropRate = 0.0
    drop_path_rate: DropRate = 0.0  # of the last block. It grows from 0 in the first
    num_classes: Count | None = None

    usual_data = IMAGENET

    def __post_init__(self) -> None:
        if self.embed_dim % self.num_heads:
            raise SettingError("num_heads", f"is {self.num_heads}, which does not divide embed_dim, {self.embed_dim}")

    def layers(self, shape: Shape, data: DataShape) -> Chain:
        require_image(shape, "VisionTransformer")
        if self.in_chans not in (None, shape[0]):
            raise SettingError("in_chans", f"is {self.in_chans}, but the images have {shape[0]}; leave it out")
        if self.img_size and shape[1:] != (self.img_size,) * 2:
            raise SettingError("img_size", f"is {self.img_size}, but the images are {shape[1]} x {shape[2]}")
        if self.patch_size > min(shape[1:]):
            raise SettingError("patch_size", f"is {self.patch_size}, but the images are {shape[1]} x {shape[2]}")
        width, hidden = self.embed_dim, max(1, int(self.embed_dim * self.mlp_ratio))
        rates = (self.drop_path_rate * number / max(self.depth - 1, 1) for number in range(self.depth))
        return chain(
            patch_embed=patches(width, self.patch_size),
            tokens=nn.Tokens(),
            blocks=chain(*(transformer_block(width, self.num_heads, hidden, self.drop_rate, rate) for rate in rates)),
            norm=nn.LayerNorm(),
            pool=nn.ClassToken(),
            flatten=nn.Flatten(),
            head=classifier(self.num_classes, data),
        )


def patches(width: int, side: int) -> Chain:
    """Return the layer that turns each square of an image into a vector."""
    return chain(proj=nn.Conv(width, side, side, padded=False, bias=True))


def transformer_block(width: int, heads: int, hidden: int, dropout: float = 0.0, drop_path: float = 0.0) -> Chain:
    """Return self-attention and then a perceptron, each after a norm and with a shortcut."""

    def linear(features: int) -> nn.Conv:
        return nn.Conv(features, 1, bias=True)

    drops = {
        "drop": nn.Dropout(dropout) if dropout else None,
        "drop_path": nn.DropPath(drop_path) if drop_path else None,
    }
    mixing = chain(
        norm=nn.LayerNorm(), qkv=linear(3 * width), attention=nn.Attention(heads), proj=linear(width), **drops
    )
    perceptron = chain(norm=nn.LayerNorm(), fc1=linear(hidden), act=nn.Activation("gelu"), fc2=linear(width), **drops)
    return chain(attn=nn.Residual(mixing), mlp=nn.Residual(perceptron))
