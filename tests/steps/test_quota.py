import pytest
import torch
from helpers import BOWL, digits_search, problems, run, search, write

import vega
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.config.quota import read_quota
from vega.search.algorithms import RandomSearch
from vega.search.parameters import Interval
from vega.search.space import Space
from vega.search.strategy import SearchProblem
from vega.steps.screening import QuotaFilter
from vega.trainer.cache import Cache

WIDTHS = [{"key": "network.widths", "type": "INT", "range": [1, 40]}]


def admitted(quota, step=None):
    """The tiny network has 651 parameters and 1,216 MACs for each unit of width, and 10 of both for its biases."""
    with raising() as diagnostics:
        screen = QuotaFilter(read_quota(Node.of(quota), diagnostics), Node.of(step or digits_search(WIDTHS)), Cache())
    return [width for width in range(1, 6) if screen.admits({"network.widths": width}, None)]


@pytest.mark.parametrize(
    ("quota", "widths"),
    [
        ("params < 1.963", [1, 2]),
        ("parameters <= 1963", [1, 2, 3]),
        ("macs > 2442 AND params in [0, 2.614] and model_valid", [3, 4]),
        ("flops<3e-6", [1, 2]),
        ({"restrict": {"params": 1.963}}, [1, 2, 3]),
        ({"restrict": {"params": [1, 9], "flops": 4e-6}, "filter_rules": "flops_params"}, [2, 3]),
        ("host_latency < 1e6", [1, 2, 3, 4, 5]),
        ({"restrict": {"latency": 1e-9}}, []),
    ],
)
def test_both_spellings(quota, widths):
    assert admitted(quota) == widths


def test_a_users_network_is_built_and_run():
    def network(widths):
        return torch.nn.Sequential(
            torch.nn.Conv2d(1, 10, 2 * widths + 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
        )

    vega.ClassFactory.register_cls(network, "network")
    step = digits_search(WIDTHS, desc={"type": "network"})
    assert (admitted("model_valid", step), admitted("parameters > 100", step)) == ([1, 2, 3], [2, 3])


@pytest.mark.parametrize(
    ("quota", "message"),
    [
        ("parms < 1", "did you mean 'params'"),
        ("params < 1 or flops < 1", "cannot read"),
        ("params < __import__('os')", "cannot read"),
        ("device_latency < 1", "has no evaluator.device_evaluator"),
        ({"restrict": {"trials": {"nsa": 3}}}, "did you mean 'nas'"),
        ({"target": {"type": "acuracy", "value": 0.9}}, "did you mean 'accuracy'"),
        (
            "params < 0.5 and macs > 1",
            "none of 40 networks drawn from the space is within the quota: 0 meet 'params < 0.5' (they have 0.661 to",
        ),
    ],
)
def test_a_bad_or_impossible_quota_is_explained(quota, message):
    write("", general={"quota": quota}, nas=digits_search(WIDTHS))
    (problem,) = problems(reads_data=True)
    assert message in problem


WIDER = """
@ClassFactory.register(ClassType.SEARCH_ALGORITHM)
class Narrowing:
    width, is_completed = 41, False
    def search(self):
        self.width -= 1
        return self.width, {"network.widths": self.width}
"""


@pytest.mark.usefixtures("inline")
def test_a_rejected_candidate_costs_no_trial():
    steps = {name: digits_search(WIDTHS, with_train=False) for name in ("AutoSearch", "Narrowing")}
    for name, step in steps.items():
        step["search_algorithm"] |= {"type": name, "trials": 8, "constraints": "latency > 0"}  # so it is measured
    write(WIDER, general={"quota": "parameters < 5300"}, **steps)
    for step in run().steps.values():
        assert sorted(trial.performance["parameters"] for trial in step.trials) == [
            651 * width + 10 for width in range(1, 9)
        ]


@pytest.mark.usefixtures("inline")
def test_trial_count_target_and_duration_end_a_search():
    code = "@trainer\ndef fit(trial):\n time.sleep(0.05)\n return 1 / trial.id"
    write(code, general={"quota": {"restrict": {"trials": {"hpo": 2}}}}, hpo=search(1000))
    assert len(run().trials) == 2
    assert len(run(resume=True, overrides={"general.quota.restrict.trials.hpo": 3}).trials) == 3
    write(code, general={"quota": {"target": {"type": "loss", "value": 0.25}}}, hpo=search(1000))
    assert len(run("target").trials) == 4
    write(code, general={"quota": {"restrict": {"duration": {"hpo": 1 / 3600}}}}, hpo=search(1000))
    assert 1 <= len(run("duration").trials) <= 21


def test_a_function_trainer_has_no_network_to_screen():
    write(BOWL, general={"quota": "params < 1"})
    assert "has a function trainer" in problems()[0]


def test_a_tight_quota_does_not_end_a_search_early():
    space = Space({"x": Interval(0, 1), "y": Interval(0, 1)})
    problem = SearchProblem(space=space, objectives={"loss": "min"}, admits=lambda sample, desc: sample["x"] < 0.001)
    strategy = RandomSearch(trials=20).strategy(problem)
    assert all(strategy.ask().hps["x"] < 0.001 for _ in range(20))
