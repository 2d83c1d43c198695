"""What any release stored must open and resume. These tasks are never regenerated; see fixtures/create.py."""

import shutil

import pytest
import torch
from helpers import ROOT, lines, run, status
from PIL import Image

import vega
from vega.datasets.digits import Digits
from vega.report.database import FORMAT_VERSION
from vega.results import export_folder


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def _stored(request):
    shutil.copytree(ROOT / f"tests/fixtures/format-{request.param}", ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("_stored")
def test_a_finished_task_opens_whole():
    search, training = status("finished")["steps"]
    assert [(t["status"], t["epochs"]) for t in search["trials"]] == [
        ("stopped", 1),
        ("finished", 3),
        ("stopped", 1),
        ("finished", 3),
    ]
    assert (search["best"], training["best"]) == ([4], [4])
    assert [row["loss"] for row in vega.ReportServer("finished").epochs("hpo", 4)] == [1, 1 / 2, 1 / 3]
    assert vega.load_model("finished")(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    assert run("finished", output=".", resume=True).best.performance == training["trials"][0]["performance"]
    assert lines("epochs.log") == []


@pytest.mark.usefixtures("_stored")
@pytest.mark.parametrize(
    ("task", "left"),
    [
        ("interrupted-search", ["hpo 2 2", "hpo 4 0", "hpo 4 1", "hpo 4 2", "train 4 0", "train 4 1", "train 4 2"]),
        ("interrupted-training", ["train 4 2"]),
    ],
)
def test_an_interrupted_task_resumes(task, left):
    assert status(task)["status"] == "interrupted"
    result = run(task, output=".", resume=True)
    assert lines("epochs.log") == left
    assert result.steps["hpo"].trials[1].performance["done"] == "012"
    assert result.best.performance["test_accuracy"] > 0.9


@pytest.mark.parametrize("file", ["", "model.safetensors", "model.int8.onnx"])
@pytest.mark.parametrize("version", range(1, export_folder.FORMAT + 1))
def test_an_export_still_predicts(version, file):
    images, labels = Digits().read("train")
    for number in range(10):
        Image.fromarray(images[number, 0]).save(f"{number}.png")
    found = vega.predict(ROOT / f"tests/fixtures/export-{version}" / file, ".")
    assert found["prediction"].to_list() == list(map(str, labels[:10]))
