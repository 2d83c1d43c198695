"""The preprocessor of tables: it is fitted on the training rows, and turns any rows into a network's inputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import TypeAdapter

from vega.datasets.images.listing import refuse_images
from vega.datasets.preprocessor import Preprocessor, RawInput, StoredPreprocessing
from vega.datasets.tables import text
from vega.datasets.tables.cells import matched
from vega.datasets.tables.columns import CATEGORY, UNRECORDED, Columns, Conventions, Form, Layout
from vega.datasets.tables.comparison import Comparison
from vega.datasets.tables.dates import PARTS, date_part
from vega.datasets.tables.reading import TypedTable, read_inputs
from vega.datasets.tables.scaling import NumericColumn, Scale
from vega.datasets.tables.sheet import Sheet, sheet_of
from vega.datasets.tables.streaming import read_sheets
from vega.errors import InputError, SettingError

Vocabulary = Literal["learned", "pretrained"]
_LEAST_COUNT = 2  # so that the code for unknown values is trained too
_MOST_IN_ALL = 50_000  # categories, in all columns together


@dataclass(frozen=True, kw_only=True)
class TablePreprocessor(Preprocessor):
    """Reads rows as the training table was read, standardizes their numbers and numbers their categories."""

    target: str = ""
    reading: Conventions
    order: list[str]  # of the inputs, stored apart since tools may sort the keys of a JSON file
    forms: dict[str, Form] | None = None  # an old model stores none, and then `reading` says what is known
    classes: list[str] | None = None
    target_form: Form | None = None  # of a quantity, as is `scale`
    scale: Scale | None = None
    numeric: dict[str, NumericColumn]
    categorical: dict[str, list[str]]  # each column's values; the code 0 is for any other
    known_shares: dict[str, float] | None = None  # of each column's training cells that are neither missing nor rare
    spellings: dict[str, list[str]] | None = None  # in which training had the categories, besides their keys
    date_parts: dict[str, list[str]] | None = None
    texts: dict[str, int] | None = None  # how many tokens each text column keeps
    vocabulary: str | None = None  # the tokens in the order of their ids, parted by spaces

    kind = "table"
    placeholder = "TABLE.csv"

    @classmethod
    def fit(cls, table: TypedTable, rows: pl.Series, reading: Conventions, most_values: int, standardize: bool) -> Self:
        """Fit on these rows. A column keeps at most `most_values` categories; `standardize` scales the target too."""
        numeric, categorical, known_shares = {}, {}, {}
        for name in (name for name in table.inputs if name not in table.layout.texts):
            column = table.inputs[name].gather(rows)
            if column.dtype == pl.String:
                counts = column.fill_null("").alias("value").value_counts().filter(pl.col("count") >= _LEAST_COUNT)
                common = counts.sort("count", "value", descending=[True, False]).head(most_values)
                categorical[name] = sorted(common["value"])
                known = int(common.filter(pl.col("value") != "")["count"].sum())
            else:
                numeric[name], known = NumericColumn.of(column), column.count()
            known_shares[name] = known / max(len(column), 1)
        if sum(map(len, categorical.values())) > _MOST_IN_ALL:
            raise SettingError("max_categories", f"the columns have over {_MOST_IN_ALL:,} categories in all; lower it")
        scale = None
        if not table.layout.classes:
            scale = Scale.of(table.target.gather(rows)) if standardize else Scale()
        spellings = {name: _other_spellings(own, reading, categorical[name]) for name, own in table.spellings.items()}
        return cls(
            target=table.target_name,
            reading=reading,
            order=list(table.inputs),
            forms=table.layout.inputs,
            classes=table.layout.classes or None,
            target_form=table.layout.target if scale else None,
            scale=scale,
            numeric=numeric,
            categorical=categorical,
            known_shares=known_shares,
            spellings={name: own for name, own in spellings.items() if own} or None,
        )

    def with_date_parts(self, table: TypedTable, rows: pl.Series, names: Collection[str]) -> Self:
        """Return the preprocessor that also gives those parts of these columns' dates which vary in these rows."""
        days = {name: table.inputs[name].gather(rows).drop_nulls() for name in names}
        parts = {name: [part for part in PARTS if date_part(own, part).n_unique() > 1] for name, own in days.items()}
        return replace(self, date_parts=parts or None)

    def with_texts(self, table: TypedTable, rows: pl.Series, kind: Vocabulary) -> Self:
        """Return the preprocessor that also tokenizes the table's text columns."""
        if not (cells := {name: table.inputs[name].gather(rows) for name in table.layout.texts}):
            return self
        tokens = text.pretrained_vocabulary() if kind == "pretrained" else text.learned_vocabulary([*cells.values()])
        lengths = {name: text.usual_length(own, tokens) for name, own in cells.items()}
        shares = (self.known_shares or {}) | {name: own.count() / max(len(own), 1) for name, own in cells.items()}
        return replace(self, texts=lengths, vocabulary=tokens, known_shares=shares)

    def read(self, source: RawInput) -> Iterator[NDArray[np.float32]]:
        """Yield the inputs of new rows. Missing cells and unseen values are counted in warnings in the log."""
        return map(self.encode, self.typed_parts(source))

    def typed_parts(self, source: RawInput) -> Iterator[dict[str, pl.Series]]:
        """Yield the model's columns of new rows, a part at a time, with their categories spelled as in training."""
        refuse_images(source)
        comparison, waiting = Comparison(self, "the frame" if isinstance(source, pl.DataFrame) else str(source)), None
        for sheet in self.read_sheets(source):
            if waiting:
                yield waiting
            waiting = comparison.add(self._typed(sheet))
        comparison.refuse_useless_columns()  # before the last part, so that a small table gives no output at all
        comparison.log_counts()
        if waiting:
            yield waiting

    def _typed(self, sheet: Sheet) -> dict[str, pl.Series]:
        try:
            names = {name: sheet.find(name, "input") for name in self.order}
        except SettingError as error:
            raise InputError(f"the model needs every column that it was trained on, and {error.reason}") from error
        forms = {names[name]: form for name, form in self.layout.inputs.items()}
        columns = Columns(sheet, self.conventions, forms, has_keys=False)
        known = {name: self.layout.class_keys for name in sheet.columns if name not in names.values()}
        known |= {names[name]: values for name, values in self.categorical.items()}
        inputs, _ = read_inputs(columns, names, self.layout.numeric, None, known)
        return inputs | {name: columns[names[name]].written for name in self.layout.texts}

    def encode(self, inputs: Mapping[str, pl.Series]) -> NDArray[np.float32]:
        """Return a model's inputs: standardized numbers (0 if missing), their flags, parts of dates, tokens, codes."""
        numeric = [(inputs[name], self.numeric[name]) for name in self.order if name in self.numeric]
        scaled = (((seen.bounded(cells) - seen.mean) / seen.std).fill_null(0) for cells, seen in numeric)
        columns = [column.cast(pl.Float32) for column in scaled]
        columns += [cells.is_null() for cells, seen in numeric if seen.marks_missing]
        for name in self.order:
            for part in (self.date_parts or {}).get(name, ()):
                columns.append(((date_part(inputs[name], part) - PARTS[part][0]) / PARTS[part][1]).fill_null(0))
        arrays: list[NDArray[Any]] = [column.cast(pl.Float32).to_numpy() for column in columns]
        arrays += [self.token_ids(name, inputs[name]).astype(np.float32) for name in self.layout.texts]
        for name in filter(self.categorical.__contains__, self.order):
            arrays.append(self.codes(name, inputs[name]).cast(pl.Float32).to_numpy())
        return np.column_stack(arrays)

    def places(self) -> dict[str, list[int]]:
        """Return the positions that each column's values have in an encoded row."""
        owners = [name for name in self.order if name in self.numeric]
        owners += [name for name in owners if self.numeric[name].marks_missing]
        owners += [name for name in self.order for _ in (self.date_parts or {}).get(name, ())]
        owners += [name for name in self.layout.texts for _ in range((self.texts or {})[name])]
        places: dict[str, list[int]] = {name: [] for name in self.order}
        for place, name in enumerate([*owners, *filter(self.categorical.__contains__, self.order)]):
            places[name].append(place)
        return places

    def codes(self, name: str, keys: pl.Series) -> pl.Series:
        """Return the code of each of a column's categories."""
        codes = {value: code for code, value in enumerate(self.categorical[name], start=1)}
        unknown = 1 if self.was_constant(name) else 0  # the code 0 of a constant has never been trained
        return keys.fill_null("").replace_strict(codes, default=unknown, return_dtype=pl.Int64)

    def keys_of(self, name: str, written: Sequence[str]) -> pl.Series:
        """Return the category that each of these cells of a column stands for."""
        return _keys(written, self.reading, self.categorical[name])

    def token_ids(self, name: str, cells: pl.Series) -> NDArray[np.int64]:
        """Return a row of token ids for each cell of a text column."""
        assert self.texts is not None
        assert self.vocabulary is not None
        return text.token_ids(cells, self.vocabulary, self.texts[name])

    @cached_property
    def layout(self) -> Layout:
        """The columns that any other table for this model must have, and how each is written."""
        forms = dict.fromkeys(self.numeric, UNRECORDED) | dict.fromkeys(self.categorical, CATEGORY) | (self.forms or {})
        target = CATEGORY if self.classes else self.target_form or UNRECORDED
        return Layout(inputs={name: forms[name] for name in self.order}, target=target, classes=self.classes or [])

    @property
    def conventions(self) -> Conventions:
        """The file-wide settings for reading another table. A column's `Form` has its decimal mark and date format."""
        return replace(self.reading, decimal=None, date_format=None) if self.forms else self.reading

    def was_constant(self, name: str) -> bool:
        """Tell whether every training row had the same value in a column, which then has no effect."""
        if (self.known_shares or {}).get(name) != 1:
            return False
        if name in self.numeric:
            return self.numeric[name].low == self.numeric[name].high
        return len(self.categorical.get(name, ())) == 1

    def to_json(self) -> dict[str, object]:
        stored = TypeAdapter(TablePreprocessor).dump_python(self, mode="json", exclude_none=True)
        return {**stored, "reading": asdict(self.reading)}

    @classmethod
    def from_json(cls, stored: StoredPreprocessing) -> Self:
        preprocessor = super().from_json(stored)
        for name in preprocessor.order:
            if not any(
                name in own for own in (preprocessor.numeric, preprocessor.categorical, preprocessor.texts or ())
            ):
                raise KeyError(name)
        return preprocessor

    def read_sheets(self, source: RawInput) -> Iterator[Sheet]:
        """Yield the parts of a table of new rows, which may be written as the training file was."""
        if isinstance(source, pl.DataFrame):
            return iter([sheet_of(source, "the frame")])
        return read_sheets(source, self.order, self.reading.separator, self.reading.encoding)


def _keys(written: Sequence[str], reading: Conventions, known: Sequence[str]) -> pl.Series:
    sheet = Sheet("", {"": pl.Series(written, dtype=pl.String)})
    return matched(Columns(sheet, reading)[""].keys, known)


def _other_spellings(written: Sequence[str], reading: Conventions, known: Sequence[str]) -> list[str]:
    """Return those of a column's cells that stand for a known category, and are not written as its key is."""
    keys, listed = _keys(written, reading, known).fill_null(""), set(known)
    return sorted(cell for cell, key in zip(written, keys, strict=True) if cell != key and key in listed)
