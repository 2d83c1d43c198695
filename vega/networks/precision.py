"""The bit widths of a description's layers, and what they cost."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from vega.errors import SettingError
from vega.networks.layers import Bits, Conv, Embedding, Layer, Leaf, Linear, Norm, Shape, Weightless
from vega.networks.measure import measure_leaves
from vega.networks.walking import leaves, rewritten

FLOAT_BITS = 32
WEIGHT_BITS_KEY, INPUT_BITS_KEY = "nbit_w_list", "nbit_a_list"
PRECISION_METRICS = ("weight_bits", "bit_operations")


def weighted_layers(layer: Layer) -> dict[str, Conv | Linear]:
    """Return the layers whose weights can be rounded."""
    found = {}
    for path, leaf in leaves(layer).items():
        if isinstance(leaf, Conv | Linear):
            found[path] = leaf
        elif not isinstance(leaf, Norm | Embedding | Weightless):
            assert_never(leaf)
    return found


def with_bits(layer: Layer, weights: Sequence[int] | None, inputs: Sequence[int] | None) -> Layer:
    """Each list has a width for every convolution and linear layer, in order."""
    places = {path: place for place, path in enumerate(weighted_layers(layer))}
    for key, widths in ((WEIGHT_BITS_KEY, weights), (INPUT_BITS_KEY, inputs)):
        if widths is not None and len(widths) != len(places):
            raise SettingError(
                key, f"needs a width for each of {len(places)} layers with weights, but has {len(widths)}"
            )

    def rounded(path: str, leaf: Leaf) -> Leaf:
        if not isinstance(leaf, Conv | Linear):
            return leaf
        own = [None if not w or w[places[path]] == FLOAT_BITS else w[places[path]] for w in (weights, inputs)]
        return replace(leaf, bits=Bits(*own) if any(own) else None)

    return rewritten(layer, rounded)


def precision_costs(layer: Layer, shape: Shape) -> dict[str, float]:
    """Return the mean bits of a weight, and the MACs each multiplied by the bits of both its factors."""
    sizes, weights, bits, operations = measure_leaves(layer, shape), 0, 0, 0
    for path, leaf in weighted_layers(layer).items():
        if size := sizes.get(path):
            own = leaf.bits or Bits(None, None)
            count = size.parameters - (leaf.features if isinstance(leaf, Linear) else leaf.channels * leaf.bias)
            weights, bits = weights + count, bits + count * (own.weights or FLOAT_BITS)
            operations += size.macs * (own.weights or FLOAT_BITS) * (own.inputs or FLOAT_BITS)
    return {"weight_bits": bits / max(weights, 1), "bit_operations": operations}
