"""Finding the header and the separator of a CSV or TSV file, and having Polars split its cells.

Polars fills up a short row in silence, names no line in its errors, and takes only strict quoting. So the quotes are
put in order and the cells of each row are counted before it reads the text.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.errors import InputError

MAX_COLUMNS = 10_000
SEPARATORS = ",;\t|"
_ROWS_SAMPLED = 60
_TOP = re.compile(rb"(?:[^\n]*+\n){1,500}")  # the lines among which the header is looked for
_SPARE_CELLS = 64  # a row may end in this many empty cells beyond the header's


@dataclass(frozen=True)
class Delimited:
    """The rows below the header, as columns of text."""

    columns: dict[str, pl.Series]
    unnamed: list[pl.Series]
    lines: NDArray[np.int64]
    separator: str


class _Row(NamedTuple):
    """One of a file's first rows, which may be the header."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The count of cells that are not empty."""
        return sum(map(bool, self.cells))


def folded(name: str) -> str:
    """Return a column's name in the form in which names are compared."""
    return " ".join(name.split()).casefold()


def read_columns(text: str, source: str, expected: Sequence[str], separators: str) -> Delimited:
    """Read a table whose cells are separated by one of `separators`. Empty rows and repeated headers are left out."""
    data = (text if text.endswith("\n") else text + "\n").encode()
    separator, header = _find_header(data, source, expected, separators)
    names = _column_names(header, source)
    data = data.split(b"\n", header.line - 1)[-1]
    data, open_quote = _quoted_strictly(data, separator)
    if open_quote is not None:
        raise InputError(f"{source}:{header.line + open_quote}: a cell has no closing quote; is a quote left open?")
    cells, lines, lengths = _split(data, separator, len(names) + _SPARE_CELLS)
    lines += header.line

    is_data = ~_rows_that_read(cells, [""] * len(cells))
    _refuse_wrong_lengths(source, cells, names, lines, lengths, is_data)
    named = {name: column for name, column in zip(names, cells, strict=False) if name}
    is_data &= ~_rows_that_read(list(named.values()), list(named))  # files that were joined repeat the header
    is_data[0] = False
    if not is_data.any():
        raise InputError(f"{source} has a header on line {header.line}, but no rows")
    kept = pl.Series(is_data)
    columns = [(name, column.filter(kept)) for name, column in zip(names, cells, strict=False)]
    unnamed = [column for name, column in columns if not name]
    return Delimited({name: column for name, column in columns if name}, unnamed, lines[is_data], separator)


def _quoted_strictly(data: bytes, separator: str) -> tuple[bytes, int | None]:
    """Drop the spaces around quoted cells, and quote each cell whose quotes are only text, such as `5" disk`.

    Also return the number of lines before the first quote that is left open, if there is one.
    """
    if b'"' not in data:
        return data, None
    ends = rf"\x{ord(separator):02x}\n"
    # Most programs that write tabs quote nothing. What runs over both tabs and lines there is rows, not one cell.
    inside = [r'[^"\n]', r'[^"\t]'] if separator == "\t" else ['[^"]']
    quoted = "|".join(f'"(?:{character}|"")*"' for character in inside)
    if pl.Series([data]).cast(pl.String).str.contains(rf'\A(?:(?:{quoted}|[^"{ends}]*)[{ends}])*\z').item():
        return data, None
    left_open: list[int] = []

    def mend(cell: re.Match[bytes]) -> bytes:
        if cell["quoted"]:
            return cell["quoted"]
        if separator != "\t" and cell["text"].startswith(b'"') and cell["text"].count(b'"') % 2:
            left_open.append(cell.start())
        return b'"' + cell["text"].replace(b'"', b'""') + b'"'

    spaces = "" if separator == " " else " *+"
    quoted = "|".join(f'"(?:{character}++|"")*+"' for character in inside)  # the same, without backtracking
    with_quotes = (
        rf'(?<![^{ends}]){spaces}(?:(?P<quoted>{quoted}){spaces}(?=[{ends}])|(?P<text>[^"{ends}]*+"[^{ends}]*))'
    )
    mended = re.sub(with_quotes.encode(), mend, data)
    return mended, data.count(b"\n", 0, left_open[0]) if left_open else None


def _split(
    data: bytes, separator: str, most_cells: int
) -> tuple[list[pl.Series], NDArray[np.int64], NDArray[np.int64]]:
    """Return the columns of strictly quoted text, and for each row the lines before it and the count of its cells.

    Empty rows are kept, and cells beyond `most_cells` are not.
    """
    codes = np.frombuffer(data, np.uint8)
    line_ends, separators = np.flatnonzero(codes == ord("\n")), np.flatnonzero(codes == ord(separator))
    last_lines = np.arange(len(line_ends))
    if b'"' in data:
        is_quoted = np.logical_xor.accumulate(codes == ord('"'))
        last_lines, separators = last_lines[~is_quoted[line_ends]], separators[~is_quoted[separators]]
    lengths = np.diff(np.searchsorted(separators, line_ends[last_lines]), prepend=0) + 1
    width = int(np.clip(lengths.max(), 2, most_cells))
    if b'"' in data and lengths.min() < width:  # Polars 1.20 runs past the end of a short row that ends in a quote
        data = np.insert(codes, line_ends[last_lines].repeat(np.maximum(width - lengths, 0)), ord(separator)).tobytes()
    frame = pl.read_csv(
        separator.join(['"x"'] * width).encode() + b"\n" + data,  # Polars takes the width from the first row
        has_header=False,
        separator=separator,
        schema={str(number): pl.String for number in range(width)},
        truncate_ragged_lines=True,
    )
    return [column.alias("") for column in frame[1:].get_columns()], np.append(0, last_lines[:-1] + 1), lengths


def _rows_that_read(columns: Sequence[pl.Series], texts: Sequence[str]) -> NDArray[np.bool_]:
    """Mark the rows whose cells are these texts. Each column is looked at only in the rows that are still in doubt."""
    marks, rows = np.zeros(len(columns[0]), bool), None
    for column, text in zip(columns, texts, strict=True):
        cells = (column if rows is None else column.gather(rows)).fill_null("").str.strip_chars()
        matching = (cells.str.strip_prefix("\ufeff") == text).to_numpy()
        rows = np.flatnonzero(matching) if rows is None else rows[matching]
        if not len(rows):
            break
    marks[rows] = True
    return marks


def _refuse_wrong_lengths(
    source: str,
    cells: list[pl.Series],
    names: list[str],
    lines: NDArray[np.int64],
    lengths: NDArray[np.int64],
    is_data: NDArray[np.bool_],
) -> None:
    needed = max(number for number, name in enumerate(names, start=1) if name)
    wrong = (lengths < needed) | (lengths > len(cells))
    if spare := cells[len(names) :]:
        wrong |= ~_rows_that_read(spare, [""] * len(spare))
    if (wrong := wrong & is_data).any():
        row = int(wrong.argmax())
        hint = "; quote a cell that holds the separator" if lengths[row] > len(names) else ""
        raise InputError(f"{source}:{lines[row]}: the row has {lengths[row]} cell(s), and the header {needed}{hint}")


def _top_rows(top: bytes, separator: str) -> list[_Row]:
    """Return the first rows that are not empty, as this separator splits them."""
    top, _ = _quoted_strictly(top, separator)
    columns, lines, lengths = _split(top, separator, MAX_COLUMNS + 1)
    cells = zip(*(column.to_list() for column in columns), strict=True)
    rows = (
        _Row(int(line) + 1, [(cell or "").strip() for cell in row[:length]])
        for line, length, row in zip(lines, lengths, cells, strict=True)
    )
    return [row for row in rows if row.filled][:_ROWS_SAMPLED]


def _find_header(data: bytes, source: str, expected: Sequence[str], separators: str) -> tuple[str, _Row]:
    """Choose the separator that shows the most expected names, and then the most rows of one length."""
    top = match[0] if (match := _TOP.match(data)) else data
    wanted = set(map(folded, expected))
    found = []
    for separator in (each for each in separators if each.encode() in top):
        rows = [row for row in _top_rows(top, separator) if len(row.cells) > 1]
        if not rows:
            continue
        length, count = Counter(len(row.cells) for row in rows).most_common(1)[0]
        most = max(row.filled for row in rows if len(row.cells) == length)
        # A title that a spreadsheet has padded is as long as the header, but mostly empty.
        are_full = [len(row.cells) >= most - 1 and row.filled > max(most // 2, 1) for row in rows]
        names_shown = [len(wanted.intersection(map(folded, row.cells))) for row in rows]
        ranks = list(zip(names_shown, are_full, strict=True))
        named, is_full = best = max(ranks)
        if named or is_full:
            header = rows[ranks.index(best)]
            found.append(((named, len(header.cells) == length, count, length), separator, header))
    if wanted and not any(named for (named, *_), _, _ in found):  # new rows may have one column and no separator
        for line, text in enumerate(top.decode().split("\n")[:_ROWS_SAMPLED], start=1):
            if folded(name := text.strip(' "')) in wanted:
                return "\t", _Row(line, [name])
    if not found:
        how = "commas, semicolons, tabs or bars" if len(separators) > 1 else repr(separators)
        raise InputError(f"{source} has no row of column names separated by {how}")
    _, separator, header = max(found)
    return separator, header


def _column_names(header: _Row, source: str) -> list[str]:
    """Return the header's names. A saved index, or what follows a last separator, gets an empty one."""
    if len(header.cells) > MAX_COLUMNS:
        raise InputError(f"{source}:{header.line}: it has more than {MAX_COLUMNS:,} columns")
    names = [re.sub(r"^Unnamed: \d+$", "", " ".join(cell.split())) for cell in header.cells]
    if not any(names):
        raise InputError(f"{source}:{header.line}: no column has a name; the first row must name the columns")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        cause = f"two columns are named '{repeated[0]}'"
        raise InputError(f"{source}:{header.line}: {cause}; the first row must name the columns")
    return names
