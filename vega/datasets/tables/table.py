"""The dataset `Table`, which reads a file as a split and encodes it with a preprocessor fitted on training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
import torch

from vega.config.binding import Count
from vega.datasets.sources import ArraySource, FileDataset, Indices, Positions, ReadRequest, Source
from vega.datasets.tables.cells import is_nearly_all_distinct
from vega.datasets.tables.columns import CATEGORY, Conventions
from vega.datasets.tables.comparison import Comparison
from vega.datasets.tables.encoding import TablePreprocessor, Vocabulary
from vega.datasets.tables.reading import TableKeys, TypedTable, read_table
from vega.datasets.tables.scaling import Scale
from vega.datasets.tables.sheet import folded, require_one_character
from vega.datasets.tensors import digest_of
from vega.errors import SettingError
from vega.problems.base import ProblemType


@dataclass(frozen=True, kw_only=True)
class Table(TableKeys, FileDataset):
    """A CSV, TSV, Parquet, JSON or Excel file. Its columns but `target` are numbers, dates, categories or text."""

    task: Literal["classification", "regression"] = "classification"  # only `stated_problem` reads this
    max_categories: Count = 1000
    split_dates: list[str] | str = field(default_factory=list)
    vocabulary: Vocabulary = "learned"

    preprocessor_type = TablePreprocessor
    targets = ("class", "quantity", "labels")

    def __post_init__(self) -> None:
        if self.group_by and self.time_by:
            raise SettingError("time_by", "and group_by each decide the splits; keep one")
        require_one_character(self.separator)

    def defaults(self, split: str) -> dict[str, object]:
        return {"batch_size": 64, "drop_last": False} if split == "train" else {"batch_size": 1024}

    def open(self, request: ReadRequest[TablePreprocessor]) -> Source:
        like = request.training.typed.layout if isinstance(request.training, _TableRows) else None
        table = self
        if trained := request.trained:
            self._require_same_problem(request.problem, trained)
            like, said = trained.layout, trained.conventions
            decimal, date_format = self.decimal or said.decimal, self.date_format or said.date_format
            table = replace(self, missing=[*self.missing, *said.missing], decimal=decimal, date_format=date_format)
        typed = read_table(self.path, table, like, is_cut=request.training is None, kind=request.problem.target)
        return _TableRows(typed, table, trained, request.problem.standardizes_target)

    def _require_same_problem(self, problem: ProblemType, trained: TablePreprocessor) -> None:
        """Refuse the keys that ask for other inputs or another target than the model has, rather than ignore them."""
        if bool(trained.classes) == (problem.target == "quantity"):
            task = "classification" if trained.classes else "regression"
            raise SettingError("task", f"the model was trained for {task}; write `task: {task}`, or such a `problem`")
        # Classes and labels are matched by their own names instead.
        if not trained.classes and _folded_names(self.target) != {folded(trained.target)}:
            raise SettingError("target", f"the model predicts '{trained.target}', on that column's scale")
        if not problem.standardizes_target and trained.scale not in (None, Scale()):
            raise SettingError("problem", "takes the target in its own units, but the model learnt it standardized")
        for name in trained.layout.inputs:
            if folded(name) in _folded_names(self.ignore):
                raise SettingError("ignore", f"'{name}' is one of the model's inputs")
            if name in trained.layout.numeric and folded(name) in _folded_names(self.categorical):
                raise SettingError("categorical", f"the model takes '{name}' as a number")


class _TableRows(Source):
    """A table's typed columns. They are encoded once it is known which rows train."""

    def __init__(self, typed: TypedTable, table: Table, trained: TablePreprocessor | None, standardize: bool) -> None:
        self.typed, self._table, self._trained, self._standardize = typed, table, trained, standardize
        self._groups, self._times = (None if part is None else part.to_numpy() for part in (typed.groups, typed.times))
        self.in_time_order = self._times is not None
        if typed.target.dtype == pl.Array:
            self.label_flags = typed.target.to_numpy()
        elif typed.layout.classes:
            self.labels = typed.target.to_numpy().astype(np.int64)
        self.num_classes = len(typed.layout.classes) or 1
        self._encoded: dict[str, EncodedTable] = {}

    def __len__(self) -> int:
        return len(self.typed.target)

    @cached_property
    def digest(self) -> str:
        columns = [*self.typed.inputs.values(), self.typed.target]
        parts = [column.str.join("").item() if column.dtype == pl.String else column.to_numpy() for column in columns]
        return digest_of([*parts, self._groups, self._times])

    @cached_property
    def objections(self) -> Sequence[SettingError]:  # type: ignore[override]
        """An error for each column of names or free text, whose unique values would silently teach nothing."""
        wanted = _folded_names(self._table.categorical)
        categories = {
            name: keys for name, keys in self.typed.inputs.items() if self.typed.layout.inputs[name] == CATEGORY
        }
        return [
            SettingError(
                "ignore",
                f"column '{name}' has {keys.drop_nulls().n_unique():,} different values in {len(keys):,} rows, and "
                "nothing can be learnt from a value that occurs once; list the column under `ignore`, or under "
                "`categorical` to use the values that recur, or under `text` to read its words",
            )
            for name, keys in categories.items()
            if not self._trained and folded(name) not in wanted and is_nearly_all_distinct(keys)
        ]

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        """Split the rows, keeping each `group_by` group whole, or in `time_by` order with equal times together."""
        indices = np.asarray(positions)
        if self._groups is not None:
            groups, member = np.unique(self._groups[indices], return_inverse=True)
            return _cut_by_rank(indices, np.random.RandomState(0).permutation(len(groups))[member], portion)
        if self._times is not None:
            return _cut_by_rank(indices, np.unique(self._times[indices], return_inverse=True)[1], portion)
        return super().cut(positions, portion)

    def prepared(self, training: Source, positions: Positions) -> Source:
        assert isinstance(training, _TableRows)
        key = "trained" if self._trained else digest_of(np.asarray(positions))
        if key not in self._encoded:
            preprocessor, inputs = self._trained or training._fit(positions), self.typed.inputs
            if self._trained or self is not training:
                comparison = Comparison(preprocessor, str(self._table.path))
                inputs = comparison.add(inputs)
                # A validation or test file may fairly hold only new values, such as the months after the training ones.
                if self is training:
                    comparison.refuse_useless_columns()
                comparison.log_counts(only_unusual=True)
            self._encoded[key] = EncodedTable(self, inputs, preprocessor)
        return self._encoded[key]

    def _fit(self, positions: Positions) -> TablePreprocessor:
        table, rows = self._table, pl.Series(np.asarray(positions))
        reading = Conventions(**{key.name: getattr(table, key.name) for key in fields(Conventions)})
        dates = {folded(name): name for name, form in self.typed.layout.inputs.items() if form.kind == "date"}
        if others := sorted(_folded_names(table.split_dates) - dates.keys()):
            raise SettingError("split_dates", f"'{others[0]}' is not an input column of dates")
        split = [name for key, name in dates.items() if key in _folded_names(table.split_dates)]
        fitted = TablePreprocessor.fit(self.typed, rows, reading, table.max_categories, self._standardize)
        return fitted.with_date_parts(self.typed, rows, split).with_texts(self.typed, rows, table.vocabulary)


class EncodedTable(ArraySource):
    """A table as the network gets it. A regression target is standardized before it becomes float32."""

    def __init__(self, rows: _TableRows, columns: dict[str, pl.Series], fitted: TablePreprocessor) -> None:
        self._rows, self.preprocessor, self._scale = rows, fitted, fitted.scale
        self.table, self.columns = fitted, columns  # these as they are before the encoding
        if self._scale:
            targets = torch.tensor(((rows.typed.target - self._scale.mean) / self._scale.std).to_numpy()).float()
        elif rows.label_flags is not None:
            targets = torch.tensor(rows.label_flags, dtype=torch.float32)
        else:
            targets = torch.tensor(rows.labels)
        super().__init__(torch.from_numpy(fitted.encode(columns)), targets, rows.num_classes)
        known = fitted.categorical
        self.categories = tuple(len(known[name]) + 1 for name in fitted.order if name in known)
        self.texts = tuple(fitted.texts[name] for name in fitted.layout.texts) if fitted.texts else ()

    def name(self, position: int) -> str:
        return f"row {position + 1}"

    @property
    def objections(self) -> Sequence[SettingError]:  # type: ignore[override]
        """The errors for columns of names or free text, found before the table was encoded."""
        return self._rows.objections

    @cached_property
    def digest(self) -> str:
        return self._rows.digest

    def in_own_units(self, values: torch.Tensor) -> torch.Tensor:
        # As float64, since float32 has only seven digits.
        return values.double() * self._scale.std + self._scale.mean if self._scale else values


def _cut_by_rank(indices: Indices, ranks: Indices, portion: float) -> tuple[Indices, Indices]:
    """Split rows by their group's or time's rank, near `portion`. With two ranks or more, each side gets one."""
    if not 0 < portion < 1:
        return (indices, indices[:0]) if portion else (indices[:0], indices)
    ends = np.cumsum(np.bincount(ranks))
    last = int(np.abs(ends[:-1] - portion * len(indices)).argmin()) if len(ends) > 1 else 0
    return indices[ranks <= last], indices[ranks > last]


def _folded_names(given: list[str] | str) -> set[str]:
    return {folded(name) for name in ([given] if isinstance(given, str) else given)}
