"""The built-in networks, one module for each family, and here the pieces that several of them use."""

import sys
from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from typing import Annotated, Literal

from pydantic import Field

from vega.errors import SettingError
from vega.networks import layers as nn
from vega.networks.layers import DataShape, Family, Shape, chain

IMAGENET = DataShape(input_shape=(3, 224, 224), num_classes=1000)
DropRate = Annotated[float, Field(ge=0, lt=1)]
Halvings = Annotated[int, Field(ge=0, le=10)]
Views = Literal["single", "shifted", "mirrored", "flipped"]  # `mirrored` also shifts, and `flipped` only mirrors
_WIDEST_SHIFT = 4  # of each view, which sets the two half a step apart in a network with a stride of 16
_LARGEST_SIDE = 48  # of the images that a stem puts out, unless it is told how often to halve them


def classifier(given: int | None, data: DataShape, key: str = "num_classes") -> nn.Linear:
    """Return a network's last layer, with as many outputs as its setting `key` gives, or else as the data needs."""
    classes = data.num_classes
    if given is None and classes is None:
        raise SettingError(key, "is required here, since the data has no class labels to count")
    if given is not None and classes is not None and 1 < given < classes:
        raise SettingError(key, f"is {given}, but the data has {classes} classes; leave it out to follow the data")
    return nn.Linear(given or classes or 0)


def conv_unit(conv: nn.Conv, activation: nn.ActivationName | None = "relu") -> nn.Chain:
    """Return a convolution followed by a batch norm and, unless that is None, an activation."""
    return chain(conv=conv, bn=nn.Norm(), act=nn.Activation(activation) if activation else None)


def stem(channels: int, shape: Shape, halvings: int | None) -> nn.Chain:
    """Return a convolutional stem that ends in a batch norm and halves images `halvings` times (None: until small)."""
    if halvings is None:
        halvings = next(count for count in range(64) if min(shape[1:]) <= _LARGEST_SIDE << count)
    further: list[nn.Layer] = [nn.Activation(), nn.Conv(channels, 3, 2), nn.Norm()]
    return chain(nn.Conv(channels, 3, 2 if halvings else 1), nn.Norm(), *further * (halvings - 1))


def with_views(views: Views, features: nn.Chain, shape: Shape) -> nn.Chain:
    """Return layers that outside training give the mean of their features for two views, unless `views` is single."""
    if views == "single":
        return features
    shift = 0 if views == "flipped" else min(max(min(shape[1:]) // 16, 1), _WIDEST_SHIFT)
    both = nn.TwoViews(shift, mirrors=views != "shifted")
    return nn.Chain((("views", both), *features.layers, ("mean_of_views", nn.MeanOfViews())))


def require_odd(kernels: int | Sequence[int]) -> None:
    """Raise SettingError for a kernel of even size."""
    if any(kernel % 2 == 0 for kernel in ([kernels] if isinstance(kernels, int) else kernels)):
        raise SettingError("kernels", "must be odd, so that a block keeps the image's size")


def add_preset(family: type[Family], name: str, summary: str, **defaults: object) -> None:
    """Define a named variant such as `resnet18`: a subclass with other defaults, added to the family's module."""
    types = {known.name: known.type for known in fields(family)}  # type: ignore[arg-type]
    changed = [(key, types[key], field(default=value)) for key, value in defaults.items()]
    namespace = {"__doc__": summary, "__module__": family.__module__}
    preset = make_dataclass(name, changed, bases=(family,), namespace=namespace, frozen=True, kw_only=True)
    setattr(sys.modules[family.__module__], name, preset)
