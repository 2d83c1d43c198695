"""CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def as_csv(rows: Iterable[Iterable[Any]], separator: str = ",") -> str:
    table = io.StringIO()
    csv.writer(table, delimiter=separator, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return table.getvalue()


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from reading it as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_risky else value
