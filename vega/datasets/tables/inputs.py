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
from vega.datasets.tables.reading import known_classes, read_inputs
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
    known = {name: known_classes(layout) for name in sheet.columns if name not in names.values()}
    known |= {names[name]: values for name, values in how["categorical"].items()}
    inputs, _ = read_inputs(columns, names, numeric, None, known)
    comparison = Comparison(inputs, how, sheet.source)
    comparison.refuse_useless_columns()
    comparison.log_counts()
    yield encoding.encode(comparison.inputs, how)


def _read_file(path: Path, layout: Layout, reading: Mapping[str, Any]) -> Sheet:
    """New rows may be Unicode whatever the training file was, and else they are in that file's encoding."""
    data, separators = read_bytes(path), "".join(dict.fromkeys(SEPARATORS + (reading["separator"] or "")))
    is_unicode = json.detect_encoding(data) != "utf-8" or data.decode(errors="ignore").encode() == data
    named = None if is_unicode else reading["encoding"]
    return parse_sheet(path, data, list(layout.inputs), separators, named, "save it as UTF-8")


def click_log_inputs(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a network's inputs for the rows of a click log, with or without their labels."""
    return (click_inputs(rows, how["buckets"]) for rows in read_rows(path, needs_labels=False))
