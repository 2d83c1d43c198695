"""Giving each column of a table its part: target, input, group, time or none."""

import math
from typing import TYPE_CHECKING

import polars as pl

from vega.datasets.base import Preprocessing
from vega.datasets.sources import Source
from vega.datasets.tables.cells import Cells, spelt_alike
from vega.datasets.tables.sheet import read_sheet
from vega.datasets.tables.source import TableRows
from vega.errors import SettingError

if TYPE_CHECKING:
    from vega.datasets.tables.table import Table

_FEW_VALUES, _MANY_VALUES = 20, 100
_MOST_CLASSES = 10_000


def read_table(table: "Table", training: Source | None, fitted: Preprocessing) -> TableRows:
    """A validation or test file is read by the training file's columns and classes."""
    sheet = read_sheet(table.path, table.target, table.separator, table.encoding)
    cells = Cells(sheet, table.decimal, table.date_format, [str(word) for word in table.missing])
    like = training if isinstance(training, TableRows) else None

    def named(key: str) -> list[str]:
        given = getattr(table, key)
        return [sheet.column(name, key) for name in ([given] if isinstance(given, str) else given or [])]

    def complete(name: str, column: pl.Series, part: str) -> pl.Series:
        cells.refuse(name, column.is_null(), f"leaves the row without a {part}; fill it in or remove the row")
        return column

    (target,) = named("target")
    cells.class_column = target if table.task == "classification" else None
    if fitted:
        kinds = {
            n: (sheet.column(n, "data_path"), n in fitted["numeric"])
            for n in [*fitted["numeric"], *fitted["categorical"]]
        }
    elif like:
        kinds = {own.name: (sheet.column(own.name, "data_path"), own.dtype != pl.String) for own in like.features}
    else:
        left_out, categorical = {target, *named("ignore"), *named("group_by"), *named("time_by")}, named("categorical")
        inputs = (name for name in sheet.columns if name not in left_out and cells.text(name).count())
        kinds = {name: (name, name not in categorical and cells.is_numeric(name)) for name in inputs}
    if not kinds:
        raise SettingError("data_path", f"{sheet.path} has no column left to predict '{target}' from")
    features = pl.DataFrame(
        {own: (cells.numbers if numeric else cells.keys)(name) for own, (name, numeric) in kinds.items()}
    )
    complete(target, cells.text(target), "target")
    values, classes = (
        (cells.numbers(target), None)
        if table.task == "regression"
        else _classes(cells, target, fitted.get("classes") or (like and like.classes))
    )
    for column in [values] * (not classes) + [
        features[own].alias(name) for own, (name, numeric) in kinds.items() if numeric
    ]:
        _refuse_a_total(cells, column)
    if like:
        return TableRows(features, values, classes, table, fitted)
    groups = [complete(name, cells.keys(name), "group").rank("dense").to_numpy() for name in named("group_by")]
    times = [complete(name, cells.numbers(name), "time").to_numpy() for name in named("time_by")]
    for key, found in (("group_by", groups), ("time_by", times)):
        if found and (count := len(set(found[0].tolist()))) < 3:
            raise SettingError(key, f"the column has {count} different value(s), too few for three splits")
    return TableRows(features, values, classes, table, fitted, *(next(iter(f), None) for f in (groups, times)))


def _refuse_a_total(cells: Cells, column: pl.Series) -> None:
    values = column.fill_null(0).to_numpy()
    others, last = values[:-1], values[-1]
    if len(others) > 3 and abs(last) > 2 * abs(others).max() and math.isclose(last, others.sum(), rel_tol=1e-4):
        cells.refuse(column.name, pl.Series([False] * len(others) + [True]), "is the column's total; remove that row")


def is_quantity(cells: Cells, name: str) -> bool:
    if not cells.is_numeric(name) or (distinct := cells.keys(name).n_unique()) <= _FEW_VALUES:
        return False
    values = cells.numbers(name)
    return bool((values != values.round()).any()) or distinct > min(_MANY_VALUES, len(values) / 5)


def _classes(cells: Cells, name: str, known: list[str] | None) -> tuple[pl.Series, list[str]]:
    keys = cells.keys(name)
    if known:
        classes = known
    else:
        if is_quantity(cells, name) and keys.n_unique() > len(keys) / 20:
            raise SettingError("target", f"'{name}' has {keys.n_unique()} different numbers; add `task: regression`")
        # Each class is named as it is first spelt.
        spellings = dict(zip(reversed(keys.to_list()), reversed(cells.text(name).to_list()), strict=True))
        if not 2 <= len(spellings) <= _MOST_CLASSES:
            raise SettingError("target", f"'{name}' has {len(spellings):,} class(es), and needs 2 to {_MOST_CLASSES:,}")
        whole = all(key.removeprefix("-").isdecimal() for key in spellings)
        classes = sorted(spellings, key=int) if whole else [spellings[key] for key in sorted(spellings)]
    codes = dict(zip(spelt_alike(pl.Series(classes)), range(len(classes)), strict=True))
    values = keys.replace_strict(codes, default=None, return_dtype=pl.Int64)
    cells.refuse(name, values.is_null(), "is a class that the training file lacks")
    return values, classes
