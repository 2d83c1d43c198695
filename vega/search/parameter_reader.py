"""One entry of `hyperparameters` to a parameter."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

from vega.config.node import Node
from vega.config.scalars import as_number, parse_scalar
from vega.config.values import Count
from vega.errors import SettingError
from vega.search.parameters import Arrangement, Bits, Choice, Half, Interval, Parameter
from vega.search.space import sample_key

_MAX_BITS = 100_000
_MAX_NODES = 300
_MAX_ARRANGED = 100
_MAX_INTEGER = 2**53

TypeName = Literal[
    "CATEGORY", "ORDINAL", "BOOL", "INT", "INT_EXP", "FLOAT", "FLOAT_EXP", "BINARY_CODE", "HALF", "ADJACENCY_LIST"
]


@dataclass(frozen=True, kw_only=True)
class ParameterSettings:
    key: str
    type: TypeName
    range: Node
    slice: Count | None = None
    sample_num: Count | None = None
    generator: Literal["AdjacencyList", "BinaryList"] | None = None

    def parameter(self, prune_ratio: float) -> Parameter:
        """Raises SettingError."""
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


def _identity(value: Any) -> str:
    return sample_key({"": int(value) if isinstance(value, float) and value.is_integer() else value})
