"""Reading a table from JSON: a list of records, a record on each line, or a list of values for each column."""

import json
import re
from typing import Any

import polars as pl

from vega.datasets.tables.delimited import MAX_COLUMNS
from vega.errors import InputError

_SPACE = re.compile(r"\s*")
_EXAMPLE = '[{"size": 1.5, "town": "Bonn"}, ...]'


def read_columns(text: str, source: str) -> dict[str, pl.Series]:
    """Return the columns by name. A key that a record lacks is a missing cell."""
    try:
        values = _columns(_documents(text), source)
        return {name: _series(cells) for name, cells in values.items()}
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno}: it is not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise InputError(f"{source} is nested too deeply to be a table") from error
    except ValueError as error:  # a number of thousands of digits, or half of a surrogate pair
        raise InputError(f"{source} holds a value that cannot be read: {error}") from error


def _documents(text: str) -> list[Any]:
    """Return the values that follow one another in the text. Plain JSON has one."""
    decoder, documents, end = json.JSONDecoder(), [], 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        documents.append(document)
    return documents


def _columns(documents: list[Any], source: str) -> dict[str, list[Any]]:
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


def _series(cells: list[Any]) -> pl.Series:
    """Numbers stay numbers if the whole column is of them. Any other mixture is read as a CSV file's cells are."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds & {list, dict}:
        return pl.Series([[]] * len(cells), dtype=pl.List(pl.String))  # refused only if the column is used
    if kinds <= {int, float} and all(abs(cell) < 2**63 for cell in cells if isinstance(cell, int)):
        return pl.Series(cells, dtype=pl.Float64 if float in kinds else pl.Int64, strict=False)
    return pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
