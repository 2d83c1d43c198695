"""Timing networks: on this host while other trials wait, and on a device."""

import fcntl
import threading
import time
from pathlib import Path

import pytest
from helpers import digits, digits_search, lines, performance, run, step_problems, trials, wait_until, write

from vega import ClassFactory, ClassType
from vega.trainer import latency
from vega.trainer.latency import TimingLock

WIDTHS = [{"key": "network.widths", "type": "ORDINAL", "range": [2, 4, 8, 16]}]
BOARD = """
@ClassFactory.register(ClassType.DEVICE_EVALUATOR)
class Board:
    def __init__(self, per_channel: float):
        self.per_channel = per_channel

    def evaluate(self, model, inputs):
        assert not model.training and len(model(inputs)) == 1
        return {"latency": self.per_channel * len(next(model.parameters())), "energy": 7}
"""


def test_warm_up_and_outliers_do_not_count(monkeypatch):
    durations, clock = iter([5.0, 5.0, *[0.002, 0.002, 0.002, 9.0, 0.002]]), [0.0]
    monkeypatch.setattr(latency.time, "perf_counter", lambda: clock[0])
    assert latency.median_milliseconds(lambda: clock.append(clock.pop() + next(durations))) == pytest.approx(2)


def test_workers_stand_still_while_any_one_is_alone():
    steps, moved, stop = [], [], threading.Event()

    def work(number):
        timing_lock = TimingLock(Path("temp").absolute())
        with timing_lock.working():
            while not stop.is_set():
                steps.append(number)
                timing_lock.give_way()
                if steps.count(number) % 20 == 0:
                    with timing_lock.alone():
                        before = len(steps)
                        time.sleep(0.005)
                        moved.append(len(steps) - before)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: len(moved) >= 12 and len(set(steps)) == 3)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert set(moved) == {0}


@pytest.mark.slow
def test_no_trial_takes_a_step_while_another_is_timed():
    code = """
    import torch

    @ClassFactory.register(ClassType.NETWORK)
    class Watched(torch.nn.Linear):
        def __init__(self, widths):
            super().__init__(64, 10)

        def forward(self, images):
            log("passes", os.getpid(), "timed" if len(images) == 3 else "other")
            time.sleep(0.001)
            return super().forward(images.flatten(1))
    """
    step = digits_search(WIDTHS, trials=4, objectives="latency", desc={"type": "Watched"}, epochs=8)
    write(code, search=step | {"evaluator": {"host_evaluator": {"latency_batch_size": 3}}})
    run(workers=2)
    passes = lines("passes")
    spells = [line for line, before in zip(passes, ["", *passes], strict=False) if "timed" in line and line != before]
    assert (len(spells), len({line.split()[0] for line in spells})) == (4, 2)


@pytest.mark.slow
def test_a_device_evaluator_gives_objectives_and_a_quota():
    step = digits_search(WIDTHS, trials=4, objectives="device_latency", max_train_steps=1)
    host = {"latency_batch_size": 1, "evaluate_latency": False}
    step["evaluator"] = {"device_evaluator": {"type": "Board", "per_channel": 0.5}, "host_evaluator": host}
    write(BOARD, {"quota": "device_latency in [2, 4]"}, search=step)
    assert run().best_hps == {"network.widths": 4}
    found = sorted((t["performance"]["device_latency"], t["performance"]["device_energy"]) for t in trials())
    assert found == [(2, 7), (4, 7)]


def test_a_device_evaluator_must_give_a_latency():
    @ClassFactory.register(ClassType.DEVICE_EVALUATOR)
    class Silent:
        def evaluate(self, model, inputs):
            pass

    with pytest.raises(AssertionError, match=r"Silent\.evaluate must return milliseconds"):
        performance(digits(max_train_steps=1) | {"evaluator": {"device_evaluator": "Silent"}})


def test_vegas_evaluation_service_is_refused_by_name():
    step = digits() | {"evaluator": {"device_evaluator": {"type": "DeviceEvaluator", "hardware": "Davinci"}}}
    assert "use a registered class of your own" in step_problems(step)


@pytest.mark.parametrize("asked", [False, True])
def test_no_lock_is_taken_unless_a_timing_is_asked_for(asked, monkeypatch):
    locks, flock = [], fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: (locks.append(arguments), flock(*arguments)))
    performance(digits(max_train_steps=5, calc_latency=asked))
    assert len(locks) >= 5 if asked else not locks
