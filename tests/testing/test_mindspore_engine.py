"""The MindSpore engine under `EngineContract`."""

import pytest
from on_mindspore import MARKS, ms  # noqa: F401

from vega.testing.engines import EngineContract

pytestmark = [*MARKS, pytest.mark.usefixtures("ms")]


class TestMindSpore(EngineContract):
    trainer = {"backend": "mindspore", "execute_mode": "pynative"}
