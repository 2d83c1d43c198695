"""The blocks of the manual that need MindSpore. `doc_blocks.py` says how they are run."""

import pytest
from doc_blocks import BLOCKS, prepare, run_block
from on_mindspore import MARKS, ms  # noqa: F401

pytestmark = [*MARKS, pytest.mark.usefixtures("ms", "inline")]


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.suite in ("mindspore", "ascend")], ids=str)
def test_a_block_runs_on_mindspore(block):
    if block.suite == "ascend":
        prepare(block)  # Without the device, it can only be checked.
    else:
        run_block(block)
