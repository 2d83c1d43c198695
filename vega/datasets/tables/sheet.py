"""A CSV, TSV or Parquet file to a frame, wherever its header is and whatever separates its cells."""

import csv
import io
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from vega.config.findings import suggestion
from vega.errors import InputError, SettingError
from vega.storage.files import unzipped

MAX_BYTES = 2 * 2**30
MAX_COLUMNS = 10_000
ROW = "\0row"  # a column that no file has: each row's number among the records
_SEPARATORS = ",;\t|"
_ROWS_SAMPLED = 60


@dataclass(frozen=True)
class Sheet:
    path: Path | str
    frame: pl.DataFrame  # of text, unless it came from Parquet
    separator: str | None = None
    text: str = ""  # from the header on
    first_line: int = 1

    @property
    def columns(self) -> list[str]:
        return [name for name in self.frame.columns if name != ROW]

    def column(self, name: str, key: str) -> str:
        """Return the file's own spelling of a column that the setting `key` names."""
        matches = [name] if name in self.columns else [c for c in self.columns if folded(c) == folded(name)]
        if len(matches) != 1:
            raise SettingError(key, f"{self.path} has no column '{name}'{suggestion(name, self.columns)}")
        return matches[0]

    def place(self, position: int) -> str:
        """Name a row of the frame as an editor would."""
        record = int(self.frame[ROW][position])
        if self.separator is None:
            return f"{self.path}, row {record + 1}"
        line, _ = next(itertools.islice(_records(self.text, self.separator), record + 1, None))
        return f"{self.path}:{self.first_line + line - 1}"


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def read_sheet(path: Path, known_column: str | None, separator: str | None, encoding: str | None) -> Sheet:
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        try:
            return Sheet(path, pl.read_parquet(data).with_row_index(ROW))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {error}") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save the sheet as CSV")
    if path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson")):
        try:
            is_list = data.lstrip().startswith(b"[")
            records = json.loads(data) if is_list else [json.loads(line) for line in data.splitlines() if line.strip()]
            return Sheet(path, pl.from_dicts(records, infer_schema_length=None).with_row_index(ROW))
        except (ValueError, TypeError, pl.exceptions.PolarsError) as error:
            raise InputError(f"{path} is not a JSON file of records: {error}") from error
    text = _decode(data, path, encoding)
    separator, line, header = _find_header(path, text, known_column, separator)
    text = text.split("\n", line - 1)[-1]
    names = _column_names(path, line, header)
    try:
        frame = pl.read_csv(
            text.encode(), separator=separator, schema=dict.fromkeys(names, pl.String), has_header=False
        )
    except pl.exceptions.PolarsError:
        frame = None
    # Polars would fill up a short row in silence, and names no line. It is also stricter about stray quotes.
    is_doubtful = frame is None or frame[1:, -1].has_nulls() or f'{separator} "' in text
    if frame is None or is_doubtful or frame.height < text.rstrip("\n").count("\n") + 1:
        frame = _read_slowly(path, text, line, separator, names)
    frame = frame[1:].select(pl.all().str.strip_chars().replace("", None)).with_row_index(ROW)
    repeats_header = pl.all_horizontal(pl.col(n).eq_missing(n) for n in names if not n.startswith("\0"))  # joined files
    frame = frame.filter(~repeats_header, pl.any_horizontal(pl.exclude(ROW).is_not_null()))
    if not frame.height:
        raise InputError(f"{path} has a header on line {line}, but no rows")
    return Sheet(path, frame.drop(name for name in names if name.startswith("\0")), separator, text, line)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            data = b"" if too_large else unzipped(file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if too_large or len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 2**30} GiB, and a table is held in memory")
    return data


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        advice = "save it as UTF-8, or name its encoding, as in `encoding: cp1252`"
        raise InputError(
            f"{path}:{line}: byte 0x{data[error.start]:02x} is not valid {error.encoding}; {advice}"
        ) from error
    except LookupError as error:
        raise SettingError("encoding", str(error)) from error
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _records(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the line on which it starts."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1


def _find_header(path: Path, text: str, known_column: str | None, separator: str | None) -> tuple[str, int, list[str]]:
    """Take the separator that gives the most rows of one length, and under it the first row that can be a header."""
    found = []
    for candidate in separator or _SEPARATORS:
        rows: list[tuple[int, list[str]]] = []
        try:
            rows.extend(itertools.islice((r for r in _records(text[: 2**22], candidate) if any(r[1])), _ROWS_SAMPLED))
        except csv.Error:
            continue
        if lengths := Counter(len(cells) for _, cells in rows if len(cells) > 1):
            length, count = lengths.most_common(1)[0]
            most = max(sum(map(bool, cells)) for _, cells in rows if len(cells) == length)
            # A title that a spreadsheet has padded is as long as the header, but mostly empty.
            full = [row for row in rows if len(row[1]) >= most - 1 and sum(map(bool, row[1])) > max(most // 2, 1)]
            named = [row for row in rows if len(row[1]) > 1 and folded(known_column or "\0") in map(folded, row[1])]
            named = [row for row in named if row in full] or named
            if header := next(iter(named or full), None):
                found.append(((bool(named), len(header[1]) == length, count, length), candidate, header))
    if known_column and not any(is_named for (is_named, *_), _, _ in found):  # new rows may have that column alone
        for line, row_text in enumerate(text[: 2**16].split("\n")[:_ROWS_SAMPLED], start=1):
            if folded(name := row_text.strip(' "')) == folded(known_column):
                return separator or "\t", line, [name]
    if not found:
        raise InputError(f"{path} has no row of column names separated by commas, semicolons, tabs or bars")
    _, separator, (line, header_cells) = max(found)
    return separator, line, header_cells


def _column_names(path: Path, line: int, header: list[str]) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{path}:{line}: it has more than {MAX_COLUMNS:,} columns")
    # A column without a name is a saved index, or what follows a last separator.
    names = [
        re.sub(r"^Unnamed: \d+$", "", " ".join(name.split())) or f"\0{number}" for number, name in enumerate(header)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}:{line}: two columns are named '{repeated[0]}'; the first row must name the columns")
    return names


def _read_slowly(path: Path, text: str, first_line: int, separator: str, names: list[str]) -> pl.DataFrame:
    rows, line = [], 0
    needed = max(number for number, name in enumerate(names, start=1) if not name.startswith("\0"))
    try:
        for line, cells in _records(re.sub(f'" +(?={re.escape(separator)}|\n)', '"', text), separator, strict=True):
            if any(cell.strip() for cell in cells) and (len(cells) < needed or any(cells[len(names) :])):
                hint = "; quote a cell that holds the separator" if len(cells) > len(names) else ""
                counts = f"the row has {len(cells)} cell(s), and the header {needed}"
                raise InputError(f"{path}:{first_line + line - 1}: {counts}{hint}")
            rows.append((cells + [""] * len(names))[: len(names)])
    except csv.Error as error:
        raise InputError(f"{path}:{first_line + line}: {error}; is a quote left open?") from error
    return pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")
