import csv
from pathlib import Path

import pytest
import torch
from helpers import TINY, click_rows, digits, lines, run, status, step_problems, trials, vega_run, write

import vega

CODE = """
@trainer
def fit(trial):
    log("ran", trial.id)
    if trial.id == 3 and Path("kill").exists() and once("killed"):
        kill_driver()
    if trial.hps["a"] == 2 and trial.hps["b"] == "x" and not Path("mended").exists():
        raise ValueError("=bad cell")
    return {"epochs": trial.total_epochs}
"""
OUTPUT = Path("tasks/t/output/sweep")


def sweep(section=None, **keys):
    return (section or {"trainer": {"type": "fit"}}) | {"pipe_step": {"type": "SweepPipeStep", **keys}}


def table():
    with (OUTPUT / "sweep.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_cells_fail_alone_resume_and_are_tabled():
    keys = {
        "matrix": {"a": [1, 2], "b": ["x", "=1+1/../y"]},
        "exclude": [{"a": 1, "b": "x"}],
        "include": [{"a": 9, "b": "z"}],
        "settings": [{"when": {"a": [1, 9]}, "set": {"trainer.epochs": 5}}],
    }
    write(CODE, sweep=sweep(**keys))
    assert vega.estimate("pipeline.yml", probe_seconds=1).steps[0].trials == 4
    Path("ran").unlink()
    Path("kill").touch()
    assert vega_run().returncode == -9
    assert (OUTPUT / "1-a=1,b==1+1_.._y/performance_1.json").exists()
    done = vega_run("--resume")
    assert (done.returncode, lines("ran")) == (1, ["1", "2", "3", "3", "4"])
    assert "3 of 4 succeeded" in done.stderr
    assert ["2-a=2,b=x", "failed"] in [line.split() for line in done.stdout.splitlines()]
    assert [(row["status"], row["epochs"]) for row in table()] == [
        ("finished", "5"),
        ("failed", ""),
        ("finished", "1"),
        ("finished", "5"),
    ]
    assert table()[0]["b"] == "'=1+1/../y"
    assert "=bad cell" in (OUTPUT / "2-a=2,b=x/error.txt").read_text()
    Path("mended").touch()
    assert vega_run("--retry-failed").returncode == 0
    assert (lines("ran")[5:], (OUTPUT / "2-a=2,b=x/error.txt").exists()) == (["2"], False)


def test_a_cells_memory_is_its_own():
    write(
        "@trainer\ndef fit(trial):\n    held = b'x' * trial.hps['size']", sweep=sweep(matrix={"size": [3 * 10**8, 1]})
    )
    run()
    large, small = (int(row["peak_memory_bytes"]) for row in table())
    assert large - small == pytest.approx(3e8, rel=0.05)


@pytest.mark.slow
def test_families_with_their_own_data_and_a_later_step():
    Path("log").write_text("".join("\t".join(row) + "\n" for row in click_rows(200)))
    own = {
        "dataset": {"type": "Criteo", "data_path": "log", "buckets": 50},
        "dataset.batch_size": 16,
        "trainer.epochs": 2,
    }
    keys = {
        "matrix": {"network": [TINY, {"type": "MLP", "widths": 1500}], "network.num_classes": [10, 20]},
        "exclude": {"network.type": "mlp", "network.num_classes": 10},
        "include": {"network": "WideDeep"},
        "settings": {"when": {"network": "WideDeep"}, "set": own},
    }
    write(sweep=sweep(digits(max_train_steps=6), **keys), more=digits("BenchmarkPipeStep"))
    run()
    small, wider, large, clicks = table()
    assert int(wider["parameters"]) - int(small["parameters"]) == 10 * 257 == int(wider["macs"]) - int(small["macs"])
    assert float(small["samples_per_second"]) > 0 < float(clicks["test_auc"])
    assert int(large["peak_memory_bytes"]) > int(wider["peak_memory_bytes"]) > 10**8
    assert [trial["epochs"] for trial in trials(0)] == [1, 1, 1, 2]
    assert vega.load_model(OUTPUT / "4-WideDeep")(torch.zeros(2, 39)).shape == (2, 2)
    assert trials(1)[3]["performance"]["test_auc"] == float(clicks["test_auc"])
    assert not list(Path("tasks/t/workers/sweep").rglob("*.pth"))
    assert len(status()["steps"][0]["best"]) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "leaves no cell"),
        ({"matrix": {"network.widths": []}}, "at least one value"),
        ({"matrix": {"trianer.epochs": [1]}}, "did you mean 'trainer'"),
        ({"matrix": {"trainer.epoch": [1]}}, "did you mean 'epochs'"),
        (
            {
                "matrix": {"trainer.epochs": [1]},
                "settings": {"when": {"trainer.epochs": 1}, "set": {"trainer.epochs": 2}},
            },
            "is an axis",
        ),
        ({"matrix": {"lr": [1]}}, "nothing reads 'lr'"),
        ({"matrix": {"network.type": ["ConvNet", "regnet_x_2000mf"]}}, "did you mean 'regnet_x_200mf'"),
        ({"matrix": {"network.block": ["plain"]}, "exclude": [{"network.block": "plane"}]}, "did you mean 'plain'"),
        ({"matrix": {f"network.k{n}": list(range(10)) for n in range(12)}}, "at most 10,000"),
    ],
)
def test_mistakes_are_found_before_step_one(keys, message):
    assert message in step_problems(sweep(digits(), **keys))


@pytest.mark.usefixtures("inline")
def test_a_function_may_have_any_keys():
    write("@trainer\ndef fit(trial): return 1", sweep=sweep(matrix={"model": ["forest", "svm"], "data": [1]}))
    assert [trial.hps["model"] for trial in run().trials] == ["forest", "svm"]


@pytest.mark.usefixtures("inline")
def test_a_cells_folder_names_that_cell_and_not_the_winner():
    code = "@trainer\ndef fit(trial, size: int = 0): return {'loss': size}"
    later = sweep(matrix={"a": [1]})
    later["trainer"] = {"type": "fit", "hps_file": "{local_base_path}/output/sweep/2-size=9"}
    write(code, sweep=sweep(matrix={"trainer.size": [1, 9]}), later=later)
    assert run().trials[0].performance["loss"] == 9
