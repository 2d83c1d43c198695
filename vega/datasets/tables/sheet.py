"""Reading a CSV, TSV, Parquet or JSON file, or a frame, as named columns of cells whose meaning is still open."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.config.diagnostics import suggestion
from vega.datasets.tables import delimited
from vega.datasets.tables.delimited import MAX_COLUMNS, folded
from vega.errors import InputError, SettingError
from vega.storage.files import unzipped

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
    lines: NDArray[np.int64] | None = None  # the line of the text on which each row begins
    separator: str | None = None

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
        """Name a row in a message: by its line if the file is text, and else by its number."""
        return f"{self.source}, row {row + 1}" if self.lines is None else f"{self.source}:{self.lines[row]}"


def read_bytes(path: Path) -> bytes:
    """Return a table's file whole, and unpacked if it is gzipped."""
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
    separators: str = delimited.SEPARATORS,
    encoding: str | None = None,
    advice: str = "save it as UTF-8, or name its encoding, as in `encoding: cp1252`",
) -> Sheet:
    """Read the bytes of a CSV, TSV, Parquet or JSON file.

    `expected` are names of columns, which tell the header from a title. `advice` is given if the bytes are not text.
    """
    if data.startswith(b"PAR1"):
        try:
            return sheet_of(pl.read_parquet(data), str(path))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {error}") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save the sheet as CSV")
    if path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES) or _JSON_START.match(data):
        text = _decode(data, path, None, "save it as UTF-8")  # JSON has no other encodings than Unicode's
        return Sheet(str(path), _json_columns(text, str(path)))
    found = delimited.read_columns(_decode(data, path, encoding, advice), str(path), expected, separators)
    return Sheet(str(path), found.columns, found.unnamed, found.lines, found.separator)


def sheet_of(frame: pl.DataFrame, source: str) -> Sheet:
    """Return a frame as a sheet. Messages call it `source`."""
    if frame.width > MAX_COLUMNS:
        raise InputError(f"{source} has more than {MAX_COLUMNS:,} columns")
    if not frame.height:
        raise InputError(f"{source} has no rows")
    return Sheet(source, {column.name: column.alias("") for column in frame.get_columns()})


def _decode(data: bytes, path: Path, encoding: str | None, advice: str) -> str:
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding or error.encoding}"
        raise InputError(f"{path}:{line}: {cause}; {advice}") from error
    except LookupError as error:
        raise SettingError("encoding", str(error)) from error
    text = text.lstrip("\ufeff").rstrip("\x1a")  # some Windows tools end a file with Ctrl-Z
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _json_columns(text: str, source: str) -> dict[str, pl.Series]:
    """Read a list of records, a record on each line, or a list for each column. A key that is absent is missing."""
    try:
        values = _columns(_documents(text), source)
        return {name: _series(cells) for name, cells in values.items()}
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno}: it is not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{source} is nested too deeply to be a table") from error
    except ValueError as error:  # a number of thousands of digits, or half of a surrogate pair
        raise InputError(f"{source} holds a value that cannot be read: {error}") from error


def _documents(text: str) -> list[object]:
    """Return the values that follow one another in the text. Plain JSON has one."""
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
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{source} has more than {MAX_COLUMNS:,} columns")
    return {name: [record.get(name) for record in records] for name in names}


def _series(cells: list[object]) -> pl.Series:
    """Return a column of numbers if all cells are such. Any other mixture becomes text, as a CSV file's cells are."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds & {list, dict}:
        return pl.Series([[]] * len(cells), dtype=pl.List(pl.String))  # refused only if the column is used
    if kinds <= {int, float} and all(abs(cell) < 2**63 for cell in cells if isinstance(cell, int)):
        return pl.Series(cells, dtype=pl.Float64 if float in kinds else pl.Int64, strict=False)
    return pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
