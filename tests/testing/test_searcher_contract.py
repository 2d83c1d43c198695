"""The searcher of every registered algorithm, under `SearcherContract`."""

import random

import pytest

from vega import ClassFactory, ClassType
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.search.algorithms import build_algorithm
from vega.search.searcher import RandomSearcher
from vega.testing.algorithms import MIXED_SPACE, SearcherContract

# Those that warm up for long are made to start learning within the suite's few trials.
QUICK = {
    "BackboneNas": {"range": {"min_sample": 3}},
    "BayesSearch": {"warmup_count": 3},
    "OptunaSearch": {"params": {"n_startup_trials": 3}},
    **{name: {"policy": {"random_samples": 3}} for name in ("EvolutionAlgorithm", "PruneEA", "QuantEA")},
}
FLAGS = {"hyperparameters": [{"key": "network.backbone.downsample", "type": "BINARY_CODE", "range": [12, 3]}]}


@pytest.mark.parametrize("name", ClassFactory.names(ClassType.SEARCH_ALGORITHM))
class TestEverySearcher(SearcherContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, name):
        component = ClassFactory.get_cls(ClassType.SEARCH_ALGORITHM, name)
        with raising() as diagnostics:
            self.searcher = build_algorithm(component, Node.of(QUICK.get(name)), diagnostics)._searcher
        self.space = FLAGS if name == "BackboneNas" else MIXED_SPACE
        self.is_random = name != "GridSearch"


class Unseeded(RandomSearcher):
    def suggest(self, rng):
        return self.suggest_random(random.Random())


class FollowsTheLastLoss(RandomSearcher):
    loss = 0.0

    def suggest(self, rng):
        return {"x": self.loss, "kind": "a"}

    def on_trial_result(self, result):
        self.loss = result.metrics["loss"]


class CountsInSecret(RandomSearcher):
    count = 0

    def suggest(self, rng):
        self.count += 1
        return {"x": self.count / 10, "kind": "a"}


@pytest.mark.parametrize(
    ("searcher", "test", "reason"),
    [
        (Unseeded, SearcherContract.test_the_same_seed_gives_the_same_suggestions, "`rng` alone"),
        (
            FollowsTheLastLoss,
            SearcherContract.test_suggestions_stay_in_the_space_after_failures_and_values_that_are_not_finite,
            "'x': nan",
        ),
        (CountsInSecret, SearcherContract.test_a_replay_leads_to_the_same_suggestions, "keeps state"),
    ],
)
def test_the_suite_fails_a_searcher_that_breaks_a_promise(searcher, test, reason):
    suite = SearcherContract()
    suite.searcher = searcher
    with pytest.raises(AssertionError, match=reason):
        test(suite)
