"""The short tables in which a notebook shows a result."""

from collections.abc import Sequence
from html import escape

from vega.report.text import show_value


def summary_html(
    title: str, headers: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = ()
) -> str:
    """Return a titled table with lines below it. All that is given stays text."""

    def row(tag: str, cells: Sequence[object]) -> str:
        texts = ("" if cell is None else f"{cell:,}" if type(cell) is int else show_value(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    table = f"<table><thead>{row('th', headers)}</thead><tbody>{body}</tbody></table>"
    lines = "".join(f"<br>{escape(note)}" for note in notes)
    # The classes keep Jupyter from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{table}{lines.removeprefix("<br>")}</div>'
