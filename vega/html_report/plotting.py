"""What the page's charts share: their form as Plotly's data, their colors, and safe labels."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vega.report.text import printable

Item = TypeVar("Item")
Plotly = dict[str, Any]  # a trace, an axis or a layout, in the schema of Plotly's script
MAIN, SECOND, MUTED, BAD = "#2563eb", "#d97706", "#94a3b8", "#dc2626"
_MOST_POINTS = 1000
_LONGEST_LABEL = 60


@dataclass(frozen=True, kw_only=True)
class Chart:
    """One chart of the page, with its caption."""

    title: str
    note: str = ""
    data: list[Plotly] = field(default_factory=list)  # without any, only the note is shown
    layout: Plotly = field(default_factory=dict)
    height: int = 300
    is_wide: bool = False


def label(text: object, most: int = _LONGEST_LABEL) -> str:
    """Shorten and escape a user's text, since Plotly reads tags in any text that it shows."""
    plain = printable(str(text)).replace("\n", " ")
    return html.escape(plain if len(plain) <= most else f"{plain[: most - 1]}…", quote=False)


def axis(title: str, values: Sequence[float] = ()) -> Plotly:
    """Return an axis, which is logarithmic if the values span more than two decades."""
    is_log = bool(values) and min(values) > 0 and max(values) > 100 * min(values)
    return {"title": {"text": label(title, 40)}, "type": "log" if is_log else "linear"}


def thinned(items: Sequence[Item], most: int = _MOST_POINTS) -> Sequence[Item]:
    """Return an even sample of at most `most` items."""
    return items[:: max(1, math.ceil(len(items) / most))]


def thinning_note(shown: int, count: int) -> str:
    """Return a sentence for a caption if not all trials are drawn."""
    return f" {shown:,} of {count:,} trials are drawn." if shown < count else ""
