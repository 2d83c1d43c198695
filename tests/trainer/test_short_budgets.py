"""A training with little time still warms up and anneals, and spends little of that time on checkpoints."""

import time

import pytest
from helpers import digits, one_trial

import vega
from vega.budget.deadline import Deadline
from vega.trainer import loop
from vega.trainer.job import Role
from vega.trainer.timing import Timing


@pytest.mark.parametrize(("batches", "steps"), [(1, 30), (3, 30), (10, 30), (10, 100)])
def test_one_cycle_keeps_its_shape_in_a_fiftieth_of_its_steps(monkeypatch, batches, steps):
    rates = []

    @vega.ClassFactory.register("trainer.callback")
    class Rates(vega.Callback):
        def after_train_step(self, index, logs):
            groups = self.trainer.optimizer.param_groups
            assert groups[-1]["lr"] == pytest.approx(0.1 * logs["lr"])
            rates.append(logs["lr"] / 0.001)

    monkeypatch.setattr(time, "monotonic", lambda: float(len(rates)))  # a second for each step
    length = {"epochs": 50 * steps // batches, "max_train_steps": batches, "refit": True, "save_checkpoint": False}
    section = digits(lr_scheduler="OneCycleLR", layer_lr_ratio=0.1, callbacks="Rates", **length)
    one_trial(section, time_limit=Deadline(seconds=steps, expected=Timing(train=batches)))
    assert steps - 2 <= len(rates) <= steps
    assert rates[0] == pytest.approx(0.04)
    assert max(rates) > 0.98
    assert 0.25 < rates.index(max(rates)) / steps < 0.42
    assert 0.42 < sum(rates) / steps < 0.52  # a half, without a budget
    assert rates[-2] < 0.05
    assert rates[-1] < 0.001


@pytest.mark.parametrize(
    ("role", "is_limited", "saved"),
    [(Role.TRAIN, True, [0, 4, 5]), (Role.TRAIN, False, [*range(6)]), (Role.SEARCH, True, [*range(6)])],
)
def test_short_epochs_under_a_time_limit_do_not_each_get_a_checkpoint(monkeypatch, role, is_limited, saved):
    clock, epochs = [0.0], []

    def save(epoch, *_):
        epochs.append(epoch)
        clock[0] += 1

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(loop, "save_checkpoint", save)
    limit = Deadline(seconds=1000, expected=Timing(train=10)) if is_limited else None
    section = digits(epochs=6, max_train_steps=1, with_valid=False)
    one_trial(section, role, time_limit=limit, on_epoch=lambda epoch: clock.__setitem__(0, clock[0] + 10))
    assert epochs == saved
