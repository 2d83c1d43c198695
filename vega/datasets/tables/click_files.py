"""Converting click logs to rows of fixed size, a chunk at a time."""

import errno
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from vega.datasets.tables import tfrecord
from vega.datasets.tables.click_rows import CATEGORIES, COUNTS, ROW
from vega.errors import InputError
from vega.storage.files import unzipped

_FIELDS = 1 + COUNTS + CATEGORIES
_CHUNK_BYTES = 2**21
_LONGEST_LINE = 2**14
_CHUNK_RECORDS = 4096
_TOP_LINES = 10  # in which a title or a header may stand
_COUNT_NAME = re.compile(r"(?:i|int|int[-_]feature|integer[-_]feature|dense)[-_]?(\d+)", re.IGNORECASE)
_CATEGORY_NAME = re.compile(r"(?:c|cat|categorical[-_]feature|sparse)[-_]?(\d+)", re.IGNORECASE)


def read_rows(path: Path, labelled: bool = True) -> Iterator[Any]:
    """Yield a file's rows, a chunk at a time. Rows that have no label get 0."""
    with _opened(path) as file:
        yield from _from_records(file, path) if tfrecord.starts_one(file.peek(12)) else _from_text(file, path, labelled)


def convert(files: Sequence[Path], target: Path) -> None:
    with target.open("wb") as output:
        for path in files:
            with _naming_faults(path):
                for rows in read_rows(path):
                    output.write(rows.tobytes())
        if not output.tell():
            raise InputError(f"{files[0]} holds no rows of a label, {COUNTS} counts and {CATEGORIES} categories")


def has_labels(path: Path) -> bool:
    with _opened(path) as file:
        return tfrecord.starts_one(file.peek(12)) or file.readline(_LONGEST_LINE).count(b"\t") != _FIELDS - 2


def is_click_log(path: Path) -> bool:
    with _opened(path) as file:
        line = file.readline(_LONGEST_LINE)
    return tfrecord.starts_one(line) or bool(re.fullmatch(rb"[01](\t-?\d*){13}(\t([0-9a-f]{8})?){26}\s*", line))


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    with _naming_faults(path), path.open("rb") as file:
        yield unzipped(file)


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise InputError(f"the disk is too full to keep {path} converted; set XDG_CACHE_HOME to another") from error
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _from_text(file: io.BufferedReader, path: Path, labelled: bool) -> Iterator[Any]:
    text, line, separator = io.TextIOWrapper(file, json.detect_encoding(file.peek(4))), 1, None
    while chunk := text.read(_CHUNK_BYTES):
        chunk = (chunk + text.readline(_LONGEST_LINE)).lstrip("\ufeff").rstrip("\x1a").removesuffix("\n")
        lines = pl.DataFrame({"text": chunk.split("\n")}).with_row_index("line", line)
        line += lines.height
        if not labelled:
            lines = lines.with_columns(pl.col("text").str.replace(r"^(.*\t)", "0\t${1}"))
        if separator is None:
            separator, first = _layout(lines["text"].head(_TOP_LINES).to_list(), path)
            lines = lines[first:]
        lines = lines.filter(pl.col("text").str.contains(r"[^\s,;]"))
        cells = lines["text"].str.split(separator)
        if (wrong := cells.list.len() != _FIELDS).any():
            row = int(wrong.arg_true()[0])
            raise InputError(f"{path}:{lines['line'][row]}: the row has {len(cells[row])} cell(s), not {_FIELDS}")
        columns = [cells.list.get(index).str.strip_chars(' "').replace("", None) for index in range(_FIELDS)]
        yield _rows(columns, f"{path}:", lines["line"])


def _layout(top: list[str], path: Path) -> tuple[str, int]:
    for number, line in enumerate(top):
        if match := re.match(r'"?[01](?:\.0)?"? *([\t,;|])', line):
            return match[1], number
    raise InputError(f"{path}: none of its first lines begins with a label of 0 or 1, as a click log's rows do")


def _rows(columns: list[pl.Series], file: str, numbers: Any) -> Any:
    rows = np.empty(len(columns[0]), ROW)
    for index, column in enumerate(columns):
        values = (
            column.str.to_integer(base=16, strict=False) if index > COUNTS else column.cast(pl.Float32, strict=False)
        )
        bad = column.is_not_null() & ~values.is_finite().fill_null(False)
        if (bad := bad if index else ~values.is_in([0.0, 1.0]).fill_null(False)).any():
            row, kind = (
                int(bad.arg_true()[0]),
                "a hexadecimal hash" if index > COUNTS else "a count" if index else "0 or 1",
            )
            raise InputError(f"{file}{numbers[row]}: cell {index + 1} is {column[row] or ''!r:.40}, not {kind}")
        if index > COUNTS:
            rows["hashes"][:, index - COUNTS - 1] = values.fill_null(0).to_numpy().astype(np.uint32)
        elif index:
            rows["counts"][:, index - 1] = values.to_numpy()
        else:
            rows["label"] = values.to_numpy()
    return rows


def _from_records(file: io.BufferedReader, path: Path) -> Iterator[Any]:
    examples, first, positions = tfrecord.examples(file, path), 1, dict[str, int]()
    while chunk := list(itertools.islice(examples, _CHUNK_RECORDS)):
        cells: list[list[str | None]] = [[None] * len(chunk) for _ in range(_FIELDS)]
        if not (names := set().union(*chunk)) <= positions.keys():
            positions = _positions(positions.keys() | names, path)
        for row, example in enumerate(chunk):
            for name, values in example.items():
                if len(values) > 1:
                    raise InputError(
                        f"{path}, record {first + row}: '{name}' has {len(values)} values; a record is one row"
                    )
                if values and (index := positions[name]) >= 0:
                    cells[index][row] = _as_cell(values[0], index)
        yield _rows(
            [pl.Series(column, dtype=pl.String) for column in cells],
            f"{path}, record ",
            range(first, first + len(chunk)),
        )
        first += len(chunk)


def _as_cell(value: bytes | float, index: int) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace") or None
    return None if value != value else f"{int(value) % 2**32:x}" if index > COUNTS else str(value)


def _positions(names: set[str], path: Path) -> dict[str, int]:
    """Return each feature's place in a row, or -1. Writers number them from 0 or 1, and some carry on from 14."""
    found = {name: 0 if name.lower() in ("label", "labels", "clicked", "click") else -1 for name in names}
    numbered = [
        {n: int(m[1]) for n in names if (m := pattern.fullmatch(n))} for pattern in (_COUNT_NAME, _CATEGORY_NAME)
    ]
    base = 0 if any(0 in numbers.values() for numbers in numbered) else 1
    carried_on = max(numbered[1].values(), default=0) >= CATEGORIES + base
    found |= {name: number - base + 1 for name, number in numbered[0].items()}
    found |= {name: number - base + 1 + COUNTS * (not carried_on) for name, number in numbered[1].items()}
    if 0 not in found.values() or not all(numbered) or max(found.values()) >= _FIELDS:
        have = ", ".join(sorted(names)[:8])
        raise InputError(f"{path}: expected the features label, I1 to I13 and C1 to C26, but its records have {have}")
    return found
