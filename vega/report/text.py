"""Figures and values as the terminal, the log and the page show them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vega.report.records import SCHEDULE_KEY, Metrics, TimeLeft


def shown_metrics(metrics: Metrics) -> Metrics:
    """Leave out what the built-in trainer reports twice over, such as `params` beside `parameters`."""
    metrics = {name: value for name, value in metrics.items() if not name.startswith(SCHEDULE_KEY)}
    repeats = {"params": "parameters", "flops": "macs"}
    return {
        k: v
        for k, v in metrics.items()
        if repeats.get(k, re.sub(r"_top\d+(_std)?$", "", k)) not in metrics.keys() - {k}
    }


def show_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in shown_metrics(dict(values)).items())


def show_hps(hps: Mapping[str, Any]) -> str:
    """A space of networks has a key for each entry of a list, and those are shown as one."""
    joined: dict[str, list[str]] = {}
    for key in hps:
        joined.setdefault(re.sub(r"(\.\d+)+$", "", key), []).append(key)
    shown: dict[str, Any] = {}
    for name, keys in joined.items():
        shown |= {name: "/".join(show_value(hps[key]) for key in keys)} if len(keys) > 1 else {keys[0]: hps[keys[0]]}
    return show_values(shown)


def show_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "n/a" if value is None else str(value)


def show_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{int(seconds) % 60:02}s"


def show_left(left: TimeLeft) -> str:
    own = f" ({show_seconds(left.step)} in this step)" if left.run > left.step else ""
    return f"{'about' if left.whole else 'at least'} {show_seconds(left.run)} left{own}"


def show_bytes(size: float) -> str:
    unit = min(max(int(math.log(max(size, 1), 1000)), 1), 4)
    return f"{size / 1000**unit:.{int(size < 10 * 1000**unit)}f} {'kMGT'[unit - 1]}B"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """Keep users' text from steering a terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
