"""`--budget`, with trials that sleep. Without it they would take many times as long.

A run that is about to pass its budget fails, so success says that it did not. How closely it ends is for the benchmark.
"""

import json
import re
from pathlib import Path

import pytest
from helpers import (
    TASK,
    X,
    command,
    digits,
    digits_search,
    lines,
    problems,
    run,
    search,
    start,
    status,
    train,
    trials,
    vega_run,
    wait_until,
    write,
)

SLEEPY = """
@trainer
def fit(trial):
    for epoch in trial.epochs:
        time.sleep(0.2 if Path("slow").exists() else 0.05)
        trial.report(epoch, loss=(trial.hps.get("x", 0) - 1) ** 2 + 1 / (epoch + 1))
        if epoch == 10 and trial.config.trainer.epochs > 500 and Path("tasks/t").exists() and Path("kill").exists():
            Path("kill").unlink()
            kill_driver()
    log("lengths", epoch + 1, trial.total_epochs)
"""


def succeed(*flags):
    done = vega_run(*flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_an_open_search_fills_its_share_and_the_training_is_lowered():
    write(SLEEPY, hpo=search(None, epochs=2), final=train(epochs=1000))
    shown = succeed("--budget", "14s")
    assert re.search(r"hpo: .* trials of 2 epochs, to fill its share\n  final: .* lowered to fit", shown)
    assert len(trials(0)) > 10  # which is RandomSearch's usual count
    (model,) = trials(1)
    assert (model["status"], lines("lengths")[-1]) == ("finished", f"{model['epochs']} {model['epochs']}")
    assert 30 < model["epochs"] < 1000


def test_counts_are_never_raised():
    write(SLEEPY, {"budget": "1h"}, hpo=search(3, epochs=2), final=train(epochs=4))
    shown = succeed()
    assert shown.count("as the file asks") == 2
    assert "[hpo] up to 3 trials on" in shown
    assert "[final] 1 trial on" in shown
    assert [trial["epochs"] for step in (0, 1) for trial in trials(step)] == [2, 2, 2, 4]


@pytest.mark.parametrize(
    "algorithm",
    [
        {"type": "PBTHpo"},
        {"type": "AshaHpo", "policy": {"total_epochs": 5000}},
        {"type": "BohbHpo", "policy": {"total_epochs": 900}},
        {"type": "AutoSearch", "scheduler": "Hyperband"},
        {"type": "GridSearch"},
    ],
    ids=lambda algorithm: algorithm["type"],
)
@pytest.mark.slow
def test_every_kind_of_search_has_a_winner_in_time_though_the_machine_slows(algorithm):
    hpo = search(space=[X | {"slice": 500}], epochs=200)
    hpo["search_algorithm"] = algorithm | {"objective_keys": "loss"}
    write(SLEEPY, {"workers": 2}, hpo=hpo, final=train(epochs=20))
    process = start("--budget=12")
    wait_until(
        lambda: (TASK / "records.sqlite").exists() and any(t["epochs"] for s in status()["steps"] for t in s["trials"])
    )
    Path("slow").touch()
    assert process.wait() == 0, process.stderr.read()
    assert len(trials(0)) > 1
    assert [trial["status"] for trial in trials(1)] == ["finished"]


@pytest.mark.slow
def test_an_impossible_budget_is_refused_with_one_that_does():
    write(SLEEPY, hpo=search(50), final=train(epochs=100))
    refused = vega_run("--budget=1s")
    assert (refused.returncode, Path("tasks").exists()) == (2, False)
    least = int(re.search(r"the least that would do is (\d+)s", refused.stderr)[1])
    assert "lowered to fit" in succeed(f"--budget={least}")


@pytest.mark.slow
def test_running_time_counts_across_resumes_and_status_shows_what_is_left():
    write(SLEEPY, hpo=search(40, epochs=2), final=train(epochs=1000))
    Path("kill").touch()
    process = start("--budget=16s")
    assert 0 < wait_until(lambda: (TASK / "records.sqlite").exists() and status()["seconds_left"]) < 16
    assert process.wait() == -9
    spent, before = status()["seconds"], trials(0)
    assert status()["seconds_left"] is None
    shown = succeed("--resume")
    assert (
        spent <= float(re.search(r"plan for 16.0s, of which ([\d.]+)s is spent", shown)[1]) < status()["seconds"] <= 16
    )
    assert ("tiny run" in shown, trials(0), trials(1)[0]["status"]) == (False, before, "finished")
    assert "spent of 16.0s" in command("vega", "status", TASK).stdout


@pytest.mark.slow
def test_a_trial_that_hangs_cannot_break_the_deadline():
    code = """
@trainer
def fit(trial):
    time.sleep(600 if Path("tasks/t").exists() and once("hung") else 0.01)
    return 1
"""
    write(code, hpo=search(2))
    done = vega_run("--budget=8s")
    assert (done.returncode, "resume with a larger --budget" in done.stderr) == (1, True)
    assert vega_run("--resume", "--budget=none").returncode == 0
    assert [trial["status"] for trial in trials()] == ["finished"] * 2


@pytest.mark.slow
def test_vegas_runtime_quota_is_a_budget():
    write(SLEEPY, {"quota": "runtime < 0.0001"})
    assert "general.quota: 0.4s is too short" in vega_run().stderr
    write(
        SLEEPY,
        {"quota": {"strategy": {"runtime": 6 / 3600, "only_search": True}}},
        hpo=search(None),
        final=train(epochs=60),
    )
    run()
    assert status()["steps"][0]["seconds"] < 6
    assert (len(trials(0)) > 10, trials(1)[0]["epochs"]) == (True, 60)
    write(general={"quota": "runtime > 2", "budget": "1:30"})
    assert len(problems()) == 2


@pytest.mark.slow
def test_the_time_left_is_shown_without_a_budget():
    write(SLEEPY, hpo=search(30, epochs=3), final=train(epochs=20))
    assert re.search(r"\[hpo\] about [\d.]+s left \([\d.]+s in this step\)", succeed())


@pytest.mark.slow
def test_real_training_ends_its_schedule_in_time():
    code = """
@ClassFactory.register(ClassType.CALLBACK)
class Rate(vega.Callback):
    def after_train_step(self, index, logs):
        self.rate = logs["lr"]
    def after_train(self, logs):
        Path("rate").write_text(str(self.rate))
"""
    rate = {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [0.003, 0.03]}
    final = digits(epochs=5000, lr_scheduler={"type": "CosineAnnealingLR", "params": {"T_max": 5000}}, callbacks="Rate")
    write(code, {"parallel_search": True}, hpo=digits_search([rate], None, epochs=3), final=final)
    succeed("--budget=40s")
    assert json.loads(Path("rate").read_text()) < 1e-6
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.93


@pytest.mark.slow
def test_a_function_that_counts_its_own_epochs_is_cut_and_each_cell_of_a_sweep_is_reserved_for():
    own = SLEEPY.replace("in trial.epochs", "in range(trial.config.trainer.epochs)")
    sweep = train(epochs=1000) | {"pipe_step": {"type": "SweepPipeStep", "matrix": {"x": list(range(8))}}}
    write(own, sweep=sweep, final=train(epochs=8) | {"model": {"models_folder": "{local_base_path}/output/sweep"}})
    shown = succeed("--budget=12")
    assert "8 models" in shown.partition("final: ")[2]
    assert "no longer be forecast" not in shown
    assert [trial["status"] for step in (0, 1) for trial in trials(step)] == ["finished"] * 16


def test_a_budget_that_is_set_on_a_resume_beats_the_remembered_one():
    write(SLEEPY, hpo=search(1))
    run(budget=100)
    run(resume=True, overrides={"general.budget": 200})
    assert status()["budget_seconds"] == 200


def test_the_remembered_budget_reaches_the_steps_of_a_resume():
    write(SLEEPY, hpo=search(1))
    run(budget=1000)
    write(SLEEPY, hpo=search(1), more=search(3))
    assert "[more] up to 3 trials on" in succeed("--resume")
    assert status()["budget_seconds"] == 1000
