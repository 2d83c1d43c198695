"""The kinds of hyperparameter: how each is drawn and mutated, and its points on a grid."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, cast


class Parameter(ABC):
    """The values that one hyperparameter can take, and their distribution."""

    @abstractmethod
    def draw(self, rng: Random) -> Any:
        """Return a random value from the distribution."""

    @abstractmethod
    def size(self) -> float:
        """Return how many values there are, which may be infinity."""

    @abstractmethod
    def values(self) -> Iterator[Any]:
        """Yield every value of a finite parameter."""

    @abstractmethod
    def contains(self, value: object) -> bool:
        """Tell whether the hyperparameter can take this value."""

    def mutate(self, value: Any, rng: Random) -> Any:
        """Return evolutionary search's mutation of `value`: a nearby value, or by default a new random one."""
        return self.draw(rng)

    def perturb(self, value: Any, rng: Random) -> Any:
        """Return population-based training's mutation of `value`, such as a number times 0.9 or 1.1."""
        return self.mutate(value, rng)

    def grid(self) -> Iterator[Any]:
        """Yield the values that a grid search tries."""
        return self.values()

    def grid_size(self) -> float:
        """Return the number of points on the grid, which is infinity for a range without `slice`."""
        return self.size()

    def probes(self) -> list[Any]:
        """Return the values that the check tries before a run, such as every choice or both ends of a range."""
        return []


@dataclass(frozen=True)
class Choice(Parameter):
    """One of a list of values. If they are `ordered`, a mutation moves to a neighbor."""

    choices: tuple[Any, ...]
    ordered: bool = False

    def draw(self, rng: Random) -> Any:
        return copy.deepcopy(self.choices[rng.randrange(len(self.choices))])

    def size(self) -> float:
        return len(self.choices)

    def values(self) -> Iterator[Any]:
        return map(copy.deepcopy, self.choices)

    def probes(self) -> list[Any]:
        return list(self.choices)

    def contains(self, value: object) -> bool:
        return any(same(value, choice) for choice in self.choices)

    def mutate(self, value: object, rng: Random) -> object:
        own = position(value, self.choices)
        others = [i for i in range(len(self.choices)) if i != own and (not self.ordered or abs(i - own) == 1)]
        return copy.deepcopy(self.choices[rng.choice(others or [own])])


@dataclass(frozen=True)
class Interval(Parameter):
    """A number from `low` to `high`, both included. A grid search tries `slices` evenly spaced values."""

    low: float
    high: float
    whole: bool = False
    log: bool = False
    slices: int | None = None

    def draw(self, rng: Random) -> float:
        if self.whole and not self.log:
            return rng.randint(int(self.low), int(self.high))
        if self.whole:
            return self._clip(math.floor(self._between(rng.random(), self.high + 1)))
        return self._clip(self._between(rng.random(), self.high))

    def size(self) -> float:
        if self.whole:
            return self.high - self.low + 1
        return 1 if self.low == self.high else math.inf

    def values(self) -> Iterator[float]:
        return iter(range(int(self.low), int(self.high) + 1) if self.whole else [self.low])

    def grid(self) -> Iterator[float]:
        if self.slices is None or self.size() == 1 or (not self.log and self.slices >= self.size()):
            return self.values()
        spaced = (self._between(index / max(self.slices - 1, 1), self.high) for index in range(self.slices))
        # Twelve digits turn 0.010000000000000004 back into the 0.01 that was meant.
        points = (self._clip(round(value) if self.whole else float(f"{value:.12g}")) for value in spaced)
        return (point for point, _ in itertools.groupby(points))

    def grid_size(self) -> float:
        return min(self.slices or math.inf, self.size())

    def probes(self) -> list[float]:
        return [self.low, self.high]

    def contains(self, value: object) -> bool:
        is_own_type = type(value) is int or (type(value) is float and not self.whole)
        return is_own_type and self.low <= cast(float, value) <= self.high

    def mutate(self, value: float, rng: Random) -> float:
        shift = rng.gauss(0, 0.15)
        if self.log:
            return self._moved(value, value * (self.high / self.low) ** shift)
        return self._moved(value, value + (self.high - self.low) * shift)

    def perturb(self, value: float, rng: Random) -> float:
        return self._moved(value, value * rng.choice((0.9, 1.1))) if value else self.mutate(value, rng)

    def _moved(self, value: float, target: float) -> float:
        if self.whole:
            step = 1 if target > value else -1  # so that it does not round back to where it was
            target = round(target) if round(target) != value else value + step
        return self._clip(target)

    def _between(self, fraction: float, high: float) -> float:
        if fraction in (0, 1):
            return high if fraction else self.low
        if self.log:
            return math.exp(math.log(self.low) * (1 - fraction) + math.log(high) * fraction)
        return self.low * (1 - fraction) + high * fraction

    def _clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)


@dataclass(frozen=True)
class Arrangement(Parameter):
    """An ordered list of `count` different choices."""

    choices: tuple[object, ...]
    count: int

    def draw(self, rng: Random) -> list[object]:
        return copy.deepcopy(rng.sample(self.choices, self.count))

    def size(self) -> float:
        return math.perm(len(self.choices), self.count)

    def values(self) -> Iterator[list[object]]:
        return (copy.deepcopy(list(chosen)) for chosen in itertools.permutations(self.choices, self.count))

    def contains(self, value: object) -> bool:
        return isinstance(value, list) and len(value) == self.count == sum(choice in value for choice in self.choices)

    def mutate(self, value: list[object], rng: Random) -> list[object]:
        changed = copy.deepcopy(value)
        place, newcomer = rng.randrange(self.count), rng.choice(self.choices)
        if newcomer in changed:
            changed[changed.index(newcomer)] = changed[place]
        changed[place] = copy.deepcopy(newcomer)
        return changed


@dataclass(frozen=True)
class Bits(Parameter):
    """A list of bits with exactly `ones` ones, or else each 1 with a probability that is drawn from `density`."""

    length: int
    ones: int | None = None
    density: tuple[float, float] = (0.8, 0.95)

    def draw(self, rng: Random) -> list[int]:
        if self.ones is not None:
            return self._with_ones(rng.sample(range(self.length), self.ones))
        probability = rng.uniform(*self.density)
        return [int(rng.random() < probability) for _ in range(self.length)]

    def size(self) -> float:
        if self.length > 1000:  # the count would not fit in a float
            return math.inf
        return 2**self.length if self.ones is None else math.comb(self.length, self.ones)

    def values(self) -> Iterator[list[int]]:
        if self.ones is None:
            return map(list, itertools.product((0, 1), repeat=self.length))
        return map(self._with_ones, itertools.combinations(range(self.length), self.ones))

    def contains(self, value: object) -> bool:
        if not (isinstance(value, list) and len(value) == self.length):
            return False
        return all(bit in (0, 1) for bit in value) and self.ones in (None, sum(value))

    def mutate(self, value: list[int], rng: Random) -> list[int]:
        changed = list(value)
        for _ in range(rng.randint(1, 1 + self.length // 20)):
            place, other = rng.randrange(self.length), rng.randrange(self.length)
            if self.ones is None:
                changed[place] = 1 - changed[place]
            else:
                changed[place], changed[other] = changed[other], changed[place]
        return changed

    def _with_ones(self, positions: Iterable[int]) -> list[int]:
        chosen = set(positions)
        return [int(index in chosen) for index in range(self.length)]


@dataclass(frozen=True)
class Half(Parameter):
    """A pruning mask that keeps all channels or, with probability `prune_ratio`, about half (a multiple of 16)."""

    length: int
    prune_ratio: float = 0.2

    @property
    def _pruned(self) -> Bits | None:
        ones = 16 * round(self.length / 32)
        return Bits(self.length, ones) if ones > 16 else None

    def draw(self, rng: Random) -> list[int]:
        pruned = self._pruned
        return pruned.draw(rng) if pruned and rng.random() < self.prune_ratio else [1] * self.length

    def size(self) -> float:
        return 1 + (self._pruned.size() if self._pruned else 0)

    def values(self) -> Iterator[list[int]]:
        yield [1] * self.length
        yield from self._pruned.values() if self._pruned else ()

    def contains(self, value: object) -> bool:
        return value == [1] * self.length or (self._pruned is not None and self._pruned.contains(value))


def same(left: object, right: object) -> bool:
    """Tell whether two values are equal, where True does not count as 1 nor False as 0."""
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def position(value: object, choices: Iterable[object]) -> int:
    """Return the index of the first choice that is the `same` as a value."""
    return next(index for index, choice in enumerate(choices) if same(choice, value))
