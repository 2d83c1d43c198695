"""Which rank the driver takes for hung, and when. The real engines are tried in test_distributed.py."""

import pytest

from vega.execution.ranks import faults
from vega.execution.ranks.faults import Fault, HangDetector, Heartbeat

TIMEOUT = 6


def stands(begun, waiting=False, stepping=True, since=0):
    return lambda now: Heartbeat(begun, now - since, now - since, waiting, stepping)


def moves(begun):
    return lambda now: Heartbeat(begun, now, 0, False, True)


def freezes(begun):
    return lambda now: Heartbeat(begun, 0, 0, True, True) if now == 1 else None


def verdict(monkeypatch, *ranks):
    """Return the second at which a fault is found, with its rank and first words. Each rank is a function of time."""
    now = 0
    monkeypatch.setattr(faults, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now)}))
    finder = HangDetector(len(ranks), TIMEOUT)
    while (now := now + 1) < 200 * TIMEOUT:
        for number, rank in enumerate(ranks):
            if heartbeat := rank(now):
                finder.hear(Fault.in_line(Fault(number, "heartbeat", heartbeat=heartbeat).line.strip()))
        if fault := finder.hang():
            return now, fault.rank, fault.error.partition(":")[0]
    return None


CASES = {
    "a rank hangs": ([stands({"ours": 5}, True), stands({"ours": 4})], (6, 1, "it hung")),
    "the host of the waiting rank is blocked outside the collective, as under NCCL": (
        [stands({"0": 8}), stands({"0": 9})],
        (6, 0, "it hung"),
    ),
    "in a mesh, rank 0 waits for rank 1, which waits for rank 2": (
        [stands({"a": 3}), stands({"a": 2, "b": 7}), stands({"b": 6})],
        (6, 2, "it hung"),
    ),
    "a rank is frozen inside a collective": ([stands({"ours": 5}, True), freezes({"ours": 5})], (6, 1, "it hung")),
    "before the first step": (
        [stands({"ours": 2}, True, stepping=False), stands({"ours": 1}, stepping=False)],
        (60, 1, "it hung"),
    ),
    "the ranks were idle for days before this job": (
        [stands({"ours": 1}), stands({"ours": 2}, True, since=-500_000)],
        (6, 0, "it hung"),
    ),
    "rank 0 goes on working": ([moves({"ours": 4}), stands({"ours": 5}, True)], (600, 0, "it kept working alone")),
    "the ranks are in different collectives": (
        [stands({"0": 2, "1": 1}, True), stands({"0": 1, "1": 2}, True)],
        (6, 0, "all ranks waited for each other"),
    ),
    "all ranks are in one long call": ([stands({"ours": 5}), stands({"ours": 5})], None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rank_has_hung_only_if_it_is_waited_for_and_stands_still(case, monkeypatch):
    ranks, expected = CASES[case]
    assert verdict(monkeypatch, *ranks) == expected


def test_an_engine_gives_up_only_after_the_driver_could_name_the_rank():
    assert 100 * 60 < faults.engine_timeout(60) < 2 * 3600
