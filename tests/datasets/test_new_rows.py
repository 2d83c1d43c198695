"""A trained model's preprocessing, applied to further tables."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import click_rows, open_data

from vega.config.diagnostics import ConfigError
from vega.datasets.preprocessor import from_stored
from vega.datasets.splits import Data, SourceCache
from vega.errors import InputError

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
    return np.concatenate(list(from_stored(how).read(source))).tolist()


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
    Path("v.json").write_text(json.dumps(pl.from_dicts(records).to_dict(as_series=False)), "utf-16")
    for source in (pl.from_dicts(records), Path("u.json"), Path("u.jsonl"), Path("v.json")):
        assert inputs(source, how) == inputs(Path("u.csv"), how)


def test_missing_cells_and_unseen_values_are_counted_for_each_column(caplog):
    how = trained(x=range(40), y=range(40), town=["Bonn", "Rome"])
    write("u.csv", x=[1, "", "", 4], y=[1], town=["Rome", "Roma", "Roma", "Roma"])
    inputs(Path("u.csv"), how)
    x, town = caplog.messages
    assert ("'x' has 2 missing" in x, "'town' has" in town, "3 unseen" in town) == (True, True, True)


def values(how, **columns):
    """Return what new cells of the column `x` mean to a model, in the column's own units."""
    write("u.csv", **columns)
    scale, place = how["numeric"]["x"], [name for name in how["order"] if name in how["numeric"]].index("x")
    return [row[place] * scale["std"] + scale["mean"] for row in inputs(Path("u.csv"), how)]


def as_released(how):
    """Return the preprocessing of a model that stores no forms, bounds and shares."""
    numeric = {
        name: {key: scale[key] for key in ("mean", "std", "marks_missing")} for name, scale in how["numeric"].items()
    }
    return {key: value for key, value in how.items() if key not in ("forms", "known_shares")} | {"numeric": numeric}


COMMAS = [f"{100 * n},5" for n in range(40)]
POINTS = [f"{100 * n}.5" for n in range(40)]
FRACTIONS = [f"0,{n:02}" for n in range(10, 50)]
PERCENTS = [f"{n}%" for n in range(10, 50)]
KILOS = [f"{n}.5kg" for n in range(40)]
DAYS = [f"2024-03-{n:02}" for n in range(1, 29)]
MARCH_4 = 19786  # of 2024, in days since 1970


@pytest.mark.parametrize(
    ("training", "new", "meant"),
    [
        (COMMAS, ["2.800"], [2800]),
        (COMMAS, ["2.800", "3.5"], [2.8, 3.5]),
        (POINTS, ["2,800"], [2800]),
        (FRACTIONS, ["25%", "0,3"], [0.25, 0.3]),
        (PERCENTS, ["0.25"], [25]),
        (PERCENTS, ["25", "30 %"], [25, 30]),
        (KILOS, ["3", "4 kg"], [3, 4]),
        (POINTS, ["$3", "05", "3.50-"], [3, 5, -3.5]),
        (DAYS, [45355], [MARCH_4]),
        (DAYS, ["4 Mar 2024", "2024-03-04 12:00"], [MARCH_4, MARCH_4 + 0.5]),
        ([f"3/{n}/2024" for n in range(1, 29)], ["3/4/2024", "03.04.24", "2024-03-04"], [MARCH_4] * 3),
        ([f"{n}/3/2024" for n in range(1, 29)], ["4/3/2024"], [MARCH_4]),
        (range(45350, 45380), ["2024-03-04"], [45355]),
        ([0, 1], ["True", "no"], [1, 0]),
    ],
)
def test_a_value_is_read_by_its_columns_stored_form(training, new, meant):
    assert values(trained(x=training), x=new) == pytest.approx(meant, abs=1e-3)


@pytest.mark.parametrize(
    ("training", "new", "message"),
    [
        ([f"{n},5" for n in range(40)], "2.800", "can be read in two ways"),
        (range(1000, 4000, 50), "2.800", "can be read in two ways"),
        (range(100), "25%", "may count in hundredths or in wholes"),
        (KILOS, "3 lb", "is in lb, and the column was in kg"),
        ([f"${n}" for n in range(40)], "€3", r"is in €, and the column was in \$"),
        (DAYS, "2024", "is a number, and the column held dates"),
        (POINTS, "2024-03-04", "is a date, and the column held numbers"),
        ([f"{n}/3/2024" for n in range(1, 29)], "3/13/2024", "is not a date like the others"),
    ],
)
def test_a_value_in_a_form_that_cannot_be_converted_is_refused_by_name(training, new, message):
    how = trained(x=training)
    with pytest.raises(InputError, match=rf"u\.csv:2: '{new}' in column 'x' {message}"):
        values(how, x=[new])


def test_a_file_whose_other_columns_have_changed_their_decimal_mark_is_read_by_the_new_one():
    assert values(trained(x=POINTS, y=POINTS), x=["2.800"], y=["7,5"]) == pytest.approx([2800])


def test_a_test_file_is_read_by_the_training_files_forms_and_spellings():
    write(x=COMMAS, flag=["True", "False"], kind=["<=50K", ">50K"])
    write("u.csv", x=["2.800", "1.200"], flag=[1, 0], kind=["<=50K.", ">50K."])
    data = open_data(TABLE | {"test": {"data_path": "u.csv"}})
    source, scale = data.test.parts[0].source, data.preprocessing["numeric"]["x"]
    assert source.inputs[0].tolist() == pytest.approx([(2800 - scale["mean"]) / scale["std"], 2])
    assert source.targets.tolist() == [0, 1]


@pytest.mark.parametrize("constant", [0.1, 7, 1e9 / 7])
def test_a_constant_column_has_no_effect(constant):
    how = trained(x=[constant], y=range(100))
    write("u.csv", x=[constant, 1.1 * constant, -1e30], y=[1])
    assert [row[0] for row in inputs(Path("u.csv"), how)] == [0, 0, 0]


def test_a_value_far_out_is_held_near_the_training_range_and_counted(caplog):
    found = values(trained(x=[0, 1, 2, 10, 10]), x=[12, 1e39, -1e300])
    assert found == pytest.approx([12, 30, -20])
    assert "column 'x' has 2 value(s) far from any in training" in caplog.text


def test_a_released_models_constant_keeps_its_input_and_no_value_overflows():
    column = np.full(72, 0.1)
    scale = {"mean": float(column.mean()), "std": float(column.std()), "marks_missing": False}
    assert 0 < scale["std"] < 1e-15
    how = as_released(trained(x=[0.1], y=range(40)))
    how["numeric"]["x"] = scale
    write("u.csv", x=[0.1, 0.11, -5], y=[1, 1e300, 1])
    found = np.array(inputs(Path("u.csv"), how))
    assert found[:, 0].tolist() == pytest.approx([(0.1 - scale["mean"]) / scale["std"]] * 3)
    assert found[1, 1] == 1000


def test_a_released_model_and_one_with_sorted_keys_get_the_same_inputs():
    keys = {"date_format": "%d/%m/%Y", "missing": ["none yet"]}
    how = trained(
        keys, z=[*PERCENTS, "none yet"], y=["p", "q", "r"], b=["1/2/2024", "3/4/2024"], a=["r", "s"], c=COMMAS
    )
    expected = open_data(TABLE | keys).train.parts[0].source
    sorted_keys = json.loads(json.dumps(how, sort_keys=True))
    for stored in (how, as_released(how), sorted_keys):
        assert inputs(Path("t.csv"), stored) == expected.inputs.tolist()
    assert for_model(sorted_keys, TABLE | keys).train.parts[0].source.categories == expected.categories == (4, 3)


@pytest.mark.parametrize(
    ("training", "new"),
    [
        (["True", "False"], [1, 0]),
        (["Yes", "No", "unknown"], ["TRUE", "0.0"]),
        (["Y", "N"], ["yes", "no"]),
        (["02101", "10001"], [2101, "10001.0"]),
        (["New York", "St. Paul"], ["new_york", "St. Paul."]),
    ],
)
def test_spellings_of_one_value_match(training, new):
    how = trained(x=training)
    write("u.csv", x=new)
    write("v.csv", x=training[:2])
    assert inputs(Path("u.csv"), how) == inputs(Path("u.csv"), as_released(how)) == inputs(Path("v.csv"), how)


def test_values_that_only_look_alike_stay_unseen():
    how = trained(x=["A+", "A", "f", "1-2"])
    write("u.csv", x=["A-", "false", "12", "a"])
    assert inputs(Path("u.csv"), how) == [[0], [0], [0], [2]]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"x": ["", "NA"], "town": ["Rome"]}, "column 'x' is empty"),
        ({"x": [1, 2], "town": [""]}, "column 'town' is empty"),
        ({"x": [1, 2], "town": [3, 4]}, "knows no value in column 'town'; it has '3', '4', and training had 'bonn'"),
    ],
)
def test_a_column_in_which_nothing_is_known_is_an_error(new, message):
    how = trained(x=range(40), town=["Bonn", "Rome"])
    write("u.csv", **new)
    with pytest.raises(InputError, match=message):
        inputs(Path("u.csv"), how)


def test_one_row_or_a_column_that_was_mostly_empty_may_lack_values():
    how = trained(x=range(40), rare=[1, "", "", 2, "", "", ""], town=["Bonn", "Rome"])
    for new in ({"x": [1], "rare": [1], "town": ["Oslo"]}, {"x": [1, 2, 3], "rare": [""], "town": ["Rome"]}):
        write("u.csv", **new)
        assert len(inputs(Path("u.csv"), how)) == len(new["x"])


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ("-,-,-,-,-\n", "", ":2: the row holds units or dashes"),
        ("name,kg,-,text,class\n", "", ":2: the row holds units or dashes"),
        (",[-],--,,\n", "", ":2: the row holds units or dashes"),
        ("", "Total,435,30,,\n", ":32: the row 'Total' sums up the others"),
        ("", "Average,14.5,1,,\n", ":32: the row 'Average' sums up the others"),
        ("", ",435,30,Rome,a\n", ":32: '435' in column 'x' is the column's total"),
    ],
)
def test_rows_of_units_and_totals_are_refused_in_training_and_at_prediction(first, last, message):
    how = trained(x=range(30), y=[0, 2], town=["Bonn", "Rome"])
    body = "".join(f"r{n},{n},{n % 2 * 2},Rome,{'ab'[n % 2]}\n" for n in range(30))
    Path("u.csv").write_text(f"name,x,y,town,kind\n{first}{body}{last}")
    with pytest.raises(InputError, match=message):
        inputs(Path("u.csv"), how)
    with pytest.raises(InputError, match=message):
        open_data(TABLE | {"data_path": "u.csv", "ignore": "name"})


def test_ordinary_first_and_last_rows_are_not_taken_for_units_or_totals():
    how = trained(x=[*range(39), "-"], brand=["Shell", "Total"])
    write("u.csv", x=["-", 1, 1, 1, 0, 3], brand=["Shell"] * 5 + ["Total"])
    assert len(inputs(Path("u.csv"), how)) == 6


def test_new_rows_are_unicode_or_in_the_training_files_encoding():
    Path("t.csv").write_text("town,kind\n" + "Århus,a\nBonn,b\n" * 20, "cp1252")
    how = open_data(TABLE | {"encoding": "cp1252"}).preprocessing
    for encoding in ("cp1252", "utf-8", "utf-8-sig", "utf-16"):
        Path("u.csv").write_text("town\nÅrhus\nBonn\n", encoding)
        assert inputs(Path("u.csv"), how) == [[2], [1]]
    Path("u.json").write_text('{"town": ["Århus", "Bonn"]}', "utf-8")
    assert inputs(Path("u.json"), how) == [[2], [1]]
    Path("u.csv").write_text("town\nÅrhus\nBonn\n", "utf-8")
    assert inputs(Path("u.csv"), how | {"reading": how["reading"] | {"encoding": "utf-16"}}) == [[2], [1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"x": 1},\n{"x": }]', r"u\.json:2: it is not valid JSON"),
        ("[[1, 2]]", "row 1: it does not name its columns"),
        ('[{"x": {"value": 1}}]', "column 'x' holds lists or records"),
        ('[{"x": 1}, {"x": "much"}]', "row 2: 'much' in column 'x' is not a number; correct it$"),
        ("[]", "has no rows"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_json_that_is_no_table_is_refused_with_the_cause(content, message):
    how = trained(x=range(40))
    Path("u.json").write_text(content)
    with pytest.raises(InputError, match=message):
        inputs(Path("u.json"), how)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ignore": "leak"}, "ignore: 'leak' is one of the model's inputs"),
        ({"categorical": ["X"]}, "categorical: the model takes 'x' as a number"),
        ({"target": "rate"}, "target: the model predicts 'price'"),
    ],
)
def test_keys_that_ask_for_another_problem_than_the_models_are_refused(keys, message):
    regression = {"target": "price", "task": "regression", "ignore": "rate"}
    how = trained(regression, x=range(40), leak=[1, 2, 4], price=range(500, 540), rate=[0.1, 0.2, 0.4])
    with pytest.raises(ConfigError, match=f"(?s){message}.*load_weights"):
        for_model(how, TABLE | regression | keys)


def test_a_constant_column_blocks_no_new_rows_and_has_no_effect():
    how = trained(x=range(40), quarter=["2023-Q4"], version=[7])
    write("u.csv", x=[1, 2, 3], quarter=["2024-Q1"], version=[""])
    assert inputs(Path("u.csv"), how) == inputs(pl.DataFrame({"x": [1, 2, 3], "quarter": "2023-Q4", "version": 7}), how)


def test_a_class_named_like_a_summary_is_a_class():
    how = trained(x=range(40), kind=["Good", "Poor", "Average"])
    write("u.csv", x=[1, 5, 2, 4], kind=["Good", "Poor", "Good", "Average"])
    assert len(inputs(Path("u.csv"), how)) == 4
