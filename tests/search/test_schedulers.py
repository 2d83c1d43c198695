import math
from collections import Counter
from random import Random

import pytest
from helpers import TASK, X, digits, digits_search, lines, one_trial, problems, run, search, write

import vega
from vega.pipeline.optimize import simulate
from vega.search.vega_algorithms import AshaPolicy, BohbPolicy
from vega.trainer.job import Role

ROWS = [{"key": "row", "type": "INT", "range": [0, 999]}]


def scheduled(algorithm, losses, epochs=9, workers=1):
    """Simulate trials whose loss is their entry in `losses`."""
    return simulate(
        lambda job, epoch: (1, {"loss": losses[job.trial - 1]}),
        ROWS,
        algorithm | {"objective_keys": "loss"},
        epochs=epochs,
        workers=workers,
    )


def lengths(scheduler, losses, **options):
    result = scheduled({"type": "GridSearch", "trials": len(losses), "scheduler": scheduler}, losses, **options)
    return [trial.epochs for trial in result.trials]


def test_early_stopping_keeps_the_best_third_so_far():
    assert lengths("EarlyStopping", [5, 6, 4, 7, 4.5, 1]) == [9, 1, 9, 1, 3, 9]


def raced(*curves, scheduler="CurveRacing"):
    """Return the lengths of trials whose losses are these functions of the epochs done."""

    def model(job, epoch):
        return 1, {"loss": curves[job.trial - 1](epoch + 1)}

    algorithm = {"type": "GridSearch", "trials": len(curves), "scheduler": scheduler, "objective_keys": "loss"}
    return [trial.epochs for trial in simulate(model, ROWS, algorithm, epochs=50).trials]


def steady(epochs):
    return 10 - math.log2(epochs)


@pytest.mark.parametrize(
    ("curve", "racing", "early_stopping"),
    [
        (lambda epochs: 5, 2, 50),  # it leads at every rung, but has stalled above the first trial's end
        (lambda epochs: max(5, 9 - epochs), 7, 50),
        (lambda epochs: 5 + epochs % 2 / 2, 28, 50),  # noise gives it more time
        (lambda epochs: steady(epochs) - 0.1, 50, 50),
        (lambda epochs: 4, 50, 50),
    ],
)
def test_racing_stops_a_trial_whose_curve_cannot_reach_the_best_result(curve, racing, early_stopping):
    assert raced(steady, curve) == [50, racing]
    assert raced(steady, curve, scheduler="EarlyStopping") == [50, early_stopping]


def test_racing_spares_a_plateau_if_the_best_trial_has_left_one_too():
    def stepped(plateau):
        return lambda epochs: plateau if epochs < 40 else plateau / 2

    assert raced(stepped(5), stepped(4), stepped(4.5)) == [50, 50, 2]


def test_racing_begins_at_the_first_rung():
    assert raced(steady, lambda epochs: 5, scheduler={"type": "CurveRacing", "min_epochs": 9}) == [50, 9]


def test_a_constraint_that_is_known_only_at_the_end_does_not_keep_trials_from_stopping():
    def model(job, epoch):
        return 1, {"loss": job.trial} | ({"size": 1} if epoch == 8 else {})

    algorithm = {"trials": 9, "objective_keys": "loss", "constraints": "size < 2"}
    assert [trial.epochs for trial in simulate(model, ROWS, algorithm, epochs=9).trials] == [9] + [1] * 8


@pytest.mark.parametrize("scheduler", ["EarlyStopping", "CurveRacing", "SuccessiveHalving", "Hyperband", "Population"])
def test_schedulers_favour_trials_within_the_constraints(scheduler):
    algorithm = {
        "type": "RandomSearch",
        "trials": 12,
        "scheduler": scheduler,
        "constraints": "size < 0",
        "objective_keys": "loss",
    }
    result = simulate(lambda job, epoch: (1, {"loss": -job.hps["x"], "size": job.hps["x"]}), [X], algorithm, epochs=9)
    assert result.best_hps["x"] == max(trial.hps["x"] for trial in result.trials if trial.hps["x"] < 0)


def test_a_rungs_leader_finishes_even_if_the_rung_is_too_small_to_promote_it():
    assert lengths("SuccessiveHalving", [5, 6, 7, 4, 8, 9, 9, 9, 9, 1])[-1] == 9


def test_a_function_that_does_not_report_is_not_taken_for_finished_at_a_pause():
    step = search(3, epochs=9)
    step["search_algorithm"]["scheduler"] = "SuccessiveHalving"
    write("@trainer\ndef fit(trial): return {'loss': trial.id, 'ran': len(list(trial.epochs))}", hpo=step)
    assert [(t.status, t.performance["ran"]) for t in run().trials] == [("finished", 9), ("stopped", 1), ("stopped", 1)]


@pytest.mark.slow
def test_after_the_duration_only_a_populations_leader_goes_on():
    step = search(4, epochs=5)
    step["search_algorithm"]["scheduler"] = "Population"
    code = """
    @trainer
    def fit(trial):
        for epoch in trial.epochs:
            time.sleep(4 if (trial.id, epoch) == (2, 0) else 0)
            trial.report(epoch, loss=-trial.id)
    """
    write(code, general={"quota": {"restrict": {"duration": {"hpo": 4 / 3600}}}}, hpo=step)
    *others, leader = run().trials
    assert (leader.epochs, {trial.epochs for trial in others} <= {1}) == (5, True)


def test_halving_promotes_as_soon_as_it_is_earned_and_someone_always_finishes():
    assert lengths("SuccessiveHalving", [9, 8, 7, 6, 5, 4, 1, 2, 3]) == [1, 1, 3, 3, 9, 9, 9, 9, 3]
    assert lengths("SuccessiveHalving", [2, 1]) == [1, 9]


def test_hyperband_has_brackets_that_start_later():
    assert Counter(lengths("Hyperband", list(range(17)))) == {1: 6, 3: 2 + 4, 9: 1 + 1 + 3}


@pytest.mark.parametrize(("total", "trials", "top"), [(27, 9, 9), (50, 17, 9), (108, 27, 27), (405, 81, 81)])
def test_ashas_budget_is_vegas_and_is_kept(total, trials, top):
    policy = AshaPolicy(total_epochs=total)
    assert (policy.trials, policy.added_epochs[-1]) == (trials, top)
    result = scheduled({"type": "AshaHpo", "policy": {"total_epochs": total}}, range(99, 0, -1))
    assert (len(result.trials), result.best.id) == (trials, trials)
    assert sum(trial.epochs for trial in result.trials) <= total


def test_asha_still_stops_weak_trials_after_a_nan():
    result = scheduled({"type": "AshaHpo", "policy": {"total_epochs": 27}}, [math.nan, *range(8)])
    assert [trial.epochs for trial in result.trials] == [1, 13, 4, 4, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("name", ["BohbHpo", "BossHpo"])
@pytest.mark.parametrize("total", [30, 81, 300])
def test_hyperbands_budget_is_kept_and_used(name, total):
    result = scheduled({"type": name, "policy": {"total_epochs": total}}, range(999))
    assert total / 2 < sum(trial.epochs for trial in result.trials) <= total
    assert BohbPolicy().schedule(15) == ([1, 3, 9, 27], [(0, 9), (1, 3), (2, 2), (3, 1)])


def test_halving_keeps_many_workers_busy():
    result = scheduled({"type": "AshaHpo", "trials": 900}, [number * 7919 % 900 for number in range(900)], workers=16)
    assert sum(trial.seconds for trial in result.trials) / 16 > 0.9 * result.steps["optimize"].seconds


def test_a_scheduler_cannot_go_with_searched_epochs():
    step = search(space=[{"key": "trainer.epochs", "type": "INT", "range": [3, 9]}], algorithm="AutoSearch")
    write(hpo=step)
    assert problems() == []
    assert (
        "`trainer.epochs` cannot be searched" in problems(overrides={"hpo.search_algorithm.scheduler": "Hyperband"})[0]
    )


def test_perturbed_values_stay_in_range_and_keep_their_type():
    space = [
        X | {"range": [0, 1]},
        {"key": "n", "type": "INT", "range": [1, 3]},
        {"key": "network.w", "type": "INT", "range": [1, 99]},
    ]
    algorithm = {
        "type": "PBTHpo",
        "policy": {"config_count": 8, "each_epochs": 1, "total_rungs": 40},
        "objective_keys": "gain",
    }
    result = simulate(
        lambda job, epoch: (1, {"gain": job.hps["x"] + job.hps["n"]}),
        space,
        algorithm | {"initial": [{"x": 0.95}]},
        workers=3,
    )
    rounds = list(result.best.hps["trainer.all_configs"].values())
    assert len(rounds) == 40
    assert all(
        0 <= r["x"] <= 1 and type(r["x"]) is float and r["n"] in (1, 2, 3) and type(r["n"]) is int for r in rounds
    )
    assert (rounds[-1]["x"], rounds[-1]["n"], len({r["network.w"] for r in rounds})) == (1, 3, 1)


def test_a_clone_gets_its_donors_state_as_it_was_at_the_end_of_the_round():
    code = """
    @trainer
    def fit(trial):
        for epoch in trial.epochs:
            time.sleep(0.3 * (trial.id == 4))  # while its donor would be free to go on
            log(trial.dir / "state", trial.id)
            trial.report(epoch, loss=trial.id + epoch)
        log("ends", trial.id, "".join((trial.dir / "state").read_text().split()))
    """
    step = search(4, epochs=3)
    step["search_algorithm"]["scheduler"] = "Population"
    write(code, hpo=step)
    run(workers=2)
    assert sorted(lines("ends")[-4:]) == ["1 111", "2 222", "3 333", "4 114"]


def test_a_function_that_is_stopped_needs_no_state_and_cannot_swallow_the_stop():
    code = """
    @trainer
    def fit(trial):
        for epoch in range(9):
            log("ran", trial.id)
            try:
                trial.report(epoch, loss=trial.id)
            except Exception:
                pass
    """
    write(code, hpo=search(3, algorithm="AutoSearch", epochs=9))
    assert [(trial.status, trial.epochs) for trial in run().trials] == [("finished", 9), ("stopped", 1), ("stopped", 1)]
    assert len(lines("ran")) == 11


def rate_watcher():
    rates = []
    watcher = type("Rates", (vega.Callback,), {"after_train_step": lambda self, index, logs: rates.append(logs["lr"])})
    vega.ClassFactory.register_cls(watcher, vega.ClassType.CALLBACK)
    return rates


def test_a_paused_and_promoted_trial_equals_an_unbroken_one():
    section = digits(max_train_steps=3, lr_scheduler="OneCycleLR", save_checkpoint=False)
    whole, all_epochs = one_trial(section, Role.SEARCH, folder="whole", total_epochs=4)
    paused, first = one_trial(section, Role.SEARCH, total_epochs=4, pause_at=1)
    promoted, rest = one_trial(section, Role.SEARCH, total_epochs=4, pause_at=4, attempt=2, history=first)
    assert (paused.paused, list(first), list(rest)) == (True, [0], [1, 2, 3])
    assert (promoted, first | rest) == (whole, all_epochs)


@pytest.mark.parametrize("scheduler", ["MultiStepLR", "CosineAnnealingLR"])
def test_a_clones_next_step_really_uses_its_own_rate(scheduler):
    rates = rate_watcher()
    schedule = {"type": scheduler, "params": {"milestones": [9]} if scheduler == "MultiStepLR" else {}}
    section = digits(epochs=2, max_train_steps=1, optimizer="SGD", lr_scheduler=schedule, callbacks="Rates")
    _, history = one_trial(section, Role.SEARCH, hps={"trainer.optimizer.params.lr": 0.1}, pause_at=1)
    one_trial(section, Role.SEARCH, hps={"trainer.optimizer.params.lr": 0.12}, attempt=2, history=history)
    assert rates == pytest.approx([0.1, 0.12 if scheduler == "MultiStepLR" else 0.06])


@pytest.mark.slow
@pytest.mark.usefixtures("inline")
def test_population_based_training_on_the_digits_and_its_replay():
    code = """
    @ClassFactory.register(ClassType.CALLBACK)
    class Rates(vega.Callback):
        def after_train_step(self, index, logs=None):
            log("rates", logs["lr"])
    """
    space = [
        {"key": "trainer.optimizer.params.lr", "type": "FLOAT_EXP", "range": [1e-4, 0.1]},
        {"key": "dataset.batch_size", "type": "ORDINAL", "range": [128, 256]},
    ]
    first = digits_search(space, lr_scheduler="OneCycleLR")
    first["search_algorithm"] = {"type": "PBTHpo", "policy": {"config_count": 4, "each_epochs": 1, "total_rungs": 3}}
    write(code, hpo=first, full=digits(epochs=6, max_train_steps=1, callbacks="Rates"))
    result = run()
    assert any("cloned_from" in trial.extras for trial in result.steps["hpo"].trials)
    schedule = [values["trainer.optimizer.params.lr"] for values in result.best.hps["trainer.all_configs"].values()]
    assert list(map(float, lines("rates"))) == [rate for rate in schedule for _ in range(2)]
    assert [path.name for path in TASK.glob("*/hpo/**/*.pth")] == [f"model_{result.best.id}.pth"]


def test_a_schedule_is_replayed_on_top_of_the_learning_rate_schedule():
    rates = rate_watcher()
    rounds = {str(n): {"trainer.optimizer.params.lr": rate} for n, rate in enumerate([0.1, 0.4])}
    section = digits(
        epochs=4, max_train_steps=1, lr_scheduler={"type": "ExponentialLR", "params": {"gamma": 0.5}}, callbacks="Rates"
    )
    one_trial(section, hps={"trainer.all_configs": rounds})
    assert rates == pytest.approx([0.1, 0.05, 0.1, 0.05])


@pytest.mark.parametrize("seed", range(3))
def test_ashas_budget_is_kept_when_the_ranks_change_between_rungs(seed):
    algorithm = {"type": "AshaHpo", "objective_keys": "loss", "policy": {"total_epochs": 108}}
    result = simulate(
        lambda job, epoch: (1, {"loss": Random(f"{job.seed} {epoch}").random()}), [X], algorithm, seed=seed
    )
    assert sum(trial.epochs for trial in result.trials) == 108
