import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, needs, status, trials

from vega.datasets.mnist import FashionMnist

EXAMPLES = ROOT / "examples"


def run_example(name, *flags):
    done = command("vega-run", EXAMPLES / name, "-t", "t", *flags)
    assert done.returncode == 0, done.stderr
    assert all(trial["status"] != "failed" for step in status()["steps"] for trial in step["trials"])


@pytest.mark.slow
def test_quickstart():
    run_example("quickstart.yml")
    assert trials(1)[0]["performance"]["test_accuracy"] >= 0.98


def test_function():
    run_example("function/pipeline.yml")
    assert trials(1)[status()["steps"][1]["best"][0] - 1]["hps"] == {"lr": 0.1}


@pytest.mark.slow
def test_plugins_of_every_kind_work_in_workers():
    run_example("plugins/pipeline.yml", "--workers=2")
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.9
    assert "# Bars and boxes" in Path("tasks/t/output/card/card.md").read_text()


@pytest.mark.slow
def test_script():
    shutil.copy(EXAMPLES / "script.py", ".")
    done = command("python", "script.py")
    assert "Linear(in_features=64, out_features=64" in done.stdout, done.stderr


@pytest.mark.slow
def test_own_script_shortened():
    run_example("own_script/pipeline.yml", "--set=tune.search_algorithm.trials=2")
    assert trials()[0]["performance"]["accuracy"] > 0.8


@pytest.mark.slow
def test_pareto():
    run_example("pareto.yml")
    assert len(trials(0)) == 7
    assert [trial["id"] for trial in trials(1)] == sorted(status()["steps"][0]["best"])
    assert all(trial["performance"]["latency"] > 0 < trial["performance"]["test_f1_score"] for trial in trials(1))


@pytest.mark.slow
def test_early_stopping_shortened():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = ["search_algorithm.trials=8", "trainer.epochs=3", "trainer.max_train_steps=10", "trainer.max_valid_steps=2"]
    run_example("early_stopping.yml", "--workers=1", *(f"--set=tune.{setting}" for setting in short))
    assert {trial["status"] for trial in trials()} == {"finished", "stopped"}
    assert all(trial["performance"].get("parameters", 0) < 30_000 for trial in trials())


@pytest.mark.slow
def test_fashion_mnist_shortened():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = [
        "search.search_algorithm.trials=2",
        "search.trainer.max_train_steps=20",
        "search.trainer.max_valid_steps=2",
        "train.trainer.epochs=1",
        "train.trainer.max_train_steps=100",
    ]
    run_example("fashion_mnist.yml", "--workers=1", *(f"--set={setting}" for setting in short))
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.75


@pytest.mark.slow
def test_headline_shortened():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = ["search.search_algorithm.trials=1", "search.trainer.epochs=1", "export.pipe_step.max_items=100"]
    short += ["train.trainer.epochs=1", "train.trainer.max_train_steps=60"]
    run_example("headline.yml", "--seed=0", *(f"--set={setting}" for setting in short))
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.5
    assert Path("tasks/t/output/export/model/model.onnx").is_file()


def run_on_own_data(name, *flags):
    shutil.copytree(EXAMPLES / "own_data", "own", ignore=shutil.ignore_patterns("data"))
    assert command("python", "own/make_data.py").returncode == 0
    run_example(Path("own", name).absolute(), *flags)


@pytest.mark.slow
def test_table():
    run_on_own_data("table.yml", "--set=search.search_algorithm.trials=2", "--workers=1")
    assert trials(1)[0]["performance"]["test_auc"] > 0.98


@pytest.mark.slow
def test_fine_tune_shortened():
    run_on_own_data("fine_tune.yml", "--set=head.trainer.epochs=1")
    assert 0.6 < trials(0)[0]["performance"]["test_accuracy"] < trials(1)[0]["performance"]["test_accuracy"]


@pytest.mark.slow
def test_family_sweep_shortened():
    run_on_own_data(
        "family_sweep.yml", "--set=sweep.trainer.max_train_steps=2", "--set=sweep.trainer.max_valid_steps=1"
    )
    assert (len(trials()), trials()[4]["performance"]["test_auc"] > 0.75) == (6, True)


@pytest.mark.slow
def test_a_few_of_the_regnet_sweep():
    run_on_own_data("regnet_sweep.yml", "--set=sweep.pipe_step.matrix={network.type: [regnet_x_200mf, regnet_y_400mf]}")
    assert [trial["performance"]["parameters"] for trial in trials()] == [2_684_792 - 369 * 990, 4_344_144 - 441 * 990]


@pytest.mark.slow
def test_multi_task_shortened():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    run_example("multi_task.yml", "--set=both.pipe_step.multi_task_epochs=2")
    assert [trial["performance"]["test_accuracy"] > 0.8 for trial in trials()[1:]] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("backbone", ["search_algorithm.trials=5", "search_algorithm.hand_on=1", "trainer.max_train_steps=8"]),
        ("cars", ["search_algorithm.policy.pareto_model_num=1", "trainer.epochs=6", "trainer.max_train_steps=15"]),
        ("darts", ["trainer.epochs=2", "trainer.max_train_steps=5", "search_algorithm.scale_up.cells.modules=3"]),
        ("marked", ["search_algorithm.trials=5", "trainer.epochs=10"]),
        ("screen", ["search_algorithm.trials=4", "search_algorithm.screen.candidates=40", "trainer.epochs=3"]),
        ("supernet", ["search_algorithm.trials=5", "trainer.epochs=3"]),
    ],
)
def test_architecture_search_shortened(name, short):
    run_example(f"nas/{name}.yml", "--set=train.trainer.epochs=4", *(f"--set=search.{setting}" for setting in short))
    assert max(trial["performance"]["test_accuracy"] for trial in trials(1)) > 0.7
