"""Lengths of time as people write them."""

import re

from vega.errors import InputError

_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_NUMBER = r"(?:\d{1,12}(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_LONGEST_TEXT = 60


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `45s`, `30m`, `1.5h`, `1h30m`, `2 days` or `1:30:00`."""
    written, seconds = text.strip().lower()[:_LONGEST_TEXT], 0.0
    if re.fullmatch(_NUMBER, written):
        seconds = float(written)
    elif clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", written):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif clock := re.fullmatch(r"(\d+):(\d\d)", written):
        raise InputError(f"{text!r} could be hours or minutes; write {clock[1]}h{clock[2]}m or {clock[1]}m{clock[2]}s")
    elif not _PART.sub("", written) and all(unit in _UNITS for _, unit in _PART.findall(written)):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(written))
    if seconds <= 0 or len(text.strip()) > _LONGEST_TEXT:
        raise InputError(
            f"{text[:_LONGEST_TEXT]!r} is not a length of time above zero; write it like 90s, 30m or 1h30m"
        )
    return seconds
