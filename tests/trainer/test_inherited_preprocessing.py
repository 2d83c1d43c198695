"""Preprocessing belongs to the model: it is fitted once, and goes wherever the weights go."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import digits, one_trial, run, write, write_images

import vega
from vega.inference.export_folder import ExportSettings
from vega.pipeline.stored_task import export_from_task
from vega.testing.trainers import finished
from vega.trainer.job import Role

pytestmark = pytest.mark.usefixtures("inline")
FAST = {"optimizer": {"type": "AdamW", "params": {"lr": 0.02}}, "epochs": 6}
MLP = {"type": "MLP", "widths": 8, "depth": 1}


def table(name, centre, colours):
    """The class is whether x is above 0, wherever the table's own mean lies."""
    x = np.random.default_rng(len(name)).normal(centre, 1, 500)
    columns = {"x": x, "colour": np.resize(colours, 500), "y": np.where(x > 0, "high", "low")}
    pl.DataFrame(columns).write_csv(name)
    return {"type": "Table", "data_path": name, "target": "y"}


def test_a_second_table_is_scaled_and_coded_as_the_first_by_a_benchmark_a_training_and_an_export():
    first, second = table("first.csv", 0, ["a", "b", "c"]), table("second.csv", 1.5, ["b", "c"])
    write(
        "",
        train=digits(desc=MLP, dataset=first, **FAST),
        benchmark={"pipe_step": {"type": "BenchmarkPipeStep"}, "dataset": second},
        more={"pipe_step": {"type": "TrainPipeStep"}, "dataset": second},
    )
    trained, scored, further = (step.models[0] for step in run().steps.values())
    assert min(scored.performance["test_accuracy"], further.performance["test_accuracy"]) > 0.93
    assert trained.fitted_to == scored.fitted_to == further.fitted_to
    assert vega.predict("tasks/t", {"x": [-0.7, 0.7], "colour": ["a", "b"]})["prediction"].to_list() == ["low", "high"]

    export = export_from_task(Path("tasks/t"), None, ExportSettings(onnx=False), step_name="train", data="second.csv")
    assert export.card["files"]["model.safetensors"]["metrics"]["accuracy"] > 0.93

    for weights in (trained.weights, export.model.weights):
        section = {"dataset": second, "model": {"model_desc": MLP, "pretrained_model_file": str(weights)}}
        assert finished(one_trial(section, Role.EVALUATE, folder=weights.stem)[0]).fitted_to == trained.fitted_to
    student = digits(desc=MLP, dataset=second, distill={"teacher": str(trained.weights.parent)})
    assert finished(one_trial(student, folder="student")[0]).fitted_to == trained.fitted_to


def test_a_second_folder_of_images_is_matched_to_the_models_classes_and_transformed_as_its_own():
    write_images("first")
    write_images("second", seed=1)
    Path("second/red").rename("second/Red")  # which sorts first
    transforms = [{"type": "Resize", "size": [8, 8]}, {"type": "Normalize", "mean": 0.4, "std": 0.3}]
    folder = {"type": "ClassificationDataset", "batch_size": 8}
    write(
        "",
        train=digits(dataset=folder | {"data_path": "first", "transforms": transforms}, **FAST),
        benchmark={"pipe_step": {"type": "BenchmarkPipeStep"}, "dataset": folder | {"data_path": "second"}},
    )
    trained, scored = (step.models[0] for step in run().steps.values())
    assert (scored.performance["test_accuracy"], scored.fitted_to) == (1, trained.fitted_to)
    assert set(vega.predict("tasks/t", "second/Red")["prediction"]) == {"red"}

    Path("second/Red").rename("second/pink")
    with pytest.raises(vega.InputError, match=r"(?s)pink.*model\.head"):
        run("other")
