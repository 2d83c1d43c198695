"""Limits written as text, such as `params < 900 and flops in [0.1, 0.2]`. They are parsed, never evaluated."""

import math
import re
from dataclasses import dataclass
from typing import Any

from vega.config.scalars import as_number
from vega.errors import InputError

_COMPARISON = re.compile(r"(\w+)\s*([<>]=?)\s*(\S+)")
_INTERVAL = re.compile(r"(\w+)\s+in\s*\[([^,]*),([^,]*)\]", re.IGNORECASE)


@dataclass(frozen=True)
class Bound:
    name: str
    text: str
    low: float = -math.inf
    high: float = math.inf
    strict: bool = False

    def excess(self, value: float) -> float:
        """Return how far a value is outside; negative inside."""
        return max(self.low - value, value - self.high)

    def holds(self, value: Any) -> bool:
        if not isinstance(value, int | float) or not math.isfinite(value):
            return False
        return self.excess(value) < 0 if self.strict else self.excess(value) <= 0


def split_clauses(text: str) -> list[str]:
    return [clause.strip() for clause in re.split(r"\band\b", text, flags=re.IGNORECASE)]


def parse_bound(clause: str) -> Bound:
    if (match := _COMPARISON.fullmatch(clause)) and (limit := as_number(match[3])) is not None:
        low, high = (-math.inf, limit) if match[2][0] == "<" else (limit, math.inf)
        return Bound(match[1], clause, low, high, strict=len(match[2]) == 1)
    if match := _INTERVAL.fullmatch(clause):
        first, last = as_number(match[2]), as_number(match[3])
        if first is not None and last is not None and first <= last:
            return Bound(match[1], clause, first, last)
    raise InputError(
        f"cannot read {clause[:80]!r}; write 'name < number', 'name > number' or 'name in [low, high]', joined by 'and'"
    )
