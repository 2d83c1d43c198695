"""The first pipeline that `vega init` writes."""

import errno
import resource
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from helpers import open_data, problems

import vega
from vega.config.diagnostics import Diagnostics
from vega.config.reader import parse
from vega.pipeline.options import Options
from vega.presets import Request
from vega.presets.pipeline_file import chosen_budget, write_starter
from vega.presets.yaml_text import yaml_text


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count).round(3)
    return pl.DataFrame({"x": x, "noise": rng.normal(size=count).round(3), "label": np.where(x > 0, "yes", "no")})


def write(data, target=None, assignments=(), **more):
    request = Request(data=Path(data), targets=[target] if target else [], **more)
    return write_starter(request, Options(assignments=assignments), Path("pipeline.yml"))


def init(data, *, target=None, **more):
    """Return the message and the first two steps."""
    message = " ".join(write(data, target, **more))
    assert problems(reads_data=True, strict=True) == problems(severity="warning") == []
    written = yaml.safe_load(Path("pipeline.yml").read_text())
    Path("pipeline.yml").unlink()
    return message, written["search"], written[written["pipeline"][1]]


def test_a_folder_of_tables_trains_on_the_one_and_tests_on_the_other():
    Path("data").mkdir()
    rows(100).write_csv("data/train.csv")
    rows(37, seed=1).write_csv("data/Test.csv")
    rows(3).write_csv("data/sample_submission.csv")
    message, search, _ = init("data")
    data = open_data(search["dataset"])
    assert (len(data.train) + len(data.val), len(data.test)) == (100, 37)
    assert "'Test.csv' is the test split" in message

    rows(37).drop("label").write_csv("data/Test.csv")
    message, search, _ = init("data")
    assert "test" not in search["dataset"]
    assert "'Test.csv' lacks that column" in message

    rows(21, seed=2).write_parquet("later.parquet")
    assert len(open_data(init("data", test=Path("later.parquet"))[1]["dataset"]).test) == 21

    Path("data/train.csv").rename("data/2024.csv")
    with pytest.raises(vega.InputError, match="do not tell which to train on"):
        init("data")


def test_columns_that_only_identify_rows_are_left_out_in_one_line():
    numbers = np.arange(100)
    named = {"__index_level_0__": numbers, "RowNumber": numbers + 1, "customerID": [f"{n}-AB" for n in numbers]}
    pl.concat([pl.DataFrame(named), rows(100)], how="horizontal").write_parquet("t.parquet")
    assert init("t.parquet", assignments=["ignore=noise"])[1]["dataset"]["ignore"] == ["noise", *named]


def test_nothing_is_left_when_the_data_cannot_be_used_and_a_flag_gives_the_missing_key():
    days = [f"{day % 12 + 1:02}/{day % 7 + 1:02}/2024" for day in range(100)]
    rows(100).rename({"label": "sold"}).with_columns(day=pl.Series(days), country=pl.lit("NL")).write_csv("t.csv")
    for target, message in [(None, "--target"), ("sold", "date_format")]:
        with pytest.raises(vega.InputError, match=message):
            write("t.csv", target)
        assert [path.name for path in Path().iterdir()] == ["t.csv"]
    dataset = init("t.csv", target="sold", assignments=["date_format=%d/%m/%Y"])[1]["dataset"]
    assert dataset["date_format"] == "%d/%m/%Y"


def test_nothing_is_left_when_the_disk_is_full():
    rows(100).write_csv("t.csv")
    init("t.csv")  # so that nothing is still to be imported or cached
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(vega.InputError, match=r"cannot write pipeline\.yml") as raised:
            write("t.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert raised.value.__cause__.errno == errno.EFBIG
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


def test_every_row_validates_unless_the_budget_is_short_or_the_rows_are_in_time_order():
    rows(750).write_csv("small.csv")
    search = init("small.csv")[1]
    assert (search["dataset"]["folds"], search["dataset"]["test_portion"]) == (8, 0)
    assert (search["search_algorithm"]["objective_keys"], search["trainer"]["metric"][0]) == ("log_loss", "auc")

    _, search, ensemble = init("small.csv", assignments=["time_by=noise"])
    assert (search["dataset"]["train_portion"], ensemble["pipe_step"]["refit"]) == (0.8, True)

    rows(20_000).write_csv("large.csv")
    assert init("large.csv")[1]["dataset"]["folds"] == 5
    assert init("large.csv", core_seconds=10)[1]["dataset"]["train_portion"] == 0.9


def test_each_decision_on_a_column_is_in_the_log_and_in_the_file(monkeypatch):
    monkeypatch.setattr("vega.presets.tables.vocabulary_for", lambda *_: ("learned", "to stay off the network"))
    rng = np.random.default_rng(0)
    price = np.exp(rng.normal(size=3000)).round(3)
    table = {
        "id": np.arange(3000),
        "country": "NL",
        "sold": [f"2024-{n % 12 + 1:02}-{n % 28 + 1:02}" for n in range(3000)],
        "shop": [f"s{n % 1400}" for n in range(3000)],
        "buyer": [f"Ann Smith{n}" for n in range(3000)],
        "review": [f"it came after {n} days and was fine" for n in range(3000)],
        "tax": price * 0.2,
        "price": price,
    }
    pl.DataFrame(table).write_csv("t.csv")
    message, search, _ = init("t.csv", target="price")
    dataset = {key: search["dataset"][key] for key in ("ignore", "text", "split_dates", "task")}
    assert dataset == {
        "ignore": ["id", "country", "buyer"],
        "text": ["review"],
        "split_dates": ["sold"],
        "task": "regression",
    }
    assert search["dataset"]["max_categories"] > 1400
    assert search["search_algorithm"]["skewed_target"]
    assert search["trainer"]["metric"][0] == "rmse"
    for words in ("'country' is the same in every row", "'shop': encoded by", "'sold' also gives", "skewed_target: "):
        assert words in message
    assert message.count("alone gives the target away") == message.count("'tax' alone gives") == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * 30, "the target 'label' is 'a' in every row"),
        ([None] * 30, "the target 'label' is empty"),
        (["a", "b"] * 14 + ["c", "a"], r"t\.csv:30: the class 'c' of 'label' has only this row"),
        (["a", "b"] * 14 + [None, "a"], r"t\.csv:30: .* leaves the row without a target"),
        (["a", "b"] * 4, "has 8 row"),
    ],
)
def test_a_target_that_cannot_be_learned_is_refused(labels, message):
    rows(len(labels)).with_columns(label=pl.Series(labels, dtype=pl.String)).write_csv("t.csv")
    with pytest.raises(vega.InputError, match=message):
        write("t.csv", "label")


def test_a_mistyped_key_that_the_survey_reads_is_named():
    Path("t.csv").write_text("x,label\n" + "1,a\n2,b\n" * 20)
    with pytest.raises(vega.InputError, match="missing: expected a list"):
        write("t.csv", assignments=["missing=-999"])


def test_any_text_comes_back_from_the_file_as_it_was():
    texts = [
        "no",
        "010",
        "1e3",
        "a: b",
        "#x",
        "12:30",
        "2024-01-01",
        "",
        " a",
        "é\n\x85\u2028\"'\\",
        "\U0001f600",
        "~",
        "-",
    ]
    sections = {"general": {"budget": "5m"}, "step": {"dataset": dict.fromkeys(texts, texts), "rate": [1e-5, None]}}
    written = yaml_text(["two\nlines: 1"], sections, {"step.dataset": "a\rb: 2"})
    assert parse(written, "file", Diagnostics()).plain() == yaml.safe_load(written) == sections


def test_a_chosen_budget_is_round_and_follows_the_work_and_the_cores(monkeypatch):
    monkeypatch.setattr("vega.presets.pipeline_file.visible_gpus", list)
    for cores, work, budget in [(2, 1, "1m"), (2, 500, "5m"), (1, 500, "10m"), (64, 500, "2m"), (2, 20_000, "3h")]:
        monkeypatch.setattr("vega.presets.pipeline_file.usable_cores", lambda cores=cores: cores)
        assert chosen_budget(work)[0] == budget
    rows(100).write_csv("t.csv")
    assert "The budget is 1m, chosen for this data on 2 cores" in init("t.csv")[0]


def test_the_metric_is_the_trainers_first_and_one_of_another_problem_is_refused():
    rows(100).write_csv("t.csv")
    search = init("t.csv", metric="ROC AUC")[1]
    assert search["trainer"]["metric"] == ["auc", "log_loss", "accuracy"]
    assert init("t.csv", target="x", metric="R²")[1]["trainer"]["metric"] == ["r2score", "rmse", "mae"]
    with pytest.raises(vega.InputError, match=r"'auc' is no metric for predicting a number\. The choices: rmse"):
        init("t.csv", target="x", metric="auc")


def test_a_limit_that_no_model_meets_is_refused_with_the_least_that_is_accepted():
    rows(100).write_csv("t.csv")
    with pytest.raises(vega.InputError, match="the least is 3\n"):  # a weight for each input, and a bias
        init("t.csv", max_parameters=2)
    assert init("t.csv", max_parameters=3)[1]["search_algorithm"]["max_parameters"] == 3
