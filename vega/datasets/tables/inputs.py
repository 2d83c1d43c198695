"""Turning new rows into a model's inputs, as its own table was turned."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from vega.datasets.tables import encoding
from vega.datasets.tables.cells import Cells
from vega.datasets.tables.click_files import has_labels, read_rows
from vega.datasets.tables.criteo import click_inputs
from vega.datasets.tables.sheet import ROW, Sheet, folded, read_sheet
from vega.errors import InputError, SettingError


def table_inputs(path: Path | pl.DataFrame, how: Mapping[str, Any]) -> Iterator[Any]:
    reading, first = how.get("reading", {}), next(iter([*how["numeric"], *how["categorical"]]))
    forms = dict.fromkeys(itertools.product((None, reading.get("separator")), (None, reading.get("encoding"))))
    for form in forms:  # new rows may be saved in the usual way, or as the training file was
        if isinstance(path, pl.DataFrame):
            sheet = Sheet("the frame", path.with_row_index(ROW))
            break
        try:
            sheet = read_sheet(path, first, *form)
        except InputError:
            if form == list(forms)[-1]:
                raise
        else:
            if folded(first) in map(folded, sheet.columns):
                break
    cells = Cells(sheet, reading.get("decimal"), reading.get("date_format"), [*map(str, reading.get("missing", ()))])
    try:
        columns = {name: cells.numbers(sheet.column(name, "input")) for name in how["numeric"]}
        columns |= {name: cells.keys(sheet.column(name, "input")) for name in how["categorical"]}
    except SettingError as error:
        raise InputError(f"the model needs every column that it was trained on, and {error.reason}") from error
    for name, column in columns.items():
        unseen = (~column.drop_nulls().is_in(how["categorical"][name])).sum() if name in how["categorical"] else 0
        if column.has_nulls() or unseen:
            logging.getLogger("vega").warning(
                f"{sheet.path}: column '{name}' has {column.null_count():,} missing and {unseen:,} unseen value(s)"
            )
    yield encoding.encode(pl.DataFrame(columns), dict(how))


def click_log_inputs(path: Path, how: Mapping[str, Any]) -> Iterator[Any]:
    return (click_inputs(rows, how["buckets"]) for rows in read_rows(path, has_labels(path)))
