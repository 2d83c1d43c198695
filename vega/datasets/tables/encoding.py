"""Turning a table's typed columns into a network's inputs. The statistics are plain data, saved with the model."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.errors import SettingError

Statistics = dict[str, Any]

_LEAST_COUNT = 2  # so that the code for unknown values is trained too, and an identifier says nothing
_MOST_VALUES = 50_000  # in all columns


def fit(features: pl.DataFrame, most_categories: int) -> Statistics:
    numeric, categorical = {}, {}
    for column in features:
        if column.dtype == pl.String:
            counts = column.fill_null("").rename("value").value_counts().filter(pl.col("count") >= _LEAST_COUNT)
            common = counts.sort("count", "value", descending=[True, False]).head(most_categories)
            categorical[column.name] = sorted(common["value"])
        else:
            numeric[column.name] = scale_of(column) | {"marks_missing": column.has_nulls()}
    if sum(map(len, categorical.values())) > _MOST_VALUES:
        raise SettingError("max_categories", f"the columns have over {_MOST_VALUES:,} categories in all; lower this")
    return {"numeric": numeric, "categorical": categorical, "order": features.columns}


def scale_of(column: pl.Series) -> dict[str, float]:
    values = column.drop_nulls().to_numpy()
    return (
        {"mean": float(values.mean()), "std": float(values.std()) or 1.0} if len(values) else {"mean": 0.0, "std": 1.0}
    )


def encode(features: pl.DataFrame, statistics: Statistics) -> NDArray[np.float32]:
    """Standardised numbers, 0 if missing; a flag for each that was ever missing; then codes, 0 for unknown."""
    numeric, categorical = _in_order(statistics, "numeric"), _in_order(statistics, "categorical")
    columns = [((features[name] - scale["mean"]) / scale["std"]).fill_null(0) for name, scale in numeric.items()]
    columns += [features[name].is_null() for name, scale in numeric.items() if scale["marks_missing"]]
    for name, values in categorical.items():
        codes = {value: code for code, value in enumerate(values, start=1)}
        columns.append(features[name].fill_null("").replace_strict(codes, default=0, return_dtype=pl.Int64))
    return np.column_stack([column.cast(pl.Float32).to_numpy() for column in columns])


def _in_order(statistics: Statistics, kind: str) -> dict[str, Any]:
    """Tools may sort a JSON file's keys. Models saved without `order` have only the keys' own."""
    columns = statistics[kind]
    return {name: columns[name] for name in [*statistics.get("order", ()), *columns] if name in columns}
