import shutil
import time
from dataclasses import fields

import pytest
import torch
from helpers import TINY, digits, needs, one_trial
from torch import nn

from vega import ClassFactory, ClassType
from vega.budget.deadline import Deadline
from vega.config.node import Node
from vega.errors import TrialFailed
from vega.networks.weights import read_tensors
from vega.trainer.engines.torch import speed
from vega.trainer.engines.torch.speed import Speed
from vega.trainer.settings import TrainerSettings
from vega.trainer.timing import Timing

CPU = torch.device("cpu")
AMPLE = Deadline(seconds=1e6, expected=Timing())


class Picky(nn.Module):
    """It is slow in one precision, and notes in which it has trained."""

    slow_in_bf16, seen = True, []

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Linear(64, 10))

    def forward(self, images):
        if self.training:
            Picky.seen.append(is_bf16 := torch.is_autocast_enabled("cpu"))
            time.sleep(0.02 * (is_bf16 == self.slow_in_bf16))
        return self.layers(images)


@pytest.fixture(autouse=True)
def _with_bf16(monkeypatch):
    monkeypatch.setattr(speed, "has_bf16", lambda device: True)  # torch emulates it elsewhere
    monkeypatch.setattr(Picky, "seen", [])
    ClassFactory.register_cls(Picky, ClassType.NETWORK)


def speed_of(**keys):
    nodes = [field.name for field in fields(TrainerSettings) if field.type is Node]
    return Speed(TrainerSettings(**dict.fromkeys(nodes, Node()), **keys), CPU)


@pytest.mark.parametrize("slow_in_bf16", [True, False])
def test_auto_takes_the_faster_precision_and_timing_changes_no_result(slow_in_bf16, monkeypatch):
    monkeypatch.setattr(speed, "_STEPS_TO_REPAY_TIMING", 4)
    monkeypatch.setattr(Picky, "slow_in_bf16", slow_in_bf16)

    def trained(folder, use_amp):
        section = digits(desc={"type": "Picky"}, epochs=2, max_train_steps=2, use_amp=use_amp)
        return one_trial(section, folder=folder, time_limit=AMPLE)[0].performance

    assert trained("auto", "auto") == trained("fixed", False if slow_in_bf16 else "bf16")
    assert len(Picky.seen) == 8 + 4 + 4


@pytest.mark.parametrize(("steps", "seconds"), [(199, 1e6), (10**6, 1.0), (10**6, float("inf"))])
def test_a_short_training_and_one_without_a_deadline_take_bf16_without_comparing(steps, seconds):
    (chosen := speed_of(use_amp="auto")).choose(Picky(), torch.rand(4, 64), steps, seconds)
    assert (chosen.precision, False in Picky.seen) == (torch.bfloat16, False)


def test_a_resume_keeps_the_choice_though_timing_would_now_make_another(monkeypatch):
    monkeypatch.setattr(speed, "_STEPS_TO_REPAY_TIMING", 4)
    section = digits(desc={"type": "Picky"}, epochs=2, max_train_steps=2, use_amp="auto")
    _, history = one_trial(section, pause_at=1, time_limit=AMPLE)
    monkeypatch.setattr(Picky, "slow_in_bf16", False)
    Picky.seen.clear()
    one_trial(section, attempt=2, history=history, time_limit=AMPLE)
    assert Picky.seen == [False, False]


class Areal(nn.Module):
    """Its time goes with the area of its images, whose sides it notes."""

    sides, is_rigid = [], False

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 10)

    def forward(self, images):
        if self.training:
            Areal.sides.append(images.shape[2])
            time.sleep(images.shape[2] ** 2 / 3000)
        return self.fc((images if self.is_rigid else nn.functional.adaptive_avg_pool2d(images, 8)).flatten(1))


@pytest.mark.parametrize(
    ("seconds", "is_rigid", "resizes"), [(1000, False, True), (1000, True, False), (10**8, False, False)]
)
def test_auto_resizes_if_time_is_short_and_the_network_takes_smaller_images(seconds, is_rigid, resizes, monkeypatch):
    monkeypatch.setattr(Areal, "is_rigid", is_rigid)
    (chosen := speed_of(progressive_resizing="auto")).choose(Areal(), torch.rand(2, 1, 8, 8), 10**6, seconds, True)
    (resumed := speed_of(progressive_resizing="auto")).load_state_dict(chosen.state_dict())
    assert resumed.resizes == resizes


def test_images_grow_with_the_schedule_also_over_a_resume_and_when_a_budget_shortens_it(monkeypatch):
    monkeypatch.setattr(Areal, "sides", [])
    ClassFactory.register_cls(Areal, ClassType.NETWORK)
    section = digits(desc={"type": "Areal"}, epochs=4, max_train_steps=2, progressive_resizing=True)
    _, history = one_trial(section, pause_at=3)
    one_trial(section, attempt=2, history=history)
    assert Areal.sides == [6, 6, 6, 6, 7, 7, 8, 8]
    Areal.sides.clear()
    one_trial(section, folder="shorter", most_epochs=2)
    assert Areal.sides == [6, 6, 7, 8]


def test_rows_cannot_be_resized():
    with pytest.raises(TrialFailed, match="needs images"):
        speed_of(progressive_resizing=True).resized(torch.rand(2, 4), torch.zeros(2), 0.0)


def test_without_a_working_compiler_auto_goes_on_and_true_says_why(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_with(model, backend=broken))
    (chosen := speed_of(compile="auto")).choose(nn.Linear(4, 4), torch.rand(2, 4), 10**12, float("inf"))
    assert not chosen.compiles
    assert "set trainer.compile to auto or false" in one_trial(digits(max_train_steps=1, compile=True))[0].error


@pytest.mark.slow
def test_a_compiled_training_gives_the_eager_ones_weights_under_their_own_names(tmp_path):
    needs(shutil.which("g++"), "a C++ compiler")
    counters = pytest.importorskip("torch._dynamo.utils").counters
    counters.clear()
    for name, compiles in (("eager", False), ("compiled", True)):
        sgd = {"type": "SGD", "params": {"lr": 0.001}}
        one_trial(digits(desc=TINY, optimizer=sgd, compile=compiles), folder=name)  # its last batch is shorter
    assert counters["stats"]["unique_graphs"] == 1
    eager, compiled = (read_tensors(next((tmp_path / name).rglob("model_*.pth"))) for name in ("eager", "compiled"))
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-4)
