"""One table as a split: as it was read, and encoded by the training rows' statistics."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from vega.datasets.base import Preprocessing
from vega.datasets.holdout import cut_groups, cut_in_time
from vega.datasets.sources import ArraySource, Positions, Source, digest_of
from vega.datasets.tables import encoding

if TYPE_CHECKING:
    from vega.datasets.tables.table import Table

_READING_KEYS = ("separator", "encoding", "decimal", "date_format", "missing")


class TableRows(Source):
    """`classes` is None for a target that is a quantity."""

    def __init__(
        self,
        features: pl.DataFrame,
        target: pl.Series,
        classes: list[str] | None,
        table: "Table",
        fitted: Preprocessing,
        groups: NDArray[Any] | None = None,
        times: NDArray[Any] | None = None,
    ) -> None:
        self.features, self.target, self.classes, self._table = features, target, classes, table
        self._groups, self._times, self.in_time_order = groups, times, times is not None
        self.labels = target.to_numpy().astype(np.int64) if classes else None
        self.num_classes = len(classes) if classes else 1
        self._encoded: dict[str, EncodedTable] = {}
        self._fitted = fitted

    def __len__(self) -> int:
        return len(self.target)

    @cached_property
    def digest(self) -> str:
        columns = (c.to_list() if c.dtype == pl.String else c.to_numpy() for c in (*self.features, self.target))
        return digest_of([*columns, self._groups, self._times])

    def cut(self, positions: Positions, portion: float) -> tuple[Positions, Positions]:
        if self._groups is not None:
            return cut_groups(np.asarray(positions), self._groups, portion)
        if self._times is not None:
            return cut_in_time(np.asarray(positions), self._times, portion)
        return super().cut(positions, portion)

    def prepared(self, training: Source, positions: Positions) -> Source:
        assert isinstance(training, TableRows)
        if self._fitted:
            if "" not in self._encoded:
                self._encoded[""] = EncodedTable(self, dict(self._fitted))
            return self._encoded[""]
        if (key := digest_of(np.asarray(positions))) not in self._encoded:
            rows = np.asarray(positions)
            statistics = encoding.fit(training.features[rows], self._table.max_categories)
            answers = {"classes": self.classes} if self.classes else {"scale": encoding.scale_of(training.target[rows])}
            reading = {name: getattr(self._table, name) for name in _READING_KEYS}
            facts = {"kind": "table", "target": self.target.name, "reading": reading}
            self._encoded[key] = EncodedTable(self, facts | answers | statistics)
        return self._encoded[key]


class EncodedTable(ArraySource):
    def __init__(self, rows: TableRows, statistics: encoding.Statistics) -> None:
        self._rows, self._statistics, self._scale = rows, statistics, statistics.get("scale")
        targets: Any = rows.labels
        if self._scale:
            targets = ((rows.target - self._scale["mean"]) / self._scale["std"]).to_numpy().astype(np.float32)
        super().__init__(
            torch.from_numpy(encoding.encode(rows.features, statistics)), torch.tensor(targets), rows.num_classes
        )
        self.categories = tuple(len(values) + 1 for values in statistics["categorical"].values())

    @cached_property
    def digest(self) -> str:
        return self._rows.digest

    @property
    def preprocessing(self) -> dict[str, Any]:
        return self._statistics

    def in_own_units(self, values: Any) -> Any:
        return values.double() * self._scale["std"] + self._scale["mean"] if self._scale else values
