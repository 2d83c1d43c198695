"""Reading a CSV, TSV, Parquet, JSON or Excel file, or a frame, as named columns of raw, uninterpreted cells."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.config.diagnostics import suggestion
from vega.datasets.tables.workbook import workbook_text
from vega.errors import InputError, SettingError
from vega.storage.files import unzipped

_Integers = NDArray[np.int64]
_Marks = NDArray[np.bool_]
SEPARATORS = ",;\t|"
_MAX_COLUMNS = 10_000
_ROWS_SAMPLED = 60
_BLOCK_BYTES = 2**22
_TOP = re.compile(rb"(?:[^\n]*+\n){1,500}")  # the lines among which the header is looked for
_SPARE_CELLS = 64  # a row may end in this many empty cells beyond the header's
_SPACE = re.compile(r"\s*")
_EXAMPLE = '[{"size": 1.5, "town": "Bonn"}, ...]'
_MAX_BYTES = 2 * 2**30
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Sheet:
    """The cells of a table. They are text, unless the source has types of its own, as Parquet has.

    The series have no names, because Polars takes a name such as `*` or `^a.*$` for a pattern.
    """

    source: str
    columns: dict[str, pl.Series]
    unnamed: Sequence[pl.Series] = ()  # columns without a header, such as a saved index
    lines: _Integers | None = None  # the line of the text on which each row begins
    separator: str | None = None
    first_row: int = 0  # of the file, if this is a part of it

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str, key: str) -> str:
        """Return the file's own spelling of a column that the setting `key` names."""
        matches = [name] if name in self.columns else [own for own in self.columns if folded(own) == folded(name)]
        if len(matches) != 1:
            raise SettingError(key, f"{self.source} has no column '{name}'{suggestion(name, list(self.columns))}")
        return matches[0]

    def find_all(self, names: Sequence[str] | str | None, key: str) -> list[str]:
        """Return the file's own spelling of each column that a setting names. It may name one, several or none."""
        return [self.find(name, key) for name in ([names] if isinstance(names, str) else names or [])]

    def place(self, row: int) -> str:
        """Return a row's location for an error message: its line if the file is text, and else its number."""
        if self.lines is None:
            return f"{self.source}, row {self.first_row + row + 1}"
        return f"{self.source}:{self.lines[row]}"


def folded(name: str) -> str:
    """Normalize a column's name for comparison, so that letter case and extra spaces do not count."""
    return " ".join(name.split()).casefold()


def require_one_character(separator: str | None) -> None:
    """Raise SettingError unless the key `separator` is absent or can part the cells of a row."""
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise SettingError("separator", 'is one character, such as ";" or "\\t" in double quotes')


def read_bytes(path: Path) -> bytes:
    """Return the bytes of a table's file, decompressed if it is gzipped."""
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > _MAX_BYTES
            data = b"" if too_large else unzipped(file).read(_MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if too_large or len(data) > _MAX_BYTES:
        raise InputError(f"{path} is larger than {_MAX_BYTES // 2**30} GiB, and a table is held in memory")
    return data


def parse_sheet(
    path: Path,
    data: bytes,
    expected: Sequence[str],
    separators: str = SEPARATORS,
    encoding: str | None = None,
    advice: str = "save it as UTF-8, or name its encoding, as in `encoding: cp1252`",
    skipped_lines: int = 0,
) -> Sheet:
    """Read the bytes of a CSV, TSV, Parquet, JSON or Excel file, which may lack `skipped_lines` below its header.

    `expected` are names of columns, which tell the header from a title. `advice` is given if the bytes are not text.
    """
    if data.startswith(b"PAR1"):
        try:
            return sheet_of(pl.read_parquet(data), str(path))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {error}") from error
    if data.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in data:
        wanted = set(map(folded, expected))
        text = workbook_text(path, data, lambda cell: folded(cell) in wanted)
        return _read_delimited(text.encode(), str(path), expected, ",")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is an archive, or a workbook of another kind than .xlsx; save the sheet as CSV")
    if is_json(path, data):  # which has no other encodings than Unicode's
        data = _as_utf8(data, path, None, "save it as UTF-8", skipped_lines)
        return Sheet(str(path), _json_columns(data.decode(), str(path), skipped_lines))
    data = _as_utf8(data, path, encoding, advice, skipped_lines)
    return _read_delimited(data, str(path), expected, separators, skipped_lines)


def is_json(path: Path, data: bytes) -> bool:
    """Tell from a file's name or its first bytes whether it holds JSON."""
    return path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES) or bool(_JSON_START.match(data))


def sheet_of(frame: pl.DataFrame, source: str) -> Sheet:
    """Wrap a Polars frame as a `Sheet`, which error messages call `source`."""
    if frame.width > _MAX_COLUMNS:
        raise InputError(f"{source} has more than {_MAX_COLUMNS:,} columns")
    if not frame.height:
        raise InputError(f"{source} has no rows")
    return Sheet(source, {column.name: column.alias("") for column in frame.get_columns()})


def _as_utf8(data: bytes, path: Path, encoding: str | None, advice: str, skipped_lines: int) -> bytes:
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1 + skipped_lines
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding or error.encoding}"
        raise InputError(f"{path}:{line}: {cause}; {advice}") from error
    except LookupError as error:
        raise SettingError("encoding", str(error)) from error
    text = text.lstrip("\ufeff").rstrip("\x1a")  # some Windows tools end a file with Ctrl-Z
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).encode()


class _Row(NamedTuple):
    """One of a file's first rows, which may be the header."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The count of cells that are not empty."""
        return sum(map(bool, self.cells))


def _read_delimited(data: bytes, source: str, expected: Sequence[str], separators: str, skipped: int = 0) -> Sheet:
    """Read a table whose cells are separated by one of `separators`. Empty rows and repeated headers are left out.

    Polars fills up a short row in silence, names no line in its errors, and takes only strict quoting. So the quotes
    are put in order and the cells of each row are counted before it reads the text.
    """
    data = data if data.endswith(b"\n") else data + b"\n"
    separator, header = _find_header(data, source, expected, separators)
    names = _column_names(header, source)
    data = data.split(b"\n", header.line - 1)[-1]
    data, open_quote = _quoted_strictly(data, separator)
    if open_quote is not None:
        line = header.line + skipped + open_quote
        raise InputError(f"{source}:{line}: a cell has no closing quote; is a quote left open?")
    cells, lines, lengths = _split(data, separator, len(names) + _SPARE_CELLS)
    lines += header.line + skipped

    is_data = ~_rows_that_read(cells, [""] * len(cells))
    _refuse_wrong_lengths(source, cells, names, lines, lengths, is_data)
    named = {name: column for name, column in zip(names, cells, strict=False) if name}
    is_data &= ~_rows_that_read(list(named.values()), list(named))  # files that were joined repeat the header
    is_data[0] = False
    if not is_data.any():
        raise InputError(f"{source} has a header on line {header.line}, but no rows")
    kept = slice(1, None) if is_data[1:].all() else np.flatnonzero(is_data)  # a slice copies nothing
    columns = [(name, column[kept]) for name, column in zip(names, cells, strict=False)]
    unnamed = [column for name, column in columns if not name]
    return Sheet(source, {name: column for name, column in columns if name}, unnamed, lines[is_data], separator)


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
    with_quotes = rf'(?P<quoted>{quoted}){spaces}(?=[{ends}])|(?P<text>[^"{ends}]*+"[^{ends}]*)'
    mended = re.sub(rf"(?<![^{ends}]){spaces}(?:{with_quotes})".encode(), mend, data)
    return mended, data.count(b"\n", 0, left_open[0]) if left_open else None


def _split(data: bytes, separator: str, most_cells: int) -> tuple[list[pl.Series], _Integers, _Integers]:
    """Return the columns of strictly quoted text, and for each row the lines before it and the count of its cells.

    Empty rows are kept, and cells beyond `most_cells` are not.
    """
    codes = np.frombuffer(data, np.uint8)
    line_ends, last_lines, lengths = _rows_in(codes, separator)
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


def _rows_in(codes: NDArray[np.uint8], separator: str) -> tuple[_Integers, _Integers, _Integers]:
    """Return where each line ends, which lines end a row, and each row's count of cells. It takes a block at a time."""
    ends, end_rows, counts = list[Any](), list[Any](), list[Any]()
    separators_before, is_open = 0, False
    for start in range(0, len(codes), _BLOCK_BYTES):
        block = codes[start : start + _BLOCK_BYTES]
        own, separators = np.flatnonzero(block == ord("\n")), np.flatnonzero(block == ord(separator))
        ends_a_row, is_quote = np.ones(len(own), bool), block == ord('"')
        if is_open or is_quote.any():
            is_quoted = np.logical_xor.accumulate(is_quote) ^ is_open
            ends_a_row, separators, is_open = ~is_quoted[own], separators[~is_quoted[separators]], is_quoted[-1]
        ends.append(own + start)
        end_rows.append(ends_a_row)
        counts.append(np.searchsorted(separators, own[ends_a_row]) + separators_before)
        separators_before += len(separators)
    lengths = np.diff(np.concatenate(counts), prepend=0) + 1
    return np.concatenate(ends), np.flatnonzero(np.concatenate(end_rows)), lengths


def _rows_that_read(columns: Sequence[pl.Series], texts: Sequence[str]) -> _Marks:
    """Return a mask of the rows whose cells equal these texts. Each column is checked only in rows that still match."""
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
    source: str, cells: list[pl.Series], names: list[str], lines: _Integers, lengths: _Integers, is_data: _Marks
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
    columns, lines, lengths = _split(top, separator, _MAX_COLUMNS + 1)
    cells = zip(*(column.to_list() for column in columns), strict=True)
    rows = (
        _Row(int(line) + 1, [(cell or "").strip() for cell in row[:length]])
        for line, length, row in zip(lines, lengths, cells, strict=True)
    )
    return [row for row in rows if row.filled][:_ROWS_SAMPLED]


def _find_header(data: bytes, source: str, expected: Sequence[str], separators: str) -> tuple[str, _Row]:
    """Return the separator and header row that show the most expected names, and then the most rows of one length."""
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
    if len(header.cells) > _MAX_COLUMNS:
        raise InputError(f"{source}:{header.line}: it has more than {_MAX_COLUMNS:,} columns")
    names = [re.sub(r"^Unnamed: \d+$", "", " ".join(cell.split())) for cell in header.cells]
    if not any(names):
        raise InputError(f"{source}:{header.line}: no column has a name; the first row must name the columns")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        cause = f"two columns are named '{repeated[0]}'"
        raise InputError(f"{source}:{header.line}: {cause}; the first row must name the columns")
    return names


def _json_columns(text: str, source: str, skipped_lines: int) -> dict[str, pl.Series]:
    """Read a list of records, a record on each line, or a list for each column. A key that is absent is missing."""
    try:
        values = _columns(_documents(text), source)
        return {name: _series(cells) for name, cells in values.items()}
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno + skipped_lines}: it is not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{source} is nested too deeply to be a table") from error
    except ValueError as error:  # a number of thousands of digits, or half of a surrogate pair
        raise InputError(f"{source} holds a value that cannot be read: {error}") from error


def _documents(text: str) -> list[object]:
    """Return the consecutive JSON documents in a text: one for plain JSON, many for JSON Lines."""
    decoder, documents, end = json.JSONDecoder(), [], 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        documents.append(document)
    return documents


def _columns(documents: list[Any], source: str) -> dict[str, list[object]]:
    records = documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents
    if len(documents) == 1 and isinstance(whole := documents[0], dict) and whole:
        parts = list(whole.values())
        if all(isinstance(part, dict) for part in parts):  # pandas writes each column's values by their index
            indexes = dict.fromkeys(index for part in parts for index in part)
            records = [{name: part.get(index) for name, part in whole.items()} for index in indexes]
        elif all(isinstance(part, list) for part in parts):
            if len(parts) == 1 and all(isinstance(entry, dict) for entry in parts[0]):
                records = parts[0]
            elif len(set(map(len, parts))) == 1:
                records = [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
            else:
                raise InputError(f"{source}: its lists differ in length; write records, as in {_EXAMPLE}")
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise InputError(f"{source}, row {number}: it does not name its columns; write records, as in {_EXAMPLE}")
    names = dict.fromkeys(name for record in records for name in record)
    if not names:
        raise InputError(f"{source} has no rows")
    if len(names) > _MAX_COLUMNS:
        raise InputError(f"{source} has more than {_MAX_COLUMNS:,} columns")
    return {name: [record.get(name) for record in records] for name in names}


def _series(cells: list[object]) -> pl.Series:
    """Return a column of numbers if all cells are such. Any other mixture becomes text, as a CSV file's cells are."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds & {list, dict}:  # which only a column of labels may hold; any other is refused if it is used
        lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
        texts = [[str(part) for part in parts if part is not None] for parts in lists]
        return pl.Series(texts, dtype=pl.List(pl.String))
    if kinds <= {int, float} and all(abs(cell) < 2**63 for cell in cells if isinstance(cell, int)):
        return pl.Series(cells, dtype=pl.Float64 if float in kinds else pl.Int64, strict=False)
    return pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
