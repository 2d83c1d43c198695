import sys

import numpy as np
import pytest
from helpers import BOWL, X, problems, run, search, write
from scipy import optimize, stats

import vega
from vega.pipeline.optimize import simulate
from vega.report.records import Status, TrialRecord
from vega.search import gaussian_process
from vega.search.algorithms import model_searcher
from vega.search.evolution import best_first
from vega.search.gaussian_process import log_expected_improvement
from vega.search.parameters import Interval
from vega.search.space import Space
from vega.search.strategy import SearchProblem

BOX = [X | {"key": key} for key in "xyz"]


def bowl(hps):
    return sum((hps[key] - 1) ** 2 for key in "xyz")


def typical_best(algorithm, space=BOX, objective=bowl, trials=60):
    return np.median(
        [vega.optimize(objective, space, trials=trials, algorithm=algorithm, seed=seed).best_value for seed in range(3)]
    )


@pytest.mark.parametrize(
    ("algorithm", "factor"),
    [
        (None, 100),
        ("BayesSearch", 100),
        ("OptunaSearch", 2),
        ({"type": "EvolutionAlgorithm", "policy": {"random_samples": 8}}, 2),
    ],
)
def test_searchers_that_learn_beat_random_search(algorithm, factor):
    assert typical_best(algorithm) * factor < typical_best("RandomSearch")


def test_the_first_trials_are_spread_over_each_parameter():
    space = [*BOX, {"key": "head", "type": "CATEGORY", "range": ["average", "flatten"]}]
    for seed in range(12):
        tried = [trial.hps for trial in vega.optimize(bowl, space, trials=6, seed=seed).trials]
        assert 2 <= sum(hps["head"] == "flatten" for hps in tried) <= 4
        assert all(min(hps[key] for hps in tried) < -1 < 1 < max(hps[key] for hps in tried) for key in "xyz")


def test_every_third_proposal_doubts_one_value_of_the_best():
    trials = vega.optimize(bowl, [*BOX, *(X | {"key": key} for key in "abc")], trials=30).trials
    moves = []
    for number in range(6, 30, 3):
        best = min((trial.hps for trial in trials[:number]), key=bowl)
        moves.append([size for key, value in trials[number].hps.items() if (size := abs(value - best[key])) > 1e-9])
    assert all(len(move) == 1 for move in moves)
    assert np.median(moves) > 1


def test_bits_are_learnt():
    space, wanted = [{"key": "bits", "type": "BINARY_CODE", "range": [12]}], [1, 0] * 6
    assert typical_best(None, space, lambda hps: sum(a != b for a, b in zip(hps["bits"], wanted, strict=True)), 40) == 0


def test_it_steers_clear_of_failures_and_copes_with_flat_or_huge_values():
    with pytest.warns(UserWarning, match="trials failed"):
        result = vega.optimize(lambda hps: bowl(hps) / (hps["x"] > -1), BOX, trials=50)
    assert sum(trial.status == "failed" for trial in result.trials[20:]) < 6
    assert len(vega.optimize(lambda hps: 3, BOX, trials=12).trials) == 12
    assert (
        vega.optimize(lambda hps: 1e308 if hps["x"] > 2 else -1e308 * (hps["x"] < -4), BOX, trials=30).best_value
        == -1e308
    )


def test_constraints_on_results():
    def objective(hps):
        return {"value": bowl(hps), "memory": hps["x"] + 10}

    result = vega.optimize(objective, BOX, trials=50, algorithm={"constraints": "memory < 9"})
    assert -1.1 < result.best_hps["x"] < -1
    with pytest.raises(vega.RunFailed, match="none of 9 trials finished with memory < 0"):
        vega.optimize(objective, BOX, trials=9, algorithm={"constraints": "memory < 0"})


def test_running_trials_count_so_that_workers_spread_out():
    result = simulate(
        lambda job, epoch: (1, {"loss": np.sin(job.hps["x"])}), [X], {"trials": 12, "objective_keys": "loss"}, workers=6
    )
    assert np.ptp([trial.hps["x"] for trial in result.trials[6:]]) > 0.5


def test_two_objectives_give_a_wide_front():
    def pair(hps):
        return bowl(hps), bowl(hps | {"x": hps["x"] + 3})

    fronts = [vega.optimize(pair, BOX, trials=50, direction={"a": "min", "b": "min"}, seed=n).models for n in range(3)]
    assert min(map(len, fronts)) > 15
    ends = [max(min(model.performance[name] for model in front) for name in "ab") for front in fronts]
    assert np.median(ends) < 0.8


def test_the_likelihoods_gradient_is_right(monkeypatch):
    errors = []

    def checking(function, start, **options):
        at = start + 0.3
        errors.append(optimize.check_grad(lambda logs: function(logs)[0], lambda logs: function(logs)[1], at))
        return optimize.minimize(function, start, **options)

    monkeypatch.setattr(gaussian_process, "minimize", checking)
    points = np.random.default_rng(0).random((40, 4))
    kernel = gaussian_process.fit_kernel(
        points, stats.zscore(np.sin(5 * points[:, 0])), np.array([0, 1, 1, 2]), trend=0.5
    )
    assert errors[0] < 1e-4
    assert kernel.scales[0] > 5 * kernel.scales[1:].max()


def test_expected_improvement():
    gains = np.array([-3.0, -0.5, 0, 2])
    assert np.exp(log_expected_improvement(-2 * gains, np.full(4, 2.0), 0)) == pytest.approx(
        2 * (gains * stats.norm.cdf(gains) + stats.norm.pdf(gains))
    )
    assert (np.diff(log_expected_improvement(np.array([50.0, 60, 70]), np.ones(3), 0)) < 0).all()


def test_nsga_order():
    assert best_first(np.array([[9, 9], [0, 5], [1, 4], [1.1, 3.9], [5, 0.0]]), 5) == [1, 4, 3, 2, 0]


def test_given_configurations_go_first_and_are_checked():
    tried = vega.optimize(bowl, BOX, trials=3, algorithm={"initial": [{"x": 1, "y": "1", "z": 1}, {"x": 2}]}).trials
    assert (tried[0].hps, tried[1].hps["x"], len(tried[1].hps)) == ({"x": 1, "y": 1, "z": 1}, 2, 3)
    with pytest.raises(vega.ConfigError, match=r"(?s)9 is outside the range of 'x'.*'w' is not a hyperparameter"):
        vega.optimize(bowl, BOX, algorithm={"initial": [{"x": 9, "w": 1}]})


@pytest.mark.usefixtures("inline")
def test_a_warm_start_from_another_task_or_an_earlier_step():
    warm = search(3, algorithm="AutoSearch")
    write(BOWL, first=search(12), second=warm)
    result = run("old", overrides={"second.search_algorithm.warm_start": {"step": "first"}})
    before = result.steps["first"].models[0]
    assert result.trials[0].hps == before.hps
    assert result.best_value < before.performance["loss"]

    write(BOWL, hpo=warm)
    again = run(overrides={"hpo.search_algorithm.warm_start": {"task": "tasks/old", "step": "first"}})
    assert (again.trials[0].hps, again.best_value < before.performance["loss"]) == (before.hps, True)
    elsewhere = {"hpo.search_algorithm.warm_start": "tasks/old", "hpo.search_space.hyperparameters.0.range": [8, 9]}
    assert "none of its 3 trials lies in this space" in problems(reads_data=True, overrides=elsewhere)[0]


def test_optuna_samplers_by_name_and_the_missing_extra(monkeypatch):
    algorithm = {"type": "OptunaSearch", "sampler": "nsgaii", "params": {"population_size": 4}}
    assert len(vega.optimize(bowl, BOX, trials=12, algorithm=algorithm).trials) == 12
    with pytest.raises(vega.ConfigError, match="did you mean 'TPESampler'"):
        vega.optimize(bowl, BOX, algorithm={"type": "OptunaSearch", "sampler": "TPSampler"})
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(vega.ConfigError, match=r"pip install 'vega-nas\[optuna\]'"):
        vega.optimize(bowl, BOX, algorithm="OptunaSearch")


def test_a_sampler_that_runs_out():
    algorithm = {"type": "OptunaSearch", "sampler": "BruteForceSampler"}
    assert (
        len(vega.optimize(lambda hps: 0, [{"key": "n", "type": "INT", "range": [3]}], algorithm=algorithm).trials) == 4
    )


@pytest.mark.usefixtures("inline")
def test_a_warm_start_and_a_target_heed_the_constraints():
    step = search(None, [{"key": "x", "type": "ORDINAL", "range": [9, 1, 4]}], "GridSearch")
    step["search_algorithm"]["constraints"] = "size < 5"
    code = "@trainer\ndef fit(trial): return {'loss': -trial.hps['x'], 'size': trial.hps['x']}"
    write(code, general={"quota": {"target": {"type": "loss", "value": -3}}}, first=step, second=step)
    result = run(overrides={"second.search_algorithm.warm_start": {"step": "first"}})
    assert [[trial.hps["x"] for trial in step.trials] for step in result.steps.values()] == [[9, 1, 4], [4]]


def test_each_parameters_effect_is_learned_from_all_trials():
    def two_dips_each(hps):
        return sum((x**4 - 16 * x**2 + 5 * x) / 2 + 39.17 for x in hps.values())

    space = [X | {"key": key} for key in "abcdef"]
    assert typical_best(None, space, two_dips_each, trials=90) < 14  # which one value in its worse dip would cost


def test_under_a_deadline_the_quicker_of_equally_good_trials_are_chosen():
    def seconds_of_a_search(has_deadline, pace):
        space = Space({key: Interval(-5, 5) for key in "xyz"})
        searcher, spent = (
            model_searcher(SearchProblem(space=space, objectives={"v": "min"}, has_deadline=has_deadline)),
            [],
        )
        for trial in range(1, 31):
            searcher.add_trial(trial, hps := searcher.suggest(searcher.problem.rng(trial)))
            spent.append(2 ** hps["z"])
            result = {"performance": {"v": bowl(hps | {"z": 1})}, "seconds": spent[-1] ** pace}
            searcher.on_trial_complete(TrialRecord(id=trial, status=Status.FINISHED, hps=hps, **result))
        return spent[6:]

    without = seconds_of_a_search(False, pace=1)
    assert without == seconds_of_a_search(False, pace=-1)
    assert np.median(seconds_of_a_search(True, pace=1)) * 10 < np.median(seconds_of_a_search(True, pace=-1))
