"""The records as data frames, for TensorBoard, and side by side."""

import json
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers import X, command, problems, run, search, write
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import vega

CURVES = """
@trainer
def fit(trial):
    for epoch in trial.epochs:
        trial.report(epoch, loss=abs(trial.hps["x"]) + 1 / (epoch + 1))
"""


@pytest.mark.usefixtures("inline")
def test_frames_hold_every_trial_and_epoch():
    mixed = {"key": "size", "type": "CATEGORY", "range": [1, "all", [2, 3]]}
    write(CURVES, hpo=search(9, [X, mixed], epochs=2))
    result = run()
    with vega.ReportServer("tasks/t") as reports:
        frame, epochs = reports.to_frame(), reports.epochs_frame("hpo")
    assert frame.equals(result.to_frame())
    assert frame.filter("chosen")["hps.x", "performance.loss"].rows() == [(result.best_hps["x"], result.best_value)]
    assert set(frame["hps.size"]) == {"1", "all", "[2, 3]"}
    assert epochs.filter(pl.col("epoch") == 1)["performance.loss"].to_list() == frame["performance.loss"].to_list()
    assert len(epochs) == 18


def test_tensorboard_reads_each_trials_curve(monkeypatch):
    write(CURVES, {"tensorboard": True}, hpo=search(2, epochs=3))
    run()
    (file,) = Path("tasks/t/visual/hpo/2").iterdir()
    found = [
        (v.tag, event.step, v.tensor.float_val[0])
        for event in EventFileLoader(str(file)).Load()
        for v in event.summary.value
    ]
    recorded = [row["loss"] for row in vega.ReportServer("tasks/t").epochs("hpo", 2)]
    assert [(tag, step) for tag, step, _ in found] == [("loss", 1), ("loss", 2), ("loss", 3), ("result/loss", 3)]
    assert [value for *_, value in found[:3]] == pytest.approx(recorded)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install 'vega-nas[tensorboard]'" in problems(reads_data=True)[0]


@pytest.mark.usefixtures("inline")
def test_a_comparison_gives_results_and_only_the_settings_that_differ():
    write()
    first, second = run("a"), run("b", seed=4, overrides={"hpo.search_space.hyperparameters.0.range": [0, 2]})
    tasks = json.loads(command("vega", "compare", "tasks/a", "tasks/b", "--json").stdout)["tasks"]
    assert [task["performance"]["loss"] for task in tasks] == [first.best_value, second.best_value]
    assert tasks[1]["settings"] == {"hpo.search_space.hyperparameters[x].range": [0, 2], "general.seed": 4}
    shown = [line.split() for line in command("vega", "compare", "tasks/a", "tasks/b").stdout.splitlines()]
    assert ["loss", f"{first.best_value:.4g}", f"{second.best_value:.4g}"] in shown
    assert command("vega", "compare", "tasks/a", "tasks").returncode == 2
