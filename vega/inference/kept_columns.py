"""The columns of an input table, such as an id, that `vega predict --keep` copies beside the predictions."""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vega.datasets.new_data import Input, describe_input
from vega.datasets.preprocessor import from_stored
from vega.datasets.tables.encoding import TablePreprocessor
from vega.datasets.tables.sheet import Sheet, sheet_of
from vega.datasets.tables.streaming import read_sheets
from vega.errors import InputError, SettingError
from vega.problems.base import Columns


class KeptColumns:
    """Reads the columns beside the model's own inputs, and hands out their cells in the order of the rows."""

    def __init__(
        self, sources: Sequence[Input], names: Sequence[str], fitted_to: Mapping[str, Any], place: str
    ) -> None:
        self._names = list(dict.fromkeys(names))
        preprocessor = from_stored(fitted_to.get("preprocessing") or {}, place) if names else None
        tables = [self._rows_of(source, preprocessor) for source in sources if names]
        # Taking each table's first row shows a missing column before anything is predicted.
        self._rows = itertools.chain(*(itertools.chain([next(rows)], rows) for rows in tables))

    def next_rows(self, count: int, taken: Container[str]) -> Columns:
        """Return the next rows. A column whose header is `taken` by the predictions gets `kept_` before it."""
        rows = list(itertools.islice(self._rows, count))
        if self._names and len(rows) < count:
            raise self._out_of_step()
        headers = (f"kept_{name}" if name in taken else name for name in self._names)
        return dict(zip(headers, zip(*rows, strict=True), strict=True))

    def require_all_used(self) -> None:
        """Raise InputError unless there was a prediction for each row, as cells could else stand in the wrong one."""
        if next(self._rows, None):
            raise self._out_of_step()

    def _out_of_step(self) -> InputError:
        return InputError(f"cannot keep '{self._names[0]}': the model does not read one item from each of its rows")

    def _rows_of(self, source: Input, preprocessor: object) -> Iterator[tuple[object, ...]]:
        for sheet in _sheets(source, self._names, preprocessor):
            try:
                columns = [sheet.columns[sheet.find(name, "keep")].to_list() for name in self._names]
            except SettingError as error:
                raise InputError(f"cannot keep a column: {error.reason}") from error
            yield from zip(*columns, strict=True)


def _sheets(source: Input, names: Sequence[str], preprocessor: object) -> Iterator[Sheet]:
    if not isinstance(source, Path | np.ndarray):
        return iter([sheet_of(source, describe_input(source))])
    suffixes = (*getattr(preprocessor, "suffixes", ()), ".npy")
    if isinstance(source, np.ndarray) or source.is_dir() or source.suffix.lower() in suffixes:
        raise InputError(f"cannot keep '{names[0]}': {describe_input(source)} is not a table, and has no columns")
    if isinstance(preprocessor, TablePreprocessor):  # which knows the training file's separator and encoding
        return preprocessor.read_sheets(source)
    return read_sheets(source, names)
