"""`vega estimate`. Trials sleep, so what they cost is known; how near a real forecast comes is for the benchmark."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import X, command, digits, digits_search, lines, results, run, search, train, write

import vega

SLEEPY = """
@trainer
def fit(trial):
    for epoch in trial.epochs:
        log("epochs", trial.id)
        time.sleep(trial.hps.get("cost", 0.05))
        trial.report(epoch, loss=(trial.hps.get("x", 0) - 1) ** 2 + random.random())
"""
COST = {"key": "cost", "type": "FLOAT_EXP", "range": [0.02, 0.2]}


def estimate(**options):
    return vega.estimate("pipeline.yml", **{"probe_seconds": 1} | options)


@pytest.mark.slow
def test_hours_are_forecast_from_a_few_epochs_and_no_trace_is_left():
    write(SLEEPY, hpo=search(100, epochs=50), final=train(epochs=2000))
    done = command("vega", "estimate", "pipeline.yml", "--json", "--probe-seconds=1")
    found = json.loads(done.stdout)
    hpo, final = found["steps"]
    assert (hpo["name"], hpo["trials"], hpo["epochs"], final["trials"]) == ("hpo", 100, 50, 1)
    assert hpo["seconds"] == pytest.approx(100 * 50 * hpo["epoch_seconds"], rel=0.3)
    assert final["seconds"] == pytest.approx(2000 * final["epoch_seconds"], rel=0.1)
    assert min(hpo["epoch_seconds"], final["epoch_seconds"]) >= 0.045
    assert found["low"] < hpo["seconds"] + final["seconds"] < found["seconds"] < found["high"]
    assert all(step["peak_memory_bytes"] > 10**7 and step["disk_bytes"] > 10**5 for step in found["steps"])
    assert len(lines("epochs")) < 100
    assert sorted(path.name for path in Path().iterdir()) == ["epochs", "pipeline.yml", "plugin.py"]


def test_a_seeded_run_is_the_same_after_it():
    write(SLEEPY, hpo=search(3))
    run("before")
    estimate()
    run("after")
    assert results("tasks/before") == results("tasks/after")


def test_the_real_scheduler_decides_how_many_epochs_run():
    halving = search(81, epochs=27)
    halving["search_algorithm"]["scheduler"] = "SuccessiveHalving"
    write(SLEEPY, hpo=halving)
    (step,) = estimate().steps
    assert 81 * 2 < step.seconds / step.epoch_seconds < 81 * 27 / 3


@pytest.mark.slow
def test_a_step_that_depends_on_the_winner_has_a_wide_range():
    write(SLEEPY, hpo=search(20, [COST], epochs=2), final=train(epochs=100))
    found = estimate(probe_seconds=3)
    assert found.steps[1].high > 1.6 * found.steps[1].low
    assert any("what the search chooses" in text for text in found.assumptions)


@pytest.mark.slow
def test_more_workers_than_the_machine_holds():
    write(SLEEPY, hpo=search(2000, epochs=2))
    found = estimate(workers=1000)
    assert (found.steps[0].workers, found.steps[0].trials) == (1000, 2000)
    assert found.steps[0].seconds < 2000 * 2 * found.steps[0].epoch_seconds / 10
    assert "machines like this one" in found.assumptions[0]


UNKNOWNS = (
    SLEEPY
    + """
@trainer
def opaque(trial):
    time.sleep(60)

@ClassFactory.register(ClassType.PIPE_STEP)
class Deploy(vega.PipeStep):
    def do(self):
        log("deployed")

@ClassFactory.register(ClassType.PIPE_STEP)
class Stated(Deploy):
    def estimate_seconds(self):
        return 7 * len(self.inputs)
"""
)


@pytest.mark.slow
def test_what_cannot_be_shortened_is_unknown_and_never_zero():
    steps = {name: {"pipe_step": {"type": name.title()}} for name in ("stated", "deploy")}
    write(UNKNOWNS, hpo=search(), **steps, slow=train(type="opaque"))
    found = estimate()
    assert [step.seconds for step in found.steps[1:]] == [7, None, None]
    assert ("estimate_seconds" in found.steps[2].unknown, "cannot be shortened" in found.steps[3].unknown) == (
        True,
        True,
    )
    assert (found.high, Path("deployed").exists()) == (None, False)
    shown = command("vega", "estimate", "pipeline.yml", "--probe-seconds=0.5").stdout
    assert "deploy is unknown" in shown
    assert "or more" in shown


@pytest.mark.slow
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
    write(SLEEPY + code, hpo=search(None, algorithm="Forty", epochs=3))
    assert estimate().steps[0].trials == 40


@pytest.mark.slow
def test_step_threes_error_is_met_in_its_first_backward_pass():
    code = """
import torch
@ClassFactory.register(ClassType.LOSS)
def detached(output, target):
    return output.detach().sum()
"""
    widths = {"key": "network.widths", "type": "INT", "range": [2, 9]}
    write(code, a=digits_search([widths], 500, epochs=500), b=digits(epochs=500), c=digits(loss="detached"))
    done = command("vega", "estimate", "pipeline.yml", "--probe-seconds=1")
    assert done.returncode == 2
    assert "step 'c' fails in a tiny run" in done.stderr
    assert "does not require grad" in done.stderr


@pytest.mark.slow
def test_the_parts_are_timed_apart_and_shortages_are_named(monkeypatch):
    monkeypatch.setattr("vega.pipeline.estimate.available_memory", lambda: 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=10**5))
    write(train=digits(epochs=50))
    found = estimate()
    assert all(found.steps[0].measured[part] > 0 for part in ("startup", "data", "train", "valid", "checkpoint"))
    assert [warning.partition(":")[0] for warning in found.warnings] == ["memory will not do", "the disk will not do"]


@pytest.mark.slow
def test_a_budgets_plan_can_be_seen_beforehand():
    write(SLEEPY, hpo=search(None, [X], epochs=10), final=train(epochs=10_000))
    found = estimate(budget="5m")
    assert 270 < found.seconds <= found.high <= 300
    assert found.steps[0].trials > 20
    assert found.steps[1].epochs < 10_000


def test_the_page_is_not_added_to_the_fullest_step():
    code = """
    @trainer
    def fit(trial):
        (trial.dir / "state.pth").write_bytes(bytes(3_000_000))
        return {"loss": trial.hps["x"]}
    """
    write(code, hpo=search(20))
    found = estimate(probe_seconds=3)
    assert found.disk_bytes == found.steps[0].disk_bytes > 20 * 3_000_000
