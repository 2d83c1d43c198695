"""What every algorithm that can tune a function promises. A new one is tested here because it is registered."""

import pytest
from helpers import X, algorithms, assert_obeys, lines, results, run, search, start, write

import vega
from vega import ClassFactory, ClassType
from vega.pipeline.optimize import simulate
from vega.testing import AlgorithmContract
from vega.testing.algorithms import MIXED_SPACE

# Those that set their own epochs or warm up for long are made small.
SMALL = {
    "PBTHpo": {"policy": {"each_epochs": 1, "total_rungs": 4}},
    "BayesSearch": {"warmup_count": 3},
    "EvolutionAlgorithm": {"policy": {"random_samples": 3}},
    "OptunaSearch": {"params": {"n_startup_trials": 3}},
}
PAIRINGS = [{"type": name, **SMALL.get(name, {})} for name in algorithms(needs_network=False)]
PAIRINGS += [{"type": "AutoSearch", "scheduler": name} for name in ClassFactory.names(ClassType.SCHEDULER)]
every_algorithm = pytest.mark.parametrize("algorithm", PAIRINGS, ids=lambda a: a["type"] + a.get("scheduler", ""))

TWO_BY_THREE = [{"key": "a", "type": "BOOL"}, {"key": "x", "type": "ORDINAL", "range": [1, 2, 3]}]


@every_algorithm
class TestEveryAlgorithm(AlgorithmContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, algorithm):
        self.algorithm, self.is_random = algorithm, algorithm["type"] != "GridSearch"


def simulated(
    algorithm, space=MIXED_SPACE, trials=16, loss=lambda job: (job.hps["x"] - 1) ** 2, objectives="loss", **options
):
    """Returns the result, and every (trial, hps, epoch) that ran."""
    ran = []

    def model(job, epoch):
        ran.append((job.trial, {key: value for key, value in job.hps.items() if "all_configs" not in key}, epoch))
        return 1 + job.trial % 3, {"loss": loss(job) + 1 / (epoch + 1), "gain": job.hps["x"]}

    return simulate(
        model, space, algorithm | {"trials": trials, "objective_keys": objectives}, epochs=4, **options
    ), ran


@every_algorithm
def test_conditions_hold_ids_count_up_and_the_winner_is_fully_trained(algorithm):
    result, ran = simulated(algorithm, workers=5)
    for _, hps, _ in ran:
        assert_obeys(hps, MIXED_SPACE)
    assert [trial.id for trial in result.trials] == list(range(1, 17))
    assert result.trials[result.best.id - 1].epochs == result.trials[0].total_epochs


@every_algorithm
def test_a_small_space_is_covered_without_repeats_by_several_workers(algorithm):
    _, ran = simulated(algorithm, TWO_BY_THREE, trials=9, workers=4)
    assert sorted(tuple(hps.values()) for _, hps, epoch in ran if epoch == 0) == [
        (a, x) for a in (False, True) for x in (1, 2, 3)
    ]


@every_algorithm
def test_several_objectives_and_lists_of_bits(algorithm):
    if algorithm.get("scheduler") in ("EarlyStopping", "CurveRacing"):
        with pytest.raises(vega.ConfigError, match="judges by one objective"):
            simulated(algorithm, objectives=["loss", "gain"])
        return
    lists = [
        {"key": "bits", "type": "BINARY_CODE", "range": [9, 2]},
        {"key": "pair", "type": "CATEGORY", "range": list("abc"), "sample_num": 2},
    ]
    result, ran = simulated(algorithm, [*lists, X | {"slice": 9}], objectives=["loss", "gain"])
    assert all(sum(hps["bits"]) == len(set(hps["pair"])) == 2 for _, hps, _ in ran)
    front = [(model.performance["loss"], model.performance["gain"]) for model in result.models]
    assert [gain for _, gain in front] == sorted({gain for _, gain in front})


RESUMABLE = """
@trainer
def fit(trial):
    state = trial.dir / "state"
    total = float(state.read_text()) if trial.epochs.start else 0
    for epoch in trial.epochs:
        log(trial.dir.parents[2].name, trial.id, epoch)
        total += (trial.hps["x"] - 1) ** 2 + random.random()
        state.write_text(repr(total))
        if len(Path("t").read_text().splitlines() if Path("t").exists() else []) in (9, 14):
            kill_driver()
        trial.report(epoch, loss=total / (epoch + 1))
"""


@pytest.mark.slow
@every_algorithm
def test_a_killed_search_resumes_exactly(algorithm):
    step = search(space=[X | {"slice": 20}], epochs=4)
    step["search_algorithm"] |= algorithm | {"trials": 12}
    write(RESUMABLE, hpo=step)
    run("unbroken")
    assert [start().wait(), start("--resume").wait()] == [-9, -9]
    run(resume=True)
    assert results() == results("tasks/unbroken")
    assert [line for number, line in enumerate(lines("t"), start=1) if number not in (9, 14)] == lines("unbroken")


@every_algorithm
@pytest.mark.usefixtures("inline")
def test_a_finished_search_can_be_extended(algorithm):
    step = search(space=[X | {"slice": 20}], epochs=4)
    step["search_algorithm"] |= algorithm | {"trials": 4}
    write(RESUMABLE, hpo=step)
    before = run("task").best_value
    after = run("task", resume=True, overrides={"hpo.search_algorithm.trials": 8})
    assert (len(after.trials), after.best_value <= before) == (8, True)
    assert len(set(lines("task"))) == len(lines("task"))


def test_trial_counts_and_repeats():
    def count(**algorithm):
        return len(vega.optimize(lambda hps: 0, TWO_BY_THREE, algorithm={"type": "RandomSearch", **algorithm}).trials)

    assert [
        count(policy={"num_sample": 4}),
        count(policy={"num_sample": 4}, trials=2),
        count(trials=8, repeats=True),
    ] == [4, 2, 8]


def test_one_and_two_workers_give_the_same_results():
    write(
        "import numpy\n@trainer\ndef fit(trial): return random.random() + numpy.random.rand() + trial.seed",
        tune=search(6),
    )
    run("one", workers=1), run("two", workers=2)
    assert results("tasks/one") == results("tasks/two")
