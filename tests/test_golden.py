"""Seeded pipelines give the proposals, metrics and weights that are on record. See golden.py."""

import pytest
from golden import pipelines, recorded, results_of
from pinned import assert_as_recorded, differences

PIPELINES, RECORDED = pipelines(), recorded()
# Other processors and library versions move a network's figures by a few millionths, or by some ten-thousandths
# where rounding puts an activation on the other side of zero. A function's proposals differ only in their last digits.
NETWORKS, FUNCTIONS = 1e-3, 1e-9
SLOW = ["backbone", "cars", "darts-of-second-order", "pbt-of-a-network", "quantisation", "screen", "search-then-train"]


def assert_gives_the_recorded_results(name):
    found = results_of(PIPELINES[name])
    assert list(found) == list(RECORDED[name])
    assert_as_recorded(found, RECORDED[name], NETWORKS if "dataset" in str(PIPELINES[name]) else FUNCTIONS)


@pytest.mark.usefixtures("inline")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in PIPELINES])
def test_a_seeded_pipeline_gives_the_recorded_results(name):
    assert_gives_the_recorded_results(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["asha", "pbt", "supernet"])
def test_worker_processes_give_the_same_results(name):
    assert_gives_the_recorded_results(name)


@pytest.mark.usefixtures("inline")
@pytest.mark.parametrize(
    "change",
    [
        {"seed": 8},
        {"overrides": {"train.trainer.optimizer.params.lr": 0.0101}},
        {"overrides": {"train.dataset.shuffle": False}},
    ],
    ids=["another seed", "a rate 1% higher", "another order"],
)
def test_the_digest_of_the_weights_notices_a_small_change(change):
    weights = "train: weights of 1"
    assert differences(results_of(PIPELINES["digits"], **change)[weights], RECORDED["digits"][weights], NETWORKS)
