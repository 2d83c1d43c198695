import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, needs, status, trials

from vega.datasets.mnist import FashionMnist

EXAMPLES = ROOT / "examples"


def run_example(name, *flags):
    done = command("vega-run", EXAMPLES / name, "-t", "t", *flags)
    assert done.returncode == 0, done.stderr
    assert all(trial["status"] == "finished" for step in status()["steps"] for trial in step["trials"])


def test_quickstart():
    run_example("quickstart.yml")
    assert trials(1)[0]["performance"]["test_accuracy"] >= 0.98


def test_function():
    run_example("function/pipeline.yml")
    assert trials(1)[status()["steps"][1]["best"][0] - 1]["hps"] == {"lr": 0.1}


def test_plugins_of_every_kind_work_in_workers():
    run_example("plugins/pipeline.yml", "--workers=2")
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.9
    assert "# Bars and boxes" in Path("tasks/t/output/card/card.md").read_text()


def test_script():
    shutil.copy(EXAMPLES / "script.py", ".")
    done = command("python", "script.py")
    assert "Linear(in_features=64, out_features=64" in done.stdout, done.stderr


@pytest.mark.slow
def test_pareto():
    run_example("pareto.yml")
    assert len(trials(0)) == 7
    assert [trial["id"] for trial in trials(1)] == sorted(status()["steps"][0]["best"])
    assert all(trial["performance"]["latency"] > 0 < trial["performance"]["test_f1_score"] for trial in trials(1))


@pytest.mark.slow
def test_fashion_mnist_shortened():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = [
        "search.search_algorithm.trials=2",
        "search.trainer.max_train_steps=30",
        "train.trainer.epochs=1",
        "train.trainer.max_train_steps=150",
    ]
    run_example("fashion_mnist.yml", *(f"--set={setting}" for setting in short))
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.75
