"""The progress bars of a run in a notebook, which redraws one output of its cell."""

import io
import math
import time

from IPython.display import display
from rich.console import Console

from vega.cli.live import ProgressBars
from vega.cli.output import print_line

_REDRAW_SECONDS = 0.5
_WIDTH = 110
_FRAME = '<pre class="tex2jax_ignore mathjax_ignore" style="line-height: 1.3; overflow-x: auto">{code}</pre>'


class NotebookProgress(ProgressBars):
    """Shows the bars as HTML, which needs no widgets. Notes and failures are printed as lines."""

    def __init__(self) -> None:
        super().__init__(print_line)
        self._drawn = -math.inf
        self._output = display(self._bundle(), raw=True, display_id=True)

    def __enter__(self) -> "NotebookProgress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._output.update({"text/plain": "", "text/html": ""}, raw=True)

    def _changed(self) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._output.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        console = Console(file=io.StringIO(), record=True, force_jupyter=False, force_terminal=True, width=_WIDTH)
        console.print(self._render())
        html = console.export_html(inline_styles=True, code_format=_FRAME, clear=False)
        return {"text/html": html, "text/plain": console.export_text()}
