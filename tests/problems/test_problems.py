"""The kinds of problem: how one is chosen, what it decodes, and a plug-in's from the check to `vega predict`."""

import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from dense_helpers import write_shapes
from helpers import ROOT, command, digits, performance, status, step_problems

import vega
from vega.problems.base import Target
from vega.problems.builtin import Classification, MultiLabel, Regression
from vega.problems.choice import classes_compete, stored_problem
from vega.testing import ProblemContract
from vega.testing.trainers import finished, one_trial
from vega.trainer.batches import compute_loss

EXAMPLE = ROOT / "examples/own_problem"
SMALL = {"encoder": "mobilenetv3_small_050", "stride": 8, "width": 8}
DENSE = {
    "Segmentation": ({"type": "Segmenter", **SMALL}, {"crop_size": 32}),
    "Detection": ({"type": "Detector", **SMALL}, {"image_size": 32, "batch_size": 4}),
    "SuperResolution": ({"type": "Upscaler", "width": 4}, {"data_path": "data/images", "crop_size": 8}),
}


@pytest.fixture
def made_up():
    """Register a data set whose targets suit the problem that it is asked for."""

    @vega.ClassFactory.register("dataset")
    def MadeUp(kind: str):
        inputs = torch.randn(300, 4)
        targets = {
            "classification": inputs[:, :3].argmax(1),
            "regression": inputs[:, :2] * 2,
            "multilabel": (inputs[:, :3] > 0).float(),
            "whole numbers": (inputs[:, 0].abs() * 3).long(),
        }
        return torch.utils.data.TensorDataset(inputs, targets[kind])


@pytest.fixture
def counting():
    runpy.run_path(EXAMPLE / "counting.py")
    runpy.run_path(EXAMPLE / "make_data.py")
    return {"type": "Table", "data_path": "rentals.csv", "target": "rentals", "problem": "Counting"}


@pytest.mark.parametrize("name", vega.ClassFactory.names(vega.ClassType.PROBLEM))
class TestBuiltIn(ProblemContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, made_up, name):
        self.dataset = {"type": "MadeUp", "kind": name.lower(), "problem": name.lower()}
        if name in DENSE:
            write_shapes(count=40)
            self.trainer = self.trainer | {"epochs": 12 if name == "Detection" else 2}
            self.desc, keys = DENSE[name]
            self.dataset = {"type": f"{name}Dataset", "data_path": "data", **keys}


class TestCounting(ProblemContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, counting):
        self.dataset = counting


@pytest.mark.usefixtures("made_up")
def test_the_suite_fails_a_problem_whose_answers_depend_on_the_batch(tmp_path):
    @vega.ClassFactory.register(vega.ClassType.PROBLEM)
    class Centred(Regression):
        def decode(self, outputs, target, every_class):
            return {"prediction": outputs[:, 0] - outputs[:, 0].mean()}

    suite = ProblemContract()
    suite.dataset = {"type": "MadeUp", "kind": "regression", "problem": "Centred"}
    with pytest.raises(AssertionError, match="depend on its batch"):
        suite.test_the_stored_problem_decodes_each_item_alone(tmp_path)


def test_each_problem_decodes_outputs_to_the_right_values():
    logits, names = np.array([[0.0, math.log(3)]]), Target(["no", "yes"])
    expected = {"prediction": ["yes"], "probability": [0.75], "probability_no": [0.25], "probability_yes": [0.75]}
    assert Classification().decode(logits, names, True) == expected
    assert Classification().decode(logits[:, 1:], names, True) == expected
    labels = MultiLabel().decode(np.array([[math.log(3), -math.log(3), 800.0]]), Target(["a", "b"]), False)
    assert labels == {"prediction": ["a;2"], "probability_a": [0.75], "probability_b": [0.25], "probability_2": [1.0]}
    values = Regression().decode(np.array([[1.0, -2.0]]), Target(mean=10, std=2), False)
    assert values == {"prediction": [12.0], "prediction_2": [6.0]}


def test_classes_with_one_name_keep_a_column_each_and_a_map_of_scores_is_refused():
    columns = Classification().decode(np.array([[0, math.log(3), -math.inf]]), Target(["crane", "crane", "owl"]), True)
    assert list(columns)[2:] == ["probability_crane", "probability_crane_1", "probability_owl"]
    assert list(columns.values()) == [["crane"], [0.75], [0.25], [0.75], [0.0]]
    with pytest.raises(vega.RunFailed, match=r"one score for each class, and this gives \[3, 2, 2\]"):
        Classification().decode(np.zeros((1, 3, 2, 2)), Target(), False)


@pytest.mark.usefixtures("made_up")
@pytest.mark.parametrize(
    ("dataset", "trainer", "problem", "outputs"),
    [
        ({"kind": "classification"}, {}, Classification, 3),
        ({"kind": "multilabel", "problem": "multilabel"}, {}, MultiLabel, 3),
        ({"kind": "whole numbers", "problem": "regression"}, {}, Regression, 1),
        ({"kind": "regression"}, {"loss": "L1Loss", "metric": "mae"}, Regression, None),
    ],
)
def test_the_problem_sizes_the_head_and_is_stored(dataset, trainer, problem, outputs):
    desc = {"type": "MLP"} if outputs else {"type": "MLP", "num_classes": 2}
    section = {"dataset": {"type": "MadeUp", **dataset}, "model": {"model_desc": desc}, "trainer": trainer}
    fitted_to = finished(one_trial(section)[0]).fitted_to
    assert (type(stored_problem(fitted_to)), fitted_to["num_classes"]) == (problem, outputs)


@pytest.mark.parametrize(
    ("fitted_to", "problem"),
    [
        ({}, Classification),
        ({"num_classes": 3}, Classification),
        ({"num_classes": None}, Regression),
        ({"num_classes": 1, "preprocessing": {"scale": {"mean": 0, "std": 1}}}, Regression),
        ({"num_classes": 7, "preprocessing": {"gives_quantities": True}}, Regression),
    ],
)
def test_a_model_that_names_no_problem_is_known_by_its_preprocessing(fitted_to, problem):
    assert type(stored_problem(fitted_to)) is problem


def test_distillation_uses_a_softmax_only_where_classes_compete():
    losses = [torch.nn.CrossEntropyLoss(), torch.nn.KLDivLoss(), torch.nn.MSELoss(), torch.nn.BCEWithLogitsLoss()]
    assert [classes_compete(None, loss) for loss in losses] == [True, True, False, False]
    assert not classes_compete(MultiLabel(), losses[0])


def test_the_poisson_loss_pairs_each_output_with_its_own_target():
    outputs, counts = torch.tensor([[0.0], [2.0]]), torch.tensor([1, 7])
    wanted = (1 + math.exp(2) - 2 * 7) / 2
    assert compute_loss(torch.nn.PoissonNLLLoss(), outputs, counts).item() == pytest.approx(wanted)


def test_mistakes_about_the_problem_are_found_before_training(counting):
    def mistakes(dataset):
        step = digits(desc={"type": "MLP"}) | {"dataset": dataset}
        return step_problems(step, reads_data=True)

    assert "did you mean 'Counting'" in mistakes(counting | {"problem": "Countin"})
    assert "between 0 and 1" in mistakes(counting | {"problem": {"type": "Counting", "coverage": 2}})
    assert "contradicts `problem`" in mistakes(counting | {"task": "classification"})
    assert "targets of a Counting problem untrue" in mistakes(
        counting | {"transforms": [{"type": "Cutout", "length": 2}]}
    )
    assert not mistakes(counting)


def test_a_table_of_counts_is_not_standardized(counting):
    step = digits(desc={"type": "MLP"}, epochs=5, optimizer={"params": {"lr": 0.01}}) | {"dataset": counting}
    assert performance(step)["test_deviance"] < 1.5  # the true rates give about 1, and their mean gives 3


@pytest.mark.usefixtures("inline")
def test_a_problem_that_breaks_its_promises_is_named():
    @vega.ClassFactory.register(vega.ClassType.PROBLEM)
    class Careless(Classification):
        metrics = "accuracy"  # one name, without a tuple

        def decode(self, outputs, target, every_class):
            return {"answer": outputs.argmax(1)}

    step = digits(dataset={"type": "Digits", "problem": "Careless"}, max_train_steps=1)
    vega.run({"pipeline": ["train"], "train": step}, task_id="t", quiet=True)
    with pytest.raises(vega.RunFailed, match="decode must return a column named 'prediction'"):
        vega.predict("tasks/t", np.zeros((1, 8, 8), np.float32))
    Careless.target = "number"
    assert "must be 'class', 'quantity' or 'labels'" in step_problems(step)


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_example_is_checked_searched_resumed_reported_exported_and_used():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    runpy.run_path("make_data.py")
    assert command("vega", "check", "pipeline.yml").returncode == 0
    vega.run("pipeline.yml", task_id="t", quiet=True, overrides={"search.search_algorithm.trials": 2})
    before = status()["steps"][0]["trials"]
    done = command("vega-run", "pipeline.yml", "-t", "t", "--resume", "--set=search.search_algorithm.trials=3")
    assert done.returncode == 0, done.stderr
    assert status()["steps"][0]["trials"][:2] == before
    assert len(status()["steps"][0]["trials"]) == 3
    assert "holds 90% of Poisson counts" in Path("tasks/t/report.html").read_text()

    export = "tasks/t/output/export/model"
    refused = command("vega", "predict", export, "rentals.csv")
    assert f"--plugin {export}/plugins/counting.py" in refused.stderr
    done = command("vega", "predict", export, "rentals.csv", "--plugin", "counting.py", "-o", "out.csv")
    assert done.returncode == 0, done.stderr
    found, truth = pl.read_csv("out.csv"), pl.read_csv("rentals.csv")["rentals"]
    assert found["prediction"].mean() == pytest.approx(truth.mean(), rel=0.1)
    assert ((found["at_least"] <= truth) & (truth <= found["at_most"])).mean() > 0.88
