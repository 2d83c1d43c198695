"""Measures a search's networks without training them, to enforce the quota and to spot duplicates."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from vega.config.diagnostics import ConfigError, Diagnostics, raising
from vega.config.node import Node
from vega.config.quota import Quota
from vega.errors import InputError, describe
from vega.execution.journal import network_part
from vega.networks.layers import DataShape
from vega.networks.mark_finder import marks_of
from vega.networks.marks import CHOICES_KEY
from vega.networks.measure import fingerprint, precision_costs
from vega.networks.spec import Compressed, Custom, NetworkSpec, describe_layers, is_described, plan_network
from vega.report.records import Metrics
from vega.report.text import show_value
from vega.search.space import MAX_DRAWS, Sample, Space, sample_key
from vega.search.strategy import SearchProblem
from vega.trainer.cache import Cache
from vega.trainer.job import Role
from vega.trainer.planning import plan_trial
from vega.trainer.trial_config import Candidate, compose_desc, resolve

_PATIENCE_SECONDS = 30
SIZE_SCORES = ("parameters", "macs")
Measurements = dict[str, Metrics | str]  # by sample: its untrained network's metrics, or why it has none


class QuotaFilter:
    """Keeps networks that break `general.quota` from costing a trial, by measuring them untrained."""

    def __init__(self, quota: Quota, section: Node, cache: Cache, measured: Measurements | None = None) -> None:
        """`measured` keeps the results between filters, so that they can outlive `cache`, which holds the data."""
        self._quota, self._section, self._cache = quota, section, cache
        self._measured = {} if measured is None else measured

    def admits(self, sample: Sample, desc: Mapping[str, object] | None) -> bool:
        """Tell whether a sample's network, or else the one that `desc` describes, is within the quota."""
        if not self._quota.screens_networks:
            return True
        # Sizes are tested first, so that a network which is too large is not timed.
        counted = self._quota.counted
        for bounds in [counted, self._quota.bounds] if counted else [self._quota.bounds]:
            found = self.measure(sample, {bound.name for bound in bounds}, desc)
            if isinstance(found, str) or not all(bound.holds(found[bound.name]) for bound in bounds):
                return False
        return True

    def require_any(self, space: Space, smallest: Sample | None = None) -> None:
        """Raise InputError, with the ranges measured, if neither `smallest` nor any random draw meets the quota."""
        if smallest is not None and self.admits(smallest, None):
            return
        rng, deadline = Random(0), time.monotonic() + _PATIENCE_SECONDS
        for _ in range(MAX_DRAWS):
            if self.admits(space.draw(rng), None):
                return
            if time.monotonic() > deadline:
                break
        measured = [found for found in self._measured.values() if isinstance(found, dict)]
        if not measured:
            raise InputError(f"no network of the space can be measured: {next(iter(self._measured.values()))}")
        spans = []
        for bound in self._quota.bounds:
            if values := [found[bound.name] for found in measured if bound.name in found]:
                span = f"{show_value(min(values))} to {show_value(max(values))}"
                spans.append(f"{sum(map(bound.holds, values))} meet '{bound.text}' (they have {span})")
        drawn = f"{len(measured):,} networks drawn from the space"
        raise InputError(f"none of {drawn} is within the quota: {', '.join(spans)}")

    def measure(self, sample: Sample, names: set[str], desc: Mapping[str, object] | None = None) -> Metrics | str:
        """Return the metrics `names`, and perhaps more, of a sample's untrained network, or a text with the error."""
        shaping = {key: value for key, value in sample.items() if key.startswith(("network", "dataset"))}
        known = self._measured.get(key := sample_key({"hps": shaping, "desc": desc}))
        if known is None or (isinstance(known, dict) and not names <= known.keys()):
            try:
                with raising() as diagnostics:
                    candidate = Candidate.of("quota", shaping, desc or {})
                    plan = plan_trial(resolve(self._section, candidate, Role.SEARCH), diagnostics)
                assert plan is not None
                self._measured[key] = (known or {}) | plan.measure(names, self._cache)
            except Exception as error:
                self._measured[key] = describe(error)
        return self._measured[key]


@dataclass(frozen=True)
class _Facts:
    """A fingerprint of a network, and its size if that can be counted from its description."""

    identity: str
    size: Metrics | None = None


class SampledNetworks:
    """Tells which network each sample of a space makes, from descriptions alone and without data."""

    def __init__(self, section: Node, shape: DataShape) -> None:
        self._section, self._shape = section, shape
        self._known: dict[str, _Facts] = {}
        self._built: list[Any] = []

    def spec(self, sample: Sample, diagnostics: Diagnostics) -> NetworkSpec | None:
        """Return the checked description of a sample's network, or None if it has none or a faulty one."""
        return plan_network(desc, diagnostics) if (desc := self.desc(sample)).given else None

    def desc(self, sample: Sample) -> Node:
        """Return the step's `model_desc` with a sample's values in place."""
        return compose_desc(self._section, Candidate.of("sample", network_part(sample), {}).hps)

    def posed(self, problem: SearchProblem) -> SearchProblem:
        """Return the problem with its `identity`, `network` and `size` functions supplied by this object."""
        return replace(problem, identity=self.identity, network=lambda s: self.desc(s).plain() or {}, size=self.size)

    def identity(self, sample: Sample) -> str:
        """Return a key that two samples share if they make the same network and agree in all else."""
        if not (network := network_part(sample)):
            return sample_key(sample)
        others = {key: value for key, value in sample.items() if key not in network}
        return sample_key(others | {"network": self._facts_of(network).identity})

    def size(self, sample: Sample) -> Metrics | None:
        """Return the parameters and MACs of a sample's network, or None if only building it would tell."""
        return self._facts_of(network_part(sample)).size

    def _facts_of(self, network: Sample) -> _Facts:
        if (key := sample_key(network)) not in self._known:
            self._known[key] = self._work_out(network) or _Facts(key)
        return self._known[key]

    def _weight_bits(self, spec: Compressed) -> float:
        """Return the mean bits of the weights of a user's own module, which is built only once."""
        from vega.networks.assembly import build_module
        from vega.networks.quantization import mean_weight_bits

        self._built = self._built or [build_module(spec, self._shape)]
        return mean_weight_bits(self._built[0], spec.how.nbit_w_list)

    def _work_out(self, network: Sample) -> _Facts | None:
        diagnostics = Diagnostics()
        if (spec := self.spec(network, diagnostics)) is None:
            return None
        try:
            if isinstance(spec, Custom) and spec.choices:
                met = marks_of(spec, self._shape)
                chosen = {name: value for name, value in spec.choices.items() if name in met}
                return _Facts(sample_key(spec.node.plain() | {CHOICES_KEY: chosen}))
            if isinstance(spec, Compressed) and not is_described(spec) and spec.how.nbit_w_list:
                return _Facts(sample_key(network), {"weight_bits": self._weight_bits(spec)})
            if not is_described(spec):
                return None
            layer, size = describe_layers(spec, self._shape)
        except ConfigError:
            return None  # its trial will say why
        costs: Metrics = {"parameters": size.parameters, "macs": size.macs}
        costs |= precision_costs(layer, self._shape.input_shape or ()) if isinstance(spec, Compressed) else {}
        # A key that the network does not read may be meant for a callback.
        return _Facts(sample_key(network) if diagnostics.problems else fingerprint(layer), costs)
