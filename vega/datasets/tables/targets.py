"""The column to predict: its classes, or whether it is a quantity."""

from collections.abc import Sequence

import polars as pl

from vega.datasets.tables.categories import TRUTH, matched, unified
from vega.datasets.tables.cells import MISSING, Cells, spelt_alike
from vega.datasets.tables.columns import Columns
from vega.errors import SettingError

_FEW_VALUES, _MANY_VALUES = 20, 100
_MOST_CLASSES = 10_000
_CLASS_NAMES = {"none", "-", "--", "."}  # in any other column these are missing cells


def class_cells(columns: Columns, name: str, known: Sequence[str], as_written: bool) -> Cells:
    """Return a column of classes, in which some words for a missing cell are names.

    With `as_written`, all of them are. `NA` is one if it recurs among other names, as a region does. Beside numbers
    or yes and no, it stands for a missing answer.
    """
    names = _CLASS_NAMES | {word.lower() for word in known} | set(MISSING if as_written else ())
    if not known and (usual := columns[name]).text.has_nulls():
        only_answers = (usual.keys.is_in(list(TRUTH)) | usual.plain.is_not_null()).filter(usual.text.is_not_null())
        if (usual.written.str.to_lowercase() == "na").sum() > 1 and not only_answers.all():
            names.add("na")
    missing = [word for word in MISSING if not word or word not in names]
    return Cells(columns.sheet, name, [*missing, *columns.conventions.missing])


def is_quantity(columns: Columns, name: str) -> bool:
    """Tell whether a column has too many different numbers for them to be classes."""
    if not columns.holds_numbers(name) or (distinct := columns[name].keys.n_unique()) <= _FEW_VALUES:
        return False
    values, _ = columns.numbers(name)
    return bool((values != values.round()).any()) or distinct > min(_MANY_VALUES, len(values) / 5)


def find_classes(columns: Columns, cells: Cells) -> tuple[pl.Series, list[str]]:
    """Return each row's class as a number, and the classes, each named as it is first written."""
    keys = unified(cells.keys)
    count = keys.n_unique()
    if count > max(len(keys) / 20, _FEW_VALUES) and is_quantity(columns, cells.name):
        raise SettingError("target", f"'{cells.name}' has {count} different numbers; add `task: regression`")
    if not 2 <= count <= _MOST_CLASSES:
        raise SettingError("target", f"'{cells.name}' has {count:,} class(es), and needs 2 to {_MOST_CLASSES:,}")
    first = cells.keys.is_first_distinct() & (cells.keys == keys)
    spellings = dict(zip(keys.filter(first), cells.text.filter(first), strict=True))
    are_whole = all(key.removeprefix("-").isdecimal() for key in spellings)
    order = sorted(spellings, key=int) if are_whole else sorted(spellings)
    return _numbered(keys, order), order if are_whole else [spellings[key] for key in order]


def match_classes(cells: Cells, classes: Sequence[str]) -> pl.Series:
    """Return each row's number among classes that are already known."""
    known = spelt_alike(pl.Series(classes)).to_list()
    numbers = _numbered(matched(cells.keys, known), known)
    listed = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
    cells.refuse(numbers.is_null(), f"is a class that the training file lacks; its classes are {listed}")
    return numbers


def _numbered(keys: pl.Series, order: Sequence[str]) -> pl.Series:
    return keys.replace_strict({key: number for number, key in enumerate(order)}, default=None, return_dtype=pl.Int64)
