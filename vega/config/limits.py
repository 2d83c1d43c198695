"""Limits as people write them: bounds such as `params < 900`, and lengths of time. They are parsed, never evaluated."""

import math
import re
from dataclasses import dataclass

from vega.config.reader import as_number
from vega.errors import InputError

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
_LONGEST = 60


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
