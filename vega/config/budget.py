"""The time that a run may take: `general.budget`, or else Vega's runtime quota."""

import math
from dataclasses import dataclass

from vega.config.diagnostics import Diagnostics
from vega.config.duration import parse_duration
from vega.config.node import Node, Origin
from vega.config.quota import Quota

_FLAG = "--budget"
_NONE = ("none", "off", "false", "no")


@dataclass(frozen=True)
class Budget:
    seconds: float  # infinite if the user said `none`
    node: Node
    only_search: bool = False

    @property
    def is_set(self) -> bool:
        return self.seconds < math.inf

    @property
    def is_flag(self) -> bool:
        return self.node.origin.source in (_FLAG, "--set", "overrides")


def on_resuming(budget: Budget | None, earlier_flag: float | None) -> Budget | None:
    """A resume need not repeat the flag: the remembered one beats the file, and only a new one beats it."""
    if not earlier_flag or (budget and budget.is_flag):
        return budget
    return Budget(earlier_flag, Node(None, Origin(_FLAG)))


def read_budget(general: Node, quota: Quota, diagnostics: Diagnostics) -> Budget | None:
    node = general["budget"]
    if node.given:
        with diagnostics.blaming(node):
            return Budget(math.inf if node.as_text.lower() in _NONE else parse_duration(node.as_text), node)
    elif quota.runtime_hours:
        return Budget(quota.runtime_hours * 3600, general["quota"], quota.only_search)
    return None
