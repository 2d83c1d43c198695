"""Limits as people write them, such as `params < 900`, `500kB` or `30m`. They are parsed, never evaluated."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from vega.config.reader import as_number
from vega.errors import InputError, SettingError

_COMPARISON = re.compile(r"(\w+)\s*([<>]=?)\s*(\S+)")
_INTERVAL = re.compile(r"(\w+)\s+in\s*\[([^,]*),([^,]*)\]", re.IGNORECASE)
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_NUMBER = r"(?:\d{1,12}(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_NO_BUDGET = ("none", "off", "false", "no")
_LONGEST = 60
_QUANTITY = re.compile(rf"({_NUMBER}(?:e[-+]?\d{{1,2}})?)\s*(\D*)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,_]\d{3})+(?![\d,_])")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_SIZE_UNITS = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{prefix + end: 1000**power for power, prefix in enumerate("kmg", 1) for end in ("", "b")},
    **{prefix + end: 1024**power for power, prefix in enumerate("kmg", 1) for end in ("i", "ib")},
}
_MICROSECONDS = {"": 1000, "ms": 1000, "s": 10**6, **dict.fromkeys(["us", "\u00b5s", "\u03bcs"], 1)}


@dataclass(frozen=True)
class Bound:
    """A limit on one metric, with the text in which it was written."""

    name: str
    text: str
    low: float = -math.inf
    high: float = math.inf
    strict: bool = False

    def excess(self, value: float) -> float:
        """Return how far a value is outside the bound, which is negative for one inside."""
        return max(self.low - value, value - self.high)

    def holds(self, value: object) -> bool:
        """Tell whether a value is a finite number within the bound."""
        if not isinstance(value, int | float) or not math.isfinite(value):
            return False
        return self.excess(value) < 0 if self.strict else self.excess(value) <= 0


def split_clauses(text: str) -> list[str]:
    """Split a text such as `params < 900 and latency < 5` at each `and`."""
    return [clause.strip() for clause in re.split(r"\band\b", text, flags=re.IGNORECASE)]


def parse_bound(clause: str) -> Bound:
    """Read `name < number`, `name > number` or `name in [low, high]`. Raise InputError for anything else."""
    if (match := _COMPARISON.fullmatch(clause)) and (limit := as_number(match[3])) is not None:
        low, high = (-math.inf, limit) if match[2][0] == "<" else (limit, math.inf)
        return Bound(match[1], clause, low, high, strict=len(match[2]) == 1)
    if match := _INTERVAL.fullmatch(clause):
        first, last = as_number(match[2]), as_number(match[3])
        if first is not None and last is not None and first <= last:
            return Bound(match[1], clause, first, last)
    forms = "'name < number', 'name > number' or 'name in [low, high]'"
    raise InputError(f"cannot read {clause[:80]!r}; write {forms}, joined by 'and'")


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `45s`, `30m`, `1.5h`, `1h30m`, `2 days` or `1:30:00`."""
    written = text.strip().lower()[:_LONGEST]
    seconds = 0.0
    if re.fullmatch(_NUMBER, written):
        seconds = float(written)
    elif clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", written):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif clock := re.fullmatch(r"(\d+):(\d\d)", written):
        raise InputError(f"{text!r} could be hours or minutes; write {clock[1]}h{clock[2]}m or {clock[1]}m{clock[2]}s")
    elif not _PART.sub("", written) and all(unit in _UNITS for _, unit in _PART.findall(written)):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(written))
    if seconds <= 0 or len(text.strip()) > _LONGEST:
        raise InputError(f"{text[:_LONGEST]!r} is not a length of time above zero; write it like 90s, 30m or 1h30m")
    return seconds


def parse_budget(text: str) -> float:
    """Return the seconds of a budget, which are infinite for `none`."""
    return math.inf if text.lower() in _NO_BUDGET else parse_duration(text)


def parse_count(text: str | float) -> int:
    """Return the number of parameters in `300k`, `1.5M` or `250,000`."""
    return int(_quantity(text, _COUNT_UNITS, "a number of parameters", "300k or 1.5M"))


def parse_size(text: str | float) -> int:
    """Return the bytes in `500kB`, `2MB` or `64KiB`. A kB is 1,000 bytes, a KiB is 1,024, and no unit means bytes."""
    return int(_quantity(text, _SIZE_UNITS, "a size", "500kB, 2MB or 64KiB"))


def parse_latency(text: str | float) -> float:
    """Return the milliseconds in `5ms`, `500us` or `0.1s`. No unit means milliseconds."""
    return float(_quantity(text, _MICROSECONDS, "a latency", "5ms, 500us or 0.1s") / 1000)


def _quantity(text: str | float, units: Mapping[str, int], what: str, examples: str) -> Decimal:
    """Return a number times its unit, which must come to 1 or more. Decimals keep 4.1M from becoming 4,099,999."""
    written = str(text).strip().lower()
    if grouped := _THOUSANDS.match(written):
        written = re.sub("[,_]", "", grouped[0]) + written[grouped.end() :]
    match = _QUANTITY.fullmatch(written)
    if match and match[2] in units and (amount := Decimal(match[1]) * units[match[2]]) >= 1:
        return amount
    raise InputError(f"{str(text)[:_LONGEST]!r} is not {what} above zero; write it like {examples}")


@dataclass(frozen=True, init=False)
class Limits:
    """The section `general.limits`, which the shipped file must meet. Each is given as text or as a number."""

    parameters: int | None
    size: int | None  # in bytes
    latency: float | None  # in milliseconds: the median for one item on one thread in onnxruntime, on this host

    def __init__(
        self, parameters: str | float | None = None, size: str | float | None = None, latency: str | float | None = None
    ) -> None:
        given = {
            "parameters": (parse_count, parameters),
            "size": (parse_size, size),
            "latency": (parse_latency, latency),
        }
        for key, (parse, written) in given.items():
            try:
                object.__setattr__(self, key, None if written is None else parse(written))
            except InputError as error:
                raise SettingError(key, str(error)) from error

    def __bool__(self) -> bool:
        return bool(self.to_json())

    def to_json(self) -> dict[str, float]:
        """Return the limits that are given, as numbers."""
        return {key: value for key, value in vars(self).items() if value is not None}

    def exceeded(
        self, parameters: float | None = None, size: float | None = None, latency: float | None = None
    ) -> list[str]:
        """Return a phrase for each of these figures that is over its limit. A figure that is None is not compared."""
        figures = (
            (parameters, self.parameters, "{:,.0f} parameters"),
            (size, self.size, "{:,.0f} bytes"),
            (latency, self.latency, "{:.3g} ms"),
        )
        return [
            f"{form.format(found)}, where the limit is {form.format(most)}"
            for found, most, form in figures
            if found is not None and most is not None and found > most
        ]
