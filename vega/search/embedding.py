"""Samples as rows of numbers, so that hundreds of candidates can be drawn, mutated and compared at once.

A row has one *code* for each parameter, active or not. Its *embedding* is what distances are measured in: ordered
values lie along a line of length 1, different categories are 1 apart, and so are an active and an inactive value.
Each kind of parameter has an *axis*, which converts its values to codes, and draws, mutates and embeds those.
"""

import math
import zlib
from random import Random
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from vega.search.parameters import Choice, Interval, Parameter, position
from vega.search.space import Sample, Space

Array = NDArray[Any]  # of floats

_MAX_COLUMNS = 64  # of one parameter; more categories or bits share columns
_HALF_ROOT = math.sqrt(0.5)


class _Line:
    """The axis of a number, whose code is its place between the ends of its range, from 0 to 1."""

    def __init__(self, interval: Interval) -> None:
        self._interval = interval
        self._low, high = (math.log(end) if interval.log else end for end in (interval.low, interval.high))
        self._span = (high - self._low) or 1.0

    def encode(self, value: float) -> float:
        return float(self._codes(np.asarray(value, float)))

    def decode(self, code: float) -> object:
        value = float(self._values(np.asarray(code)))
        return round(value) if self._interval.whole else value

    def draw(self, count: int, rng: Generator) -> Array:
        return self._codes(self._values(rng.random(count)))

    def mutate(self, codes: Array, steps: Array, rng: Generator) -> Array:
        shifts = steps * rng.standard_normal(len(codes))
        moved = np.clip(1 - np.abs(1 - np.abs(codes + shifts)), 0, 1)  # reflected, so as not to pile up at the ends
        before, after = self._values(codes), self._values(moved)
        if self._interval.whole:
            after = np.where(after == before, before + np.sign(shifts), after)
        return self._codes(np.clip(after, self._interval.low, self._interval.high))

    def embed(self, codes: Array) -> Array:
        return codes[:, None]

    def _values(self, codes: Array) -> Array:
        interval, spread = self._interval, self._low + codes * self._span
        values: Array = np.clip(np.exp(spread) if interval.log else spread, interval.low, interval.high)
        return np.rint(values) if interval.whole else values

    def _codes(self, values: Array) -> Array:
        return ((np.log(values) if self._interval.log else values) - self._low) / self._span


class _Choices:
    """The axis of a choice, whose code is its index. Numbers count as ordered even if declared as a CATEGORY."""

    def __init__(self, choice: Choice) -> None:
        numeric = all(type(value) in (int, float) for value in choice.choices)
        self._values = sorted(choice.choices) if numeric and not choice.ordered else choice.choices
        self._ordered = choice.ordered or numeric

    def encode(self, value: object) -> float:
        return position(value, self._values)

    def decode(self, code: float) -> object:
        return self._values[int(code)]

    def draw(self, count: int, rng: Generator) -> Array:
        return rng.integers(len(self._values), size=count).astype(float)

    def mutate(self, codes: Array, steps: Array, rng: Generator) -> Array:
        count = len(self._values)
        if not self._ordered:
            return (codes + rng.integers(1, max(count, 2), len(codes))) % count
        shifts = steps * count * rng.standard_normal(len(codes))
        return np.asarray(np.clip(codes + np.sign(shifts) * np.ceil(np.abs(shifts)), 0, count - 1))

    def embed(self, codes: Array) -> Array:
        if self._ordered:
            return codes[:, None] / max(len(self._values) - 1, 1)
        columns = min(len(self._values), _MAX_COLUMNS)
        return np.asarray(np.eye(columns)[codes.astype(int) % columns] * _HALF_ROOT)


class _Lists:
    """The axis of a list, whose code is an index into the lists met so far."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        self.values: list[object] = []
        self.embedded: list[Array] = []

    def encode(self, value: list[object]) -> float:
        items = [(place, item) for place, item in enumerate(value) if item != 0]
        slots = [place if item == 1 else zlib.crc32(f"{place}{item}".encode()) for place, item in items]
        counts = np.bincount(np.array(slots, int) % _MAX_COLUMNS, minlength=_MAX_COLUMNS)
        self.values.append(value)
        self.embedded.append(counts * min(1, 2 / math.sqrt(len(value))))
        return len(self.values) - 1

    def decode(self, code: float) -> object:
        return self.values[int(code)]

    def draw(self, count: int, rng: Generator) -> Array:
        source = Random(int(rng.integers(2**62)))
        return np.array([self.encode(self._parameter.draw(source)) for _ in range(count)], float)

    def mutate(self, codes: Array, steps: Array, rng: Generator) -> Array:
        source = Random(int(rng.integers(2**62)))
        return np.array([self.encode(self._parameter.mutate(self.decode(code), source)) for code in codes], float)

    def embed(self, codes: Array) -> Array:
        return np.array([self.embedded[int(code)] for code in codes]).reshape(len(codes), _MAX_COLUMNS)


class Encoder:
    """Converts a space's samples to rows of codes and back, and works on many rows at once."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._keys = list(space.parameters)
        self._axes = [_axis_of(parameter) for parameter in space.parameters.values()]
        self._kept = [0] * len(self._axes)
        example = self.draw(1, np.random.default_rng(0))
        # The parameter to which each column of an embedding belongs.
        self.owners = np.concatenate([[i] * part.shape[1] for i, part in enumerate(self._parts(example))]).astype(int)

    def encode(self, sample: Sample, rng: Generator) -> Array:
        """Encode a trial's sample as a row that outlives `forget_candidates`. Inactive parameters get random codes."""
        self.forget_candidates()
        pairs = zip(self._keys, self._axes, strict=True)
        row = [axis.encode(sample[key]) if key in sample else axis.draw(1, rng)[0] for key, axis in pairs]
        self._kept = [len(axis.values) if isinstance(axis, _Lists) else 0 for axis in self._axes]
        return np.array(row, float)

    def forget_candidates(self) -> None:
        """Free the lists that only drawn and mutated rows refer to. Those rows are invalid afterwards."""
        for axis, kept in zip(self._axes, self._kept, strict=True):
            if isinstance(axis, _Lists):
                del axis.values[kept:], axis.embedded[kept:]

    def decode(self, row: Array) -> Sample:
        """Return the sample of a row, without its inactive parameters."""
        values = {key: axis.decode(code) for key, axis, code in zip(self._keys, self._axes, row, strict=True)}
        return self._space.complete(values, Random(0))

    def draw(self, count: int, rng: Generator) -> Array:
        """Return `count` random rows, some of which may be forbidden."""
        return np.column_stack([axis.draw(count, rng) for axis in self._axes])

    def mutate(self, rows: Array, rng: Generator, largest_step: float) -> Array:
        """Change at least one active parameter of each row. How many, and by how much, varies from row to row."""
        count, width = rows.shape
        lots = np.where(self._active(rows), rng.random(rows.shape), np.inf)
        chosen = (lots == lots.min(1, keepdims=True)) | (lots < rng.random((count, 1)) ** 3)
        steps = largest_step * 0.05 ** rng.random(count)
        mutated = rows.copy()
        for column in range(width):
            where = chosen[:, column]
            mutated[where, column] = self._axes[column].mutate(rows[where, column], steps[where], rng)
        return mutated

    def redraw_one(self, row: Array, count: int, rng: Generator) -> Array:
        """Return copies of a row, each with one active parameter drawn anew."""
        chosen = rng.choice(np.flatnonzero(self._active(row[None])[0]), count)
        return np.where(np.arange(len(row)) == chosen[:, None], self.draw(count, rng), row)

    def same_branch(self, rows: Array, other: Array) -> NDArray[np.bool_]:
        """Tell which rows have the same active parameters as another row."""
        return np.asarray((self._active(rows) == self._active(other[None])).all(1))

    def embed(self, rows: Array) -> Array:
        """Return each row's embedding, the vector on which the Gaussian process measures distances."""
        return np.hstack(self._parts(rows))

    def _parts(self, rows: Array) -> list[Array]:
        active = self._active(rows)
        parts = []
        for column, (key, axis) in enumerate(zip(self._keys, self._axes, strict=True)):
            part = axis.embed(rows[:, column])
            if key in self._space.conditions:
                on = active[:, column, None]
                part = np.hstack([np.where(on, part, 0.5 if part.shape[1] == 1 else 0), on * _HALF_ROOT])
            parts.append(part)
        return parts

    def _active(self, rows: Array) -> NDArray[np.bool_]:
        active = np.ones(rows.shape, bool)
        for column, key in enumerate(self._keys):
            if key in self._space.conditions:
                active[:, column] = False
                for condition in self._space.conditions[key]:
                    parent = self._keys.index(condition.parent)
                    codes, places = np.unique(rows[:, parent], return_inverse=True)
                    holds = [condition.holds({condition.parent: self._axes[parent].decode(code)}) for code in codes]
                    active[:, column] |= np.array(holds, bool)[places] & active[:, parent]
        return active


def _axis_of(parameter: Parameter) -> _Line | _Choices | _Lists:
    if isinstance(parameter, Interval):
        return _Line(parameter)
    return _Choices(parameter) if isinstance(parameter, Choice) else _Lists(parameter)
