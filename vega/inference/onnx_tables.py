"""The start of a table's end-to-end file, which takes one input for each raw column, and how such a file is fed."""

import re
from collections.abc import Mapping

import numpy as np
import onnx
import polars as pl

from vega.datasets.tables.cells import MISSING, TRUTH, are_truth_values
from vega.datasets.tables.dates import PARTS
from vega.datasets.tables.encoding import TablePreprocessor
from vega.datasets.tensors import float_type
from vega.models.base import Array
from vega.networks.onnx_graph import OnnxGraph, batch_of

_FEW_CATEGORIES = 50  # of so few, the file knows other letter cases too
_MISSING_WORDS = ("NA", "N/A", "NaN", "nan", "NULL", "null", "None", "none", "<NA>", "?", "-")
_TIME = r"([ T]\d\d?:\d\d(:\d\d(\.\d+)?)?Z?)?"
_SECONDS_A_DAY = 86_400
_DAYS_TO_1970 = 719_468  # from the first of March of the year 0


def input_names(table: TablePreprocessor) -> dict[str, str]:
    """Return the name of the file's input for each column. It is the column's own, unless the output has that."""
    output, names = "probabilities" if table.classes else "value", {name: name for name in table.order}
    while names.get(output) in table.order:
        names[output] += "_"
    return names


def file_inputs(table: TablePreprocessor, columns: Mapping[str, pl.Series]) -> dict[str, Array]:
    """Return typed columns as the file takes them."""
    inputs = {}
    for name, own in input_names(table).items():
        cells = columns[name]
        if name in table.categorical:
            inputs[own] = cells.fill_null("").to_numpy().astype(object)
        elif name not in table.numeric:
            inputs[own] = table.token_ids(name, cells)
        elif _is_date(table, name):
            moments = (cells * _SECONDS_A_DAY * 1000).round().cast(pl.Int64).cast(pl.Datetime("ms"))
            inputs[own] = moments.dt.strftime("%Y-%m-%d %H:%M:%S%.3f").fill_null("").to_numpy().astype(object)
        else:
            inputs[own] = cells.cast(_polars_type(table, name)).to_numpy()
    return inputs


def as_in_file(table: TablePreprocessor, columns: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
    """Return typed columns with only the digits that reach the file. The last one could decide a tree's split."""
    numbers = (name for name in table.numeric if not _is_date(table, name))
    return {**columns, **{name: columns[name].cast(_polars_type(table, name)).cast(pl.Float64) for name in numbers}}


def typical_row(table: TablePreprocessor) -> dict[str, Array]:
    """Return the file's inputs for one usual row, on which its latency is measured."""
    columns = {name: pl.Series([seen.mean]) for name, seen in table.numeric.items()}
    columns |= {name: pl.Series(known[-1:] or [""]) for name, known in table.categorical.items()}
    columns |= {name: pl.Series(["a " * (length // 2)]) for name, length in (table.texts or {}).items()}
    return file_inputs(table, columns)


def write_table(table: TablePreprocessor, graph: OnnxGraph) -> tuple[list[onnx.ValueInfoProto], str]:
    """Write the nodes that do what `TablePreprocessor.encode` does. Return the file's inputs, and the encoded rows."""
    names, parts, date_parts = input_names(table), [], []
    if numeric := [name for name in table.order if name in table.numeric]:
        values = {name: names[name] for name in numeric}
        for name in (name for name in numeric if _is_date(table, name)):
            date = _write_date(graph, names[name], table.layout.inputs[name].date_format)
            values[name] = date.pop("days")
            date_parts += [date[part] for part in (table.date_parts or {}).get(name, ())]
        if any(_is_date(table, name) or _numpy_type(table, name) is np.float64 for name in numeric):
            values = {name: graph.cast(value, np.float64) for name, value in values.items()}
        parts += _write_numbers(table, numeric, graph.cast(_as_matrix(graph, list(values.values())), np.float64), graph)
    if date_parts:
        parts.append(graph.cast(_as_matrix(graph, date_parts), np.float32))
    for name in table.layout.texts:
        length = (table.texts or {})[name]
        padded = graph.add("Pad", graph.cast(names[name], np.float32), graph.integers(0, 0, 0, length))
        parts.append(graph.columns(padded, 0, length))
    if codes := [_write_codes(table, name, names[name], graph) for name in table.order if name in table.categorical]:
        parts.append(graph.cast(_as_matrix(graph, codes), np.float32))
    return [_declared(table, name, own) for name, own in names.items()], graph.joined(parts)


def _declared(table: TablePreprocessor, name: str, own: str) -> onnx.ValueInfoProto:
    if name in table.layout.texts:
        return batch_of(own, [f"tokens_{table.layout.texts.index(name)}"], np.int64)
    return batch_of(own, [], object if name in table.categorical or _is_date(table, name) else _numpy_type(table, name))


def _is_date(table: TablePreprocessor, name: str) -> bool:
    return table.layout.inputs[name].kind == "date"


def _numpy_type(table: TablePreprocessor, name: str) -> type[np.float32 | np.float64]:
    return np.float32 if table.was_constant(name) else float_type(table.numeric[name].mean, table.numeric[name].std)


def _polars_type(table: TablePreprocessor, name: str) -> type[pl.DataType]:
    return pl.Float32 if _numpy_type(table, name) is np.float32 else pl.Float64


def _as_matrix(graph: OnnxGraph, columns: list[str]) -> str:
    rows = graph.add("Reshape", graph.add("Concat", *columns, axis=0), graph.integers(len(columns), -1))
    return graph.add("Transpose", rows)


def _write_numbers(table: TablePreprocessor, names: list[str], values: str, graph: OnnxGraph) -> list[str]:
    add, seen = graph.add, [table.numeric[name] for name in names]
    statistics = zip(*((*each.bounds, each.mean, each.std) for each in seen), strict=True)
    low, high, mean, std = (graph.constant(each, np.float64) for each in statistics)
    is_missing = add("IsNaN", graph.cast(values, np.float32))
    scaled = graph.cast(add("Div", add("Sub", add("Min", add("Max", values, low), high), mean), std), np.float32)
    parts = [add("Where", is_missing, graph.constant(0), scaled)]
    if flagged := [place for place, each in enumerate(seen) if each.marks_missing]:
        parts.append(graph.cast(add("Gather", is_missing, graph.indices(flagged), axis=1), np.float32))
    return parts


def _write_codes(table: TablePreprocessor, name: str, cells: str, graph: OnnxGraph) -> str:
    """Look categories up by their spellings. onnxruntime can change letter case only where it finds a locale."""
    known = table.categorical[name]
    written = ["", *known, *(table.spellings or {}).get(name, ()), *(_MISSING_WORDS if "" in known else ())]
    if len(known) <= _FEW_CATEGORIES:
        plain = [*known, *(TRUTH if are_truth_values(known) else ())]
        written += [change(key) for key in plain for change in (str, str.upper, str.title, str.capitalize)]
    written = list(dict.fromkeys(written))
    codes = dict(zip(written, table.codes(name, table.keys_of(name, written)), strict=True))
    codes |= {key: code for code, key in enumerate(known, start=1)}
    unknown = int(table.was_constant(name))
    codes = {cell: code for cell, code in codes.items() if code != unknown or not cell}
    values = np.array(list(codes.values()))
    return graph.add("LabelEncoder", cells, keys_strings=list(codes), values_int64s=values, default_int64=unknown)


def _write_date(graph: OnnxGraph, cells: str, date_format: str | None) -> dict[str, str]:
    """Parse dates such as `2024-01-31 12:30`, or in the training file's order. Return the days and the scaled parts."""
    add = graph.add

    def number(value: object) -> str:
        return graph.constant(value, np.float64)  # type: ignore[arg-type]

    def matches(text: str, pattern: str) -> str:
        return add("RegexFullMatch", text, pattern=pattern)

    def fields(text: str, mark: str, count: int) -> str:
        filled = add("StringConcat", text, graph.text(f"{mark}0" * (count - 1) or mark))
        return graph.columns(add("StringSplit", filled, delimiter=mark), 0, count)

    def field(matrix: str, place: int) -> str:
        return add("Gather", matrix, graph.constant(place, np.int64), axis=1)

    def split_by_any(text: str, marks: str, count: int) -> str:
        found = fields(text, marks[0], count)
        for mark in marks[1:]:
            has_it = add("Unsqueeze", matches(text, rf".*\d{re.escape(mark)}\d.*"), graph.integers(1))
            found = add("Where", has_it, fields(text, mark, count), found)
        return found

    order = re.match(r"%([dmy])[-./]%([dm])[-./]%([dYy])", date_format or "")
    is_missing = matches(cells, "(?i)" + "|".join(map(re.escape, (*MISSING, "nat", "<na>"))))
    other_order = r"|\d\d?[-./]\d\d?[-./](\d\d|\d{4})" if order else ""
    is_valid = matches(cells, rf"(\d{{4}}[-./]\d\d?[-./]\d\d?{other_order}){_TIME}")
    # Any other text makes the conversion to numbers fail, which is better than an answer for a wrong date.
    text = add("Where", is_valid, cells, add("Where", is_missing, graph.text("1970-1-1"), graph.text("not a date")))
    halves = split_by_any(field(fields(text, "Z", 1), 0), " T", 2)
    date = graph.cast(split_by_any(field(halves, 0), "-./", 3), np.float64)
    if order:
        places = ["".join(order.groups()).lower().index(letter) for letter in "ymd"]
        is_year_first = add("Unsqueeze", matches(text, r"\d{4}.*"), graph.integers(1))
        date = add("Where", is_year_first, date, add("Gather", date, graph.integers(*places), axis=1))
    year, month, day = (field(date, place) for place in range(3))

    def is_below(value: str, bound: float) -> str:
        return graph.cast(add("Less", value, number(bound)), np.float64)

    def floor_div(value: str, divisor: float) -> str:
        return add("Floor", add("Div", value, number(divisor)))

    def linear(constant: float, *terms: tuple[float, str]) -> str:
        return add("Sum", number(constant), *(add("Mul", value, number(factor)) for factor, value in terms))

    # Years begin in March here, so that a leap day is a year's last.
    is_early = is_below(month, 3)
    year = linear(0, (1, year), (1900, is_below(year, 100)), (100, is_below(year, 70)), (-1, is_early))
    before_month = floor_div(linear(2 - 3 * 153, (153, month), (12 * 153, is_early)), 5)
    leap_days = [(sign, floor_div(year, period)) for sign, period in ((1, 4), (-1, 100), (1, 400))]
    days = linear(-_DAYS_TO_1970 - 1, (365, year), *leap_days, (1, before_month), (1, day))
    time = graph.cast(fields(field(halves, 1), ":", 3), np.float64)
    seconds = linear(0, (3600, field(time, 0)), (60, field(time, 1)), (1, field(time, 2)))
    moment = add("Div", linear(0, (_SECONDS_A_DAY, days), (1, seconds)), number(_SECONDS_A_DAY))
    weekday = linear(3, (1, days), (-7, floor_div(linear(3, (1, days)), 7)))
    parts = {"weekday": weekday, "day": day, "month": month, "hour": add("Div", seconds, number(3600))}
    is_given = graph.cast(add("Not", is_missing), np.float64)
    for name, (middle, spread) in PARTS.items():
        parts[name] = add("Mul", add("Div", add("Sub", parts[name], number(middle)), number(spread)), is_given)
    return parts | {"days": add("Div", add("Mul", moment, is_given), is_given)}  # 0 / 0 marks a missing one
