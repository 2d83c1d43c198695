"""What the cells and columns of a training table are taken for."""

import csv
import datetime
import errno
import io
from pathlib import Path

import polars as pl
import pytest
from helpers import digits, open_data, step_problems
from hypothesis import given, settings
from hypothesis import strategies as st

from vega.config.diagnostics import Diagnostics
from vega.datasets.tables import reading
from vega.datasets.tables.sheet import parse_sheet
from vega.errors import InputError
from vega.pipeline.check import check_steps
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.presets.tables import has_column, survey

TABLE = {"type": "Table", "data_path": "t.csv", "target": "kind"}


def write(count=60, separator="\t", **columns):
    """Write the columns, each repeated to `count` rows, with nothing quoted."""
    columns = {"kind": ["a", "b"]} | columns
    rows = [[str(cells[row % len(cells)]) for cells in columns.values()] for row in range(count)]
    Path("t.csv").write_text("".join(separator.join(row) + "\n" for row in [list(columns), *rows]))


def source(**keys):
    return open_data(TABLE | keys).train.parts[0].source


def numbers(name="x", **keys):
    """Return the values of a table's first column of numbers."""
    found = source(**keys)
    scale = found.preprocessing["numeric"][name]
    return (found.inputs[:, 0].double() * scale["std"] + scale["mean"]).tolist()


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (["05", *range(11, 70)], [5, 11]),
        (["05", "1.5", "2.5"], [5, 1.5]),
        (["$ -", "$1,200.50", "($3.00)"], [0, 1200.5, -3]),
        ([f"{n}.5kg" for n in range(30)], [0.5, 1.5]),
        ([f"{n} km/h" for n in range(30)], [0, 1]),
        (["3.50-", "2.25", "1.75-"], [-3.5, 2.25]),
        (["R$ 5,50", "R$ 1.200,00"], [5.5, 1200]),
        (["1,23,456.5", "\uff11\uff12"], [123456.5, 12]),
        (["16 Sep 2024", "17 Sept 2024", "September 18, 2024", "19-Sep-24"], [19982, 19983, 19984, 19985]),
        (["3/13/2024", "3/4/2024 12:00 PM"], [19795, 19786.5]),
        (["13.03.2024", "04.03.2024"], [19795, 19786]),
        (["2024-03-13", "2024-03-13T14:00:00+02:00"], [19795, 19795.5]),
    ],
)
def test_numbers_and_dates_are_read_however_they_are_written(cells, meant):
    write(x=cells)
    assert numbers()[: len(meant)] == pytest.approx(meant, abs=0.01)


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        ([0.2, "<0.1", 0.3], "<0.1"),
        ([4, "ND", 7], "ND"),
        ([4, "12.5kg", 7], "12.5kg"),
        ([cell for n in range(30) for cell in (n + 0.5, f"<{n}")], "<0"),
        ([cell for n in range(20) for cell in (n, f"{n}.5kg", n + 20)], "0.5kg"),
        (["10%", "0.2", "30%"], "0.2"),
        (["$1", "€2", "$3"], "€2"),
        ([1, 1.79e308, 3], "1.79e+308"),
    ],
)
def test_a_stray_cell_among_numbers_is_named(cells, named):
    write(x=cells)
    with pytest.raises(InputError) as config_error:
        source()
    assert f"t.csv:3: '{named}' in column 'x' is " in str(config_error.value)


@pytest.mark.parametrize(
    "cells",
    [
        ["02101", *range(10001, 10030)],
        [f"{month:02}" for month in range(1, 13)],
        [0, 1, 2, "3+"],
        ["<1", 1, 2, ">2"],
        ["1st", "2nd", "3rd"],
        ["64GB", "128GB"],
        ["<100", "100<=X<500", ">=500"],
    ],
)
def test_codes_and_bands_stay_categories(cells):
    write(x=cells)
    assert list(source().preprocessing["categorical"]) == ["x"]


def test_spellings_of_one_value_are_one_category_and_one_class():
    write(x=["True", "False", "1", "no", "True"], kind=["big", "small"] * 10 + ["big.", "\uff53mall"])
    found = source().preprocessing
    assert (len(found["categorical"]["x"]), found["classes"]) == (2, ["big", "small"])


def test_na_is_a_class_among_names_and_a_missing_answer_beside_yes_and_no():
    write(x=range(60), kind=["EU", "NA", "AS"])
    assert source().preprocessing["classes"] == ["AS", "EU", "NA"]
    write(x=range(60), kind=["yes", "NA", "no"])
    with pytest.raises(InputError, match=r"t\.csv:3: 'NA' in column 'kind' leaves the row without a target"):
        source()
    assert source(categorical="kind").preprocessing["classes"] == ["NA", "no", "yes"]


def test_a_tab_separated_cell_that_begins_with_a_quote_swallows_no_rows():
    write(x=range(60), note=['"Hello', "plain", 'world"', '"Big" Joe', '5" disk'])
    found = source()
    assert len(found) == 60
    assert found.preprocessing["categorical"]["note"] == ['"big" joe', '"hello', '5" disk', "plain", 'world"']


def test_a_quoted_cell_may_be_huge_and_span_lines_and_later_lines_keep_their_numbers():
    huge = '"' + "many, words\n" * 20_000 + '"'
    write(separator=",", x=range(60), note=[huge, *["a"] * 59])
    assert len(source()) == 60
    write(separator=",", x=[*range(59), "oops"], note=[huge, *["a"] * 59])
    with pytest.raises(InputError, match=r"t\.csv:20061: 'oops'"):
        source()


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.text('a ,;"\n', max_size=5).map(lambda cell: f"x{cell}x"), min_size=3, max_size=3), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_whatever_pythons_csv_writes_is_read_back(rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([["p", "q", "r"], *rows])
    sheet = parse_sheet(Path("t.csv"), text.getvalue().encode(), ["r"])
    assert [list(row) for row in zip(*sheet.columns.values(), strict=True)] == rows


@pytest.mark.parametrize("name", ["*", "^a.*$"])
def test_a_name_that_looks_like_a_pattern_is_a_name(name):
    write(**{name: range(60), "ab": ["p", "q"]})
    found = source()
    assert (list(found.preprocessing["numeric"]), list(found.preprocessing["categorical"])) == ([name], ["ab"])
    assert source(target=name, task="regression").preprocessing["order"] == ["kind", "ab"]


def test_durations_are_seconds():
    waits = [datetime.timedelta(minutes=n) for n in range(40)]
    pl.DataFrame({"x": waits, "kind": ["a", "b"] * 20}).write_parquet("t.csv")
    assert numbers()[:3] == pytest.approx([0, 60, 120], abs=1e-3)


def test_a_column_of_names_is_an_error_that_gives_the_fix():
    def problems(**keys):
        return step_problems(digits(desc={"type": "MLP"}, dataset=TABLE | keys), reads_data=True)

    write(x=range(60), name=[f"person {n}" for n in range(58)])
    assert "column 'name' has 58 different values in 60 rows" in problems()
    assert problems(ignore="name") == problems(categorical="name") == ""


def test_a_task_that_began_with_a_column_of_names_still_resumes():
    write(x=range(60), name=[f"person {n}" for n in range(60)])
    diagnostics = Diagnostics()
    diagnostics.resuming = True
    pipeline = {"pipeline": ["train"], "train": digits(desc={"type": "MLP"}, dataset=TABLE)}
    check_steps(load_pipeline(pipeline, Options(), diagnostics), diagnostics, reads_data=True)
    assert [(problem.severity, "column 'name'" in problem.message) for problem in diagnostics.problems] == [
        ("warning", True)
    ]


def test_init_leaves_out_what_only_tells_rows_apart():
    count = 40
    columns = {
        "RowNumber": range(1, count + 1),
        "customerID": [f"{n}-AB" for n in range(count)],
        "userid": range(count),
        "year": range(1980, 1980 + count),
        "heat_index": [n + 0.5 for n in range(count)],
        "shop_id": [n % 4 for n in range(count)],
        "churn": [n % 2 for n in range(count)],
        "__index_level_0__": [n // 2 for n in range(count)],
    }
    pl.DataFrame(columns).write_parquet("t.parquet")
    found = survey(Path("t.parquet"), None, {})
    assert found.target == "churn"
    assert list(found.left_out) == ["RowNumber", "customerID", "userid", "__index_level_0__"]
    assert "userid" not in survey(Path("t.parquet"), None, {"categorical": "UserID"}).left_out
    assert (has_column(Path("t.parquet"), "CHURN", {}), has_column(Path("t.parquet"), "price", {})) == (True, False)


def test_the_digest_by_which_a_task_resumes_is_fixed():
    write(
        x=["1.234,5", "", "7", "(2,5)"],
        share=["5%", "7.5%"],
        town=["Århus", "NA", "New  York", "bonn", "BONN"],
        flag=["True", "False"],
        zip=["02101", "10001"],
        day=["2024-01-31 10:30:00", "2024-02-01 00:00:01", "2024-03-01 23:59:59"],
        shop=range(7),
    )
    found = [source().digest, source(group_by="shop").digest, source(time_by="day").digest]
    found.append(source(target="shop", task="regression").digest)
    assert found == ["f165c42bf9645750", "3197afdd0fed3266", "c20373d4c82fdf67", "9d52603a6a4d634f"]


def test_a_large_table_is_parsed_once_until_it_or_a_key_changes(monkeypatch):
    parsed = []
    monkeypatch.setattr(reading, "_SHARED_FROM_BYTES", 0)
    monkeypatch.setattr(reading, "parse_sheet", lambda *given: parsed.append(1) or parse_sheet(*given))
    write(x=["1,5", "", "3"], town=["Bonn", "Rome", ""], shop=range(7))
    first, second = source(group_by="shop"), source(group_by="shop")
    assert (second.digest, second.preprocessing, len(parsed)) == (first.digest, first.preprocessing, 1)
    assert second.inputs.equal(first.inputs)
    assert source(group_by="shop", missing=["Rome"]).digest != first.digest
    write(x=["2,5", "", "3"], town=["Bonn", "Rome", ""], shop=range(7))
    assert source(group_by="shop").digest != first.digest


def test_a_table_is_read_though_the_cache_has_no_room(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(reading, "_SHARED_FROM_BYTES", 0)
    monkeypatch.setattr(reading, "_store", full)
    write(x=range(60))
    assert len(source()) == 60


@pytest.mark.parametrize(
    "labels",
    [
        ["250ml", "330ml", "500ml", "750ml", "1L", "1.5L", "2L"],
        ["1.2L", "1.4L", "1.6L", "2.0L", "2.5L", "3.0L", "Electric"],
        ["1 year", *(f"{n} years" for n in range(2, 30))],
    ],
)
def test_recurring_labels_with_several_units_are_categories(labels):
    write(150, x=labels)
    known = source().preprocessing["categorical"]["x"]
    assert set(known) <= {label.lower() for label in labels}
    assert len(known) > 0.9 * len(labels)


def test_a_header_is_believed_where_it_has_the_targets_name():
    Path("t.csv").write_text("words,spam\n" + "3,spam\n4,ham\n" * 20)
    assert survey(Path("t.csv"), "spam", {}).target == "spam"
    assert survey(Path("t.csv"), "spam", {"problem": "Regression"}).is_quantity
    Path("t.csv").write_text("0,1,target\n" + "3,5,a\n4,6,b\n" * 20)
    assert survey(Path("t.csv"), None, {}).target == "target"
