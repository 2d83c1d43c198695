"""The examples run. One of each kind runs as a command with workers, and the others in this process."""

import shutil
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, command, needs, status, trials

import vega
from vega.datasets.published import FashionMnist

EXAMPLES = ROOT / "examples"


def run_example(name, *flags):
    done = command("vega-run", EXAMPLES / name, "-t", "t", *flags)
    assert done.returncode == 0, done.stderr
    assert_none_failed()


def assert_none_failed():
    assert all(trial["status"] != "failed" for step in status()["steps"] for trial in step["trials"])


@pytest.fixture
def run_inline(inline):
    """Run an example in this process, with settings such as `--set` takes."""

    def run(name, *settings):
        overrides = {key: yaml.safe_load(value) for key, _, value in (each.partition("=") for each in settings)}
        vega.run(EXAMPLES / name, task_id="t", workers=1, overrides=overrides, quiet=True)
        assert_none_failed()

    return run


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
@pytest.mark.lengthy
def test_pareto():
    run_example("pareto.yml")
    assert len(trials(0)) == 7
    assert [trial["id"] for trial in trials(1)] == sorted(status()["steps"][0]["best"])
    assert all(trial["performance"]["latency"] > 0 < trial["performance"]["test_f1_score"] for trial in trials(1))


@pytest.mark.slow
def test_early_stopping_shortened(run_inline):
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = ["search_algorithm.trials=8", "trainer.epochs=3", "trainer.max_train_steps=10", "trainer.max_valid_steps=2"]
    run_inline("early_stopping.yml", *(f"tune.{setting}" for setting in short))
    assert {trial["status"] for trial in trials()} == {"finished", "stopped"}
    assert all(trial["performance"].get("parameters", 0) < 30_000 for trial in trials())


@pytest.mark.slow
def test_fashion_mnist_shortened(run_inline):
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = [
        "search.search_algorithm.trials=2",
        "search.trainer.max_train_steps=20",
        "search.trainer.max_valid_steps=2",
        "train.trainer.epochs=1",
        "train.trainer.max_train_steps=100",
    ]
    run_inline("fashion_mnist.yml", *short)
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.75


@pytest.mark.slow
@pytest.mark.lengthy
def test_headline_shortened():
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    short = ["search.search_algorithm.trials=1", "search.trainer.epochs=1", "export.pipe_step.max_items=100"]
    short += ["train.trainer.epochs=1", "train.trainer.max_train_steps=60"]
    run_example("headline.yml", "--seed=0", *(f"--set={setting}" for setting in short))
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.5
    assert Path("tasks/t/output/export/model/model.onnx").is_file()


@pytest.fixture(scope="module")
def own_data(tmp_path_factory):
    """A copy of examples/own_data, with the data that its script makes."""
    folder = tmp_path_factory.mktemp("examples") / "own_data"
    shutil.copytree(EXAMPLES / "own_data", folder, ignore=shutil.ignore_patterns("data"))
    assert command("python", folder / "make_data.py").returncode == 0
    return folder


@pytest.mark.slow
@pytest.mark.lengthy
def test_table(own_data):
    run_example(own_data / "table.yml", "--set=search.search_algorithm.trials=2", "--workers=1")
    assert trials(1)[0]["performance"]["test_auc"] > 0.98


@pytest.mark.slow
@pytest.mark.lengthy
def test_fine_tune_shortened(run_inline, own_data):
    run_inline(own_data / "fine_tune.yml", "head.trainer.epochs=1")
    assert 0.6 < trials(0)[0]["performance"]["test_accuracy"] < trials(1)[0]["performance"]["test_accuracy"]


@pytest.mark.slow
@pytest.mark.lengthy
def test_family_sweep_shortened(run_inline, own_data):
    run_inline(own_data / "family_sweep.yml", "sweep.trainer.max_train_steps=2", "sweep.trainer.max_valid_steps=1")
    assert (len(trials()), trials()[4]["performance"]["test_auc"] > 0.75) == (6, True)


@pytest.mark.slow
def test_a_few_of_the_regnet_sweep(run_inline, own_data):
    run_inline(own_data / "regnet_sweep.yml", "sweep.pipe_step.matrix={network.type: [regnet_x_200mf, regnet_y_400mf]}")
    assert [trial["performance"]["parameters"] for trial in trials()] == [2_684_792 - 369 * 990, 4_344_144 - 441 * 990]


@pytest.mark.slow
@pytest.mark.lengthy
def test_multi_task_shortened(run_inline):
    needs(Path(FashionMnist.installed_in[0]).is_dir(), "Debian's dataset-fashion-mnist")
    run_inline("multi_task.yml", "both.pipe_step.multi_task_epochs=2")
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
def test_architecture_search_shortened(run_inline, name, short):
    run_inline(f"nas/{name}.yml", "train.trainer.epochs=4", *(f"search.{setting}" for setting in short))
    assert max(trial["performance"]["test_accuracy"] for trial in trials(1)) > 0.7
