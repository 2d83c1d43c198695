"""Reading a table into typed columns, each with its role: input, target, group or time."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path

import polars as pl
from pydantic import TypeAdapter

from vega.datasets.base import FIRST, data_preparation
from vega.datasets.tables import dates, summary_rows
from vega.datasets.tables.cells import MISSING, TRUTH, Cells, is_most, matched, spelt_alike, unified
from vega.datasets.tables.columns import CATEGORY, TEXT, Columns, Conventions, Form, Layout
from vega.datasets.tables.labels import read_labels
from vega.datasets.tables.sheet import SEPARATORS, Sheet, parse_sheet, read_bytes
from vega.errors import SettingError
from vega.storage.cache import made_once

_FEW_VALUES, _MANY_VALUES = 20, 100
_MOST_CLASSES = 10_000
_CLASS_NAMES = {"none", "-", "--", "."}  # in any other column these are missing cells
_DECORATION = r"^'|\s*[\p{Sc}%]\s*"
_THOUSANDS_GAP = r"(\d)[\s'\u2019](\d{3})"
_NUMBER = r"^[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?$|^[-+]?[\d.,]+ \p{L}{1,4}$"
_FEW_WORDS, _MANY_NUMBERS = 3, 20
_MOST_SPELLINGS = 20_000
_VERSION = 3  # of the cache's format; raise it with any change to how a cell is read
_SHARED_FROM_BYTES = 2**20  # a smaller table is read again in less time than it takes to store it


@dataclass(frozen=True, kw_only=True)
class _Roles:
    """The keys of `Table` that say which column has which role."""

    target: list[str] | str
    ignore: list[str] | str = field(default_factory=list)
    categorical: list[str] | str = field(default_factory=list)
    text: list[str] | str = field(default_factory=list)
    group_by: str | None = None
    time_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class TableKeys(Conventions, _Roles):
    """The keys of `Table` that decide how its file is read."""


@dataclass(frozen=True, kw_only=True)
class TypedTable:
    """A table's columns as float64 numbers, categories or text, with null for a missing cell."""

    layout: Layout
    inputs: dict[str, pl.Series]
    target_name: str
    target: pl.Series  # the quantity, the number of each row's class, or an array of flags for its labels
    groups: pl.Series | None = None
    times: pl.Series | None = None
    spellings: dict[str, list[str]] = field(default_factory=dict)  # how each categorical column's cells are written


def read_table(path: Path, table: TableKeys, like: Layout | None, *, is_cut: bool, kind: str) -> TypedTable:
    """Read a table, inferring its layout unless `like` gives one. Groups and times are read only if it `is_cut`.

    `kind` is a value of `ProblemType.target`.
    A large table is parsed by the first process that needs it, and the others take it from the cache.
    """
    data = read_bytes(path)

    @cache
    def parse() -> TypedTable:
        targets = [table.target] if isinstance(table.target, str) else table.target
        sheet = parse_sheet(path, data, targets, table.separator or SEPARATORS, table.encoding)
        return _parse(sheet, table, like, is_cut, kind)

    if len(data) < _SHARED_FROM_BYTES:
        return parse()
    settings = [getattr(table, key.name) for key in fields(TableKeys)]
    key = ("table", _VERSION, hashlib.sha256(data).hexdigest(), settings, like, is_cut, kind, data_preparation())
    with suppress(OSError):  # a full disk only costs the others the time to parse it too
        stored = made_once(key, lambda target: _store(parse(), target))
        if not parse.cache_info().currsize:  # another process has parsed it
            return _load(stored)
    return parse()


def read_inputs(
    columns: Columns, names: Mapping[str, str], numeric: list[str], target: Cells | None, known: summary_rows.Known
) -> tuple[dict[str, pl.Series], dict[str, Form]]:
    """Return the values and forms of some columns, after refusing rows of units or totals.

    `names` gives the sheet's name for each. Those that are not `numeric` are categories, as is a `target`.
    """
    others = [columns[own] for name, own in names.items() if name not in numeric] + ([target] if target else [])
    if data_preparation() != FIRST:  # a task that has trained on such a row must still resume
        summary_rows.refuse_units(columns, [names[name] for name in numeric], others, known)
        summary_rows.refuse_named_totals(columns, known)
    read = {name: columns.numbers(names[name]) for name in numeric}
    summary_rows.refuse_sums(columns, {names[name]: values for name, (values, _) in read.items()}, known)
    read = {name: read.get(name) or (columns[own].keys, CATEGORY) for name, own in names.items()}
    return {name: values for name, (values, _) in read.items()}, {name: form for name, (_, form) in read.items()}


def _parse(sheet: Sheet, table: TableKeys, like: Layout | None, is_cut: bool, kind: str) -> TypedTable:
    def named(key: str) -> list[str]:
        return sheet.find_all(getattr(table, key), key)

    targets = list(dict.fromkeys(named("target")))
    if not targets or (len(targets) > 1 and kind != "labels"):
        raise SettingError("target", "must name one column, or with `problem: multilabel` one for each label")
    target = targets[0]
    if like:
        names = {name: sheet.find(name, "data_path") for name in like.inputs}
        if taken := [name for name in targets if name in names.values()]:
            raise SettingError("target", f"'{taken[0]}' is one of the model's inputs")
        stored = {names[name]: form for name, form in like.inputs.items()} | {target: like.target}
        columns = Columns(sheet, table, stored)
        categorical, numeric, texts = [], like.numeric, like.texts
    else:
        columns, categorical, texts = Columns(sheet, table), named("categorical"), named("text")
        left_out = {*targets, *named("ignore"), *named("group_by"), *named("time_by")}
        names = {name: name for name in sheet.columns if name not in left_out and not columns[name].is_empty}
        if data_preparation() == FIRST:
            categorical += [name for name in names if _are_categories_in_version_1(columns[name], table.date_format)]
        numeric = [name for name in names if name not in categorical + texts and columns.holds_numbers(name)]
    if not names:
        raise SettingError("data_path", f"{sheet.source} has no column left to predict '{target}' from")

    classes: list[str] = []
    if kind == "labels":
        inputs, forms = read_inputs(columns, names, numeric, None, {target: like.class_keys} if like else {})
        flags, classes = read_labels(columns, targets, like.classes if like else ())
        values, target_form = pl.Series(flags), CATEGORY
    elif kind == "quantity":
        key = f"\0{target}"  # which is no input's name
        inputs, forms = read_inputs(columns, names | {key: target}, [*numeric, key], None, {})
        values, target_form = complete(columns[target], inputs.pop(key), "target"), forms.pop(key)
    else:
        cells = _class_cells(columns, target, like.classes if like else (), target in categorical)
        inputs, forms = read_inputs(columns, names, numeric, cells, {target: like.class_keys} if like else {})
        complete(cells, cells.text, "target", "list the column under `categorical` if that is the name of a class")
        target_form = CATEGORY
        if like:
            values = _match_classes(cells, like.classes)
        else:
            _refuse_quantity(columns, cells)
            values, classes = _find_classes(cells)
    texts = [name for name in texts if name in names]
    categories = [] if like else [name for name in names if name not in numeric + texts]
    if data_preparation() != FIRST:
        inputs |= {name: unified(inputs[name]) for name in categories}
    inputs |= {name: columns[names[name]].written for name in texts}
    forms |= dict.fromkeys(texts, TEXT)
    layout = like or Layout(inputs=forms, target=target_form, classes=classes)
    spellings = {name: _spellings(columns[name]) for name in categories}
    typed = TypedTable(layout=layout, inputs=inputs, target_name=target, target=values, spellings=spellings)
    for name in named("group_by") if is_cut else ():
        keys = columns[name].keys if data_preparation() == FIRST else unified(columns[name].keys)
        groups = complete(columns[name], keys, "group").rank("dense")
        typed = replace(typed, groups=_enough_to_cut(groups, "group_by"))
    for name in named("time_by") if is_cut else ():
        times = complete(columns[name], columns.numbers(name)[0], "time")
        typed = replace(typed, times=_enough_to_cut(times, "time_by"))
    return typed


def complete(cells: Cells, values: pl.Series, role: str, by_keys: str = "") -> pl.Series:
    """Return the values of a column that every row needs, or raise InputError at the first row without one."""
    if values.has_nulls():
        is_word = bool(cells.written.filter(values.is_null())[0])
        reason = f"leaves the row without a {role}; fill it in or remove the row"
        cells.refuse(values.is_null(), reason, by_keys if is_word else "")
    return values


def _spellings(cells: Cells) -> list[str]:
    counts = cells.raw.cast(pl.String).drop_nulls().alias("cell").value_counts()
    return counts.sort("count", "cell", descending=[True, False])["cell"].head(_MOST_SPELLINGS).to_list()


def _enough_to_cut(values: pl.Series, key: str) -> pl.Series:
    if (count := values.n_unique()) < 3:
        raise SettingError(key, f"the column has {count} different value(s), too few for three splits")
    return values


def _store(table: TypedTable, path: Path) -> None:
    """Write a parsed table to the cache: a line of JSON, and then the columns in Arrow's format."""
    columns = {str(number): column for number, column in enumerate(table.inputs.values())}
    parts = {"target": table.target, "groups": table.groups, "times": table.times}
    frame = pl.DataFrame(columns | {part: column for part, column in parts.items() if column is not None})
    arrow = io.BytesIO()  # so that a full disk raises Python's own error
    frame.write_ipc(arrow, compression="lz4")
    with path.open("wb") as file:
        file.write(json.dumps([table.target_name, asdict(table.layout), table.spellings]).encode() + b"\n")
        file.write(arrow.getbuffer())


def _load(path: Path) -> TypedTable:
    with path.open("rb") as file:
        target_name, stored, spellings = json.loads(file.readline())
        columns = {column.name: column.alias("") for column in pl.read_ipc(file.read())}
    layout = TypeAdapter(Layout).validate_python(stored)
    inputs = {name: columns.pop(str(number)) for number, name in enumerate(layout.inputs)}
    return TypedTable(layout=layout, inputs=inputs, target_name=target_name, spellings=spellings, **columns)


def _class_cells(columns: Columns, name: str, known: Sequence[str], as_written: bool) -> Cells:
    """Return the target column of classes, in which some words for a missing cell, such as `none`, are class names.

    With `as_written`, all such words are. `NA` is a class if it recurs among other names, as a region does. Among
    numbers or yes and no, it stands for a missing answer.
    """
    names = _CLASS_NAMES | {word.lower() for word in known} | set(MISSING if as_written else ())
    if not known and (usual := columns[name]).text.has_nulls():
        only_answers = (usual.keys.is_in(list(TRUTH)) | usual.plain.is_not_null()).filter(usual.text.is_not_null())
        if (usual.written.str.to_lowercase() == "na").sum() > 1 and not only_answers.all():
            names.add("na")
    missing = [word for word in MISSING if not word or word not in names]
    return Cells(columns.sheet, name, [*missing, *columns.conventions.missing])


def is_quantity(columns: Columns, name: str) -> bool:
    """Tell whether a target column suits regression, having too many different numbers for them to be classes."""
    if not columns.holds_numbers(name) or (distinct := columns[name].keys.n_unique()) <= _FEW_VALUES:
        return False
    values, _ = columns.numbers(name)
    return bool((values != values.round()).any()) or distinct > min(_MANY_VALUES, len(values) / 5)


def read_classes(
    columns: Columns, name: str, known: Sequence[str], as_written: bool = False
) -> tuple[pl.Series, list[str]]:
    """Return each row's class as a number, and the classes, which are `known` if any are."""
    cells = _class_cells(columns, name, known, as_written)
    complete(cells, cells.text, "target")
    return (_match_classes(cells, known), list(known)) if known else _find_classes(cells)


def _refuse_quantity(columns: Columns, cells: Cells) -> None:
    count = unified(cells.keys).n_unique()
    if count > max(len(cells.keys) / 20, _FEW_VALUES) and is_quantity(columns, cells.name):
        raise SettingError("target", f"'{cells.name}' has {count} different numbers; add `task: regression`")


def _find_classes(cells: Cells) -> tuple[pl.Series, list[str]]:
    """Return each row's class as a number, and the classes, each named as it is first written."""
    keys = unified(cells.keys)
    count = keys.n_unique()
    if not 2 <= count <= _MOST_CLASSES:
        raise SettingError("target", f"'{cells.name}' has {count:,} class(es), and needs 2 to {_MOST_CLASSES:,}")
    first = cells.keys.is_first_distinct() & (cells.keys == keys)
    spellings = dict(zip(keys.filter(first), cells.text.filter(first), strict=True))
    are_whole = all(key.removeprefix("-").isdecimal() for key in spellings)
    order = sorted(spellings, key=int) if are_whole else sorted(spellings)
    return _numbered(keys, order), order if are_whole else [spellings[key] for key in order]


def _match_classes(cells: Cells, classes: Sequence[str]) -> pl.Series:
    """Return each row's class as an index into the known `classes`. An unknown class is an error."""
    known = spelt_alike(pl.Series(classes)).to_list()
    numbers = _numbered(matched(cells.keys, known), known)
    listed = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    cells.refuse(numbers.is_null(), f"is a class that the training file lacks; its classes are {listed}")
    return numbers


def _numbered(keys: pl.Series, order: Sequence[str]) -> pl.Series:
    return keys.replace_strict({key: number for number, key in enumerate(order)}, default=None, return_dtype=pl.Int64)


def _are_categories_in_version_1(cells: Cells, date_format: str | None) -> bool:
    """Tell whether a column of text has a number with a leading zero, or more than a few cells that are no numbers.

    A task that began with version 1 of the data preparation has an embedding for each such column. So it must go on
    reading them as categories, also where they hold numbers with an odd cell such as `05` or `ND`.
    """
    if cells.raw.dtype != pl.String or dates.are_dates(cells, date_format):
        return False
    bare = cells.text.drop_nulls().str.replace_all(_DECORATION, "").str.replace("\u2212", "-")
    bare = bare.str.replace_all(_THOUSANDS_GAP, "${1}${2}").str.replace_all(_THOUSANDS_GAP, "${1}${2}")
    bare = bare.str.replace(r"^\((.*)\)$", "-${1}")
    if bare.str.contains(r"^0\d+$").any():
        return True
    is_number = bare.str.contains(_NUMBER)
    has_few_words = bare.filter(~is_number).n_unique() <= _FEW_WORDS
    if has_few_words and bare.filter(is_number).n_unique() > _MANY_NUMBERS:
        return False
    return not is_most(int(is_number.sum()), len(bare))
