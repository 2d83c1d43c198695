"""`general.quota`, as a string of clauses or as Vega's older mapping.

Limits written as text, such as `params < 900 and flops in [0.1, 0.2]`. They are parsed, never evaluated.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from vega.config.binding import Count, NonNegative, Positive, build
from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node
from vega.config.reader import as_number
from vega.errors import InputError

_COMPARISON = re.compile(r"(\w+)\s*([<>]=?)\s*(\S+)")
_INTERVAL = re.compile(r"(\w+)\s+in\s*\[([^,]*),([^,]*)\]", re.IGNORECASE)
_NAMES = ("parameters", "macs", "params", "flops", "latency", "device_latency")
_MEASURES = {name: name for name in _NAMES} | {"host_latency": "latency"}
_Range = NonNegative | tuple[NonNegative, NonNegative] | None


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


@dataclass(frozen=True, kw_only=True)
class Quota:
    bounds: tuple[Bound, ...] = ()  # on a network, before it is trained
    model_valid: bool = False
    target: tuple[str, float] | None = None
    target_mode: Literal["min", "max"] | None = None  # only needed where the metric's direction is not known
    hours: dict[str, float] = field(default_factory=dict)  # by step
    trials: dict[str, int] = field(default_factory=dict)
    runtime_hours: float | None = None  # of the whole pipeline
    only_search: bool = False  # or else of its searches alone

    @property
    def counted(self) -> tuple[Bound, ...]:
        """The bounds that need no timing."""
        return tuple(bound for bound in self.bounds if not bound.name.endswith("latency"))

    @property
    def screens_networks(self) -> bool:
        return bool(self.bounds) or self.model_valid


@dataclass(frozen=True, kw_only=True)
class _Restrict:
    parameters: _Range = None
    macs: _Range = None
    params: _Range = None
    flops: _Range = None
    latency: _Range = None
    model_valid: bool = False
    duration: dict[str, Positive] = field(default_factory=dict)
    trials: dict[str, Count] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class _Target:
    type: str | None = None
    value: float | None = None
    mode: Literal["min", "max"] | None = None


@dataclass(frozen=True, kw_only=True)
class _Strategy:
    runtime: Positive | None = None
    only_search: bool = False


@dataclass(frozen=True, kw_only=True)
class _Mapping:
    runtime: Positive | None = None
    strategy: _Strategy = _Strategy()
    restrict: _Restrict = field(default_factory=_Restrict)
    target: _Target = _Target()

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys("filter_rules", unsupported="affinity")


def read_quota(node: Node, diagnostics: Diagnostics) -> Quota:
    if isinstance(node.value, str):
        with diagnostics.blaming(node):
            return _from_clauses(split_clauses(node.value) if node.value.strip() else [])
        return Quota()
    mapping = build(_Mapping, node, diagnostics) or _Mapping()
    restrict, target, bounds = mapping.restrict, mapping.target, []
    for name in (name for name in _MEASURES if getattr(restrict, name, None) is not None):
        low, high = limit if isinstance(limit := getattr(restrict, name), tuple) else (0, limit)
        with diagnostics.blaming(node["restrict"][name]):
            bounds.append(parse_bound(f"{name} in [{low:.15g}, {high:.15g}]"))
    if (target.type is None) != (target.value is None):
        diagnostics.error(node["target"], "needs both a metric's name in 'type' and a 'value'")
    return Quota(
        bounds=tuple(bounds),
        model_valid=restrict.model_valid,
        target=(target.type, target.value) if target.type and target.value is not None else None,
        target_mode=target.mode,
        hours=restrict.duration,
        trials=restrict.trials,
        runtime_hours=mapping.strategy.runtime or mapping.runtime,
        only_search=mapping.strategy.only_search,
    )


def _from_clauses(clauses: list[str]) -> Quota:
    bounds, hours = [], None
    for clause in (clause for clause in clauses if clause.lower() != "model_valid"):
        if clause.lower().startswith("affinity"):
            raise InputError("Vega's 'affinity' quota is not in this version")
        bound = parse_bound(clause)
        if bound.name.lower() == "runtime":
            if bound.low > 0 or bound.high <= 0:
                raise InputError(f"write {clause!r} as 'runtime < hours', with a number above 0")
            hours = bound.high
            continue
        if (name := _MEASURES.get(bound.name.lower())) is None:
            raise InputError(f"there is no quota on '{bound.name}'{suggestion(bound.name, [*_MEASURES, 'runtime'])}")
        bounds.append(Bound(name, bound.text, bound.low, bound.high, bound.strict and not name.endswith("latency")))
    return Quota(bounds=tuple(bounds), model_valid="model_valid" in map(str.lower, clauses), runtime_hours=hours)
