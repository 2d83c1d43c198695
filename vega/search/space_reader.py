"""Reading a `search_space` section into a `Space`, and reporting its mistakes."""

import graphlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Literal

from vega.config.binding import Count, Fraction, build, expect_mapping
from vega.config.diagnostics import Diagnostics, raising, suggestion
from vega.config.node import Node, Origin
from vega.config.reader import as_number, parse_scalar
from vega.errors import SettingError
from vega.search.parameters import Arrangement, Bits, Choice, Half, Interval, Parameter, same
from vega.search.space import Condition, Sample, Space, sample_key

_MAX_PARAMETERS = 500
_MAX_BITS = 100_000
_MAX_NODES = 300
_MAX_ARRANGED = 100
_MAX_INTEGER = 2**53

_TypeName = Literal[
    "CATEGORY", "ORDINAL", "BOOL", "INT", "INT_EXP", "FLOAT", "FLOAT_EXP", "BINARY_CODE", "HALF", "ADJACENCY_LIST"
]


def read_space(section: Mapping[str, object]) -> Space:
    """Return the space of a plain `search_space` section, whose other keys are ignored. Raise ConfigError."""
    with raising() as diagnostics:
        space = SpaceReader(diagnostics).read(Node.of(section, Origin(path="search_space")), elsewhere=tuple(section))
    assert space is not None
    return space


class SpaceReader:
    """Parses a `search_space` section, and carries on after a bad hyperparameter so as to report every mistake."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._parameters: dict[str, Parameter] = {}
        self.entries: dict[str, Node] = {}  # where each key is declared, broken or not

    def read(self, section: Node, elsewhere: tuple[str, ...] = ()) -> Space | None:
        """Return the space of the valid hyperparameters, or None. `elsewhere` are keys that other code reads."""
        if (settings := build(_SpaceSettings, section, self._diagnostics, elsewhere=elsewhere)) is None:
            return None
        declared = settings.hyperparameters
        if not declared.is_list or not 1 <= len(declared.items) <= _MAX_PARAMETERS:
            message = f"needs a list of 1 to {_MAX_PARAMETERS} entries, each {{key, type, range}}"
            self._diagnostics.error(declared, message)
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
            self._diagnostics.error(settings.condition, f"the conditions form a cycle: {' -> '.join(error.args[1])}")
            return None
        space = Space({key: self._parameters[key] for key in order}, conditions, rules)
        with self._diagnostics.blaming(settings.forbidden):
            space.draw(Random(0))
            return space
        return None

    def _parameter(self, entry: Node, prune_ratio: float) -> None:
        key = entry["key"].as_text
        if key in self.entries and entry["key"].given:
            self._diagnostics.error(entry["key"], f"'{key}' is already declared at {self.entries[key].origin}")
            return
        self.entries[key] = entry
        if settings := build(_ParameterSettings, entry, self._diagnostics):
            with self._diagnostics.blaming(entry):
                self._parameters[settings.key] = settings.parameter(prune_ratio)

    def _known(self, key: str, node: Node) -> bool:
        if key not in self.entries:
            self._diagnostics.error(node, f"'{key}' is not a hyperparameter{suggestion(key, self.entries)}")
        return key in self._parameters

    def _condition(self, entry: Node) -> tuple[str, Condition] | None:
        if (settings := build(_ConditionSettings, entry, self._diagnostics)) is None:
            return None
        are_known = [self._known(settings.child, entry["child"]), self._known(settings.parent, entry["parent"])]
        if not all(are_known):
            return None
        items = settings.range.items
        if settings.type == "IN" and isinstance(self._parameters[settings.parent], Interval):
            ends = [number for item in items if (number := as_number(item.value)) is not None]
            if len(ends) == len(items) == 2 and ends[0] <= ends[1]:
                return settings.child, Condition(settings.parent, tuple(ends), interval=True)
            self._diagnostics.error(settings.range, "IN takes [low, high] when the parent is a number")
        elif not items or (settings.type == "EQUAL" and len(items) > 1):
            self._diagnostics.error(settings.range, "EQUAL takes exactly one value, and IN or NOT_EQUAL one or more")
        else:
            values = tuple(self._value_of(settings.parent, item) for item in items)
            return settings.child, Condition(settings.parent, values, negated=settings.type == "NOT_EQUAL")
        return None

    def _rule(self, entry: Node) -> Sample | None:
        if not expect_mapping(entry, self._diagnostics):
            return None
        are_known = [self._known(key, node) for key, node in entry.entries.items()]  # each reports its own mistake
        if not all(are_known):
            return None
        return {key: self._value_of(key, node) for key, node in entry.entries.items()}

    def _value_of(self, key: str, node: Node) -> object:
        """Return the parameter's own spelling of a value, and complain if it can never have it."""
        parameter, value = self._parameters[key], node.plain()
        if isinstance(parameter, Choice):
            for read in (lambda choice: choice, _unquoted):
                for choice in parameter.choices:
                    if same(read(choice), read(value)):
                        return choice
            hint = suggestion(node.as_text, map(str, parameter.choices))
            self._diagnostics.error(node, f"'{key}' is never {node.as_text}{hint}")
        elif isinstance(parameter, Interval):
            value = as_number(value)
            if value is None or not parameter.low <= value <= parameter.high:
                span = f"{parameter.low} to {parameter.high}"
                self._diagnostics.error(node, f"'{key}' is never {node.as_text}: it is {span}")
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


@dataclass(frozen=True, kw_only=True)
class _SpaceSettings:
    """The keys of the `search_space` section."""

    type: str = "SearchSpace"
    hyperparameters: Node
    condition: Node
    forbidden: Node
    prune_ratio: Fraction = 0.2


@dataclass(frozen=True, kw_only=True)
class _ConditionSettings:
    """The keys of one entry of `condition`."""

    key: str = ""  # only a label
    child: str
    parent: str
    type: Literal["EQUAL", "NOT_EQUAL", "IN"]
    range: Node


@dataclass(frozen=True, kw_only=True)
class _ParameterSettings:
    """The keys of one entry of `hyperparameters`."""

    key: str
    type: _TypeName
    range: Node
    slice: Count | None = None
    sample_num: Count | None = None
    generator: Literal["AdjacencyList", "BinaryList"] | None = None

    def parameter(self, prune_ratio: float) -> Parameter:
        """Return the hyperparameter that the entry describes, or raise SettingError."""
        if not all(self.key.split(".")):
            raise SettingError("key", f"{self.key!r} has an empty part")
        if self.type == "BOOL":
            return self._flag()
        if not self.range.is_list or not self.range.items:
            raise SettingError("range", "needs a list with at least one value")
        if self.generator == "BinaryList":
            return Bits(self._counts("[bits]", 1)[0], density=(0.5, 0.5))
        if self.generator or self.type in ("CATEGORY", "ORDINAL", "ADJACENCY_LIST"):
            return self._choice()
        if self.sample_num:
            raise SettingError("sample_num", f"applies to choices, not to {self.type}")
        if self.type == "HALF":
            return Half(self._counts("[bits]", 1)[0], prune_ratio)
        if self.type == "BINARY_CODE":
            return Bits(*self._counts("[bits] or [bits, ones]", 2))  # type: ignore[arg-type]
        return self._interval()

    def _flag(self) -> Choice:
        written = [parse_scalar(item.as_text) for item in self.range.items] or [True, False]
        if any(value not in (True, False) for value in written):
            raise SettingError("range", "a BOOL takes [true, false], or no range")
        return Choice(tuple(dict.fromkeys(map(bool, written))))

    def _choice(self) -> Parameter:
        if any(isinstance(node.value, float) and not math.isfinite(node.value) for node in self.range.walk()):
            raise SettingError("range", "cannot hold NaN or infinity")
        choices = tuple({_identity(value): value for value in self.range.plain()}.values())
        if self.generator or self.type == "ADJACENCY_LIST":
            if not 2 <= len(choices) <= _MAX_NODES:
                raise SettingError("range", f"needs from 2 to {_MAX_NODES} different node names")
            choices = tuple(map(list, itertools.combinations(choices, 2)))
        if self.sample_num is None:
            return Choice(choices, ordered=self.type == "ORDINAL")
        if self.sample_num > (most := min(len(choices), _MAX_ARRANGED)):
            raise SettingError("sample_num", f"is {self.sample_num}, but at most {most} can be chosen")
        return Arrangement(choices, self.sample_num)

    def _interval(self) -> Interval:
        whole, log = self.type.startswith("INT"), self.type.endswith("_EXP")
        ends = self._numbers(whole)
        if self.type == "INT" and len(ends) == 1:
            ends.insert(0, 0)
        if len(ends) != 2:
            raise SettingError("range", f"{self.type} takes [low, high]; for a list of values use ORDINAL")
        low, high = ends
        if low > high:
            raise SettingError("range", f"the low end {low} is above the high end {high}; write [{high}, {low}]")
        if log and low <= 0:
            raise SettingError("range", f"a log range must start above 0, not at {low}; give values, not exponents")
        return Interval(low, high, whole, log, self.slice)

    def _counts(self, form: str, most: int) -> list[int]:
        counts = [int(number) for number in self._numbers(whole=True)]
        if len(counts) > most or not (1 <= counts[0] <= _MAX_BITS and 0 <= counts[-1] <= counts[0]):
            raise SettingError("range", f"takes {form}, with 1 to {_MAX_BITS:,} bits")
        return counts

    def _numbers(self, whole: bool) -> list[float]:
        numbers: list[float] = []
        for item in self.range.items:
            number = as_number(item.value)
            if number is None or not abs(number) <= (_MAX_INTEGER if whole else 1e300):
                raise SettingError("range", f"{item.as_text[:40]!r} is not a number that {self.type} can use")
            if whole and number != int(number):
                raise SettingError("range", f"{number} is not a whole number; did you mean FLOAT?")
            numbers.append(int(number) if whole else float(number))
        return numbers


def _identity(value: object) -> str:
    return sample_key({"": int(value) if isinstance(value, float) and value.is_integer() else value})


def _unquoted(value: object) -> object:
    return parse_scalar(value.lower()) if isinstance(value, str) else value
