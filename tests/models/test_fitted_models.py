"""Networks and estimators as fitted models, and a plug-in's from the check to `vega predict`."""

import random
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, TINY, command, digits, one_trial, status, step_problems, trials
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

import vega
from vega.models.base import TrainingData
from vega.problems.builtin import Classification
from vega.testing import ModelContract

EXAMPLE = ROOT / "examples/own_model"
FOREST = {"type": "Forest", "trees": 5, "depth": 6}
QUANTITIES = {"type": "Table", "data_path": "t.csv", "target": "y", "task": "regression"}


@pytest.fixture(autouse=True)
def forest():
    return runpy.run_path(EXAMPLE / "forest.py")["Forest"]


def forest_step(step_type="TrainPipeStep", desc=FOREST, dataset=None, **trainer):
    sections = {"dataset": dataset or {"type": "Digits"}, "model": {"model_desc": desc}, "trainer": trainer}
    return {"pipe_step": {"type": step_type}, **sections}


class TestNetwork(ModelContract):
    desc, trainer = TINY, {"max_train_steps": 3}


class TestForest(ModelContract):
    desc = FOREST


def test_the_suite_fails_an_estimator_that_ignores_its_seed(forest, tmp_path):
    @vega.ClassFactory.register(vega.ClassType.MODEL)
    class Unseeded(forest):
        def fit(self, data):
            super().fit(replace(data, seed=random.SystemRandom().randrange(2**32)))

    suite = ModelContract()
    suite.desc = FOREST | {"type": "Unseeded"}
    with pytest.raises(AssertionError, match="must use its seed"):
        suite.test_the_same_seed_gives_the_same_model(tmp_path)


def test_the_example_gives_scikit_learns_probabilities_also_if_a_class_is_missing(forest):
    inputs = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
    labels = inputs[:, :3].argmax(1) + 1
    ours = forest(trees=7, depth=5)
    ours.fit(TrainingData(inputs[:200], labels[:200], Classification(), 4, (), seed=3))
    theirs = RandomForestClassifier(7, max_depth=5, random_state=3).fit(inputs[:200], labels[:200])
    np.testing.assert_allclose(np.exp(ours.predict(inputs))[:, 1:] - 1e-3, theirs.predict_proba(inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (forest_step(optimizer="SGD"), "trainer.optimizer: is for networks"),
        (forest_step(epochs=3), "trainer.epochs: must be 1"),
        (forest_step(desc=FOREST | {"tres": 3}), "did you mean 'trees'"),
        (forest_step(desc=FOREST | {"trees": "many"}), "model_desc.trees"),
        (
            forest_step(dataset=QUANTITIES),
            "cannot learn",
        ),
    ],
)
def test_what_an_estimator_cannot_do_is_refused_before_training(step, message):
    pl.DataFrame({"x": range(40), "y": np.linspace(0, 1, 40)}).write_csv("t.csv")
    assert message in step_problems(step, reads_data=True)


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("predict", lambda self, inputs: np.zeros(len(inputs)), "a logit for each class"),
        ("state_dict", lambda self: self.state | {"votes": self.state["votes"] * 2}, "differently once it is loaded"),
        ("state_dict", lambda self: self.state | {"itself": self}, "arrays of numbers, and 'itself'"),
        ("cost", lambda self: 7, "cost must return a dict"),
    ],
)
def test_a_trial_fails_and_names_the_method_that_breaks_its_promise(forest, monkeypatch, method, broken, message):
    monkeypatch.setattr(forest, method, broken)
    assert message in one_trial(forest_step())[0].error


@pytest.mark.usefixtures("inline")
def test_a_later_step_evaluates_an_estimator_and_one_search_compares_it_with_a_network():
    kinds = {"key": "network", "type": "CATEGORY", "range": [FOREST, TINY]}
    search = digits("SearchPipeStep") | {"trainer": {}, "search_space": {"hyperparameters": [kinds]}}
    search["search_algorithm"] = {"type": "GridSearch"}
    later = {"pipe_step": {"type": "BenchmarkPipeStep"}, "dataset": {"type": "Digits"}}
    result = vega.run({"pipeline": ["search", "later"], "search": search, "later": later}, task_id="t", quiet=True)
    assert [trial["status"] for trial in trials(0)] == ["finished"] * 2
    searched, evaluated = (result.steps[name].models[0] for name in ("search", "later"))
    assert evaluated.desc == FOREST
    assert evaluated.performance["accuracy"] == searched.performance["accuracy"] > 0.7
    assert status()["steps"][1]["objectives"] == {"accuracy": "max"}
    assert isinstance(vega.load_model("tasks/t"), vega.Estimator)


@pytest.mark.usefixtures("inline")
def test_with_folds_an_estimator_is_bagged_and_scored_on_every_item():
    result = vega.run({"pipeline": ["s"], "s": forest_step(dataset={"type": "Digits", "folds": 3})}, quiet=True)
    performance, bag = result.best.performance, vega.load_model(result.task_dir)
    assert (len(bag.members), len(bag.held_out)) == (3, 1437)
    assert performance["test_accuracy"] > performance["accuracy"] + 0.02 > 0.7  # three forests beat one


@pytest.mark.slow
def test_the_example_is_checked_searched_resumed_reported_exported_and_used():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    assert command("vega", "check", "pipeline.yml").returncode == 0
    flags = ["vega-run", "pipeline.yml", "-t", "t"]
    assert (done := command(*flags, "--set=search.search_algorithm.trials=2")).returncode == 0, done.stderr
    before = trials(0)
    assert (done := command(*flags, "--resume", "--set=search.search_algorithm.trials=3")).returncode == 0, done.stderr
    assert (trials(0)[:2], len(trials(0))) == (before, 3)
    assert status()["steps"][1]["trials"][0]["performance"]["test_accuracy"] > 0.85
    assert "type: Forest" in Path("tasks/t/report.html").read_text()

    data = load_digits()
    Path("new").mkdir()
    for number in range(10):
        Image.fromarray((data.images[number] * 255 / 16).round().astype(np.uint8)).save(f"new/{number}.png")
    assert "--plugin forest.py" in command("vega", "predict", "tasks/t", "new").stderr
    from_task = command("vega", "predict", "tasks/t", "new", "--plugin", "forest.py")
    from_onnx = command("vega", "predict", "tasks/t/output/export/model/model.onnx", "new")  # which needs no plug-in
    first, second = (pl.read_csv(done.stdout.encode()) for done in (from_task, from_onnx))
    assert (first["prediction"] == pl.Series(data.target[:10])).sum() >= 9
    np.testing.assert_allclose(first["probability"], second["probability"], atol=1e-5)
