"""A supernet: one set of weights from which every network of a space, called a path, takes its own by name."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

import torch
from torch import Tensor, nn

from vega.config.node import Node
from vega.networks.assembly import build_module
from vega.networks.layers import DataShape, Leaf, Shape
from vega.networks.onednn import work_around_onednn
from vega.networks.spec import NetworkSpec, describe_layers, is_described, require_network
from vega.networks.torch_builder import build_layer, build_leaf
from vega.search.space import Sample, sample_key
from vega.seeding import PrivateRandomness

_Describer = Callable[[Sample], Node]  # gives a sample's `model_desc`
_MOST_PATHS = 64
_MOST_LAYERS = 8192


class Supernet(nn.Module):
    """Runs any network of a space on slices of shared weights: their first channels, and the center of a kernel.

    It works for any network, a user's own included, as long as corresponding weights have the same name.
    """

    def __init__(self, examples: Iterable[nn.Module]) -> None:
        super().__init__()
        shapes: dict[str, list[int]] = {}
        largest: dict[str, Tensor] = {}
        for example in examples:
            for name, parameter in example.named_parameters():
                key = _key(name, parameter)
                shapes[key] = list(map(max, shapes.get(key, parameter.shape), parameter.shape))
                largest[key] = max(largest.get(key, parameter), parameter, key=torch.numel).detach().flatten()
        # Resampling the largest example's values keeps the distribution that the network initializes them with.
        drawn = {key: values[torch.randint(len(values), shapes[key])] for key, values in largest.items()}
        self.shared = nn.ParameterDict(list(drawn.items()))
        self._path: list[nn.Module] = []  # in a list, so that torch does not register it as a submodule

    def follow(self, path: nn.Module) -> None:
        """Make `forward` run this network, with the shared weights in place of its own."""
        self._path[:] = [work_around_onednn(path)]

    def forward(self, *args: object, **kwargs: object) -> object:
        path = self._path[0].train(self.training)
        # Copies, so that a path which is followed again starts as it did the first time.
        buffers = {name: buffer.clone() for name, buffer in path.named_buffers()}
        return torch.func.functional_call(path, self._weights_of(path) | buffers, args, kwargs)

    def covers(self, network: nn.Module) -> bool:
        """Tell whether all of a network's weights are among the shared ones."""
        return all(
            (key := _key(name, own)) in self.shared and all(map(operator.le, own.shape, self.shared[key].shape))
            for name, own in network.named_parameters()
        )

    def hand_down(self, network: nn.Module) -> None:
        """Copy the shared weights into a network, so that it can run by itself."""
        with torch.no_grad():
            for name, weights in self._weights_of(network).items():
                network.get_parameter(name).copy_(weights)

    def _weights_of(self, network: nn.Module) -> dict[str, Tensor]:
        """Return a network's slices of the shared weights, filled up with its own values where those are too small."""
        found = {}
        for name, own in network.named_parameters():
            if (key := _key(name, own)) not in self.shared:
                continue
            shared = self.shared[key]
            common = list(map(min, shared.shape, own.shape))
            found[name] = part = shared if list(shared.shape) == common else shared[_window(shared, common)]
            if list(own.shape) != common:
                found[name] = own.detach().clone()
                found[name][_window(own, common)] = part
        return found


def _key(name: str, parameter: Tensor) -> str:
    return f"{name.replace('.', '/')}:{parameter.dim()}"


def _window(whole: Tensor, sizes: list[int]) -> tuple[slice, ...]:
    """Return the slices that take the first channels of a weight, and the middle of its kernel."""
    starts = [(whole.shape[axis] - size) // 2 if axis > 1 else 0 for axis, size in enumerate(sizes)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


class Paths:
    """A cache of the sampled networks (paths) that a supernet runs, on the device and without weights of their own.

    A large space seldom repeats a whole network, but its networks repeat their layers. So a built-in network is put
    together from layers that are each built once. Caching affects no result, so a resumed search, which
    starts with an empty cache, takes the same steps.
    """

    def __init__(self, supernet: Supernet, desc_of: _Describer, data: DataShape, device: torch.device) -> None:
        self._supernet, self._desc_of, self._data, self._device = supernet, desc_of, data, device
        self._kept: dict[str, nn.Module] = {}
        self._layer = lru_cache(_MOST_LAYERS)(self._new_layer)

    def get(self, sample: Sample) -> nn.Module:
        """Return a sample's network, for the supernet to follow. Raises ConfigError if it does not fit the data."""
        key = sample_key(sample)
        if (path := self._kept.pop(key, None)) is None:
            spec = require_network(self._desc_of(sample))
            path = self._new_path(spec)
            if not self._supernet.covers(path):  # a rare network, which needs some initial values of its own
                return build_module(spec, self._data).to(self._device)
        self._kept[key] = path
        if len(self._kept) > _MOST_PATHS:
            del self._kept[next(iter(self._kept))]
        return path

    def _new_path(self, spec: NetworkSpec) -> nn.Module:
        if not is_described(spec):
            with PrivateRandomness(0).active():
                return self._without_weights(build_module(spec, self._data))
        met: Counter[tuple[Leaf, Shape]] = Counter()

        def layer(leaf: Leaf, shape: Shape) -> nn.Module:
            met[leaf, shape] += 1
            return self._layer(leaf, shape, met[leaf, shape])

        return build_layer(describe_layers(spec, self._data)[0], self._data.input_shape or (), layer)

    def _new_layer(self, leaf: Leaf, shape: Shape, occurrence: int) -> nn.Module:
        """Build a weightless layer. `occurrence` is a cache key that keeps one network's equal layers distinct."""
        with torch.random.fork_rng(devices=[]):
            return self._without_weights(build_leaf(leaf, shape))

    def _without_weights(self, module: nn.Module) -> nn.Module:
        """Move a module to the device, and keep only the shapes of its weights."""
        for parameter in module.to(self._device, non_blocking=self._device.type != "cpu").parameters():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        return module
