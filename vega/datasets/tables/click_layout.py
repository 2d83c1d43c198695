"""Finding where a click log keeps its label, counts and categories, by their names or by their places."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vega.datasets.tables.click_rows import CATEGORIES, COUNTS

FIELDS = 1 + COUNTS + CATEGORIES
_SEPARATORS = "\t,;|"
_MOST_ABOVE = 10  # lines of a title and a header
_VALUE = re.compile(r"[-+]?\d[\d.]*(e[-+]?\d+)?|[0-9a-f]{8}", re.IGNORECASE)
_HASH = re.compile(r"(?=.*[a-df])[0-9a-f]{8}", re.IGNORECASE)  # and surely no count
_LABEL_NAMES = ("label", "labels", "clicked", "click")
_COUNT_NAME = re.compile(r"(?:i|int|int[-_]feature|integer[-_]feature|dense)[-_]?(\d+)", re.IGNORECASE)
_CATEGORY_NAME = re.compile(r"(?:c|cat|categorical[-_]feature|sparse)[-_]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class TextLayout:
    """How the lines of a click log are laid out."""

    separator: str
    lines_above: int
    width: int  # the cells of a row; any further ones must be empty
    cells: Sequence[int | None]  # the cell of each field; the first is the label's, or None if there is none


def text_layout(top: Sequence[str]) -> TextLayout | None:
    """Return the layout that a file's first lines show, or None if no row of values is among them."""
    separator = max(_SEPARATORS, key=lambda separator: sum(line.count(separator) for line in top))
    rows = [[cell.strip(' "') for cell in line.split(separator)] for line in top]
    first = next((number for number, row in enumerate(rows[:_MOST_ABOVE]) if _holds_values(row)), None)
    if first is None:
        return None
    above, rows = rows[:first], [row for row in rows[first:] if any(row)]
    for header in above:
        places = field_places(header)
        cells: dict[int, int] = {places[name]: cell for cell, name in enumerate(header) if name in places}
        if (
            cells.keys() == set(range(1, FIELDS))
            and header[0] not in places
            and all(row[0] in ("0", "1") for row in rows)
        ):
            cells[0] = 0  # a label of some other name
        if cells.keys() >= set(range(1, FIELDS)):
            width = max(cell for cell, name in enumerate(header, start=1) if name)
            return TextLayout(separator, first, width, [cells.get(field) for field in range(FIELDS)])
    # A row without its label has one cell less. If it ends in a separator, only its first hash comes too early.
    width = Counter(map(len, rows)).most_common(1)[0][0]
    is_shifted = not any(row[-1] for row in rows) and any(_HASH.fullmatch(row[COUNTS]) for row in rows if row[COUNTS:])
    if width == FIELDS - 1 or is_shifted:
        return TextLayout(separator, first, FIELDS - 1, [None, *range(FIELDS - 1)])
    return TextLayout(separator, first, FIELDS, range(FIELDS))


def field_places(names: Collection[str]) -> dict[str, int]:
    """Return the field that each known name stands for. Writers count from 0 or 1, and some carry on from 14."""
    counts, categories = (
        {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}
        for pattern in (_COUNT_NAME, _CATEGORY_NAME)
    )
    base = 0 if 0 in (*counts.values(), *categories.values()) else 1
    carried_on = max(categories.values(), default=0) >= CATEGORIES + base
    places = {name: 0 for name in names if name.lower() in _LABEL_NAMES}
    places |= {name: number - base + 1 for name, number in counts.items()}
    return places | {name: number - base + 1 + COUNTS * (not carried_on) for name, number in categories.items()}


def _holds_values(row: Sequence[str]) -> bool:
    """A row with a bad cell counts too, so that it is named in an error and not passed over as a title."""
    filled = [cell for cell in row if cell]
    is_numbered_header = len(filled) > 2 and filled == [str(number) for number in range(len(filled))]
    return len(row) > 2 and not is_numbered_header and sum(bool(_VALUE.fullmatch(c)) for c in filled) > len(filled) / 2
