"""The ONNX file that takes a table's raw columns, and predicting from files of any length."""

import gzip
import json
from datetime import datetime
from pathlib import Path

import numpy as np
import onnx
import polars as pl
import pytest
from helpers import open_data
from hypothesis import given
from hypothesis import strategies as st

import vega
from vega.datasets.tables import streaming
from vega.datasets.tables.sheet import parse_sheet
from vega.inference.onnx_tables import write_table
from vega.models.onnx_runner import OnnxRunner
from vega.networks.onnx_graph import OnnxGraph, batch_of


def encoder(columns, **keys):
    """Return the preprocessor of a table, and a function that runs its ONNX form on raw columns."""
    count = len(next(iter(columns.values())))
    pl.DataFrame(columns | {"y": np.arange(count) % 2}).write_csv("t.csv")
    table = open_data({"type": "Table", "data_path": "t.csv", "target": "y", **keys}).train.parts[0].source.table
    inputs, rows = write_table(table, graph := OnnxGraph("<"))
    graph.name_output(rows, "rows")
    onnx.checker.check_model(model := graph.model(inputs, [batch_of("rows", ["width"])]), full_check=True)
    return table, OnnxRunner(model.SerializeToString()).predict


def texts(*cells):
    return np.array(cells, object)


def test_raw_cells_are_encoded_as_in_training():
    columns = {
        "size": [1.5, None, 3.25, 40.0] * 10,
        "stamp": [1e12 + number for number in range(40)],
        "town": [" New York", "BONN", "?", "Bonn"] * 10,
        "member": ["Yes", "No"] * 20,
    }
    table, run = encoder(columns)
    new = {
        "size": np.array([1.5, np.nan, 1e30, 2], np.float32),
        "stamp": np.array([1e12 + 3, 1e12 + 4, np.nan, 0]),
        "town": texts(" New York", "bonn", "NA", "Paris"),
        "member": texts("True", "NO", "", "1"),
    }
    frame = pl.DataFrame({name: cells.tolist() for name, cells in new.items()})
    np.testing.assert_array_equal(run(new), next(table.read(frame)))
    assert run(new)[:, -2:].tolist() == [[3, 2], [2, 1], [1, 0], [0, 2]]


def test_dates_are_parsed_as_in_training():
    days = [f"{day % 28 + 1}/{day % 12 + 1}/{1990 + day} {day % 24}:30" for day in range(60)]
    table, run = encoder({"day": [None, None, None, *days]}, split_dates="day")

    @given(st.datetimes(datetime(1970, 1, 1), datetime(2068, 12, 31)))
    def check(moment):
        moment = moment.replace(microsecond=0)
        forms = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M:%S", "%d.%m.%y %H:%M:%S"]
        wanted = next(table.read(pl.DataFrame({"day": [moment]})))
        np.testing.assert_array_equal(run({"day": texts(*map(moment.strftime, forms))}), wanted.repeat(4, 0))

    check()
    wanted = next(table.read(pl.DataFrame({"day": ["2024-02-29", None]})))
    np.testing.assert_array_equal(run({"day": texts("2024-02-29", "")}), wanted)
    assert wanted.shape == (2, 6)
    assert wanted[0, 2:].tolist() == [0, 13 / 8, -4.5 / 4, -1.5]  # a Thursday
    with pytest.raises(Exception, match="Cast"):
        run({"day": texts("last Monday")})


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: Path(path).write_bytes(b"A title\n\n" + frame.write_csv(line_terminator="\r\n").encode()),
        lambda frame, path: Path(path).write_bytes(gzip.compress(frame.write_csv(separator=";").encode())),
        lambda frame, path: frame.write_ndjson(path),
        lambda frame, path: frame.write_parquet(path),
    ],
)
def test_a_long_file_is_read_in_parts_that_make_up_the_whole(write, monkeypatch):
    monkeypatch.setattr(streaming, "_PART_BYTES", 256)
    monkeypatch.setattr(streaming, "_PART_CELLS", 40)
    notes = ['two\n"lines", here', "plain", "a;b"] * 50
    write(pl.DataFrame({"number": range(150), "note": notes}), path := Path("rows"))
    parts = list(streaming.read_sheets(path, ["number", "note"]))
    whole = parse_sheet(path, streaming.read_bytes(path), ["number", "note"])
    assert len(parts) > 4
    assert pl.concat([part.columns["note"] for part in parts]).to_list() == notes
    assert [part.place(row) for part in parts for row in range(len(part))] == list(map(whole.place, range(150)))


def test_a_fault_far_down_names_its_own_line(monkeypatch):
    monkeypatch.setattr(streaming, "_PART_BYTES", 64)
    Path("t.csv").write_text("a,b\n" + '1,5" disk\n' * 100 + "1,2,3\n" + "1,2\n" * 30)
    with pytest.raises(vega.InputError, match=r"t\.csv:102: the row has 3 cell"):
        list(streaming.read_sheets(Path("t.csv"), ["a"]))


@pytest.mark.usefixtures("inline")
def test_columns_of_any_name_reach_the_file_and_ids_are_carried_through_a_long_table(monkeypatch):
    x = np.random.default_rng(0).normal(size=(300, 4)).round(2)
    frame = (
        pl.DataFrame(x, ["a", "input", "value", "<b"]).with_columns(y=1e9 + 3 * x[:, 2] + x[:, 0]).with_row_index("id")
    )
    quick = {"search.search_algorithm.learners": ["LinearModel"], "search.search_algorithm.trials": 1, "folds": 2}
    result = vega.fit(frame, target="y", budget="none", overrides=quick, quiet=True)
    onnx.checker.check_model(model := onnx.load(result.onnx), full_check=True)
    assert [entry.name for entry in model.graph.input] == ["a", "input", "value_", "<b"]
    raw = dict(zip(["a", "input", "value_", "<b"], x.T.astype(np.float32), strict=True))
    np.testing.assert_allclose(OnnxRunner(result.onnx).predict(raw)[:, 0], frame["y"], rtol=0, atol=0.15)

    monkeypatch.setattr(streaming, "_PART_BYTES", 1024)
    frame.drop("y").write_csv("new.csv")
    found = vega.predict(result.onnx, "new.csv", keep="id")
    assert (found["input"].to_list(), found["id"].to_list()) == (list(range(1, 301)), list(map(str, range(300))))
    np.testing.assert_allclose(found["prediction"], OnnxRunner(result.onnx).predict(raw)[:, 0], rtol=0, atol=1e-4)
    assert "spellings" not in json.dumps([entry.value for entry in model.metadata_props])
    with pytest.raises(vega.InputError, match="has no column 'value'"):
        vega.predict(result.onnx, frame.drop("value"))


def test_a_missing_text_is_counted_and_a_column_of_only_those_is_refused(caplog):
    table, _ = encoder({"size": [1.0, 2.0] * 10, "note": [f"it was {n} days late" for n in range(20)]}, text="note")
    assert len(next(table.read(pl.DataFrame({"size": [1, 2], "note": ["late", None]})))) == 2
    assert "column 'note' has 1 missing cell(s)" in caplog.text
    with pytest.raises(vega.InputError, match="column 'note' is empty"):
        next(table.read(pl.DataFrame({"size": [1, 2], "note": [None, None]}, {"size": int, "note": str})))
