"""`general.quota`, as a string of clauses or as Vega's older mapping."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from vega.config.binding import build
from vega.config.bounds import Bound, parse_bound, split_clauses
from vega.config.dialect import Treatment, vega_keys
from vega.config.findings import Findings, suggestion
from vega.config.node import Node
from vega.config.values import Count, NonNegative, Positive
from vega.errors import InputError

_NAMES = ("parameters", "macs", "params", "flops", "latency", "device_latency")
_MEASURES = {name: name for name in _NAMES} | {"host_latency": "latency"}
_Range = NonNegative | tuple[NonNegative, NonNegative] | None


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


def read_quota(node: Node, findings: Findings) -> Quota:
    if isinstance(node.value, str):
        with findings.blaming(node):
            return _from_clauses(split_clauses(node.value) if node.value.strip() else [])
        return Quota()
    mapping = build(_Mapping, node, findings) or _Mapping()
    restrict, target, bounds = mapping.restrict, mapping.target, []
    for name in (name for name in _MEASURES if getattr(restrict, name, None) is not None):
        low, high = limit if isinstance(limit := getattr(restrict, name), tuple) else (0, limit)
        with findings.blaming(node["restrict"][name]):
            bounds.append(parse_bound(f"{name} in [{low:.15g}, {high:.15g}]"))
    if (target.type is None) != (target.value is None):
        findings.error(node["target"], "needs both a metric's name in 'type' and a 'value'")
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
