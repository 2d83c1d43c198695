"""Fused optimizers must train whatever the plain ones train, to the same result."""

import pytest
import torch
from helpers import digits, performance
from torch import nn

import vega
from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.trainer.parts import build_optimizer, plan_optimizer


class LateStarter(nn.Module):
    """Its second layer gets a gradient only at every third step."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.steps = nn.Linear(64, 10), nn.Linear(64, 10), 0

    def forward(self, images):
        self.steps += self.training
        rows = images.flatten(1)
        return self.always(rows) + (self.sometimes(rows) if self.steps % 3 == 2 else 0)


def optimizer_for(model, kind, **params):
    with raising() as diagnostics:
        part = plan_optimizer(Node.of({"type": kind, "params": params}), diagnostics)
    return build_optimizer(part, model)


@pytest.mark.parametrize(
    ("params", "scheduler"),
    [
        ({"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}, "StepLR"),
        ({"momentum": 0.9, "dampening": 0.5}, "StepLR"),
        ({}, "OneCycleLR"),  # which brings a momentum of its own
    ],
)
def test_sgd_trains_parameters_that_get_gradients_only_sometimes(params, scheduler):
    vega.ClassFactory.register_cls(LateStarter, "network")
    schedule = {"type": scheduler, "params": {"step_size": 1} if scheduler == "StepLR" else {}}
    for folder, more in (("default", {}), ("plain", {"fused": False})):
        optimizer = {"type": "SGD", "params": {"lr": 0.05} | params | more}
        section = digits(desc="LateStarter", optimizer=optimizer, lr_scheduler=schedule, max_train_steps=8)
        performance(section, folder=folder)
    torch.testing.assert_close(*(torch.load(f"{name}/workers/step/1/model_1.pth") for name in ("default", "plain")))


def test_a_skipped_first_step_leaves_no_garbage_in_the_momentum(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, 1e6))  # what free memory may hold
    trained = []
    for more in ({}, {"fused": False}):
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
        optimizer = optimizer_for(model, "SGD", lr=0.1, momentum=0.9, **more)
        for factor in (torch.inf, 1.0, 1.0):
            scaler.scale(model(torch.ones(4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        trained.append(model.state_dict())
    torch.testing.assert_close(*trained)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_an_optimizer_is_fused_only_on_a_device_that_has_the_kernel(kind):
    assert optimizer_for(nn.Linear(2, 2), kind).defaults["fused"]
    assert not optimizer_for(nn.Linear(2, 2, device="meta"), kind).defaults["fused"]
