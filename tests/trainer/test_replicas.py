import copy
import threading
from contextlib import nullcontext

import pytest
import torch
from helpers import digits, one_trial
from torch import nn

from vega.trainer.engines.torch import replicas
from vega.trainer.engines.torch.replicas import Replicas, most_replicas
from vega.trainer.evaluator import torch_threads


@pytest.fixture(autouse=True)
def _two_threads():
    torch.manual_seed(0)
    with torch_threads(2):
        yield


def network():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    model[0].bias.requires_grad_(False)
    return model


def test_the_gradients_are_those_of_the_shares_run_one_after_another_and_add_to_earlier_ones():
    images, classes = torch.randn(33, 1, 8, 8), torch.randint(3, (33,))
    plain = copy.deepcopy(shared := network())
    for _ in range(2):
        output = Replicas(shared).run(images, 2, nullcontext)
        expected = torch.cat([plain(images[:17]), plain(images[17:])])
        for each in (output, expected):
            nn.functional.cross_entropy(each, classes).backward()
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (shared, plain)))


def test_running_statistics_move_as_far_in_a_step_as_without_replicas(monkeypatch):
    monkeypatch.setattr(replicas, "_in_threads", lambda function, shares: list(map(function, shares)))
    norm = nn.BatchNorm1d(1)
    Replicas(norm).run(torch.tensor([[0.0], [2.0]] * 16), 2, nullcontext)
    assert (float(norm.running_mean), norm.momentum) == (pytest.approx(0.1), 0.1)


def test_the_threads_take_over_the_precision_and_that_no_gradient_is_wanted():
    with torch.no_grad():
        output = Replicas(network().eval()).run(torch.randn(32, 1, 8, 8), 2, lambda: torch.autocast("cpu"))
    assert (output.dtype, output.requires_grad) == (torch.bfloat16, False)


def test_a_share_has_16_items_and_a_core_and_a_layer_of_your_own_is_never_shared():
    class Own(nn.Linear):
        pass

    assert [most_replicas(torch.empty(count, 1)) for count in (1, 31, 32, 500)] == [1, 1, 2, 2]
    assert not Replicas(nn.Sequential(Own(1, 1))).can_run


def test_a_trial_trains_in_the_replicas_threads(monkeypatch):
    threads, forward = set(), nn.Linear.forward

    def noting(layer, features):
        threads.update([threading.current_thread().name.partition("_")[0]] * (layer.training and len(features) > 16))
        return forward(layer, features)

    monkeypatch.setattr(nn.Linear, "forward", noting)
    dataset = {"type": "Digits", "batch_size": 64, "drop_last": True}
    ending, _ = one_trial(digits(dataset=dataset, epochs=3, replicas=2, optimizer={"params": {"lr": 0.01}}))
    assert threads == {"replica"}
    assert ending.performance["accuracy"] > 0.85
