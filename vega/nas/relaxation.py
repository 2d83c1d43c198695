"""From a space of operations to one network that mixes them all, and from the learnt weighting back to a sample."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

from vega.config.node import Node
from vega.errors import InputError
from vega.networks.cells.operations import NONE, SKIP
from vega.networks.marks import CHOICES_KEY
from vega.search.parameters import Choice
from vega.search.space import Sample, Space

Weighting = Mapping[str, Mapping[str, float]]  # by a mixture's key and its option

_ONE_OPERATION = re.compile(rf"network\.(?:.+\.)?(edges\.\d+|{CHOICES_KEY}\.[^.]+)")
_GENOTYPE = re.compile(r"network\.((?:.+\.)?)cells\.(normal|reduce)\.genotype\.(\d+)\.([02])")


class Relaxation(ABC):
    def __init__(self, space: Space) -> None:
        self._options = {key: list(parameter.values()) for key, parameter in space.parameters.items()}

    @abstractmethod
    def mixed(self, desc: Node) -> Node: ...

    @abstractmethod
    def strongest(self, weighting: Weighting) -> Sample: ...

    def skips(self, sample: Sample) -> int:
        """Return the most skip connections of one cell."""
        cells = [key.partition(".genotype")[0] if ".genotype" in key else "" for key in sample if sample[key] == SKIP]
        return max(map(cells.count, cells), default=0)


class _Operations(Relaxation):
    """Each parameter chooses one operation."""

    def mixed(self, desc: Node) -> Node:
        for key, options in self._options.items():
            desc = desc.with_path(key.removeprefix("network."), Node.of(options, desc.origin))
        return desc

    def strongest(self, weighting: Weighting) -> Sample:
        sample = {}
        for key, options in self._options.items():
            shares = next((shares for own, shares in weighting.items() if key.endswith(f".{own}")), {})
            sample[key] = max(options, key=lambda option: shares.get(option, 0.0))
        return sample


class _Edges(Relaxation):
    """Each node of a DARTS cell mixes all nodes before it, and keeps its two strongest edges."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        matches = [match for key in self._options if (match := _GENOTYPE.fullmatch(key))]
        self._prefix, self._kinds = matches[0][1], list(dict.fromkeys(match[2] for match in matches))
        self._nodes = range(2, 3 + max(int(match[3]) for match in matches) // 2)
        self._operations = self._options[next(match[0] for match in matches if match[4] == "0")]

    def mixed(self, desc: Node) -> Node:
        edges = [[[NONE, *self._operations], node, source] for node in self._nodes for source in range(node)]
        for kind in self._kinds:
            desc = desc.with_path(f"{self._prefix}cells.{kind}.genotype", Node.of(edges, desc.origin))
        return desc

    def strongest(self, weighting: Weighting) -> Sample:
        sample: Sample = {}
        for kind in self._kinds:
            for node in self._nodes:
                shares = [weighting.get(f"{kind}.{node}.{source}", {}) for source in range(node)]
                best = [self._strongest_operation(own) for own in shares]
                for slot, source in enumerate(sorted(sorted(range(node), key=best.__getitem__)[-2:])):
                    entry = f"network.{self._prefix}cells.{kind}.genotype.{2 * (node - 2) + slot}"
                    sample |= {f"{entry}.0": best[source][1], f"{entry}.2": source}
        return {key: sample[key] for key in self._options}

    def _strongest_operation(self, shares: Mapping[str, float]) -> tuple[float, str]:
        """A network may lack one kind of cell, whose edges then have no weighting and must not count as skips."""
        if not shares:
            return 0.0, next((name for name in self._operations if name != SKIP), SKIP)
        return max((shares.get(name, 0.0), name) for name in self._operations)


def relax(space: Space) -> Relaxation:
    """Raises InputError for a space that cannot be mixed."""
    pattern = _GENOTYPE if any(map(_GENOTYPE.fullmatch, space.parameters)) else _ONE_OPERATION
    for key, parameter in space.parameters.items():
        if not (pattern.fullmatch(key) and isinstance(parameter, Choice)) or key in space.conditions:
            raise InputError(f"DARTS mixes operations on edges, and '{key}' is not one; SupernetSearch can search it")
    return _Edges(space) if pattern is _GENOTYPE else _Operations(space)
