"""Reading `trainer.augment`: operations, each with a probability and a level."""

from dataclasses import dataclass

from vega.config.binding import build, expect_mapping
from vega.config.findings import Findings, suggestion
from vega.config.node import Node
from vega.config.values import Fraction
from vega.datasets.augmentations import Cutout
from vega.datasets.operations import Level, Policy
from vega.registry import ClassFactory, ClassType
from vega.registry.builtins import POLICY_OPERATIONS


@dataclass(frozen=True, kw_only=True)
class _Entry:
    probability: Fraction = 0.5
    level: Level = 5


def read_policy(section: Node, findings: Findings) -> Policy | None:
    entries = []
    for name, node in sorted(section.entries.items()) if expect_mapping(section, findings) else ():
        if name not in POLICY_OPERATIONS:
            findings.error(node, f"there is no operation '{name}'{suggestion(name, POLICY_OPERATIONS)}")
        elif entry := build(_Entry, node, findings):
            kind = ClassFactory.get_cls(ClassType.TRANSFORM, name)
            operation = Cutout(length=round(entry.level)) if name == "Cutout" else kind(level=entry.level)
            entries.append((operation, entry.probability))
    return Policy(entries) if entries else None
