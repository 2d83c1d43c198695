"""Training-free scores, and screening by them."""

import math

import pytest
import torch
from helpers import X, lines, nas, run, step_problems, trials, write
from torch import nn

from vega.config.diagnostics import Diagnostics
from vega.config.node import Node
from vega.networks import scores
from vega.search.algorithms import RandomSearch
from vega.search.space_reader import SpaceReader
from vega.search.strategy import SearchProblem, TrialRequest

CELLS = {"width": 8, "cells": 1, "stages": 1}
PLANTED = {"type": "NasBench201Space", "operations": ["avg_pool_3x3", "nor_conv_3x3"]}


def test_synflow_adds_up_every_paths_weight_once_for_each_layer():
    network = nn.Sequential(nn.Linear(2, 1, bias=False), nn.ReLU(), nn.Linear(1, 1, bias=False))
    network.load_state_dict({"0.weight": torch.tensor([[2.0, -3.0]]), "2.weight": torch.tensor([[-4.0]])})
    assert scores.synflow(network, [(torch.zeros(1, 2), None)], None) == pytest.approx(math.log(2 * (2 + 3) * 4))


def test_naswot_is_higher_for_items_that_switch_other_units():
    alike, apart = (torch.tensor([[1.0, 1, 1], second]) for second in ([1.0, 1, -1], [-1.0, -1, -1]))
    found = [scores.naswot(nn.ReLU(), [(inputs, None)], None) for inputs in (alike, apart)]
    assert found == pytest.approx([math.log(4 * 4 - 2 * 2), math.log(4 * 4)])


def test_grad_norm_adds_up_the_layers_gradients():
    network = nn.Linear(2, 1)
    assert scores.grad_norm(network, [(torch.tensor([[3.0, 4.0]]), None)], lambda output, _: output.sum()) == 5


@pytest.mark.slow
@pytest.mark.parametrize("score", ["naswot", "synflow", "zico"])  # grad_norm does not; see the benchmarks
@pytest.mark.usefixtures("inline")
def test_a_screen_prefers_convolutions_to_a_planted_useless_operation(score):
    algorithm = {"type": "RandomSearch", "trials": 3, "screen": {"by": score, "candidates": 40}}
    write("", search=nas(algorithm, PLANTED, CELLS, with_train=False))
    chosen = [operation for trial in run().trials for operation in trial.hps.values()]
    assert chosen.count("nor_conv_3x3") >= 12


@pytest.mark.slow
def test_a_users_score_is_an_objective_and_agrees_with_the_screens():
    code = """
    @ClassFactory.register(ClassType.SCORE)
    def first_loss(network, batches, loss):
        log("calls", value := -loss(network(batches[0][0]), batches[0][1]).item())
        return value
    """
    algorithm = {"type": "RandomSearch", "trials": 2, "objective_keys": ["first_loss", "zico"]}
    write(code, search=nas(algorithm | {"screen": {"by": "first_loss", "candidates": 20}}, PLANTED, CELLS))
    run()
    screened = sorted(map(float, lines("calls")[-22:-2]), reverse=True)
    assert [trial["performance"]["first_loss"] for trial in trials()] == pytest.approx(screened[:2])
    assert all(trial["performance"]["zico"] > 0 for trial in trials())


@pytest.mark.parametrize(
    ("screen", "message"),
    [("zicco", "did you mean 'zico'"), ({"candidates": 5, "keep": 6}, "is more than the 5 candidates")],
)
def test_mistakes_in_a_screen(screen, message):
    assert message in step_problems(nas({"type": "RandomSearch", "screen": screen}, PLANTED, CELLS))


def test_a_shortlist_that_has_changed_since_a_kill_repeats_nothing():
    space = SpaceReader(Diagnostics()).read(Node.of({"hyperparameters": [X]}))
    strategy = RandomSearch().strategy(SearchProblem(space=space, objectives={}, initial=[{"x": 1.0}, {"x": 2.0}]))
    strategy.recall(TrialRequest(trial=1, hps={"x": 2.0}))
    assert strategy.ask().hps == {"x": 1.0}
