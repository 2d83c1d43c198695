"""The networks among which `vega fit` searches for a dense problem: one that suits the budget, and its neighbors.

Short trials favor large networks, which a deadline then leaves undertrained. So the size follows from the budget and
the limits, and the search compares designs of about that cost.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from vega.config.limits import Limits
from vega.config.node import Node
from vega.errors import InputError
from vega.inference.shipping import LATENCY_MARGIN, Shipment, file_bytes, file_latency, least_lossy
from vega.nas.subnetworks.space import work_of
from vega.networks.layers import Layer
from vega.networks.measure import fingerprint, measure
from vega.networks.spec import stored_layers
from vega.search.space import NetworkSpace

Desc = dict[str, Any]
_ALIKE = 0.7, 1.25  # the work of a neighbor, against that of the first network
_MOST_DRAWS = 120


@dataclass(frozen=True)
class Networks:
    """Measures descriptions of networks for some data, and tells which can be shipped within the limits."""

    fitted_to: Mapping[str, Any]
    limits: Limits

    def work(self, desc: Desc) -> float:
        """Return a number to which the time of training on one item is roughly proportional."""
        return work_of(measure(self._layers(desc), self._shape))

    def fits(self, desc: Desc) -> bool:
        """Tell whether some form of a network's file meets the limits."""
        if not self.limits:
            return True
        return least_lossy(self._layers(desc), self._shape, self.limits, self._shipment, timings=2) is not None

    def largest(self, ladder: Sequence[Desc], work: float) -> Desc | None:
        """Return the last of some growing networks that is within the limits and, unless it is the first, the work."""
        affordable = [desc for desc in ladder[1:] if self.work(desc) <= work]
        return next(filter(self.fits, reversed([ladder[0], *affordable])), None)

    def around(self, first: Desc, rivals: Sequence[Desc], space: NetworkSpace, count: int) -> list[Desc]:
        """Return up to `count` networks of about one work: `first`, `rivals`, and then its random neighbors."""
        options = {entry["key"]: entry["range"] for entry in space.expand(Node(), None).parameters}
        found, seen, rng = [first], {fingerprint(self._layers(first))}, Random(0)
        least, most = (self.work(first) * factor for factor in _ALIKE)
        keys = (rng.sample(sorted(options), 2) for _ in range(_MOST_DRAWS))
        drawn = (first | {key: rng.choice(options[key]) for key in two} for two in keys)
        for desc in itertools.chain(rivals, drawn):
            if len(found) == count:
                break
            if (identity := fingerprint(self._layers(desc))) not in seen:
                seen.add(identity)
                found += [desc] if least <= self.work(desc) <= most and self.fits(desc) else []
        return found

    def refusal(self, smallest: Desc) -> InputError:
        """Return the error for limits that not even the smallest network meets."""
        arguments, limits, nearest = (self._layers(smallest), self._shape), self.limits, []
        if limits.exceeded(parameters=(count := measure(*arguments).parameters)):
            nearest.append(f"parameters {count}")
        if limits.exceeded(size=(size := file_bytes(*arguments, "int8_weights", self._shipment))):
            nearest.append(f"size {-(-size // 1000)}kB")
        latency = file_latency(*arguments, "float32", self._shipment, timings=3) / LATENCY_MARGIN
        if limits.exceeded(latency=latency) or not nearest:
            nearest.append(f"latency {float(f'{latency * 1.6:.2g}'):g}ms")  # so that the next timing does not refuse it
        return InputError(f"no network meets the limits; the nearest that can be met is {' and '.join(nearest)}")

    def _layers(self, desc: Desc) -> Layer:
        if (described := stored_layers(desc, self.fitted_to)) is None:
            sides = " x ".join(map(str, self._shape[1:]))
            raise InputError(f"a {desc['type']} cannot train on {sides} pixels; give sides that are multiples of 32")
        return described[0]

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self.fitted_to["input_shape"])

    @functools.cached_property
    def _shipment(self) -> Shipment:
        return Shipment.of({"id": 0, "desc": {}, "fitted_to": self.fitted_to}, end_to_end=True)
