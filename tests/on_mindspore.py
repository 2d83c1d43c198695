"""What the tests share that run in MindSpore's own environment."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

import pytest
from helpers import needs
from hosts import QUIET, needs_namespaces

MARKS = [pytest.mark.slow, pytest.mark.mindspore]
_CLONE_NEWNET = 0x40000000


@pytest.fixture
def ms(monkeypatch):
    """MindSpore, for a test that has only loopback, as has all that it starts."""
    needs(importlib.util.find_spec("mindspore"), "MindSpore")
    needs_namespaces()
    for setting in QUIET[1:]:
        monkeypatch.setenv(*setting.split("="))
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open("rb") as outer:
        assert libc.unshare(_CLONE_NEWNET) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            from vega.trainer.engines.mindspore.device import use_device

            use_device("CPU")
            yield importlib.import_module("mindspore")
        finally:
            assert libc.setns(outer.fileno(), _CLONE_NEWNET) == 0


def largest_difference(ours, theirs):
    assert ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours if "num_batches" not in name)
