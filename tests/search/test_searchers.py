"""What a user's `Searcher` hears, and how it is held to the space, the quota and the budget."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import BOWL, X, digits_search, lines, problems, run, search, write

import vega
from vega.pipeline.optimize import simulate
from vega.report.progress import Progress

register = vega.ClassFactory.register(vega.ClassType.SEARCH_ALGORITHM)


@pytest.fixture
def listeners():
    """Every instance of a searcher whose suggestions depend on all that it has heard."""
    made = []

    @register
    class Listener(vega.Searcher):
        def __init__(self, problem):
            super().__init__(problem)
            self.heard = []
            made.append(self)

        def suggest(self, rng):
            self.heard.append(("suggest", rng.random()))
            return {"x": len(self.heard) * 37 % 100 / 20 - self.heard[-1][1]}

        def on_trial_start(self, trial, sample):
            self.heard.append(("start", (trial, sample)))

        def on_trial_result(self, result):
            self.heard.append(("result", result))

        def on_trial_complete(self, trial):
            self.heard.append(("complete", trial))

        def of(self, kind):
            return [event for own, event in self.heard if own == kind]

    return made


class Interrupt(Progress):
    def __init__(self, epochs):
        self.left = epochs

    def epoch_ended(self, step, trial, metrics):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def simulated(scheduler, algorithm="Listener", interrupt_after=-1, **options):
    """Trial n takes n seconds an epoch, and trial 3 diverges. Returns the result, and the epochs that ran."""
    ran = []

    def model(job, epoch):
        ran.append((job.trial, epoch))
        return job.trial, {"loss": float("inf") if job.trial == 3 else abs(job.hps["x"] - 1) + 1 / (epoch + 1)}

    section = {"type": algorithm, "scheduler": scheduler, "trials": 7, "objective_keys": "loss"}
    return simulate(model, [X], section, epochs=6, watcher=lambda _: Interrupt(interrupt_after), **options), ran


@pytest.mark.parametrize("scheduler", vega.ClassFactory.names(vega.ClassType.SCHEDULER))
def test_a_listener_hears_every_epoch_once_and_each_cost_across_resumes(scheduler, listeners):
    result, ran = simulated(scheduler)
    unbroken = listeners[-1]
    assert [(heard.trial, heard.epoch) for heard in unbroken.of("result")] == ran
    assert len(set(ran)) == len(ran)
    cut_short = {
        "FullLength": set(),
        "EarlyStopping": {"stopped"},
        "CurveRacing": {"stopped"},
        "Population": {"paused"},
    }
    statuses = {trial.status for trial in unbroken.of("complete")}
    assert statuses == {"finished", "failed", *cut_short.get(scheduler, {"paused", "stopped"})}
    last_heard = {trial.id: trial.status for trial in unbroken.of("complete")}
    assert last_heard == {trial.id: trial.status for trial in result.trials}
    assert all(heard.seconds == heard.trial * (heard.epoch + 1) for heard in unbroken.of("result"))
    costs = {trial.id: trial.seconds for trial in unbroken.of("complete")}
    assert costs == {trial.id: trial.id * trial.epochs for trial in result.trials}

    for epochs in (4, 3, 3):  # in the middle of trials, at pauses and at stops
        with pytest.raises(KeyboardInterrupt):
            simulated(scheduler, interrupt_after=epochs, records=Path())
    simulated(scheduler, records=Path())
    assert listeners[-1].heard == unbroken.heard


@pytest.mark.parametrize("scheduler", ["EarlyStopping", "CurveRacing", "SuccessiveHalving"])
def test_with_several_workers_a_resume_first_repeats_all_that_was_heard(scheduler, listeners):
    with pytest.raises(KeyboardInterrupt):
        simulated(scheduler, interrupt_after=9, workers=3, records=Path())
    before = listeners[-1].heard
    result, _ = simulated(scheduler, workers=3, records=Path())
    assert listeners[-1].heard[: len(before)] == before
    epochs = sorted((heard.trial, heard.epoch) for heard in listeners[-1].of("result"))
    assert epochs == [(trial.id, epoch) for trial in result.trials for epoch in range(trial.epochs)]


def test_a_searcher_that_has_suggested_none_is_not_asked_again_after_a_resume():
    @register
    class Impatient(vega.Searcher):
        has_heard = False

        def suggest(self, rng):
            return self.suggest_random(rng) if self.has_heard or len(self.samples) < 2 else None

        def on_trial_complete(self, trial):
            self.has_heard = True

    assert len(simulated("FullLength", "Impatient", workers=3)[0].trials) == 2
    with pytest.raises(KeyboardInterrupt):
        simulated("FullLength", "Impatient", interrupt_after=11, workers=3, records=Path())
    assert len(simulated("FullLength", "Impatient", workers=3, records=Path())[0].trials) == 2


def test_epochs_are_not_journalled_for_a_searcher_that_does_not_listen():
    simulated("FullLength", "RandomSearch", records=Path())
    with closing(sqlite3.connect("records.sqlite")) as records:
        assert {kind for (kind,) in records.execute("SELECT kind FROM journal")} == {"order", "result"}


def test_suggestions_are_completed_and_held_to_the_space():
    @register
    class Stubborn(vega.Searcher):
        def __init__(self, problem, x: float):
            super().__init__(problem)
            self.x = x

        def suggest(self, rng):
            return {"x": np.float32(self.x)}

    def tried(x):
        space = [X, {"key": "on", "type": "BOOL"}]
        result = vega.optimize(lambda hps: 0, space, algorithm={"type": "Stubborn", "x": x, "trials": 3})
        return [trial.hps for trial in result.trials]

    first, second, drawn = tried(2)
    assert (first["x"], second["x"], {first["on"], second["on"]}) == (2, 2, {True, False})
    assert drawn["x"] != 2
    with pytest.raises(vega.RunFailed, match=r"Stubborn suggested {'x': 99\.0}, which is not in the search space"):
        tried(99)


WIDEST_FIRST = """
@ClassFactory.register(ClassType.SEARCH_ALGORITHM)
class WidestFirst(vega.Searcher):
    def __init__(self, problem: vega.SearchProblem, start: int = 64):
        super().__init__(problem)
        self.width = start * 2

    def suggest(self, rng):
        self.width //= 2
        return {"network.widths": [self.width]} if self.width >= 8 else None

    def on_trial_result(self, result):
        log("heard", result.trial, result.epoch)
"""


def test_the_check_reads_a_searchers_keys_from_its_constructor():
    step = search()
    step["search_algorithm"] |= {"type": "WidestFirst", "strat": 8, "start": "wide", "scheduler": "Hyperband"}
    write(BOWL + WIDEST_FIRST, hpo=step)
    assert sorted(problem.rpartition("search_algorithm.")[2] for problem in problems()) == [
        "start: expected a whole number, got 'wide'",
        "strat: unknown key; did you mean 'start'?",
    ]


@pytest.mark.usefixtures("inline")
def test_a_searcher_is_held_to_the_quota_and_hears_nothing_of_a_budgets_forecasts():
    step = digits_search([{"key": "network.widths", "type": "CATEGORY", "range": [[8], [16], [32], [64]]}], epochs=2)
    step["model"] = {"model_desc": {"type": "MLP"}}
    step["search_algorithm"] = {"type": "WidestFirst", "trials": 2}
    write(WIDEST_FIRST, general={"quota": "parameters < 2000", "budget": "1h"}, hpo=step)
    assert [trial.hps["network.widths"] for trial in run(workers=1).trials] == [[16], [8]]
    assert lines("heard") == ["1 0", "1 1", "2 0", "2 1"]
