import copy
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from vega import ClassFactory

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# One thread a process: tests run side by side, and exact results need a fixed count.
os.environ["OMP_NUM_THREADS"] = "1"
_HUB_HOME = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")  # noqa: PTH111
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder, registry and plug-in modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", _HUB_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for table in ("__registry__", "_deferred"):
        monkeypatch.setattr(ClassFactory, table, {k: copy.copy(v) for k, v in getattr(ClassFactory, table).items()})
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def inline(monkeypatch):
    """Run the trials of `vega.run` in the test's own process, which saves each step the start of a worker.

    It is for tests whose subject is neither workers nor time. Ranks and Ray still start their own processes.
    """
    from contextlib import closing

    from vega.execution import placement
    from vega.execution.worker import InlineExecutor, JobRunner

    monkeypatch.setattr(
        placement, "_open_pool", lambda _, step_plan: closing(InlineExecutor(JobRunner(step_plan.setup)))
    )
