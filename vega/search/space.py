"""Search spaces: hyperparameters with their conditions, and built-in spaces of networks that expand into those."""

import itertools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar

from vega.config.diagnostics import config_error
from vega.config.node import Node, nest, typed
from vega.errors import InputError
from vega.networks.layers import DataShape
from vega.search.parameters import Parameter, same

Sample = dict[str, Any]

MAX_DRAWS = 2_000
_MAX_DEAD_ENDS = 100_000
OWN_KEYS = ("type", "hyperparameters", "condition", "forbidden")  # which a user may add to a built-in space


@dataclass(frozen=True)
class Condition:
    """A test of a parent hyperparameter's value, which makes a child hyperparameter active."""

    parent: str
    values: tuple[Any, ...]
    negated: bool = False
    interval: bool = False  # `values` are the two ends of a range

    def holds(self, sample: Sample) -> bool:
        """Tell whether the parent is active in this sample and passes the test."""
        if self.parent not in sample:
            return False
        if self.interval:
            return bool(self.values[0] <= sample[self.parent] <= self.values[1])
        return any(same(sample[self.parent], value) for value in self.values) != self.negated


@dataclass(frozen=True)
class Space:
    """The hyperparameters of a search, the conditions that make them active, and the forbidden combinations."""

    parameters: dict[str, Parameter]  # parents before their children
    conditions: dict[str, list[Condition]] = field(default_factory=dict)  # by child; one that holds suffices
    forbidden: tuple[Sample, ...] = ()

    def is_active(self, key: str, sample: Sample) -> bool:
        """Tell whether a hyperparameter needs a value, given those of its parents in the sample."""
        return key not in self.conditions or any(condition.holds(sample) for condition in self.conditions[key])

    def is_forbidden(self, sample: Sample) -> bool:
        """Tell whether a sample has all the values of some forbidden combination."""
        return any(all(key in sample and same(sample[key], v) for key, v in rule.items()) for rule in self.forbidden)

    def contains(self, sample: Sample) -> bool:
        """Tell whether a sample has exactly the active keys, within their ranges, and is not forbidden."""
        if not self.has_values(sample) or self.is_forbidden(sample):
            return False
        return sample.keys() == {key for key in self.parameters if self.is_active(key, sample)}

    def has_values(self, sample: Sample) -> bool:
        """Tell whether every key of a sample is a hyperparameter, with a value in its range."""
        return all(key in self.parameters and self.parameters[key].contains(value) for key, value in sample.items())

    def complete(self, given: Mapping[str, object], rng: Random) -> Sample:
        """Return a sample that keeps the given values that are active, and draws the other active ones."""
        sample: Sample = {}
        for key, parameter in self.parameters.items():
            if self.is_active(key, sample):
                sample[key] = given[key] if key in given else parameter.draw(rng)
        return sample

    def mutate(self, sample: Sample, rng: Random) -> Sample:
        """Return a sample with one value changed. It may be forbidden."""
        key = rng.choice(list(sample))
        return self.complete(sample | {key: self.parameters[key].mutate(sample[key], rng)}, rng)

    def draw(self, rng: Random) -> Sample:
        """Return a random sample that is not forbidden."""
        for _ in range(MAX_DRAWS):
            if not self.is_forbidden(sample := self.complete({}, rng)):
                return sample
        raise InputError(f"{MAX_DRAWS:,} random samples in a row were forbidden; the rules leave next to nothing")

    def size(self) -> float:
        """Return an upper bound of the number of different samples."""
        sizes = [parameter.size() for parameter in self.parameters.values()]
        return math.inf if math.inf in sizes else math.prod(sizes)

    def samples(self) -> Iterator[Sample]:
        """Yield every sample of a finite space."""
        return self._product(lambda parameter: parameter.values())

    def grid(self) -> Iterator[Sample]:
        """Yield every cell of the grid that is not forbidden."""
        return self._product(lambda parameter: parameter.grid())

    def _product(self, axis: Callable[[Parameter], Iterator[object]]) -> Iterator[Sample]:
        """Go through the axes lazily, the last one fastest, skipping inactive ones and forbidden branches."""
        keys = list(self.parameters)
        dead_ends = 0

        def extend(sample: Sample, position: int) -> Iterator[Sample]:
            nonlocal dead_ends
            if self.is_forbidden(sample):
                dead_ends += 1
                if dead_ends > _MAX_DEAD_ENDS:
                    raise InputError(f"more than {_MAX_DEAD_ENDS:,} combinations in a row are forbidden")
            elif position == len(keys):
                dead_ends = 0
                yield sample
            elif not self.is_active(key := keys[position], sample):
                yield from extend(sample, position + 1)
            else:
                for value in axis(self.parameters[key]):
                    yield from extend(sample | {key: value}, position + 1)

        return extend({}, 0)

    def probes(self, most: int = 200) -> list[Sample]:
        """Return samples for the check to try before a run, which cover every choice and both ends of every range."""
        rng = Random(0)
        found = [self.draw(rng)]
        for key, parameter in self.parameters.items():
            for value in parameter.probes():
                if len(found) < most and not any(key in sample and same(sample[key], value) for sample in found):
                    tries = (self.complete({key: value}, rng) for _ in range(50))
                    found += itertools.islice((s for s in tries if key in s and not self.is_forbidden(s)), 1)
        return found


@dataclass(frozen=True)
class SpaceExpansion:
    """What a built-in space adds to `search_space` and `model_desc`. All keys are relative to the network."""

    parameters: list[dict[str, Any]]
    places: dict[str, Any] = field(default_factory=dict)  # the lists that the parameters index
    forbidden: list[Sample] = field(default_factory=list)


def sample_key(sample: Mapping[str, object]) -> str:
    """Return a text that is equal for equal samples, for use as a key."""
    return json.dumps(sample, sort_keys=True)


class NetworkSpace(ABC):
    """A built-in space of networks. Its fields are keys of `search_space`; `model_desc` sets what is not searched."""

    networks: ClassVar[tuple[str, ...]] = ()  # the types that it can search, the default first; empty for any

    @abstractmethod
    def expand(self, network: Node, data: DataShape | None) -> SpaceExpansion:
        """Return the ordinary hyperparameters that this space stands for, for a network's description."""

    def expanded_into(self, step: Node, data: DataShape | None) -> Node:
        """Return the step's sections with this space expanded into ordinary hyperparameters."""
        desc = network = typed(step["model"]["model_desc"])
        prefix = ""
        if self.networks:
            prefix, network = unwrapped(desc)
            if not network["type"].given:
                network = network.with_entries({"type": Node(self.networks[0], step["search_space"].origin)})
            elif network["type"].as_text.lower() not in map(str.lower, self.networks):
                raise config_error(network["type"].origin, f"{type(self).__name__} searches {self.networks[0]}")
            desc = desc.with_path(prefix.rstrip("."), network) if prefix else network
        return with_expansion(step.with_path("model.model_desc", desc), self.expand(network, data), prefix)


class NeedsData(Exception):
    """A built-in space depends on the data, and so cannot be expanded in a check that reads none."""


def categories(key: str, values: Iterable[object]) -> dict[str, Any]:
    """Return the entry of a hyperparameter that takes one of some unordered values."""
    return {"key": key, "type": "CATEGORY", "range": list(values)}


def levels(key: str, values: Iterable[Any]) -> dict[str, Any]:
    """Return the entry of a hyperparameter that takes one of some numbers, in rising order."""
    return {"key": key, "type": "ORDINAL", "range": sorted(values)}


def unwrapped(desc: Node) -> tuple[str, Node]:
    """Return the key prefix and the description of a network that `modules` wraps alone, or else "" and `desc`."""
    names = [item.as_text for item in desc["modules"].items]
    return (f"{names[0]}.", typed(desc[names[0]])) if len(names) == 1 else ("", desc)


def with_expansion(step: Node, expansion: SpaceExpansion, prefix: str = "") -> Node:
    """Return the step with a built-in space's hyperparameters added. The step's own entry of the same key wins."""
    own, origin = step["search_space"], step["search_space"].origin
    taken = {entry["key"].as_text for entry in own["hyperparameters"].items}
    parameters = [entry | {"key": f"network.{prefix}{entry['key']}"} for entry in expansion.parameters]
    rules = [{f"network.{prefix}{key}": value for key, value in rule.items()} for rule in expansion.forbidden]
    added = {
        "hyperparameters": [entry for entry in parameters if entry["key"] not in taken],
        "forbidden": [rule for rule in rules if not taken & rule.keys()],
        "condition": [],
    }
    lists = {key: (*own[key].items, *(Node.of(entry, origin) for entry in more)) for key, more in added.items()}
    space = Node({key: Node(members, origin.below(key)) for key, members in lists.items()}, origin)
    places = Node.of(nest({f"{prefix}{key}": value for key, value in expansion.places.items()}), origin)
    desc = typed(step["model"]["model_desc"])
    desc = Node(desc.merged(places).value, desc.origin)
    return step.with_entries({"search_space": space, "model": step["model"].with_entries({"model_desc": desc})})
