"""What predictions are made from, where they go, and which files they may replace."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import digits, run, write

import vega
from vega.cli import using

ROWS = {"x": [0.1, 0.5, 0.9], "colour": ["red", "blue", None]}


@pytest.fixture(scope="module")
def finished_task(tmp_path_factory):
    """A regression whose target is a large number with small differences, as a time stamp is."""
    folder, x = tmp_path_factory.mktemp("task"), np.linspace(0, 1, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pl.DataFrame({"x": x, "colour": ["red", "blue"] * 150, "y": 1_700_000_000 + 100 * x}).write_csv("train.csv")
        dataset = {"type": "Table", "data_path": "train.csv", "target": "y", "task": "regression"}
        recipe = {"optimizer": {"type": "AdamW", "params": {"lr": 0.02}}, "lr_scheduler": "OneCycleLR"}
        network = {"type": "MLP", "widths": 16, "depth": 1, "dropout": 0, "batch_norm": False}
        write("", train=digits(desc=network, dataset=dataset, epochs=30, metric="mae", **recipe))
        run()
    return folder


@pytest.fixture(autouse=True)
def _task(finished_task):
    shutil.copytree(finished_task, ".", dirs_exist_ok=True)
    pl.DataFrame(ROWS | {"colour": ["red", "blue", "red"]}).write_csv("new.csv")


def predict_to(output):
    using.predict(Path("tasks/t"), [Path("new.csv")], Path(output), False, [])


def test_a_large_target_keeps_its_small_differences():
    found = vega.predict("tasks/t", "new.csv")["prediction"].to_numpy()
    assert found - 1_700_000_000 == pytest.approx([10, 50, 90], abs=3)
    with vega.ReportServer("tasks/t") as reports:
        assert 0 < reports.models("train")[0].performance["test_mae"] < 3


def test_rows_may_come_as_a_frame_a_dict_a_list_or_a_json_file():
    frame = pl.DataFrame(ROWS)
    frame.write_csv("new.csv")
    Path("new.json").write_text(json.dumps(frame.to_dicts()))
    wanted = vega.predict("tasks/t", "new.csv")
    for given in (frame, ROWS, ROWS | {"x": np.array(ROWS["x"])}, frame.to_dicts(), "new.json"):
        assert vega.predict("tasks/t", given).equals(wanted)
    assert vega.predict("tasks/t", {"x": 0.1, "colour": "red"}).equals(wanted[:1])
    assert vega.predict("tasks/t", frame, "new.csv")["input"][2:4].to_list() == ["1:3", "new.csv:1"]
    for wrong, message in [(3, "cannot predict from a int"), ({"x": [1, 2], "colour": ["a"] * 3}, "make a table")]:
        with pytest.raises(vega.InputError, match=message):
            vega.predict("tasks/t", wrong)


@pytest.mark.slow
def test_rows_may_come_as_a_pandas_frame():
    import pandas as pd  # Ray brings it

    assert vega.predict("tasks/t", pd.DataFrame(ROWS, index=[7, 8, 9])).equals(vega.predict("tasks/t", ROWS))


def test_an_output_that_is_no_number_is_an_error_and_not_an_empty_cell():
    with vega.ReportServer("tasks/t") as reports:
        inputs = np.zeros((3, *reports.models("train")[0].fitted_to["input_shape"]))
    assert len(vega.predict("tasks/t", inputs)) == 3
    inputs[1, 0] = np.nan
    with pytest.raises(vega.RunFailed, match="item 2 is not a finite number"):
        vega.predict("tasks/t", inputs)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv", pl.read_csv),
        ("out.dat", pl.read_csv),
        ("out.tsv", lambda name: pl.read_csv(name, separator="\t")),
        ("out.Parquet", pl.read_parquet),
        ("out.json", pl.read_json),
        ("out.jsonl", pl.read_ndjson),
    ],
)
def test_the_name_of_the_output_gives_its_format_and_earlier_predictions_are_replaced(name, read):
    Path(name).touch()
    predict_to(name)
    predict_to(name)
    assert read(name).rows() == vega.predict("tasks/t", "new.csv").rows()


def test_a_format_that_we_do_not_write_is_refused():
    with pytest.raises(vega.InputError, match=r"cannot write predictions as \.xlsx"):
        predict_to("out.xlsx")
    assert not Path("out.xlsx").exists()


@pytest.mark.parametrize("command", ["predict", "report", "inference"])
def test_no_command_replaces_data_a_tasks_files_or_a_file_of_another_kind(command):
    write_to = {
        "predict": predict_to,
        "report": lambda path: using.write_report(Path("tasks/t"), path),
        "inference": lambda path: using.write_class_numbers(lambda: [["photos/1.png", 2]], [], Path("photos"), path),
    }[command]
    pl.read_csv("train.csv").write_parquet("train.parquet")
    Path("labels.csv").write_text("1.png,0\n2.png,1\n")
    Path("mine.html").write_text("<!doctype html><title>My page</title>")
    Path("link.csv").symlink_to("tasks/t/records.sqlite")
    others = [path for path in Path().rglob("*") if path.is_file() and path.name not in ("report.html", "new.csv")]
    assert {"train.csv", "records.sqlite", ".lock", "output.csv"} <= {path.name for path in others}
    for path in others:
        before = path.read_bytes()
        with pytest.raises(vega.InputError, match="is not replaced"):
            write_to(path)
        assert path.read_bytes() == before
    write_to(Path("own"))
    write_to(Path("own"))
    assert Path("own").stat().st_size
