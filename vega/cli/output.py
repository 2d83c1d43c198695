"""Lines and tables: ruled on a terminal, plain on a pipe."""

import sys
from contextlib import suppress
from typing import Any

from vega.report.text import aligned, printable, show_value


def print_table(title: str, headers: list[str], rows: list[list[Any]]) -> None:
    if title:
        print_line(title)
    cells = [
        [printable(f"{cell:,}" if type(cell) is int else show_value(cell)) for cell in row] for row in (headers, *rows)
    ]
    if not sys.stdout.isatty():
        print_line("\n".join(aligned(cells)))
        return
    from rich import box, console, table, text

    ruled = table.Table(*(table.Column(text.Text(name), overflow="fold") for name in cells[0]), box=box.ROUNDED)
    for row in cells[1:]:
        ruled.add_row(*map(text.Text, row))
    console.Console().print(ruled)


def print_line(line: str) -> None:
    with suppress(OSError):  # a closed pipe or a full disk under the output is no reason to lose a run
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)
