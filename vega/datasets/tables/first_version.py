"""Which columns version 1 of the data's preparation takes for categories.

A task that began with that version has networks with an embedding for each such column. So it must go on reading them
as categories, also where they hold numbers with a slip such as `05` or `ND`.
"""

import polars as pl

from vega.datasets.tables import dates
from vega.datasets.tables.cells import Cells, is_most

_DECORATION = r"^'|\s*[\p{Sc}%]\s*"
_THOUSANDS_GAP = r"(\d)[\s'\u2019](\d{3})"
_NUMBER = r"^[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?$|^[-+]?[\d.,]+ \p{L}{1,4}$"
_FEW_WORDS, _MANY_NUMBERS = 3, 20


def holds_categories(cells: Cells, date_format: str | None) -> bool:
    """Tell whether a column of text has a number with a leading zero, or more than a few cells that are no numbers."""
    if cells.raw.dtype != pl.String or dates.are_dates(cells, date_format):
        return False
    bare = cells.text.drop_nulls().str.replace_all(_DECORATION, "").str.replace("\u2212", "-")
    bare = bare.str.replace_all(_THOUSANDS_GAP, "${1}${2}").str.replace_all(_THOUSANDS_GAP, "${1}${2}")
    bare = bare.str.replace(r"^\((.*)\)$", "-${1}")
    if bare.str.contains(r"^0\d+$").any():
        return True
    is_number = bare.str.contains(_NUMBER)
    has_few_words = bare.filter(~is_number).n_unique() <= _FEW_WORDS
    if has_few_words and bare.filter(is_number).n_unique() > _MANY_NUMBERS:
        return False
    return not is_most(int(is_number.sum()), len(bare))
