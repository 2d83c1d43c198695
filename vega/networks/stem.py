"""A first stage that suits images of any size."""

from vega.networks.layers import Activation, Chain, Conv, Layer, Norm, Shape, chain

_LARGEST_SIDE = 48


def stem(channels: int, shape: Shape, halvings: int | None) -> Chain:
    """Ends in a norm. Without a count of `halvings`, the image is halved until it is small."""
    if halvings is None:
        halvings = next(count for count in range(64) if min(shape[1:]) <= _LARGEST_SIDE << count)
    layers: list[Layer] = [Conv(channels, 3, 2 if halvings else 1), Norm()]
    further: list[Layer] = [Activation(), Conv(channels, 3, 2), Norm()]
    return chain(*layers, *further * (halvings - 1))
