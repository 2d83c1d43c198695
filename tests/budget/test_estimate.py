"""`vega estimate` and the forecaster, against times that are known from the simulated machine's own figures."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import X, command, digits, digits_search, lines, results, run, search, status, train, write

import vega
from vega.budget.cost_model import Observation, ProbeResult
from vega.budget.simulation import CannotForecast
from vega.config.diagnostics import raising
from vega.execution.simulated import SimulatedClock
from vega.html_report.page import page_bytes, write_page
from vega.pipeline.check import check_steps
from vega.pipeline.estimate import estimate_pipeline
from vega.pipeline.load import load_pipeline
from vega.pipeline.options import Options
from vega.pipeline.run import Machine, forecasters_of
from vega.report.records import BudgetedCounts
from vega.testing.budget import SimulatedMachine
from vega.trainer.timing import Timing, Workload

FUNCTION = """
@trainer
def fit(trial):
    for epoch in trial.epochs:
        log("epochs", trial.id)
        trial.report(epoch, loss=(trial.hps.get("x", 0) - 1) ** 2 + random.random())
"""
COST = {"key": "cost", "type": "FLOAT_EXP", "range": [0.2, 2]}


def new_machine():
    return SimulatedMachine(epoch_seconds=lambda hps, now: hps.get("cost", 1.0))


def estimate(machine=None, probe_seconds=12, **options):
    machine = machine or new_machine()
    return estimate_pipeline("pipeline.yml", Options(begun=0, **options), probe_seconds, machine=machine.machine)


def true_seconds(**options):
    machine = new_machine()
    machine.run("pipeline.yml", task_id="t", **options)
    return machine.clock.time


def forecaster(timing=None, startup=0.0, clock=None):
    """The first step's, as if a probe run had measured this. The driver takes no time, unless the clock ticks."""
    with raising() as diagnostics:
        pipeline = load_pipeline("pipeline.yml", Options(), diagnostics)
        steps = check_steps(pipeline, diagnostics, reads_data=True)
    step = forecasters_of(pipeline, steps, 0, Machine(clock or SimulatedClock()))[0]
    step.costs.probe = ProbeResult(
        observations=[Observation({}, Workload(), timing)] if timing else [], startup=startup
    )
    step.costs.refit()
    return step


def one_second(simulated_seconds):
    return 1.0


@pytest.mark.parametrize(("workers", "rounds"), [(1, 6), (2, 3), (4, 2)])
def test_the_forecaster_adds_up_the_parts_of_each_round_of_trials(workers, rounds):
    write(FUNCTION, {"workers": workers}, hpo=search(6, epochs=5))
    forecast = forecaster(Timing(setup=3, train=2, ending=1), startup=7).simulate([], 0, one_second)
    assert forecast.seconds == pytest.approx(7 + rounds * (3 + 5 * 2 + 1))
    assert (forecast.trials, forecast.epochs, forecast.longest, forecast.scaled) == (6, 30, 5, False)
    assert forecast.time_at(6, 30) == pytest.approx(forecast.seconds - 1)


def test_the_forecaster_obeys_a_share_and_its_counts():
    write(FUNCTION, hpo=search(50, epochs=20))
    forecast = forecaster(Timing(train=1)).simulate([], 0, one_second, 41, BudgetedCounts(epochs=4))
    assert (forecast.seconds, forecast.trials, forecast.longest) == (pytest.approx(40), 10, 4)


def test_a_simulation_that_takes_too_long_is_scaled_up():
    write(FUNCTION, hpo=search(10_000, epochs=2))
    forecast = forecaster(Timing(train=100), clock=SimulatedClock(tick=1e-3)).simulate([], 0, one_second)
    assert (forecast.scaled, forecast.trials, len(forecast.records) < 200) == (True, 10_000, True)
    assert forecast.seconds == pytest.approx(10_000 * 2 * 100, rel=0.03)


def test_a_population_that_is_cut_off_in_its_first_round_is_scaled_to_all_rounds():
    policy = {"config_count": 16, "each_epochs": 50, "total_rungs": 10}
    write(FUNCTION, hpo=search() | {"search_algorithm": {"type": "PBTHpo", "policy": policy, "objective_keys": "loss"}})
    forecast = forecaster(Timing(train=10), clock=SimulatedClock(tick=1e-3)).simulate([], 0, one_second)
    assert len(forecast.records) < forecast.trials == 16
    assert forecast.seconds == pytest.approx(16 * 50 * 10 * 10, rel=0.03)


def test_a_sweep_that_is_cut_off_still_hands_on_every_cell():
    write(
        FUNCTION, sweep=train(epochs=100) | {"pipe_step": {"type": "SweepPipeStep", "matrix": {"x": list(range(30))}}}
    )
    forecast = forecaster(Timing(train=10), clock=SimulatedClock(tick=1e-3)).simulate([], 0, one_second)
    assert len(forecast.records) < len(forecast.models) == 30


def test_a_step_that_has_not_been_timed_has_no_forecast():
    write(FUNCTION)
    with pytest.raises(CannotForecast, match="not been timed"):
        forecaster().simulate([], 0, one_second)


def test_hours_are_forecast_from_a_few_epochs_and_no_trace_is_left():
    write(FUNCTION, hpo=search(100, epochs=50), final=train(epochs=2000))
    epochs = []
    machine = SimulatedMachine(
        epoch_seconds=lambda hps, now: epochs.append(now) or 20.0, clock=SimulatedClock(tick=0.01)
    )
    found = estimate(machine, probe_seconds=60)
    hpo, final = found.steps
    assert (hpo.name, hpo.trials, hpo.epochs, final.trials) == ("hpo", 100, 50, 1)
    assert [hpo.epoch_seconds, hpo.seconds, final.seconds] == pytest.approx([20, 100 * 50 * 20, 2000 * 20], rel=0.03)
    assert found.low < hpo.seconds + final.seconds < found.seconds < found.high
    assert len(epochs) < 20
    assert sorted(path.name for path in Path().iterdir()) == ["pipeline.yml", "plugin.py"]


def test_the_real_scheduler_decides_how_many_epochs_run():
    halving = search(27, epochs=9)
    halving["search_algorithm"]["scheduler"] = "SuccessiveHalving"
    write(FUNCTION, hpo=halving)
    truth = true_seconds()
    assert estimate().seconds == pytest.approx(truth, rel=0.15)
    assert truth < 27 * 9 / 2


def test_a_step_that_depends_on_the_winner_has_a_wide_range():
    write(FUNCTION, hpo=search(20, [X, COST], epochs=2), final=train(epochs=100))
    found = estimate(probe_seconds=30)
    true_seconds()
    hpo = status()["steps"][0]
    assert found.steps[0].seconds == pytest.approx(hpo["seconds"], rel=0.1)
    assert 1.6 * found.steps[1].low < found.steps[1].high < 2 * 100 * 1.3
    assert any("what the search chooses" in text for text in found.assumptions)


def test_more_workers_than_the_machine_holds():
    write(FUNCTION, hpo=search(200, epochs=2))
    found = estimate(SimulatedMachine(epoch_seconds=lambda hps, now: 100), probe_seconds=300, workers=100)
    assert (found.steps[0].workers, found.steps[0].trials) == (100, 200)
    assert found.steps[0].seconds == pytest.approx(2 * 2 * 100, rel=0.05)
    assert "machines like this one" in found.assumptions[0]


OWN_STEPS = """
@ClassFactory.register(ClassType.PIPE_STEP)
class Deploy(vega.PipeStep):
    def do(self):
        log("deployed")

@ClassFactory.register(ClassType.PIPE_STEP)
class Stated(Deploy):
    def estimate_seconds(self):
        return 7 * len(self.inputs)
"""


def test_what_cannot_be_shortened_is_unknown_and_never_zero():
    steps = {name: {"pipe_step": {"type": name.title()}} for name in ("stated", "deploy")}
    slow = search(space=[COST | {"range": [500, 600]}], type="opaque")
    write(FUNCTION + OWN_STEPS + "trainer(fit, alias='opaque')", hpo=search(), **steps, slow=slow)
    found = estimate()
    assert [step.seconds for step in found.steps[1:]] == [7, None, None]
    assert "estimate_seconds" in found.steps[2].unknown
    assert "cannot be shortened" in found.steps[3].unknown
    assert (found.high, Path("deployed").exists()) == (None, False)


def test_a_users_algorithm_runs_on_the_simulated_clock():
    code = """
@ClassFactory.register(ClassType.SEARCH_ALGORITHM)
class Forty(vega.SearchAlgorithm):
    given = 0
    asked = False
    is_completed = property(lambda self: self.given == 40)
    def update(self, record):
        self.given += 1
    def search(self):
        self.asked, first = True, not self.asked
        return None if first else (self.given + 1, self.search_space.sample())
"""
    write(FUNCTION + code, hpo=search(None, algorithm="Forty", epochs=3))
    (step,) = estimate().steps
    assert (step.trials, step.seconds) == (40, pytest.approx(40 * 3, rel=0.1))


def test_a_budgets_plan_can_be_seen_beforehand():
    write(FUNCTION, hpo=search(None, [X], epochs=4), final=train(epochs=10_000))
    found = estimate(budget="5m")
    assert 280 < found.seconds <= found.high <= 300
    assert found.steps[0].trials == pytest.approx(290 / 3 / 4, rel=0.1)
    assert found.steps[1].epochs == pytest.approx(290 * 2 / 3, rel=0.1)


@pytest.mark.usefixtures("inline")
def test_a_seeded_run_is_the_same_after_it():
    write(FUNCTION, hpo=search(3))
    run("before")
    estimate_here()
    run("after")
    assert len(lines("epochs")) > 6
    assert results("tasks/before") == results("tasks/after")


def estimate_here():
    """Probe the real trainers. The clock ticks so fast that the simulations are soon over."""
    return estimate_pipeline("pipeline.yml", Options(begun=0), 10, machine=Machine(SimulatedClock(tick=5e-3)))


def stored(*patterns):
    return sum(file.stat().st_size for each in patterns for file in Path("tasks/t").glob(each) if file.is_file())


@pytest.mark.usefixtures("inline")
def test_the_disk_forecast_counts_exports_and_results_on_test_items():
    network = {"type": "ConvNet", "stages": 2, "widths": [64, 256]}
    export = {"pipe_step": {"type": "ExportPipeStep", "end_to_end": True}}
    write(train=digits(desc=network, epochs=1, max_train_steps=1), export=export)
    trained, exported = estimate_here().steps
    run()

    assert trained.disk_bytes == pytest.approx(stored("workers/**/*", "output/train/*"), rel=0.1)
    added = stored("output/export/**/*", "export/*")
    assert exported.disk_bytes - trained.disk_bytes == pytest.approx(added, rel=0.1)


@pytest.mark.usefixtures("inline")
def test_a_small_task_is_fullest_at_its_end_and_the_forecast_gives_that_size(monkeypatch):
    def write_and_measure(*args, **kwargs):
        write_page(*args, **kwargs)
        with_page.append(stored("**/*"))

    code = """
    @trainer
    def fit(trial):
        return {"loss": trial.hps["x"]}
    """
    write(code, hpo=search(80))
    with_page = []
    monkeypatch.setattr("vega.pipeline.run.write_page", write_and_measure)
    found = estimate_here()
    run()
    assert [*with_page, found.disk_bytes] == pytest.approx([stored("**/*")] * 2, rel=0.1)


@pytest.mark.usefixtures("inline")
def test_the_page_is_not_added_to_the_fullest_step():
    code = """
    @trainer
    def fit(trial):
        (trial.dir / "state.pth").write_bytes(bytes(3_000_000))
        return {"loss": trial.hps["x"]}
    """
    write(code, hpo=search(20))
    found = estimate_here()
    files = 21 * 3_000_000  # the winner's is there twice
    assert files < found.disk_bytes < files + page_bytes() / 2


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_step_threes_error_is_met_in_its_first_backward_pass():
    code = """
import torch
@ClassFactory.register(ClassType.LOSS)
def detached(output, target):
    return output.detach().sum()
"""
    widths = {"key": "network.widths", "type": "INT", "range": [2, 9]}
    write(code, a=digits_search([widths], 2, epochs=500), b=digits(epochs=1), c=digits(loss="detached"))
    with pytest.raises(vega.InputError, match=r"(?s)step 'c' fails in a short probe run.*does not require grad"):
        vega.estimate("pipeline.yml", probe_seconds=0.2)


def test_shortages_are_named(monkeypatch):
    monkeypatch.setattr("vega.pipeline.estimate.available_memory", lambda: 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=10**5))
    write(FUNCTION)
    assert [re.match(r"there is too little (\w+)", text)[1] for text in estimate().warnings] == ["memory", "disk"]


@pytest.mark.slow
def test_the_command_times_the_parts_of_a_real_training_apart():
    write(OWN_STEPS, train=digits(epochs=50), deploy={"pipe_step": {"type": "Deploy"}})
    found = json.loads(command("vega", "estimate", "pipeline.yml", "--json", "--probe-seconds=1").stdout)
    step = found["steps"][0]
    assert all(step["measured"][part] > 0 for part in ("startup", "data", "train", "valid", "checkpoint"))
    assert (step["peak_memory_bytes"] > 10**8, step["disk_bytes"] > 10**5, found["high"]) == (True, True, None)
    assert sorted(path.name for path in Path().iterdir()) == ["pipeline.yml", "plugin.py"]
    write(OWN_STEPS, deploy={"pipe_step": {"type": "Deploy"}})
    shown = command("vega", "estimate", "pipeline.yml").stdout
    assert "deploy is unknown" in shown
    assert "or more" in shown
