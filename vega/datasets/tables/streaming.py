"""Reading a file of new rows a part at a time, so that its length is not limited by memory."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from vega.datasets.tables.sheet import SEPARATORS, Sheet, is_json, parse_sheet, read_bytes, sheet_of
from vega.errors import InputError
from vega.storage.files import unzipped

_PART_BYTES, _PART_CELLS = 2**24, 2**21
_MOST_PARTS_A_ROW = 8


def read_sheets(
    path: Path, expected: Sequence[str], separator: str | None = None, encoding: str | None = None
) -> Iterator[Sheet]:
    """Yield the parts of a table. Text is read as Unicode if it is valid as such, and else in `encoding`.

    A workbook, one JSON document, and text in UTF-16 cannot be cut, and are read whole.
    """
    separators = "".join(dict.fromkeys(SEPARATORS + (separator or "")))

    def parse(data: bytes, skipped_lines: int = 0) -> Sheet:
        is_unicode = json.detect_encoding(data) != "utf-8" or data.decode(errors="ignore").encode() == data
        own = None if is_unicode else encoding
        return parse_sheet(path, data, expected, separators, own, "save it as UTF-8", skipped_lines)

    blocks = _blocks(path)
    pending = next(blocks, b"")
    if len(pending) < _PART_BYTES:
        yield parse(pending)
    elif pending.startswith(b"PAR1"):
        yield from _parquet_parts(path)
    elif not _has_a_row_a_line(path, pending):
        yield parse(read_bytes(path))
    else:
        header, lines, rows, quoting = b"", 0, 0, None if is_json(path, pending) else _quoted_cell(separators)
        while pending.strip():
            following = next(blocks, b"")
            end = _last_row_end(pending, quoting) if following.strip() else len(pending)
            if not end and len(pending) > _MOST_PARTS_A_ROW * _PART_BYTES:
                raise InputError(f"{path}:{lines + 1}: the row does not end; is a quote left open?")
            if end:
                sheet = parse(header + pending[:end], lines - header.count(b"\n"))
                if not rows and sheet.lines is not None:
                    header = b"".join(line + b"\n" for line in pending.split(b"\n", int(sheet.lines[0]) - 1)[:-1])
                yield replace(sheet, first_row=rows)
                lines, rows = lines + pending.count(b"\n", 0, end), rows + len(sheet)
            pending = pending[end:] + following


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream = unzipped(file)
            yield from iter(lambda: stream.read(_PART_BYTES), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _has_a_row_a_line(path: Path, start: bytes) -> bool:
    if start.startswith(b"PK") or json.detect_encoding(start).startswith(("utf-16", "utf-32")):
        return False
    return bool(re.match(rb"\s*\{.*\}\s*\n\s*\{", start)) if is_json(path, start) else b"\n" in start


def _quoted_cell(separators: str) -> re.Pattern[bytes]:
    """Return the pattern of a cell in quotes, which may hold line breaks, and may be cut off by the part's end."""
    return re.compile(rf'(?<![^\n{re.escape(separators)}]) *+"(?:[^"]++|"")*+(?:"|\Z)'.encode())


def _last_row_end(data: bytes, quoting: re.Pattern[bytes] | None) -> int:
    end = data.rfind(b"\n") + 1
    spans = [cell.span() for cell in quoting.finditer(data) if b"\n" in cell[0]] if quoting and b'"' in data else []
    for start, stop in reversed(spans):
        if start < end <= stop:
            end = data.rfind(b"\n", 0, start) + 1
    return end


def _parquet_parts(path: Path) -> Iterator[Sheet]:
    try:
        table = pl.scan_parquet(path, glob=False)
        step = max(_PART_CELLS // len(table.collect_schema()), 1)
        for start in range(0, table.select(pl.len()).collect().item(), step):
            yield replace(sheet_of(table.slice(start, step).collect(), str(path)), first_row=start)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from error
