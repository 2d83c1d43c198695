"""Whole runs under `--budget`. But for the last two they are on a simulated clock, where an epoch takes a second."""

import json
import re
from pathlib import Path

import pytest
from helpers import TASK, X, command, digits, digits_search, problems, search, status, train, trials, vega_run, write

import vega
from vega.report.progress import LineProgress, Progress
from vega.testing.budget import SimulatedMachine

NEVER_CALLED = """
@trainer
def fit(trial):
    raise AssertionError("the workers are simulated")
"""


def run_on(machine, **options):
    """Run or resume pipeline.yml, and return what it showed."""
    shown = []
    machine.run("pipeline.yml", LineProgress(shown.append), task_id="t", resume=True, **options)
    return "\n".join(shown)


def decisions(step, kind):
    return [decision for decision in status()["steps"][step]["decisions"] if decision["kind"] == kind]


def halving(count, epochs):
    step = search(count, epochs=epochs)
    step["search_algorithm"]["scheduler"] = "SuccessiveHalving"
    return step


def sweep(costs, epochs):
    return train(epochs=epochs) | {"pipe_step": {"type": "SweepPipeStep", "matrix": {"cost": costs}}}


def by_cost(hps, now):
    return hps.get("cost", 1.0)


def test_an_open_search_fills_its_third_and_the_training_is_shortened_to_the_rest():
    write(NEVER_CALLED, hpo=search(None, epochs=2), final=train(epochs=1000))
    shown = run_on(machine := SimulatedMachine(), budget=120)
    assert re.search(r"hpo: .* trials of 2 epochs, to fill its share\n  final: .* lowered to fit", shown)
    assert 115 < machine.clock.time < 120
    assert len(trials(0)) > 10  # which is RandomSearch's usual count
    assert [step["seconds"] for step in status()["steps"]] == pytest.approx([110 / 3, 220 / 3], abs=3)
    (model,), (shortened,) = trials(1), decisions(1, "shortened")
    assert (model["status"], shortened["trial"]) == ("finished", model["id"])
    assert f"shortened from 1,000 to {model['epochs']} epochs" in shortened["reason"]
    assert f"[final] {shortened['reason']}" in (TASK / "logs/pipeline.log").read_text()
    assert "no more trials start" in decisions(0, "closing")[0]["reason"]


def test_counts_are_never_raised():
    write(NEVER_CALLED, {"budget": "1h"}, hpo=search(3, epochs=2), final=train(epochs=4))
    shown = run_on(SimulatedMachine())
    assert shown.count("as the file asks") == 2
    assert "[hpo] up to 3 trials on" in shown
    assert "[final] 1 trial on" in shown
    assert [trial["epochs"] for step in (0, 1) for trial in trials(step)] == [2, 2, 2, 4]
    assert [[each["kind"] for each in step["decisions"]] for step in status()["steps"]] == [["share"], ["share"]]


def test_a_search_of_long_trials_gets_six_short_ones():
    write(NEVER_CALLED, hpo=search(50, epochs=100))
    run_on(SimulatedMachine(), budget=70)
    assert [trial["epochs"] for trial in trials()][:6] == [10] * 6
    assert "at most 10 epochs for each trial" in decisions(0, "share")[0]["reason"]


def test_the_leader_is_finished_when_the_time_is_nearly_up():
    write(NEVER_CALLED, hpo=halving(81, epochs=9))
    run_on(machine := SimulatedMachine(), budget=70)
    (leader,) = [trial for trial in trials() if trial["id"] == decisions(0, "leader")[0]["trial"]]
    assert (leader["status"], leader["epochs"]) == ("finished", 9)
    assert all(abs(t["hps"]["x"] - 1) > abs(leader["hps"]["x"] - 1) for t in trials() if 1 < t["epochs"] < 9)
    assert "finishing the leader" in decisions(0, "closing")[0]["reason"]
    assert 60 < machine.clock.time < 70


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        {"type": "PBTHpo"},
        {"type": "AshaHpo", "policy": {"total_epochs": 5000}},
        {"type": "BohbHpo", "policy": {"total_epochs": 900}},
    ],
    ids=lambda algorithm: algorithm["type"],
)
def test_an_algorithm_with_its_own_epochs_has_a_winner_in_time_though_the_machine_slows(algorithm):
    hpo = search(space=[X], epochs=200) | {"search_algorithm": algorithm | {"objective_keys": "loss"}}
    write(NEVER_CALLED, {"workers": 2}, hpo=hpo, final=train(epochs=20))
    run_on(machine := SimulatedMachine(epoch_seconds=lambda hps, now: 0.5 if now < 8 else 2.0), budget=60)
    assert machine.clock.time < 60
    assert len(trials(0)) > 1
    assert [trial["status"] for trial in trials(1)] == ["finished"]


@pytest.mark.parametrize("workers", [1, 2])
def test_trainings_are_shortened_in_the_same_proportion(workers):
    write(NEVER_CALLED, {"workers": workers}, sweep=sweep([1.0, 1.1, 0.5, 0.55], epochs=100))
    run_on(machine := SimulatedMachine(epoch_seconds=by_cost), budget=600 / 4 / workers)
    epochs = [trial["epochs"] for trial in trials()]
    assert epochs == pytest.approx([sum(epochs) / 4] * 4, rel=0.15)
    assert len(decisions(0, "shortened")) == 4
    assert 0.92 < machine.clock.time / (600 / 4 / workers) < 1


def test_each_cell_of_a_sweep_is_reserved_for_in_the_next_step():
    final = train(epochs=2) | {"model": {"models_folder": "{local_base_path}/output/sweep"}}
    write(NEVER_CALLED, sweep=sweep([1 + cell / 100 for cell in range(8)], epochs=1000), final=final)
    shown = run_on(SimulatedMachine(), budget=80)
    assert "8 models" in shown.partition("final: ")[2]
    assert "no longer be forecast" not in shown
    assert [trial["status"] for step in (0, 1) for trial in trials(step)] == ["finished"] * 16


def test_an_impossible_budget_is_refused_with_one_that_does():
    write(NEVER_CALLED, hpo=search(50), final=train(epochs=100))
    with pytest.raises(vega.InputError, match="is too short") as config_error:
        run_on(SimulatedMachine(), budget=6)
    assert not Path("tasks").exists()
    least = int(re.search(r"the least that would do is (\d+)s", str(config_error.value))[1])
    assert "lowered to fit" in run_on(machine := SimulatedMachine(), budget=least)
    assert machine.clock.time < least < 15


def test_running_time_counts_across_resumes_but_the_time_between_them_does_not():
    write(NEVER_CALLED, hpo=search(10, epochs=2), final=train(epochs=1000))
    machine = SimulatedMachine(interrupt_at=50)
    with pytest.raises(KeyboardInterrupt):
        run_on(machine, budget=90)
    spent, before = status()["seconds"], trials(0)
    assert (spent, status()["seconds_left"]) == (pytest.approx(machine.clock.time, abs=0.1), None)
    machine.clock.time += 1000
    shown = run_on(machine)
    assert float(re.search(r"plan for 1m30s, of which ([\d.]+)s is spent", shown)[1]) == pytest.approx(spent, abs=1)
    assert 85 < status()["seconds"] <= machine.clock.time - 1000 < 90
    assert ("probe run" in shown, trials(0), trials(1)[0]["status"]) == (False, before, "finished")
    assert len(decisions(1, "share")) == 2
    run_on(machine, from_step="final")
    assert len(decisions(1, "share")) == 1


def test_a_trial_that_overruns_is_stopped_once_the_search_has_a_result():
    write(NEVER_CALLED, hpo=search(None, epochs=1), final=train(epochs=5))
    machine = SimulatedMachine(epoch_seconds=lambda hps, now: 600 if 15 < now < 17 else 1, keeps_time_limits=False)
    run_on(machine, budget=40)
    assert (trials(0)[-1]["status"], trials(1)[0]["status"]) == ("stopped", "finished")
    assert [decision["trial"] for decision in decisions(0, "stopped")] == [trials(0)[-1]["id"]]
    assert machine.clock.time < 40


def test_a_trial_that_hangs_cannot_break_the_deadline():
    write(NEVER_CALLED, hpo=search(2))
    machine = SimulatedMachine(
        epoch_seconds=lambda hps, now: 600 if TASK.exists() and now < 20 else 1, keeps_time_limits=False
    )
    with pytest.raises(vega.RunFailed, match="resume with a larger --budget"):
        run_on(machine, budget=30)
    assert 29 < decisions(0, "out_of_time")[0]["at"] == pytest.approx(machine.clock.time, abs=0.1)
    assert machine.clock.time < 30
    run_on(machine, budget="none")
    assert [trial["status"] for trial in trials()] == ["finished"] * 2


def test_vegas_runtime_quota_is_a_budget():
    write(NEVER_CALLED, {"quota": "runtime < 0.0001"})
    with pytest.raises(vega.InputError, match=r"general\.quota: 0\.4s is too short"):
        run_on(SimulatedMachine())
    quota = {"strategy": {"runtime": 30 / 3600, "only_search": True}}
    write(NEVER_CALLED, {"quota": quota}, hpo=search(None), final=train(epochs=60))
    run_on(SimulatedMachine())
    assert status()["steps"][0]["seconds"] < 30
    assert (len(trials(0)) > 10, trials(1)[0]["epochs"]) == (True, 60)
    write(general={"quota": "runtime > 2", "budget": "1:30"})
    assert len(problems()) == 2


def test_an_interruption_before_an_uncharged_step_is_entered_is_recorded_as_one(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("vega.budget.controller.BudgetController.enter", interrupt)
    write(NEVER_CALLED, {"quota": {"strategy": {"runtime": 1, "only_search": True}}}, final=train(), hpo=search(2))
    with pytest.raises(KeyboardInterrupt):
        run_on(SimulatedMachine())
    assert status()["status"] == "interrupted"


def test_the_quotas_duration_counts_across_resumes_and_needs_no_budget():
    write(NEVER_CALLED, {"quota": {"restrict": {"duration": {"hpo": 21 / 3600}}}}, hpo=search(100, epochs=2))
    machine = SimulatedMachine(startup=0, interrupt_at=9.5)
    with pytest.raises(KeyboardInterrupt):
        run_on(machine)
    run_on(machine)
    assert [trial["status"] for trial in trials()] == ["finished"] * 11
    assert [decision["kind"] for decision in status()["steps"][0]["decisions"]] == ["quota"]


@pytest.mark.parametrize("budget", [None, 200])
def test_the_time_left_is_forecast_and_shown_in_the_status(budget):
    machine, ends, in_status = SimulatedMachine(), [], []

    class Watcher(Progress):
        def time_left(self, step, left):
            ends.append(machine.clock.time + left.run)

        def trial_ended(self, step, trial):
            in_status.append((machine.clock.time, status()["seconds_left"]))

    write(NEVER_CALLED, hpo=search(10, epochs=3), final=train(epochs=20))
    machine.run("pipeline.yml", Watcher(), task_id="t", budget=budget)
    assert ends[-1] == pytest.approx(machine.clock.time, abs=1.5)
    assert ends == pytest.approx([machine.clock.time] * len(ends), rel=0.1)
    assert len(ends) > 2
    assert 0 < in_status[5][1] < machine.clock.time


def test_a_resume_remembers_the_budget_unless_it_is_given_another():
    write(NEVER_CALLED, hpo=search(1))
    run_on(machine := SimulatedMachine(), budget=1000)
    write(NEVER_CALLED, hpo=search(1), more=search(3))
    assert "[more] up to 3 trials on" in run_on(machine)
    assert status()["budget_seconds"] == 1000
    run_on(machine, overrides={"general.budget": 200})
    assert status()["budget_seconds"] == 200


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
    done = vega_run("--budget=40s")
    assert done.returncode == 0, done.stderr
    assert re.search(r"\[\w+\] about [\d.]+s left", done.stdout)
    assert json.loads(Path("rate").read_text()) < 1e-6
    assert trials(1)[0]["performance"]["test_accuracy"] > 0.93


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_real_function_that_is_killed_resumes_within_the_same_budget():
    code = """
@trainer
def fit(trial):
    for epoch in trial.epochs:
        time.sleep(0.05)
        trial.report(epoch, loss=1 / (epoch + 1))
        if epoch == 30 and Path("tasks/t").exists() and once("killed"):
            kill_driver()
"""
    write(code, final=train(epochs=1000))
    refused = vega_run("--budget=1s")
    assert (refused.returncode, "is too short" in refused.stderr) == (2, True)
    assert vega_run("--budget=14s").returncode == -9
    spent = status()["seconds"]
    done = vega_run("--resume")
    assert done.returncode == 0, done.stderr
    assert spent <= float(re.search(r"of which ([\d.]+)s is spent", done.stdout)[1]) < status()["seconds"] <= 14
    assert (trials()[0]["status"], 30 < trials()[0]["epochs"] < 1000) == ("finished", True)
    assert "spent of 14.0s" in command("vega", "status", TASK).stdout
