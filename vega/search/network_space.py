"""A search space that is written in a few options, and spells itself out for the step's network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vega.config.dotted import nest
from vega.config.findings import refusal
from vega.config.node import Node, typed
from vega.networks.layers import DataShape
from vega.search.space import Sample

OWN_KEYS = ("type", "hyperparameters", "condition", "forbidden")  # a user may add to what a space spells out


class NeedsData(Exception):
    """The space cannot be spelt out in a check that reads no data."""


@dataclass(frozen=True)
class Spelling:
    """All keys are relative to the network."""

    parameters: list[dict[str, Any]]
    places: dict[str, Any] = field(default_factory=dict)  # the lists that the parameters index
    forbidden: list[Sample] = field(default_factory=list)


def categories(key: str, values: Iterable[Any]) -> dict[str, Any]:
    return {"key": key, "type": "CATEGORY", "range": list(values)}


def levels(key: str, values: Iterable[Any]) -> dict[str, Any]:
    return {"key": key, "type": "ORDINAL", "range": sorted(values)}


class NetworkSpace(ABC):
    """Its fields are its keys in `search_space`. What is not searched is set in `model.model_desc`."""

    networks: ClassVar[tuple[str, ...]] = ()  # that it can search, the usual one first; none for any

    @abstractmethod
    def spell(self, network: Node, data: DataShape | None) -> Spelling: ...

    def spelt_into(self, step: Node, data: DataShape | None) -> Node:
        desc, prefix = typed(step["model"]["model_desc"]), ""
        network = desc
        if self.networks:
            prefix, network = unwrapped(desc)
            if not network["type"].given:
                network = network.with_entries({"type": Node(self.networks[0], step["search_space"].origin)})
            elif network["type"].as_text.lower() not in map(str.lower, self.networks):
                raise refusal(network["type"].origin, f"{type(self).__name__} searches {self.networks[0]}")
            desc = desc.with_path(prefix.rstrip("."), network) if prefix else network
        return with_spelling(step.with_path("model.model_desc", desc), self.spell(network, data), prefix)


def unwrapped(desc: Node) -> tuple[str, Node]:
    """Return the network inside a list of one module, and the prefix of its keys."""
    names = [item.as_text for item in desc["modules"].items]
    return (f"{names[0]}.", typed(desc[names[0]])) if len(names) == 1 else ("", desc)


def with_spelling(step: Node, spelling: Spelling, prefix: str = "") -> Node:
    """Add to the step's own hyperparameters, of which one with the same key wins."""
    own, origin = step["search_space"], step["search_space"].origin
    taken = {entry["key"].as_text for entry in own["hyperparameters"].items}
    parameters = [entry | {"key": f"network.{prefix}{entry['key']}"} for entry in spelling.parameters]
    rules = [{f"network.{prefix}{key}": value for key, value in rule.items()} for rule in spelling.forbidden]
    added = {
        "hyperparameters": [entry for entry in parameters if entry["key"] not in taken],
        "forbidden": [rule for rule in rules if not taken & rule.keys()],
        "condition": [],
    }
    lists = {key: (*own[key].items, *(Node.of(entry, origin) for entry in more)) for key, more in added.items()}
    space = Node({key: Node(members, origin.below(key)) for key, members in lists.items()}, origin)
    places = Node.of(nest({f"{prefix}{key}": value for key, value in spelling.places.items()}), origin)
    desc = typed(step["model"]["model_desc"])
    desc = Node(desc.merged(places).value, desc.origin)
    return step.with_entries({"search_space": space, "model": step["model"].with_entries({"model_desc": desc})})
