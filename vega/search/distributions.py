"""`Float`, `Int` and `Choice`, with which a search space is written in Python as a dict."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from vega.errors import InputError

_MOST_STEPS = 10_000


@dataclass(frozen=True)
class Float:
    """A number from `low` to `high`, both included. With `log` all decades are equally likely. `step` makes a grid."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def entry(self) -> dict[str, object]:
        """Return the hyperparameter as a pipeline file has it, without its key."""
        if self.step is None:
            kind = "INT" if isinstance(self, Int) else "FLOAT"
            return {"type": f"{kind}_EXP" if self.log else kind, "range": [self.low, self.high]}
        low, high, step = (Decimal(str(each)) for each in (self.low, self.high, self.step))  # so that 0.3 stays 0.3
        if self.log or step <= 0 or not 0 <= (high - low) / step <= _MOST_STEPS:
            raise InputError(f"{self}: `step` must be above 0, give 1 to {_MOST_STEPS:,} values, and go without `log`")
        number = int if isinstance(self, Int) else float
        return {"type": "ORDINAL", "range": [number(low + step * n) for n in range(int((high - low) / step) + 1)]}


@dataclass(frozen=True)
class Int(Float):
    """A whole number from `low` to `high`, both included."""


@dataclass(frozen=True)
class Choice:
    """One of some values. With `ordered`, neighbors in the list count as similar."""

    values: Iterable[object]
    ordered: bool = False

    def entry(self) -> dict[str, object]:
        """Return the hyperparameter as a pipeline file has it, without its key."""
        if isinstance(self.values, str | set | frozenset):  # a set's order, and so the search, would differ by run
            raise InputError(f"{self}: give the choices as a list")
        return {"type": "ORDINAL" if self.ordered else "CATEGORY", "range": list(self.values)}


def space_section(space: object) -> object:
    """Return a dict of distributions as a `search_space` section, and any other space as it is."""
    if not (isinstance(space, Mapping) and any(isinstance(value, Float | Choice) for value in space.values())):
        return space
    entries = []
    for key, value in space.items():
        if isinstance(value, list | tuple | range):
            raise InputError(
                f"'{key}': write vega.Choice({value!r:.40}) to search these, or vega.Choice([...]) of the one list"
            )
        entries.append({"key": key, **(value if isinstance(value, Float | Choice) else Choice([value])).entry()})
    return {"hyperparameters": entries}
