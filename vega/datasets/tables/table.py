"""A table with a named target."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from vega.config.binding import Count
from vega.datasets.base import FileDataset, Preprocessing
from vega.errors import SettingError
from vega.problems.base import ProblemType

if TYPE_CHECKING:
    from vega.datasets.sources import Source


@dataclass(frozen=True, kw_only=True)
class Table(FileDataset):
    """A CSV, TSV, Parquet or JSON file. Every column but `target` is an input: a number, a date or a category."""

    kind: ClassVar[str] = "table"
    targets: ClassVar[tuple[str, ...]] = ("class", "quantity")

    target: str
    task: Literal["classification", "regression"] = "classification"  # read by `stated_problem` alone
    ignore: list[str] | str = field(default_factory=list)
    categorical: list[str] | str = field(default_factory=list)
    group_by: str | None = None
    time_by: str | None = None
    max_categories: Count = 1000
    missing: list[str | int | float] = field(default_factory=list)
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.group_by and self.time_by:
            raise SettingError("time_by", "and group_by each decide the splits; keep one")
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise SettingError("separator", 'is one character, such as ";" or "\\t" in double quotes')

    def defaults(self, split: str) -> dict[str, Any]:
        return {"batch_size": 64, "drop_last": False} if split == "train" else {"batch_size": 1024}

    def open(
        self, split: str, variant: Any, training: "Source | None", fitted: Preprocessing, problem: ProblemType
    ) -> "Source":
        from vega.datasets.tables.source import open_rows  # polars is slow to import

        return open_rows(self, training, fitted, problem)
