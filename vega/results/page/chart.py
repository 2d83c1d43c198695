"""One chart, as Plotly's data and layout."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vega.report.text import printable

Item = TypeVar("Item")
MAIN, SECOND, MUTED, BAD = "#2563eb", "#d97706", "#94a3b8", "#dc2626"
STEP_COLOURS = (MAIN, "#0d9488", SECOND, "#7c3aed", "#db2777", "#65a30d")
MOST_POINTS = 1000
_LONGEST_LABEL = 60


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    note: str = ""
    data: list[dict[str, Any]] = field(default_factory=list)  # none: the note stands alone
    layout: dict[str, Any] = field(default_factory=dict)
    height: int = 300
    is_wide: bool = False


def label(text: object, most: int = _LONGEST_LABEL) -> str:
    """Plotly reads tags in any text that it shows."""
    plain = printable(str(text)).replace("\n", " ")
    return html.escape(plain if len(plain) <= most else f"{plain[: most - 1]}…", quote=False)


def axis(title: str, values: Sequence[float] = ()) -> dict[str, Any]:
    """Logarithmic if the values span more than two decades."""
    is_log = bool(values) and min(values) > 0 and max(values) > 100 * min(values)
    return {"title": {"text": label(title, 40)}, "type": "log" if is_log else "linear"}


def time_unit(seconds: float) -> tuple[float, str]:
    return (1, "seconds") if seconds < 300 else (60, "minutes") if seconds < 5 * 3600 else (3600, "hours")


def thinned(items: Sequence[Item], most: int = MOST_POINTS) -> Sequence[Item]:
    return items[:: max(1, math.ceil(len(items) / most))]


def thinning_note(shown: int, count: int) -> str:
    return f" {shown:,} of {count:,} trials are drawn." if shown < count else ""
