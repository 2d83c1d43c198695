"""A trained model's preprocessing, applied to further tables."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import click_rows, open_data

from vega.config.findings import ConfigError
from vega.datasets.splits import Data, SourceCache
from vega.datasets.tables.inputs import table_inputs

TABLE = {"type": "Table", "data_path": "t.csv", "target": "kind"}


def write(name="t.csv", **columns):
    """Write the columns, repeating the shorter ones to the length of the longest."""
    count = max(map(len, columns.values()))
    rows = [[str(cells[row % len(cells)]) for cells in columns.values()] for row in range(count)]
    Path(name).write_text("".join("\t".join(row) + "\n" for row in [list(columns), *rows]))


def trained(settings=None, **columns):
    """Return the preprocessing that a model of these columns stores."""
    write(**{"kind": ["a", "b"] * 20} | columns)
    return json.loads(json.dumps(open_data(TABLE | (settings or {})).preprocessing))


def for_model(how, section):
    return Data(replace(open_data(section).plan, fitted=how), SourceCache())


def inputs(source, how):
    return np.concatenate(list(table_inputs(source, how))).tolist()


def test_a_second_table_gets_the_models_scaling_categories_and_classes():
    how = trained(x=range(40), town=["Bonn", "Rome", "Oslo"], kind=["a", "b", "c"])
    write("u.csv", town=["ROME"], other=range(30), x=range(100, 130), kind=["C", "b"])
    data = for_model(how, TABLE | {"data_path": "u.csv"})
    source, scale = data.test.parts[0].source, how["numeric"]["x"]
    assert data.preprocessing == how
    assert source.inputs[0].tolist() == pytest.approx([(100 - scale["mean"]) / scale["std"], 3])
    assert (source.targets[:2].tolist(), data.num_classes) == ([2, 1], 3)
    write("u.csv", town=["Rome"], x=range(30), kind=["a", "d"])
    with pytest.raises(ConfigError, match=r"u\.csv:3: 'd' in column 'kind' is a class that"):
        for_model(how, TABLE | {"data_path": "u.csv"})


def test_a_large_target_keeps_its_digits_and_the_models_scale():
    regression = {"target": "y", "task": "regression"}
    how = trained(regression, x=range(40), y=[1_700_000_000 + 2.5 * n for n in range(40)])
    write("u.csv", x=range(30), kind=["a"], y=[1_700_000_200 + n for n in range(30)])
    source = for_model(how, TABLE | regression | {"data_path": "u.csv"}).test.parts[0].source
    assert source.targets.min() > 3
    assert (source.in_own_units(source.targets) - 1_700_000_200).tolist() == pytest.approx(range(30), abs=1e-4)


def test_a_click_log_gets_the_models_buckets():
    Path("log").write_text("".join("\t".join(row) + "\n" for row in click_rows(30)))
    data = for_model({"kind": "criteo", "buckets": 7}, {"type": "Criteo", "data_path": "log"})
    assert data.train.parts[0].source.categories == (7,) * 26


def test_a_frame_and_json_give_what_a_file_gives():
    how = trained(x=range(40), town=["Bonn", "Rome"])
    records = [{"x": 3, "town": "Rome"}, {"town": "Bonn", "x": 4.5}, {"x": None, "town": "Rome"}]
    write("u.csv", x=[3, 4.5, ""], town=["Rome", "Bonn"])
    Path("u.json").write_text(json.dumps(records, indent=1))
    Path("u.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for source in (pl.from_dicts(records), Path("u.json"), Path("u.jsonl")):
        assert inputs(source, how) == inputs(Path("u.csv"), how)


def test_missing_cells_and_unseen_values_are_counted_for_each_column(caplog):
    how = trained(x=range(40), y=range(40), town=["Bonn", "Rome"])
    write("u.csv", x=[1, "", "", 4], y=[1], town=["Rome", "Roma", "Roma", "Roma"])
    inputs(Path("u.csv"), how)
    x, town = caplog.messages
    assert ("'x' has 2 missing" in x, "'town' has" in town, "3 unseen" in town) == (True, True, True)
