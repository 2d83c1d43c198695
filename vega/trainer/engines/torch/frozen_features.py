"""Caching what a network's frozen first layers make of each item, where later epochs bring the same inputs again."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vega.datasets.loader import Loader
from vega.datasets.tensors import send
from vega.networks.torch_builder import DropPath
from vega.networks.weights import is_frozen_norm
from vega.trainer.engines.torch.plain_layers import is_plain
from vega.trainer.evaluator import synchronize
from vega.trainer.state import Loaders
from vega.trainer.timing import Stopwatch, available_memory

Split = Literal["train", "valid"]
_LayOut = Callable[[Any], Any]
_SPLITS: tuple[Split, ...] = "train", "valid"
_PART_OF_MEMORY = 1 / 8  # of what is free, for each loader, since other workers may want as much


class FeatureCache:
    """Spares a training the passes through its model's frozen first layers, for inputs that they have seen."""

    def __init__(self, loaders: Loaders, is_probe: bool) -> None:
        self._loaders, self._is_probe = loaders, is_probe
        self._layers: tuple[list[nn.Module], list[nn.Module]] = [], []
        self._rest = nn.Sequential()
        self._features: dict[Split, _Features] = {}

    def follow(self, model: nn.Module) -> None:
        """Find a model's frozen first layers, and forget all features if those or the loaders have changed."""
        layers = list(_in_order(model))
        count = next((number for number, layer in enumerate(layers) if not _is_fixed(layer)), len(layers))
        frozen = nn.Sequential(*layers[:count])
        loaders: dict[Split, Loader] = {
            split: loader for split in _SPLITS if isinstance(loader := getattr(self._loaders, split), Loader)
        }
        known = {split: features.loader for split, features in self._features.items()}
        if not list(frozen.parameters()):
            self._features = {}
        elif (layers[:count], layers[count:]) != self._layers or loaders != known:
            self._layers, self._rest = (layers[:count], layers[count:]), nn.Sequential(*layers[count:])
            self._features = {split: _Features(frozen, loader, self._is_probe) for split, loader in loaders.items()}

    def forget(self) -> None:
        """Drop the features so far, as after a change of precision."""
        for features in self._features.values():
            features.forget()

    def shortcut(self, inputs: object, is_training: bool, lay_out: _LayOut) -> tuple[nn.Module, Tensor] | None:
        """Return the model's later layers and their inputs, if these inputs are a loader's latest and may repeat."""
        features = self._features.get("train" if is_training else "valid")
        numbers = features.loader.repeats_in(inputs) if features and features.fits else None
        if features is None or numbers is None:
            return None
        self._rest.training = is_training
        return self._rest, lay_out(features.of(lay_out(inputs), numbers))

    def correct_forecast(self, stopwatch: Stopwatch, passes: Mapping[Split, int]) -> None:
        """Take from a probe run's timings what the cache will save in the mean of so many passes."""
        for split, features in self._features.items():
            loader, count = features.loader, passes[split]
            if features.fits and count and features.seconds_an_item < math.inf:
                items = min(self._loaders.batches(split) * loader.batch_size, loader.items)
                spared = items - loader.expected_inputs(items, count) / count
                stopwatch.add_to_each_lap(-spared * features.seconds_an_item, split)


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and is_plain(module):
        for child in module:
            yield from _in_order(child)
    else:
        yield module


def _is_fixed(layer: nn.Module) -> bool:
    """Tell whether a layer neither learns nor draws random numbers, and treats each item by itself."""
    for part in layer.modules():
        if not is_plain(part) or isinstance(part, nn.Dropout | DropPath):
            return False
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and not (
            is_frozen_norm(part) and part.track_running_stats
        ):
            return False
    return not any(weight.requires_grad for weight in layer.parameters())


class _Features:
    """The frozen layers' features for one loader's inputs. Each is computed when it is first needed.

    In a probe run nothing is kept, and `seconds_an_item` tells what the cache will save.
    """

    def __init__(self, frozen: nn.Sequential, loader: Loader, is_probe: bool) -> None:
        self.loader, self.seconds_an_item = loader, math.inf
        self._frozen, self._is_probe = frozen, is_probe
        self.fits = True  # into memory
        self.forget()

    def forget(self) -> None:
        self._rows: dict[int, int] = {}  # in the table, by the loader's number for an input
        self._table: Tensor | None = None

    def of(self, inputs: Tensor, numbers: Tensor) -> Tensor:
        """Return the features of a batch of inputs, which the loader knows by these numbers."""
        keys = numbers.tolist()
        if missing := [place for place, key in enumerate(keys) if key not in self._rows]:
            fresh = self._computed(inputs[send(torch.tensor(missing), inputs.device)])
            if not self._store([keys[place] for place in missing], fresh):
                return _as_batch(fresh)
        assert self._table is not None
        return _as_batch(self._table[send(torch.tensor([self._rows[key] for key in keys]), inputs.device)])

    def _computed(self, inputs: Tensor) -> Tensor:
        """Return features as (item, view, ...), since a network may make two views of each image."""
        begun = time.perf_counter()
        features: Tensor = self._frozen(inputs)
        if self._is_probe:
            synchronize(inputs.device)
            self.seconds_an_item = min(self.seconds_an_item, (time.perf_counter() - begun) / len(inputs))
        return torch.unflatten(features, 0, (-1, len(inputs))).transpose(0, 1)

    def _store(self, keys: list[int], features: Tensor) -> bool:
        if self._table is None:
            count = self.loader.distinct_inputs
            self.fits = count * features[0].nbytes <= _PART_OF_MEMORY * _free_memory(features.device)
            if self._is_probe or not self.fits:
                return False
            self._table = features.new_empty(count, *features.shape[1:])
        first = len(self._rows)
        self._table[first : first + len(keys)] = features
        self._rows |= {key: first + place for place, key in enumerate(keys)}
        return True


def _as_batch(features: Tensor) -> Tensor:
    return features.transpose(0, 1).flatten(0, 1)


def _free_memory(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory())
