"""The benchmarks keep running. Their figures are never asserted here."""

from pathlib import Path

import pytest
from helpers import ROOT, command, write_idx

pytestmark = pytest.mark.slow


def benchmark(name, *flags):
    done = command("python", ROOT / "benchmarks" / name, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_few_seeded_kills():
    assert "faults: none" in benchmark("crash_run.py", "--kills=8", "--seed=1")


def test_trial_overhead():
    assert "ours / Optuna's" in benchmark("trial_overhead.py", "--trials=200", "--optuna-trials=5", "--rounds=1")


def test_throughput():
    write_idx("idx", train=700)
    flags = [f"--data={Path('idx').absolute()}", "--network=6k", "--steps=2", "--epochs=1", "--rounds=1"]
    assert "hand-tuned" in benchmark("throughput.py", *flags)
