"""A `search_space` section to a space."""

import graphlib
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

from vega.config.binding import build, expect_mapping
from vega.config.findings import Findings, suggestion
from vega.config.node import Node
from vega.config.scalars import as_number, parse_scalar
from vega.config.values import Fraction
from vega.search.parameter_reader import ParameterSettings
from vega.search.parameters import Choice, Interval, Parameter, same
from vega.search.space import Condition, Sample, Space

MAX_PARAMETERS = 500


@dataclass(frozen=True, kw_only=True)
class SpaceSettings:
    type: str = "SearchSpace"
    hyperparameters: Node
    condition: Node
    forbidden: Node
    prune_ratio: Fraction = 0.2


@dataclass(frozen=True, kw_only=True)
class ConditionSettings:
    key: str = ""  # only a label
    child: str
    parent: str
    type: Literal["EQUAL", "NOT_EQUAL", "IN"]
    range: Node


class SpaceReader:
    """Reads what it can, so that one bad parameter does not hide the other mistakes."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._parameters: dict[str, Parameter] = {}
        self.entries: dict[str, Node] = {}  # where each key is declared, broken or not

    def read(self, section: Node, elsewhere: tuple[str, ...] = ()) -> Space | None:
        settings = build(SpaceSettings, section, self._findings, elsewhere=elsewhere)
        if settings is None:
            return None
        declared = settings.hyperparameters
        if not declared.is_list or not 1 <= len(declared.items) <= MAX_PARAMETERS:
            self._findings.error(declared, f"needs a list of 1 to {MAX_PARAMETERS} entries, each {{key, type, range}}")
            return None
        for entry in declared.items:
            self._parameter(entry, settings.prune_ratio)
        conditions: dict[str, list[Condition]] = {}
        for entry in settings.condition.items:
            if found := self._condition(entry):
                conditions.setdefault(found[0], []).append(found[1])
        rules = tuple(filter(None, map(self._rule, settings.forbidden.items)))
        try:
            order = self._parents_first(conditions)
        except graphlib.CycleError as error:
            self._findings.error(settings.condition, f"the conditions form a cycle: {' -> '.join(error.args[1])}")
            return None
        space = Space({key: self._parameters[key] for key in order}, conditions, rules)
        with self._findings.blaming(settings.forbidden):
            space.draw(Random(0))
            return space
        return None

    def _parameter(self, entry: Node, prune_ratio: float) -> None:
        key = entry["key"].as_text
        if key in self.entries and entry["key"].given:
            self._findings.error(entry["key"], f"'{key}' is already declared at {self.entries[key].origin}")
            return
        self.entries[key] = entry
        if settings := build(ParameterSettings, entry, self._findings):
            with self._findings.blaming(entry):
                self._parameters[settings.key] = settings.parameter(prune_ratio)

    def _known(self, key: str, node: Node) -> bool:
        if key not in self.entries:
            self._findings.error(node, f"'{key}' is not a hyperparameter{suggestion(key, self.entries)}")
        return key in self._parameters

    def _condition(self, entry: Node) -> tuple[str, Condition] | None:
        settings = build(ConditionSettings, entry, self._findings)
        if not settings or not all([self._known(getattr(settings, r), entry[r]) for r in ("child", "parent")]):  # noqa: C419
            return None
        items = settings.range.items
        if settings.type == "IN" and isinstance(self._parameters[settings.parent], Interval):
            ends = [number for item in items if (number := as_number(item.value)) is not None]
            if len(ends) == len(items) == 2 and ends[0] <= ends[1]:
                return settings.child, Condition(settings.parent, tuple(ends), interval=True)
            self._findings.error(settings.range, "IN takes [low, high] when the parent is a number")
        elif not items or (settings.type == "EQUAL" and len(items) > 1):
            self._findings.error(settings.range, "EQUAL takes exactly one value, and IN or NOT_EQUAL one or more")
        else:
            values = tuple(self._value_of(settings.parent, item) for item in items)
            return settings.child, Condition(settings.parent, values, negated=settings.type == "NOT_EQUAL")
        return None

    def _rule(self, entry: Node) -> Sample | None:
        if not expect_mapping(entry, self._findings) or not all([self._known(k, n) for k, n in entry.entries.items()]):  # noqa: C419
            return None
        return {key: self._value_of(key, node) for key, node in entry.entries.items()}

    def _value_of(self, key: str, node: Node) -> Any:
        """Return the parameter's own spelling of a value, and complain if it can never have it."""
        parameter, value = self._parameters[key], node.plain()
        if isinstance(parameter, Choice):
            for read in (lambda choice: choice, _unquoted):
                for choice in parameter.choices:
                    if same(read(choice), read(value)):
                        return choice
            hint = suggestion(node.as_text, map(str, parameter.choices))
            self._findings.error(node, f"'{key}' is never {node.as_text}{hint}")
        elif isinstance(parameter, Interval):
            value = as_number(value)
            if value is None or not parameter.low <= value <= parameter.high:
                self._findings.error(
                    node, f"'{key}' is never {node.as_text}: it is {parameter.low} to {parameter.high}"
                )
        return value

    def _parents_first(self, conditions: dict[str, list[Condition]]) -> list[str]:
        parents = {key: [condition.parent for condition in conditions.get(key, [])] for key in self._parameters}
        graphlib.TopologicalSorter(parents).prepare()
        order: dict[str, None] = {}

        def place(key: str) -> None:
            for parent in parents[key]:
                if parent not in order:
                    place(parent)
            order.setdefault(key)

        for key in parents:  # otherwise as declared, which is the order of a grid's axes
            place(key)
        return list(order)


def _unquoted(value: Any) -> Any:
    return parse_scalar(value.lower()) if isinstance(value, str) else value
