"""Turning new rows into a model's inputs, as its own table was turned."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from vega.datasets.tables import encoding
from vega.datasets.tables.click_files import read_rows
from vega.datasets.tables.click_rows import click_inputs
from vega.datasets.tables.columns import Columns, Conventions
from vega.datasets.tables.delimited import SEPARATORS
from vega.datasets.tables.familiarity import Comparison
from vega.datasets.tables.forms import CATEGORY, Layout
from vega.datasets.tables.reading import read_inputs
from vega.datasets.tables.sheet import Sheet, parse_sheet, read_bytes, sheet_of
from vega.errors import InputError, SettingError


def table_inputs(source: Path | pl.DataFrame, how: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a network's inputs for the rows of a file or a frame. `how` is the model's stored preprocessing.

    Each column's missing cells and unseen values are counted in a warning on the `vega` logger.
    """
    layout, reading = Layout.from_json(how), how["reading"]
    sheet = sheet_of(source, "the frame") if isinstance(source, pl.DataFrame) else _read_file(source, layout, reading)
    try:
        names = {name: sheet.find(name, "input") for name in layout.inputs}
    except SettingError as error:
        raise InputError(f"the model needs every column that it was trained on, and {error.reason}") from error
    said = {} if "forms" in how else reading  # each column's form holds what the keys said of it
    conventions = Conventions(
        decimal=said.get("decimal"),
        date_format=said.get("date_format"),
        missing=[str(word) for word in reading["missing"]],
        has_keys=False,
    )
    columns = Columns(sheet, conventions, {names[name]: form for name, form in layout.inputs.items()})
    numeric = [name for name, form in layout.inputs.items() if form != CATEGORY]
    known = {names[name]: values for name, values in how["categorical"].items()}
    inputs, _ = read_inputs(columns, names, numeric, None, known)
    comparison = Comparison(inputs, how, sheet.source)
    comparison.refuse_useless_columns()
    comparison.log_counts()
    yield encoding.encode(comparison.inputs, how)


def _read_file(path: Path, layout: Layout, reading: Mapping[str, Any]) -> Sheet:
    """New rows are in the training file's encoding, unless a byte-order mark says otherwise."""
    data, separator = read_bytes(path), reading["separator"] or ""
    own = reading["encoding"]
    if json.detect_encoding(data) != "utf-8" or (own or "").lower().startswith("utf"):
        own = None  # Unicode's encodings need not be named
    advice = (
        f"save it as {own}, as the training file was, or as UTF-8 with a byte-order mark" if own else "save it as UTF-8"
    )
    sheet = parse_sheet(path, data, list(layout.inputs), "".join(dict.fromkeys(SEPARATORS + separator)), own, advice)
    if own and sheet.lines is not None and data.decode(errors="ignore").encode() == data != data.decode(own).encode():
        raise InputError(f"{path} is in UTF-8, so its letters would be misread; {advice}")
    return sheet


def click_log_inputs(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a network's inputs for the rows of a click log, with or without their labels."""
    return (click_inputs(rows, how["buckets"]) for rows in read_rows(path, needs_labels=False))
