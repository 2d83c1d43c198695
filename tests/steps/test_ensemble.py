"""`EnsemblePipeStep`, on bagged estimators and on networks."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import digits, step_problems
from safetensors.numpy import load_file

import vega
from vega.ensembles import candidates, distillation
from vega.report.assessment import read_assessment

pytestmark = pytest.mark.usefixtures("inline")
ENSEMBLE, EXPORT = (
    {"pipe_step": {"type": "EnsemblePipeStep"}},
    {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}},
)
TREES, LINE = {"type": "LightGBM", "rounds": 60, "leaves": 8, "min_rows": 5}, {"type": "LinearModel"}


def write_table(path="t.csv", rows=600, seed=0):
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 3)).round(3)
    frame = pl.DataFrame(x, ["slope", "bowl", "noise"])
    frame.with_columns(day=np.arange(rows), y=(2 * x[:, 0] + 3 * x[:, 1] ** 2).round(3)).write_csv(path)
    return pl.read_csv(path)


def run(dataset=None, limits=None, **settings):
    search = {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": {"type": "GridSearch", "hand_on": 2},
        "search_space": {"hyperparameters": [{"key": "network", "type": "CATEGORY", "range": [TREES, LINE]}]},
        "dataset": {"type": "Table", "data_path": "t.csv", "target": "y", "task": "regression", "test_portion": 0}
        | (dataset or {"folds": 3, "ignore": "day"}),
        "trainer": {"metric": ["rmse", "mae"]},
    }
    steps = {"search": search, "ensemble": {"pipe_step": ENSEMBLE["pipe_step"] | settings}, "export": EXPORT}
    general = {"limits": limits} if limits else {}
    result = vega.run({"general": general, "pipeline": list(steps), **steps}, task_id="t", quiet=True)
    return result, result.steps["ensemble"].models[0]


def rmse(table):
    return float((vega.predict("tasks/t", table)["prediction"] - table["y"]).pow(2).mean() ** 0.5)


def test_its_cross_validated_figure_holds_on_new_rows_and_the_report_explains_it():
    write_table()
    result, model = run()
    assert 0.6 < rmse(write_table("new.csv", seed=1)) / model.performance["rmse"] < 1.05
    assert model.performance["rmse"] < 1.02 * result.steps["search"].models[0].performance["rmse"]
    found = read_assessment(Path("tasks/t/output/ensemble"), model.id)
    assert (found.split, found.items, [row["folds"] for row in found.leaderboard]) == ("cross-validated", 600, [3, 3])
    assert found.baseline == pytest.approx(pl.read_csv("t.csv")["y"].std(), rel=1e-2)
    assert list(found.importances) == ["slope", "bowl", "noise"]
    page = Path("tasks/t/report.html").read_text()
    assert all(words in page for words in ("Always answering the mean", "Leaderboard", "Residuals", "600 held-out"))
    assert not [name for name in load_file("tasks/t/export/model.safetensors") if "held_out" in name]


def test_a_test_table_gives_the_figure_and_never_the_choice():
    write_table()
    test = write_table("test.csv", 200, seed=1)
    _, model = run({"folds": 3, "ignore": "day", "test": {"data_path": "test.csv"}}, metric="mae")
    assert model.performance["test_rmse"] == pytest.approx(rmse(test), rel=1e-3)
    found = read_assessment(Path("tasks/t/output/ensemble"), model.id)
    assert (found.split, found.items, found.metric) == ("test", 200, "mae")


@pytest.mark.parametrize("refit", [False, True])
def test_in_time_order_only_a_refit_learns_from_the_latest_rows(refit):
    table = write_table().with_columns(y=pl.col("y") + 5 * ((pl.col("day") >= 480) & (pl.col("noise") > 0)))
    table = table.with_columns(noise=pl.when(pl.col("day") >= 480).then("noise").otherwise(-pl.col("noise").abs()))
    table.write_csv("t.csv")
    _, model = run({"time_by": "day", "train_portion": 0.8}, refit=refit)
    assert model.performance["rmse"] > 3  # since no later row has trained the models that were scored
    assert (rmse(table[480:]) < 2.5) == refit


def test_under_a_limit_a_network_that_learns_from_the_blend_beats_the_models_that_fit(monkeypatch):
    monkeypatch.setattr(distillation, "_STEPS", 200)
    write_table()
    result, model = run(limits={"size": "8kB"})
    assert [(each["model"]["type"], each["distilled"]) for each in model.desc["members"]] == [("RealMLP", True)]
    assert Path("tasks/t/export/model.onnx").stat().st_size <= 8000
    trees, line = (each.performance["rmse"] for each in result.steps["search"].models)
    assert rmse(write_table("new.csv", seed=1)) < trees < 0.7 * line


def test_under_a_limit_the_best_models_that_fit_are_chosen():
    write_table()
    _, model = run(limits={"parameters": 100}, distill=False)
    assert [each["model"] for each in model.desc["members"]] == [LINE]
    assert model.performance["parameters"] <= 100


def test_networks_of_images_are_blended_into_one_checked_file():
    widths = {"key": "trainer.seed", "type": "CATEGORY", "range": [1, 2, 3]}
    search = digits(
        "SearchPipeStep", {"type": "MLP", "widths": 16}, epochs=1, optimizer={"type": "AdamW", "params": {"lr": 0.02}}
    )
    search |= {"search_algorithm": {"type": "GridSearch", "hand_on": 3}, "search_space": {"hyperparameters": [widths]}}
    later = {"pipe_step": {"type": "BenchmarkPipeStep"}, "dataset": {"type": "Digits"}}
    steps = {"search": search, "ensemble": ENSEMBLE, "export": EXPORT, "later": later}
    result = vega.run({"pipeline": list(steps), **steps}, task_id="t", quiet=True)
    model, best = result.steps["ensemble"].models[0], result.steps["search"].models[0]
    assert len(model.desc["members"]) > 1
    assert model.performance["test_accuracy"] > best.performance["accuracy"] - 0.03
    assert result.steps["later"].models[0].performance["test_accuracy"] == model.performance["test_accuracy"]
    assert json.loads(Path("tasks/t/export/model.json").read_text())["files"]["model.onnx"]["same_class"] == 1


def test_a_member_of_a_stored_ensemble_runs_no_code_unasked():
    write_table()
    run()
    Path("trap.py").write_text("open('ran', 'w')")
    card = json.loads((path := Path("tasks/t/export/model.json")).read_text())
    card["desc"]["members"][0]["model"] = {"type": "trap:Net"}
    path.write_text(json.dumps(card))
    with pytest.raises(vega.InputError, match="'trap:Net' is not built in"):
        vega.load_model("tasks/t/export")
    assert not Path("ran").exists()


def test_mistakes_are_found_before_any_training():
    assert "has nothing to blend" in step_problems(ENSEMBLE)
    assert "gives no 'auk'" in step_problems(digits(), {"pipe_step": {"type": "EnsemblePipeStep", "metric": "auk"}})


@pytest.mark.parametrize("step", ["EnsemblePipeStep", "QuantizePipeStep", "ExportPipeStep"])
def test_a_step_with_settings_refuses_a_mistyped_key(step):
    assert "load_weight: unknown key" in step_problems(digits(), {"pipe_step": {"type": step, "load_weight": 1}})


def test_a_limit_of_size_holds_also_if_the_folds_are_larger_than_estimated(monkeypatch):
    monkeypatch.setattr(
        candidates.Candidate, "cost_of_copy", lambda own, number: replace(own.cost, bytes=own.cost.bytes * 0.6)
    )
    write_table()
    run({"folds": 8, "ignore": "day"}, limits={"size": "70kB"}, distill=False)
    assert 30_000 < Path("tasks/t/export/model.onnx").stat().st_size <= 70_000
