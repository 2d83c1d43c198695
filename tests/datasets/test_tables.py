import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import command, digits, one_trial, open_data, performance, step_problems, trials

import vega
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.datasets.plan import plan_data
from vega.datasets.splits import Data, SourceCache
from vega.problems.builtin import Regression
from vega.trainer.job import Role

TABLE = {"type": "Table", "data_path": "t.csv", "target": "kind"}
MLP = {"type": "MLP", "widths": 16}
FAST = {"epochs": 15, "optimizer": {"params": {"lr": 0.02}}}


def rows(count=200):
    rng, found = np.random.default_rng(0), [["size", "town", "day", "shop", "price", "kind"]]
    for number in range(count):
        size, town = round(rng.uniform(-2000, 2000), 2), ["Århus", "New York", "Bonn"][number % 3]
        price = round(5000 + size + 2000 * (town == "Bonn"), 1)
        day = f"2024-{1 + number // 28:02}-{1 + number % 28:02}"
        found.append(
            ["" if number % 50 == 7 else size, town, day, f"s{number % 20}", price, "big" if price > 6000 else "small"]
        )
    return found


def text(separator=",", cell=str, table=None):
    return "".join(separator.join(map(cell, row)) + "\n" for row in table or rows())


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,")) if isinstance(value, float) else value


def read(content, **settings):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_data(TABLE | settings).train.parts[0].source
    return source.inputs.tolist(), source.targets.tolist()


def problem(content, **settings):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return step_problems(digits(desc=MLP, dataset=TABLE | settings), reads_data=True)


VARIANTS = {
    "tabs": text("\t"),
    "bom and crlf": "\ufeff" + text().replace("\n", "\r\n"),
    "utf-16": text("\t").encode("utf-16"),
    "gzip": gzip.compress(text().encode(), mtime=0),
    "semicolons, decimal commas and thousands": text(";", german),
    "quoted decimal commas": text(",", lambda value: f'"{german(value)}"'),
    "thousands": text(",", lambda value: f'"{value:,}"' if isinstance(value, float) else value),
    "title": "Sales, all shops\n\n" + text(),
    "padded title": "Sales;;;;;\n;;;;;\n" + text(";"),
    "sep line": "sep=;\n" + text(";"),
    "two files joined": text(table=rows()[:90]) + text(table=rows()[:1] + rows()[90:]),
    "spaces before quotes": text(", ", lambda value: f'"{value}"'),
    "gaps and currency": text(
        ";", lambda value: f"₹{value:,}".replace(",", " ") if isinstance(value, float) else value
    ),
    "pandas' index": "".join(f"{n or 'Unnamed: 0'},{line}\n" for n, line in enumerate(text().splitlines())),
    "empty rows": text().replace("big\n", "big\n\n,,,,,\n"),
    "spaces": text(", "),
    "letter case": text().replace("kind", "KIND").replace("Bonn", "BONN", 9).replace("small", "Small", 5),
    "words for missing": text(cell=lambda value: str(value) or "N/A"),
    "index and last separator": "".join(f"{n or ''},{line},\n" for n, line in enumerate(text().splitlines())),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_same(name):
    assert read(VARIANTS[name]) == read(text())


def test_parquet_gives_the_same():
    clean = read(text())
    pl.read_csv("t.csv", try_parse_dates=True).write_parquet("t.parquet")
    assert read(Path("t.parquet").read_bytes()) == clean


def changed(row, column, value):
    table = rows()
    table[row][column : column + 1] = value
    return "Title\n\n" + text(table=table)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (changed(9, 0, ["12 kg"]), {}, "t.csv:12: '12 kg' in column 'size' is not a number"),
        (changed(9, 5, [""]), {}, "t.csv:12: the empty cell in column 'kind' leaves the row without a target"),
        (changed(9, 1, []), {}, "t.csv:12: the row has 5 cell(s), and the header 6"),
        (changed(9, 1, ["a", "b"]), {}, "t.csv:12: the row has 7 cell(s)"),
        (changed(0, 1, ["size"]), {}, "two columns are named 'size'"),
        (text(), {"target": "knid"}, "did you mean 'kind'"),
        (text(), {"target": "price"}, "add `task: regression`"),
        (text().encode("cp1252"), {}, "t.csv:2: byte 0xc5"),
        ("a;kind\n1,234;x\n2,345;y\n", {}, "t.csv:2: '1,234' in column 'a' can be read in two ways"),
        ("a,kind\n01/02/2024,x\n03/04/2024,y\n", {}, "may begin with the day or the month"),
        (changed(9, 5, ['"big']), {}, "is a quote left open"),
        (changed(9, 2, ["unknown"]), {}, "t.csv:12: 'unknown' in column 'day' is not a date"),
        (text(table=[*rows(), ["", "", "", "", sum(row[4] for row in rows()[1:]), "big"]]), {}, "the column's total"),
        ("a,kind\n" + "".join(f"{n}.5 {'kg' if n else 'lb'},x\n" for n in range(9)), {}, "is not a number in kg"),
        ("a,kind\n01/02/65,x\n03/04/00,y\n", {"date_format": "%d/%m/%Y"}, "write %y"),
        ("a,kind\n", {}, "no rows"),
        ("", {}, "no row of column names"),
        (b"PK\x03\x04", {}, "save the sheet as CSV"),
    ],
    ids=itertools.count(),
)
def test_bad_tables_are_named_with_line_and_cause(content, settings, message):
    assert message in problem(content, **settings)


def test_options_settle_what_is_ambiguous():
    assert read(text().encode("cp1252"), encoding="cp1252") == read(text())
    assert read(changed(8, 0, ["-999.0"]), missing=[-999]) == read(text())
    body = "".join(f"{n},234;{1 + n % 9:02}/02/2024;{n % 2}\n" for n in range(1, 30))
    read("a;d;kind\n" + body, decimal=",", date_format="%d/%m/%Y")
    numeric = (
        open_data(TABLE | {"decimal": ",", "date_format": "%d/%m/%Y"}).train.parts[0].source.preprocessing["numeric"]
    )
    assert numeric["a"]["mean"] < 30
    assert numeric["d"]["std"] < 5


def test_another_columns_commas_and_leading_zeros_and_signs_as_classes():
    read("a,b,zip,kind\n" + "".join(f'1.{n:03},"0,{n}",0210{n % 2},{"+-"[n % 2]}\n' for n in range(40)), ignore="b")
    found = open_data(TABLE | {"ignore": "b"}).train.parts[0].source.preprocessing
    assert (found["numeric"]["a"]["mean"] < 2, list(found["categorical"]), found["classes"]) == (
        True,
        ["zip"],
        ["+", "-"],
    )


def test_statistics_come_from_the_training_rows_alone():
    table, before = rows(), read(text())
    data = open_data(TABLE)
    for row in (*data.val.parts[0].indices, *data.test.parts[0].indices):
        table[row + 1][:2] = [1e6, "Elsewhere"]
    inputs, training = np.array(read(text(table=table))[0]), data.train.parts[0].indices
    assert np.array_equal(inputs[training], np.array(before[0])[training])
    assert abs(inputs[training, 0].mean()) < 1e-6
    assert (inputs[data.val.parts[0].indices, -2] == 0).all()  # the code of an unknown town


@pytest.mark.parametrize("folds", [1, 4])
def test_splits_by_group_and_by_time(folds):
    read(text())
    for fold in range(folds):
        data = open_data(TABLE | {"group_by": "shop", "folds": folds}, fold)
        shops = [set(split.parts[0].indices % 20) for split in (data.train, data.val, data.test)]
        assert sum(map(len, shops)) == len(set.union(*shops)) == 20
        data = open_data(TABLE | {"time_by": "day", "folds": folds}, fold)
        train, val, test = (split.parts[0].indices for split in (data.train, data.val, data.test))
        assert train.max() < val.min() <= val.max() < test.min()


def test_k_fold_scores_validate_each_row_once_and_are_averaged():
    read(text())
    seen = [open_data(TABLE | {"folds": 4}, fold).val.parts[0].indices for fold in range(4)]
    assert len(set(np.concatenate(seen))) == sum(map(len, seen)) == 160
    losses = []

    @vega.ClassFactory.register("trainer.callback")
    class Note(vega.Callback):
        def after_train(self, logs):
            losses.append(self.trainer.performance["loss"])

    ending, epochs = one_trial(digits(desc=MLP, dataset=TABLE | {"folds": 4}, epochs=2, callbacks="Note"), Role.SEARCH)
    assert (len(set(losses)), len(epochs)) == (4, 2)
    assert (ending.performance["loss"], ending.performance["loss_std"]) == pytest.approx(
        (np.mean(losses), np.std(losses, ddof=1))
    )


def test_regression_is_scored_in_the_targets_units():
    read(text())
    found = performance(digits(desc=MLP, dataset=TABLE | {"target": "price", "task": "regression"}, **FAST))
    assert found["test_r2score"] > 0.9
    assert 100 < found["test_mse"] < 0.1 * np.var([row[4] for row in rows()[1:]])


def test_classification_metrics_and_a_test_file_of_its_own():
    read(text())
    Path("u.csv").write_text(text(";", table=[row[::-1] for row in rows(31)]))
    metrics = ["auc", "f1", "log_loss", {"type": "top_k", "params": {"k": 2}}]
    found = performance(
        digits(desc="WideDeep", dataset=TABLE | {"test": {"data_path": "u.csv"}}, metric=metrics, **FAST)
    )
    assert (found["test_auc"] > 0.95, found["test_f1"] > 0.85, found["test_top_2"]) == (True, True, 1)
    assert found["log_loss"] == pytest.approx(found["loss"], rel=1e-4)


@pytest.mark.slow
def test_init_then_run_then_load_with_the_statistics():
    table = [[number or "id", *row[:4], row[5], row[4]] for number, row in enumerate(rows())]
    Path("t.csv").write_text("A title\n" + text(";", lambda value: str(german(value)), table))
    assert "to predict the number 'price'" in command("vega", "init", "t.csv").stdout
    short = [f"--set=search.search_algorithm.{key}" for key in ("trials=2", "learners=[LightGBM,LinearModel]")]
    done = command("vega-run", "pipeline.yml", "-t", "t", "--strict", "--workers=1", *short)
    assert done.returncode == 0, done.stderr
    (model,) = trials(1)
    assert model["performance"]["r2score"] > 0.8
    fitted = json.loads(Path(f"tasks/t/output/ensemble/desc_{model['id']}.json").read_text())["fitted_to"]
    assert list(fitted["preprocessing"]["numeric"]) == ["size", "day"]
    assert vega.load_model("tasks/t").predict(np.zeros((2, *fitted["input_shape"]), np.float32)).shape == (2, 1)


def test_a_table_is_read_as_the_stated_problem_needs():
    @vega.ClassFactory.register(vega.ClassType.PROBLEM)
    class Counting(Regression):
        standardizes_target = False

    Path("t.csv").write_text(text())
    cache, prices = SourceCache(), [row[4] for row in rows()[1:]]

    def opened(fitted=None, **settings):
        with raising() as diagnostics:
            plan = plan_data(Node.of(TABLE | {"target": "price"} | settings), diagnostics)
        return Data(plan.for_model(fitted or {}, diagnostics, keep_transforms=True), cache)

    counting, regression = opened(problem="Counting"), opened(problem="Regression")
    assert counting.preprocessing["scale"] == {"mean": 0, "std": 1}
    assert counting.test.parts[0].source.targets.tolist() == pytest.approx(prices)
    assert regression.preprocessing == opened(task="regression").preprocessing
    assert regression.preprocessing["scale"]["mean"] > 5000
    assert opened(train={"problem": "Counting"}).preprocessing == counting.preprocessing
    with pytest.raises(vega.ConfigError, match="the model learnt it standardized"):
        opened(regression.preprocessing, problem="Counting")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "Digits", "problem": "Regression"}, "needs a number for each item, but Digits gives one class"),
        ({"type": "ClassificationDataset", "data_path": ".", "problem": "MultiLabel"}, "gives one class;"),
        (TABLE | {"val": {"problem": "Regression"}}, "holds for all splits"),
    ],
)
def test_a_problem_that_the_data_cannot_serve_is_refused(section, message):
    with pytest.raises(vega.ConfigError, match=message):
        open_data(section)
