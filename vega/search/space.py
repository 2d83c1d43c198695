"""A search space: parameters, the conditions that switch them on, and combinations that must not occur."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

from vega.errors import InputError
from vega.search.parameters import Parameter, same

Sample = dict[str, Any]

MAX_DRAWS = 2_000
_MAX_DEAD_ENDS = 100_000


def sample_key(sample: Mapping[str, Any]) -> str:
    return json.dumps(sample, sort_keys=True)


@dataclass(frozen=True)
class Condition:
    parent: str
    values: tuple[Any, ...]
    negated: bool = False
    interval: bool = False

    def holds(self, sample: Sample) -> bool:
        if self.parent not in sample:
            return False
        if self.interval:
            return bool(self.values[0] <= sample[self.parent] <= self.values[1])
        return any(same(sample[self.parent], value) for value in self.values) != self.negated


@dataclass(frozen=True)
class Space:
    parameters: dict[str, Parameter]  # parents before their children
    conditions: dict[str, list[Condition]] = field(default_factory=dict)  # by child; one that holds suffices
    forbidden: tuple[Sample, ...] = ()

    def is_active(self, key: str, sample: Sample) -> bool:
        return key not in self.conditions or any(condition.holds(sample) for condition in self.conditions[key])

    def is_forbidden(self, sample: Sample) -> bool:
        return any(all(key in sample and same(sample[key], v) for key, v in rule.items()) for rule in self.forbidden)

    def contains(self, sample: Sample) -> bool:
        active = {key for key in self.parameters if self.is_active(key, sample)} if self._has_values(sample) else None
        return active == sample.keys() and not self.is_forbidden(sample)

    def _has_values(self, sample: Sample) -> bool:
        return all(key in self.parameters and self.parameters[key].contains(value) for key, value in sample.items())

    def complete(self, given: Mapping[str, Any], rng: Random) -> Sample:
        """Keep the given values that are active, and draw the other active ones."""
        sample: Sample = {}
        for key, parameter in self.parameters.items():
            if self.is_active(key, sample):
                sample[key] = given[key] if key in given else parameter.draw(rng)
        return sample

    def mutate(self, sample: Sample, rng: Random) -> Sample:
        """Change one value. The result may be forbidden."""
        key = rng.choice(list(sample))
        return self.complete(sample | {key: self.parameters[key].mutate(sample[key], rng)}, rng)

    def draw(self, rng: Random) -> Sample:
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
        return self._product(lambda parameter: parameter.grid())

    def _product(self, axis: Callable[[Parameter], Iterator[Any]]) -> Iterator[Sample]:
        """Go through the axes lazily, the last one fastest, skipping inactive ones and forbidden branches."""
        keys, dead_ends = list(self.parameters), 0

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
        """Return allowed samples that, between them, try every choice and both ends of every range."""
        rng = Random(0)
        found = [self.draw(rng)]
        for key, parameter in self.parameters.items():
            for value in parameter.probes():
                if len(found) < most and not any(key in sample and same(sample[key], value) for sample in found):
                    tries = (self.complete({key: value}, rng) for _ in range(50))
                    found += [s for s in [next((s for s in tries if key in s and not self.is_forbidden(s)), None)] if s]
        return found
