"""What the samples of a space make of the step's network, found without training or data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from vega.config.findings import ConfigError, Findings
from vega.config.node import Node
from vega.networks.blueprint import Blueprint, Compressed, Custom, describe_layers, is_described, plan_network
from vega.networks.fingerprint import fingerprint
from vega.networks.layers import DataShape
from vega.networks.mark_finder import marks_of
from vega.networks.marks import CHOICES_KEY
from vega.networks.precision import precision_costs
from vega.registry import ClassFactory, ClassType
from vega.report.records import Metrics
from vega.search.plugin import space_method
from vega.search.problem import SearchProblem
from vega.search.space import Sample, sample_key
from vega.trainer.recipe import Candidate, compose_desc


def network_part(sample: Sample) -> Sample:
    return {key: value for key, value in sample.items() if key.partition(".")[0] == "network"}


def users_describer(section: Node) -> Callable[[Sample], Any] | None:
    """Return the `to_desc` of the step's search space, if that is a user's class with one."""
    name = section["search_space"]["type"]
    if not (name.given and ClassFactory.is_exists(ClassType.SEARCHSPACE, name.as_text)):
        return None
    maker = ClassFactory.get_cls(ClassType.SEARCHSPACE, name.as_text)
    return space_method(maker, "to_desc") if hasattr(maker, "to_desc") else None


@dataclass(frozen=True)
class _Known:
    identity: str
    size: Metrics | None = None


class SampledNetworks:
    def __init__(self, section: Node, shape: DataShape) -> None:
        self._section, self._shape = section, shape
        self._known: dict[str, _Known] = {}

    def blueprint(self, sample: Sample, findings: Findings) -> Blueprint | None:
        return plan_network(desc, findings) if (desc := self.desc(sample)).given else None

    def desc(self, sample: Sample) -> Node:
        return compose_desc(self._section, Candidate.of("sample", network_part(sample), {}).hps)

    def posed(self, problem: SearchProblem) -> SearchProblem:
        return replace(problem, identity=self.identity, network=lambda s: self.desc(s).plain() or {}, size=self.size)

    def identity(self, sample: Sample) -> str:
        """Equal for two encodings of one network, with equal other values."""
        if not (network := network_part(sample)):
            return sample_key(sample)
        others = {key: value for key, value in sample.items() if key not in network}
        return sample_key(others | {"network": self._look_at(network).identity})

    def size(self, sample: Sample) -> Metrics | None:
        return self._look_at(network_part(sample)).size

    def _look_at(self, network: Sample) -> _Known:
        if (key := sample_key(network)) not in self._known:
            self._known[key] = self._work_out(network) or _Known(key)
        return self._known[key]

    def _work_out(self, network: Sample) -> _Known | None:
        findings = Findings()
        if (blueprint := self.blueprint(network, findings)) is None:
            return None
        try:
            if isinstance(blueprint, Custom) and blueprint.choices:
                met = marks_of(blueprint, self._shape)
                chosen = {name: value for name, value in blueprint.choices.items() if name in met}
                return _Known(sample_key(blueprint.node.plain() | {CHOICES_KEY: chosen}))
            if not is_described(blueprint):
                return None
            layer, size = describe_layers(blueprint, self._shape)
        except ConfigError:
            return None  # its trial will say why
        costs: Metrics = {"parameters": size.parameters, "macs": size.macs}
        costs |= precision_costs(layer, self._shape.input_shape or ()) if isinstance(blueprint, Compressed) else {}
        # A key that the network does not read may be meant for a callback.
        return _Known(sample_key(network) if findings.problems else fingerprint(layer), costs)
