"""Every algorithm that can tune a function keeps a budget. A new one is tested here because it is registered."""

import pytest
from helpers import algorithms

import vega
from vega import ClassFactory, ClassType
from vega.testing.budget import BudgetContract

HALVING = {"type": "RandomSearch", "scheduler": "SuccessiveHalving"}
PAIRINGS = [{"type": name} for name in algorithms(needs_network=False)]
PAIRINGS += [{"type": "AutoSearch", "scheduler": name} for name in ClassFactory.names(ClassType.SCHEDULER)]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", PAIRINGS, ids=lambda a: a["type"] + a.get("scheduler", ""))
class TestEveryAlgorithm(BudgetContract):
    @pytest.fixture(autouse=True)
    def _chosen(self, algorithm):
        self.algorithm = algorithm


class TestHalving(BudgetContract):
    algorithm = HALVING


def test_the_suite_fails_an_algorithm_that_cannot_finish_its_leader(tmp_path, monkeypatch):
    monkeypatch.setattr("vega.search.algorithms.ScheduledSearch.finish_leader", lambda self: None)
    contract = BudgetContract()
    contract.algorithm = HALVING
    with pytest.raises(vega.RunFailed, match="trials finished"):
        contract.test_it_ends_in_time_with_a_result_though_the_machine_slows_down(tmp_path)
