"""What a run may use: `general.quota`, as a string of clauses or as Vega's older mapping, and `general.budget`."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from vega.config.binding import Count, NonNegative, Positive, build
from vega.config.diagnostics import Diagnostics, suggestion
from vega.config.dialect import Treatment, vega_keys
from vega.config.limits import Bound, parse_bound, parse_budget, split_clauses
from vega.config.node import Node, Origin
from vega.errors import InputError

_NAMES = ("parameters", "macs", "params", "flops", "latency", "device_latency")
_MEASURES = {name: name for name in _NAMES} | {"host_latency": "latency"}
_BUDGET_FLAG = "--budget"
_Range = NonNegative | tuple[NonNegative, NonNegative] | None


@dataclass(frozen=True, kw_only=True)
class Quota:
    """The limits of `general.quota`, on the networks that are tried and on the steps that try them."""

    bounds: tuple[Bound, ...] = ()  # on a network, before it is trained
    model_valid: bool = False  # skip networks that cannot be built and run
    target: tuple[str, float] | None = None  # a metric, and the value at which a search has done enough
    target_mode: Literal["min", "max"] | None = None  # only needed where the metric's direction is not known
    hours: dict[str, float] = field(default_factory=dict)  # by step
    trials: dict[str, int] = field(default_factory=dict)  # by step
    runtime_hours: float | None = None  # of the whole pipeline
    only_search: bool = False  # `runtime_hours` counts only the search steps

    @property
    def counted(self) -> tuple[Bound, ...]:
        """The bounds that can be checked by counting, without timing a network."""
        return tuple(bound for bound in self.bounds if not bound.name.endswith("latency"))

    @property
    def screens_networks(self) -> bool:
        """Whether each network must be measured before it gets a trial."""
        return bool(self.bounds) or self.model_valid


@dataclass(frozen=True)
class Budget:
    """The wall-clock time that a run may take."""

    seconds: float  # infinite if the user said `none`
    node: Node  # where it was given
    only_search: bool = False

    @property
    def is_set(self) -> bool:
        """Whether there is a time limit at all."""
        return self.seconds < math.inf

    @property
    def is_flag(self) -> bool:
        """Whether the budget came from the command line or a call's arguments, and not from the file."""
        return self.node.origin.source in (_BUDGET_FLAG, "--set", "overrides")


@dataclass(frozen=True, kw_only=True)
class _Restrict:
    """The keys of `quota.restrict`. A lone number is an upper limit."""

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
    """The keys of `quota.target`, where `type` names a metric."""

    type: str | None = None
    value: float | None = None
    mode: Literal["min", "max"] | None = None


@dataclass(frozen=True, kw_only=True)
class _Strategy:
    """The keys of `quota.strategy`, with the runtime in hours."""

    runtime: Positive | None = None
    only_search: bool = False


@dataclass(frozen=True, kw_only=True)
class _Mapping:
    """The keys of `general.quota` in its form as a mapping."""

    runtime: Positive | None = None
    strategy: _Strategy = _Strategy()
    restrict: _Restrict = field(default_factory=_Restrict)
    target: _Target = _Target()

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys("filter_rules", unsupported="affinity")


def read_quota(node: Node, diagnostics: Diagnostics) -> Quota:
    """Read `general.quota` in either form, and report its mistakes."""
    if isinstance(node.value, str):
        with diagnostics.blaming(node):
            return _from_clauses(split_clauses(node.value) if node.value.strip() else [])
        return Quota()
    mapping = build(_Mapping, node, diagnostics) or _Mapping()
    restrict, target = mapping.restrict, mapping.target
    bounds = []
    for name in _MEASURES:
        if (limit := getattr(restrict, name, None)) is not None:
            low, high = limit if isinstance(limit, tuple) else (0, limit)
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
    bounds = []
    hours = None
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


def read_budget(general: Node, quota: Quota, diagnostics: Diagnostics) -> Budget | None:
    """Return `general.budget`, or else the quota's runtime as a budget, or None if there is neither."""
    node = general["budget"]
    if node.given:
        with diagnostics.blaming(node):
            return Budget(parse_budget(node.as_text), node)
    elif quota.runtime_hours:
        return Budget(quota.runtime_hours * 3600, general["quota"], quota.only_search)
    return None


def budget_on_resume(budget: Budget | None, earlier_flag: float | None) -> Budget | None:
    """Return a resumed run's budget. The flag of an earlier run beats the file, and a new flag beats both."""
    if not earlier_flag or (budget and budget.is_flag):
        return budget
    return Budget(earlier_flag, Node(None, Origin(_BUDGET_FLAG)))
