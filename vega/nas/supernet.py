"""One set of weights from which every network of a space takes its own, by name."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from vega.networks.narrow_shortcuts import guard_narrow_shortcuts


class Supernet(nn.Module):
    """Computes as the network in `path` does, but with shared weights: the first channels, and a kernel's middle.

    So it serves any family, and a user's own network, as long as like weights have like names.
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
        # Drawn from the values of the largest, which keeps whatever initialisation the network has chosen.
        drawn = {key: values[torch.randint(len(values), shapes[key])] for key, values in largest.items()}
        self.shared = nn.ParameterDict(list(drawn.items()))
        self._path: list[nn.Module] = []  # in a list, so that it is no part of this module

    def follow(self, path: nn.Module) -> None:
        self._path[:] = [guard_narrow_shortcuts(path)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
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
        with torch.no_grad():
            for name, weights in self._weights_of(network).items():
                network.get_parameter(name).copy_(weights)

    def _weights_of(self, network: nn.Module) -> dict[str, Tensor]:
        """A rare network has weights that no example had. Those keep their initial values."""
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
    starts = [
        (side - size) // 2 if axis > 1 else 0 for axis, (side, size) in enumerate(zip(whole.shape, sizes, strict=True))
    ]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
