"""The torch engine under `EngineContract`."""

import pytest

from vega.testing.engines import EngineContract
from vega.trainer.engines.torch.engine import TorchEngine


class TestTorch(EngineContract):
    pass


def test_the_suite_fails_an_engine_that_forgets_its_optimizer(monkeypatch):
    monkeypatch.setattr(TorchEngine, "optimizer_state", lambda engine: {})
    with pytest.raises(AssertionError, match="must hold all that it needs"):
        EngineContract().test_another_engine_goes_on_from_its_state()
