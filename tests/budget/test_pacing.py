"""A training that is shortened still runs through its whole schedule."""

import time

import pytest
import torch
from helpers import digits, one_trial

import vega
from vega.budget.deadline import Deadline
from vega.trainer.job import Probe, Role
from vega.trainer.timing import Timing

SCHEDULES = [
    "OneCycleLR",
    {"type": "OneCycleLR", "params": {"total_steps": 400}},
    {"type": "CosineAnnealingLR", "params": {"T_max": 40}},
    {"type": "CosineAnnealingLR", "by_epoch": False},
    {"type": "MultiStepLR", "params": {"milestones": [20, 35], "gamma": 0.1}},
    {"type": "WarmupScheduler", "params": {"warmup_iters": 30, "after_scheduler_config": "CosineAnnealingLR"}},
]


@pytest.fixture
def rates(monkeypatch):
    """Each step's learning rate. The clock stands still, but for a second in each step, or three after 30 of them."""
    seen, clock = [], [0.0]

    @vega.ClassFactory.register("trainer.callback")
    class Rates(vega.Callback):
        def after_train_step(self, index, logs):
            seen.append(logs["lr"])
            clock[0] += 3 if self.trainer.config.get("slows") and len(seen) > 30 else 1
            clock[0] += 25 * (bool(self.trainer.config.get("stalls")) and len(seen) == 60)

        def before_valid(self, logs):
            clock[0] += self.trainer.config.get("validation_seconds", 0)

        trainer_keys = ("slows", "stalls", "validation_seconds")

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    return seen


def section(schedule="OneCycleLR", **settings):
    return digits(**{"epochs": 40, "max_train_steps": 10, "lr_scheduler": schedule, "callbacks": "Rates"} | settings)


def allowed(seconds):
    return Deadline(seconds=seconds, expected=Timing(train=10))


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize(("job", "steps"), [({"time_limit": allowed(55)}, 55), ({"most_epochs": 4}, 40)])
def test_the_whole_schedule_is_run_through(rates, schedule, job, steps):
    ending, epochs = one_trial(section(schedule), **job)
    assert "test_accuracy" in ending.performance
    assert len(rates) == pytest.approx(steps, abs=1)
    assert len(epochs) == -(-len(rates) // 10)
    assert max(rates) == pytest.approx(0.001, rel=0.05)
    assert rates[-1] <= 0.0101 * max(rates) < rates[len(rates) // 3] / 10


@pytest.mark.parametrize("schedule", ["OneCycleLR", {"type": "CyclicLR", "params": {"base_lr": 1e-5}}], ids=str)
def test_skipped_steps_are_leapt_over_to_the_rates_that_stepping_gives(rates, monkeypatch, schedule):
    name = schedule if isinstance(schedule, str) else schedule["type"]
    leaping, calls = getattr(torch.optim.lr_scheduler, name), []
    step = leaping.step
    monkeypatch.setattr(leaping, "step", lambda self: calls.append(step(self)))
    one_trial(section(schedule, epochs=500), most_epochs=2, folder="leaping")
    leaps = len(calls)

    @vega.ClassFactory.register("trainer.lr_scheduler")
    class Stepping(leaping):
        pass

    own = {"type": "Stepping", "by_epoch": False, "params": {} if isinstance(schedule, str) else schedule["params"]}
    one_trial(section(own, epochs=500), most_epochs=2)
    assert leaps < 600
    assert len(calls) - leaps > 4900
    assert rates[:20] == rates[20:]


def test_it_speeds_up_when_the_machine_slows_down(rates):
    one_trial(section(slows=True), time_limit=allowed(90))
    assert 86 <= time.monotonic() <= 92
    assert rates[-1] < 0.001 * max(rates)


@pytest.mark.parametrize("seconds", [200, 210, 220])
def test_validation_that_takes_longer_than_foreseen_is_reserved_for(rates, seconds):
    one_trial(section(validation_seconds=20), time_limit=Deadline(seconds=seconds, expected=Timing(train=10, valid=1)))
    assert seconds - 40 < time.monotonic() <= seconds
    assert rates[-1] < 0.001 * max(rates)


def test_a_short_stall_does_not_end_it_early(rates):
    one_trial(section(stalls=True), time_limit=Deadline(seconds=300, expected=Timing(train=10, ending=8)))
    assert 270 < time.monotonic() < 300
    assert rates[150] > 0.3 * max(rates)


def test_with_time_enough_nothing_changes(rates):
    plain, _ = one_trial(section(epochs=3), folder="plain")
    assert one_trial(section(epochs=3), time_limit=allowed(1000))[0] == plain
    assert rates[:30] == rates[30:]


def test_a_shortened_trial_that_pauses_equals_one_that_does_not(rates):
    cosine = section({"type": "CosineAnnealingLR", "by_epoch": False})
    whole, _ = one_trial(cosine, Role.SEARCH, folder="whole", most_epochs=3)
    _, first = one_trial(cosine, Role.SEARCH, most_epochs=3, pause_at=1)
    assert one_trial(cosine, Role.SEARCH, most_epochs=3, attempt=2, history=first)[0] == whole
    assert rates[:30] == rates[30:]


def test_a_subclass_with_its_own_loop_is_paced_and_probed(rates):
    @vega.ClassFactory.register("trainer")
    class Own(vega.Trainer):
        def _train_epoch(self):
            for inputs, target in self.train_loader:
                self.optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.model(inputs), target).backward()
                self.callbacks.fire("after_train_step", 0, {"lr": self.optimizer.param_groups[0]["lr"]})
                self.optimizer.step()
                self.lr_scheduler.step()

    own = section(type="Own", max_train_steps=None)
    one_trial(own, time_limit=Deadline(seconds=100, expected=Timing(train=40)))
    assert (len(rates), rates[-1]) == (pytest.approx(100, abs=1), pytest.approx(0, abs=1e-6))
    rates.clear()
    ending, _ = one_trial(own, folder="probe", probe=Probe(seconds=3, patience=9))
    assert (len(rates), ending.timing.train) == (5, 40)  # 40 batches of a second, from 3 after the warm-up


@pytest.fixture
def function_epochs(monkeypatch):
    """Each epoch's `total_epochs` in a function trainer, on a clock that moves by `seconds[epoch]` or else by one."""
    seen, clock = [], [0.0]

    @vega.ClassFactory.register("trainer")
    def fit(trial, seconds=(), counts_itself=False):
        for epoch in range(100) if counts_itself else trial.epochs:
            seen.append(trial.total_epochs)
            clock[0] += seconds[epoch] if epoch < len(seconds) else 1
            trial.report(epoch, accuracy=epoch)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    return seen


def function_within(limit, **settings):
    trainer = {"type": "fit", "epochs": 100, **settings}
    return one_trial({"trainer": trainer}, time_limit=Deadline(seconds=limit, expected=Timing(train=1)))


def test_a_function_knows_its_lowered_length_from_the_start(function_epochs):
    function_within(30)
    assert function_epochs == [29] * 29


@pytest.mark.parametrize("counts_itself", [False, True])
def test_a_function_that_slows_down_still_ends_in_time(function_epochs, counts_itself):
    ending, epochs = function_within(30, seconds=[1] * 10 + [3] * 90, counts_itself=counts_itself)
    assert 26 < time.monotonic() <= 30
    assert (ending.paused, ending.performance["accuracy"]) == (False, max(epochs))


def test_one_slow_epoch_does_not_decide_a_functions_length(function_epochs):
    function_within(60, seconds=[1, 1, 5])
    assert len(function_epochs) > 40  # at five seconds each, there would be time for 13


def test_the_folds_share_what_is_left():
    limit = allowed(90)
    assert [limit.for_fold(0, 3).seconds, limit.for_fold(40, 2).seconds, limit.after(10).seconds] == [30, 25, 80]


def test_a_search_on_shared_weights_leaves_time_to_train_and_to_save_what_it_keeps():
    limit = allowed(90)
    assert [limit.allows_generation(elapsed=50, spent=spent) for spent in (14, 16)] == [True, False]
    assert [limit.allows_scoring(elapsed=80, each=2, kept=kept) for kept in (3, 4)] == [True, False]
