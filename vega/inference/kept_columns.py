"""The columns of an input table, such as an id, that `vega predict --keep` copies beside the predictions."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vega.datasets.new_data import Input, describe_input
from vega.datasets.preprocessor import from_stored
from vega.errors import InputError, SettingError
from vega.problems.base import Columns

if TYPE_CHECKING:
    from vega.datasets.tables.sheet import Sheet


class KeptColumns:
    """Reads the columns before anything is predicted, and hands out their cells in the order of the rows."""

    def __init__(
        self, sources: Sequence[Input], names: Sequence[str], fitted_to: Mapping[str, Any], place: str
    ) -> None:
        self._cells: dict[str, list[object]] = {name: [] for name in names}
        self._used = 0
        for source in sources if names else ():
            sheet = _read_sheet(source, names, from_stored(fitted_to.get("preprocessing") or {}, place))
            for name, cells in self._cells.items():
                try:
                    cells += sheet.columns[sheet.find(name, "keep")].to_list()
                except SettingError as error:
                    raise InputError(f"cannot keep a column: {error.reason}") from error

    def next_rows(self, count: int, taken: Container[str]) -> Columns:
        """Return the next rows. A column whose header is `taken` by the predictions gets `kept_` before it."""
        start, self._used = self._used, self._used + count
        if any(len(cells) < self._used for cells in self._cells.values()):
            self.require_all_used()
        return {
            f"kept_{name}" if name in taken else name: cells[start : self._used] for name, cells in self._cells.items()
        }

    def require_all_used(self) -> None:
        """Raise InputError unless there was a prediction for each row, as cells could else stand in the wrong one."""
        for name, cells in self._cells.items():
            if len(cells) != self._used:
                raise InputError(
                    f"cannot keep '{name}': the model does not read one item from each of its {len(cells):,} rows"
                )


def _read_sheet(source: Input, names: Sequence[str], preprocessor: object) -> "Sheet":
    # These import Polars, which is slow.
    from vega.datasets.tables.encoding import TablePreprocessor
    from vega.datasets.tables.sheet import parse_sheet, read_bytes, sheet_of

    if not isinstance(source, Path | np.ndarray):
        return sheet_of(source, describe_input(source))
    suffixes = (*getattr(preprocessor, "suffixes", ()), ".npy")
    if isinstance(source, np.ndarray) or source.is_dir() or source.suffix.lower() in suffixes:
        raise InputError(f"cannot keep '{names[0]}': {describe_input(source)} is not a table, and has no columns")
    if isinstance(preprocessor, TablePreprocessor):  # which knows the training file's separator and encoding
        return preprocessor.read_sheet(source)
    return parse_sheet(source, read_bytes(source), names, advice="save it as UTF-8")
