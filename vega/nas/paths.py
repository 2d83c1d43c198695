"""The networks through which a supernet trains, built without the cost of weights of their own."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import nn

from vega.nas.supernet import Supernet
from vega.networks.assembly import build_module
from vega.networks.blueprint import Blueprint, describe_layers, is_described
from vega.networks.layers import DataShape, Leaf, Shape
from vega.networks.torch_builder import build_layer, build_leaf
from vega.search.space import Sample, sample_key
from vega.seeding import PrivateRandomness

_MOST_PATHS = 64
_MOST_LAYERS = 8192


class Paths:
    """Builds a path once, and keeps it on the device.

    A large space seldom repeats a whole network, but its networks repeat their layers. So a built-in network is put
    together from layers that are each built once. What is kept has no effect on any result, so a resumed search, which
    starts with nothing kept, takes the same steps.
    """

    def __init__(
        self, supernet: Supernet, blueprint_of: Callable[[Sample], Blueprint], data: DataShape, device: torch.device
    ) -> None:
        self._supernet, self._blueprint_of, self._data, self._device = supernet, blueprint_of, data, device
        self._kept: dict[str, nn.Module] = {}
        self._layer = lru_cache(_MOST_LAYERS)(self._new_layer)

    def get(self, sample: Sample) -> nn.Module:
        """Return a sample's network, for the supernet to follow. Raises ConfigError if it does not fit the data."""
        if (path := self._kept.pop(key := sample_key(sample), None)) is None:
            path = self._new_path(blueprint := self._blueprint_of(sample))
            if not self._supernet.covers(path):  # a rare network, which needs some initial values of its own
                return build_module(blueprint, self._data).to(self._device)
        self._kept[key] = path
        if len(self._kept) > _MOST_PATHS:
            del self._kept[next(iter(self._kept))]
        return path

    def _new_path(self, blueprint: Blueprint) -> nn.Module:
        if not is_described(blueprint):
            with PrivateRandomness(0).active():
                return self._hollowed(build_module(blueprint, self._data))
        met: Counter[tuple[Leaf, Shape]] = Counter()

        def layer(leaf: Leaf, shape: Shape) -> nn.Module:
            met[leaf, shape] += 1
            return self._layer(leaf, shape, met[leaf, shape])

        return build_layer(describe_layers(blueprint, self._data)[0], self._data.input_shape or (), layer)

    def _new_layer(self, leaf: Leaf, shape: Shape, occurrence: int) -> nn.Module:
        """Like layers of one network take different weights, so each `occurrence` needs a module of its own."""
        with torch.random.fork_rng(devices=[]):
            return self._hollowed(build_leaf(leaf, shape))

    def _hollowed(self, module: nn.Module) -> nn.Module:
        """Move a module to the device, and keep only the shapes of its weights."""
        for parameter in module.to(self._device).parameters():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        return module
