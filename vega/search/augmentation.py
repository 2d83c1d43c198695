"""Population-based augmentation (Ho, Liang, Stoica, Abbeel and Chen, 2019)."""

from dataclasses import dataclass
from typing import ClassVar

from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node
from vega.registry.builtins import POLICY_OPERATIONS
from vega.search.vega_algorithms import PBTHpo, PbtPolicy

_RANGES = {"probability": [tenths / 10 for tenths in range(11)], "level": list(range(11))}


@dataclass(frozen=True, kw_only=True)
class PbaPolicy(PbtPolicy):
    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(no_effect="total_epochs")


@dataclass(frozen=True, kw_only=True)
class PBAHpo(PBTHpo):
    """Population-based training of `trainer.augment`, for the operations in `search_space.transformers`, or all."""

    policy: PbaPolicy = PbaPolicy()
    needs_network: ClassVar[bool] = True

    def translated(self, step: Node) -> Node:
        space, listed = step["search_space"], step["search_space"]["transformers"]
        names = _switched_on(listed) if listed.given else dict.fromkeys(POLICY_OPERATIONS, listed)
        entries = [
            Node.of({"key": f"trainer.augment.{name}.{key}", "type": "ORDINAL", "range": values}, place.origin)
            for name, place in names.items()
            for key, values in _RANGES.items()
        ]
        searched = Node((*space["hyperparameters"].items, *entries), listed.origin)
        return step.with_entries(
            {"search_space": space.without("transformers").with_entries({"hyperparameters": searched})}
        )


def _switched_on(listed: Node) -> dict[str, Node]:
    """Take names, mappings of names to true or false, or a list of either."""
    switches = [item.entries if item.is_mapping else {item.as_text: item} for item in listed.items]
    return {name: node for switch in switches for name, node in switch.items() if node.value}
