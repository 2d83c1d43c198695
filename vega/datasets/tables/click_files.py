"""Reading Criteo's click log, as text or TFRecords, into rows of a fixed size, and those into a network's inputs."""

import errno
import io
import itertools
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.datasets.images.listing import refuse_images
from vega.datasets.preprocessor import Preprocessor, RawInput
from vega.datasets.tables import tfrecord
from vega.errors import InputError
from vega.storage.files import unzipped

COUNTS, CATEGORIES = 13, 26
# A missing count is NaN, and a missing category 0.
ROW = np.dtype([("label", "<i4"), ("counts", "<f4", COUNTS), ("hashes", "<u4", CATEGORIES)])
Rows = NDArray[np.void]  # of the type ROW
_FIELDS = 1 + COUNTS + CATEGORIES
_SEPARATORS = "\t,;|"
_MOST_ABOVE = 10  # lines of a title and a header
_VALUE = re.compile(r"[-+]?\d[\d.]*(e[-+]?\d+)?|[0-9a-f]{8}", re.IGNORECASE)
_HASH = re.compile(r"(?=.*[a-df])[0-9a-f]{8}", re.IGNORECASE)  # and surely no count
_LABEL_NAMES = ("label", "labels", "clicked", "click")
_COUNT_NAME = re.compile(r"(?:i|int|int[-_]feature|integer[-_]feature|dense)[-_]?(\d+)", re.IGNORECASE)
_CATEGORY_NAME = re.compile(r"(?:c|cat|categorical[-_]feature|sparse)[-_]?(\d+)", re.IGNORECASE)
_CHUNK_BYTES = 2**21
_LONGEST_LINE = 2**14
_CHUNK_RECORDS = 4096
_TOP_LINES = 100  # from which the layout is found
_MISSING = ["na", "nan", "n/a", "null", "\\n"]
_THOUSANDS_POINT = r"^-?[1-9]\d{0,2}\.\d{3}$"
_ORIGINAL_ROW = re.compile(r"[01](\t-?\d*){13}(\t([0-9a-f]{8})?){26}\s*")


@dataclass(frozen=True)
class CriteoPreprocessor(Preprocessor):
    """Takes the logarithms of a click log's counts, and turns each hash into one of `buckets` codes."""

    buckets: int

    kind = "criteo"
    placeholder = "CLICKS.txt"

    def read(self, source: RawInput) -> Iterator[NDArray[np.float32]]:
        refuse_images(source)
        if not isinstance(source, Path):
            raise InputError("the model was trained on a click log, and takes a file of such rows")
        return map(self.encode, _read_rows(source, needs_labels=False))

    def encode(self, rows: Rows) -> NDArray[np.float32]:
        """Return a network's inputs for rows of the log."""
        counts, hashes = np.nan_to_num(rows["counts"]), rows["hashes"]
        codes = np.where(hashes == 0, 0, 1 + hashes % (self.buckets - 1))
        return np.concatenate([np.sign(counts) * np.log1p(np.abs(counts)), codes], 1, dtype=np.float32)


def convert(files: Sequence[Path], target: Path) -> None:
    """Convert click logs into one binary file of fixed-size rows, from which any block can be read directly."""
    with target.open("wb") as output:
        for path in files:
            with _as_input_errors(path):
                for rows in _read_rows(path):
                    output.write(rows.tobytes())
        if not output.tell():
            raise InputError(f"{files[0]} holds no rows of a label, {COUNTS} counts and {CATEGORIES} categories")


def has_labels(path: Path) -> bool:
    """Tell whether a click log may have labels. A file that is no click log passes, and fails when it is read."""
    layout = _text_layout(_top_lines(path) or [])
    return layout is None or layout.cells[0] is not None


def is_click_log(path: Path) -> bool:
    """Tell whether a file looks like Criteo's click log: TFRecords, or text in the published format."""
    top = _top_lines(path)
    return top is None or any(map(_ORIGINAL_ROW.fullmatch, top))


@dataclass(frozen=True)
class _TextLayout:
    """How the lines of a click log are laid out."""

    separator: str
    lines_above: int
    width: int  # the cells of a row; any further ones must be empty
    cells: Sequence[int | None]  # the cell of each field; the first is the label's, or None if there is none


def _text_layout(top: Sequence[str]) -> _TextLayout | None:
    """Return the layout that a file's first lines show, or None if no row of values is among them."""
    separator = max(_SEPARATORS, key=lambda separator: sum(line.count(separator) for line in top))
    rows = [[cell.strip(' "') for cell in line.split(separator)] for line in top]
    first = next((number for number, row in enumerate(rows[:_MOST_ABOVE]) if _holds_values(row)), None)
    if first is None:
        return None
    above, rows = rows[:first], [row for row in rows[first:] if any(row)]
    for header in above:
        places = _field_places(header)
        cells: dict[int, int] = {places[name]: cell for cell, name in enumerate(header) if name in places}
        lacks_only_the_label = cells.keys() == set(range(1, _FIELDS))
        if lacks_only_the_label and header[0] not in places and all(row[0] in ("0", "1") for row in rows):
            cells[0] = 0  # a label of some other name
        if cells.keys() >= set(range(1, _FIELDS)):
            width = max(cell for cell, name in enumerate(header, start=1) if name)
            return _TextLayout(separator, first, width, [cells.get(field) for field in range(_FIELDS)])
    # A row without its label has one cell less. If it ends in a separator, only its first hash comes too early.
    width = Counter(map(len, rows)).most_common(1)[0][0]
    is_shifted = not any(row[-1] for row in rows) and any(_HASH.fullmatch(row[COUNTS]) for row in rows if row[COUNTS:])
    if width == _FIELDS - 1 or is_shifted:
        return _TextLayout(separator, first, _FIELDS - 1, [None, *range(_FIELDS - 1)])
    return _TextLayout(separator, first, _FIELDS, range(_FIELDS))


def _field_places(names: Collection[str]) -> dict[str, int]:
    """Return each known column name's index in a row. Names count from 0 or 1, and categories may start at 14."""
    counts, categories = (
        {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}
        for pattern in (_COUNT_NAME, _CATEGORY_NAME)
    )
    base = 0 if 0 in (*counts.values(), *categories.values()) else 1
    offset = 0 if max(categories.values(), default=0) >= CATEGORIES + base else COUNTS
    places = {name: 0 for name in names if name.lower() in _LABEL_NAMES}
    places |= {name: number - base + 1 for name, number in counts.items()}
    return places | {name: number - base + 1 + offset for name, number in categories.items()}


def _holds_values(row: Sequence[str]) -> bool:
    """Tell whether a row holds values, not a title or header. A few bad cells pass, so that an error can name them."""
    filled = [cell for cell in row if cell]
    is_numbered_header = len(filled) > 2 and filled == [str(number) for number in range(len(filled))]
    return len(row) > 2 and not is_numbered_header and sum(bool(_VALUE.fullmatch(c)) for c in filled) > len(filled) / 2


def _read_rows(path: Path, needs_labels: bool = True) -> Iterator[Rows]:
    """Yield a file's rows, a chunk at a time. Unless it `needs_labels`, rows that have none get 0."""
    with _opened(path) as file:
        is_records = tfrecord.is_tfrecord(file.peek(12))
        yield from _from_records(file, path, needs_labels) if is_records else _from_text(file, path, needs_labels)


def _top_lines(path: Path) -> list[str] | None:
    """Return the first lines of a file of any kind, or None if it is of TFRecords."""
    with _opened(path) as file:
        data = file.read(2**16)
    if tfrecord.is_tfrecord(data):
        return None
    return data.decode(json.detect_encoding(data), "replace").splitlines()[:_TOP_LINES]


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    with _as_input_errors(path), path.open("rb") as file:
        yield unzipped(file)


@contextmanager
def _as_input_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InputError(f"{path}: byte 0x{byte:02x} is not valid text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise InputError(f"the disk is too full to keep {path} converted; set XDG_CACHE_HOME to another") from error
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _from_text(file: io.BufferedReader, path: Path, needs_labels: bool) -> Iterator[Rows]:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
    line, layout = 1, None
    while chunk := text.read(_CHUNK_BYTES):
        chunk = (chunk + text.readline(_LONGEST_LINE)).lstrip("\ufeff").rstrip("\x1a").removesuffix("\n")
        lines = pl.DataFrame({"text": chunk.split("\n")}).with_row_index("line", line)
        line += lines.height
        if layout is None:
            layout = _checked_layout(lines["text"].head(_TOP_LINES).to_list(), path, needs_labels)
            lines = lines[layout.lines_above :]
        lines = lines.filter(pl.col("text").str.contains(r'[^\s,;|"]'))
        cells = lines["text"].str.split(layout.separator)
        wrong = cells.list.len() != layout.width
        if wrong.any():  # empty cells at the end do no harm
            spare = cells.list.slice(layout.width).list.join("").str.contains(r'[^\s"]')
            wrong = (cells.list.len() < layout.width) | spare
        if wrong.any():
            row = int(wrong.arg_true()[0])
            raise InputError(f"{path}:{lines['line'][row]}: the row has {len(cells[row])} cell(s), not {layout.width}")
        columns = [
            pl.repeat("0", len(cells), eager=True) if cell is None else cells.list.get(cell).str.strip_chars(' "')
            for cell in layout.cells
        ]
        yield _rows([column.replace("", None) for column in columns], layout.cells, f"{path}:", lines["line"])


def _checked_layout(top: list[str], path: Path, needs_labels: bool) -> _TextLayout:
    if (layout := _text_layout(top)) is None:
        row = f"a row of a label, {COUNTS} counts and {CATEGORIES} hashes"
        raise InputError(f"{path}: none of its first lines is {row}")
    if needs_labels and layout.cells[0] is None:
        raise InputError(f"{path}: its rows have no label, or lack one of their {_FIELDS} cells")
    return layout


def _rows(columns: list[pl.Series], cells: Sequence[int | None], file: str, numbers: pl.Series | range) -> Rows:
    """Parse one text column per field into rows. `cells` and `numbers` locate each column and row for errors."""

    def refuse(field: int, bad: pl.Series, reason: str) -> None:
        if bad.any():
            row, cell = int(bad.arg_true()[0]), (cells[field] or 0) + 1
            raise InputError(f"{file}{numbers[row]}: cell {cell} is {columns[field][row] or ''!r:.40}, {reason}")

    rows = np.empty(len(columns[0]), ROW)
    labels = columns[0].cast(pl.Float32, strict=False)
    refuse(0, ~labels.is_in([0.0, 1.0]).fill_null(False), "not 0 or 1")
    rows["label"] = labels.to_numpy()
    for field, column in enumerate(columns[1:], start=1):
        is_hash = field > COUNTS
        values = column.str.to_integer(base=16, strict=False) if is_hash else column.cast(pl.Float32, strict=False)
        if (bad := column.is_not_null() & ~values.is_finite().fill_null(False)).any():
            reason = "not a hexadecimal hash" if is_hash else "not a count"
            refuse(field, bad & ~column.str.to_lowercase().is_in(_MISSING), reason)
        if is_hash:
            rows["hashes"][:, field - COUNTS - 1] = values.fill_null(0).to_numpy().astype(np.uint32)
        else:
            rows["counts"][:, field - 1] = values.to_numpy()
    if (rows["counts"] % 1 > 0).any():  # either the counts were scaled, or a spreadsheet wrote 1702 as 1.702
        counts = pl.concat(columns[1 : 1 + COUNTS])
        if counts.filter(counts.str.contains(".", literal=True)).str.contains(_THOUSANDS_POINT).all():
            for field in range(1, 1 + COUNTS):
                reason = "which can be read in two ways; write counts without a thousands mark"
                refuse(field, columns[field].str.contains(_THOUSANDS_POINT), reason)
    return rows


def _from_records(file: io.BufferedReader, path: Path, needs_labels: bool) -> Iterator[Rows]:
    examples, first = tfrecord.examples(file, path), 1
    positions: dict[str, int] = {}
    while chunk := list(itertools.islice(examples, _CHUNK_RECORDS)):
        cells: list[list[str | None]] = [[None] * len(chunk) for _ in range(_FIELDS)]
        if not (names := set().union(*chunk)) <= positions.keys():
            positions = _positions(positions.keys() | names, path, needs_labels)
        if 0 not in positions.values():
            cells[0] = ["0"] * len(chunk)
        for row, example in enumerate(chunk):
            for name, values in example.items():
                if len(values) > 1:
                    place = f"{path}, record {first + row}"
                    raise InputError(f"{place}: '{name}' has {len(values)} values; a record is one row")
                if values and (index := positions[name]) >= 0:
                    cells[index][row] = _as_cell(values[0], index)
        columns = [pl.Series(column, dtype=pl.String) for column in cells]
        yield _rows(columns, range(_FIELDS), f"{path}, record ", range(first, first + len(chunk)))
        first += len(chunk)


def _as_cell(value: bytes | float, index: int) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace") or None
    if math.isnan(value):
        return None
    return f"{int(value) % 2**32:x}" if index > COUNTS else str(value)


def _positions(names: set[str], path: Path, needs_labels: bool) -> dict[str, int]:
    """Return each feature's place in a row, or -1 if it has none."""
    places = _field_places(names)
    fields = set(places.values())
    has_both = any(0 < field <= COUNTS for field in fields) and any(field > COUNTS for field in fields)
    if not has_both or max(fields) >= _FIELDS or (needs_labels and 0 not in fields):
        have = ", ".join(sorted(names)[:8])
        raise InputError(f"{path}: expected the features label, I1 to I13 and C1 to C26, but its records have {have}")
    return dict.fromkeys(names, -1) | places
