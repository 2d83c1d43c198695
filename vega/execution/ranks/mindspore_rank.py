"""A rank on MindSpore. Gradients go through MCCL on the CPU and HCCL on Ascend.

All else is small and lives on the host, so it goes through Gloo, which also lets a rank wait for its next job for as
long as it likes.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from vega.execution.ranks.faults import Fault
from vega.execution.ranks.identity import is_msruns_scheduler
from vega.execution.ranks.rank import Meeting, serve
from vega.execution.ranks.torch_rank import TorchCollectives
from vega.execution.supervisor import SIGNAL_BASE

DEVICES_VARIABLE = "VEGA_DEVICE_IDS"  # msrun numbers the devices from 0


class MindSporeCollectives(TorchCollectives):
    def __init__(self, meeting: Meeting) -> None:
        import mindspore as ms
        from mindspore import communication

        from vega.trainer.engines.mindspore.device import use_device

        super().__init__(replace(meeting, use_gpus=False))
        communication.init("hccl" if use_device("NPU" if meeting.use_npus else "CPU") == "Ascend" else "mccl")
        if (joined := (communication.get_rank(), communication.get_group_size())) != (self.rank, self.size):
            raise RuntimeError(f"MindSpore made this rank {joined[0]} of {joined[1]}, not {self.rank} of {self.size}")
        self._all_reduce = ms.ops.AllReduce(ms.ops.ReduceOp.SUM)

    def total(self, tensor: Any) -> Any:
        if self.size == 1:
            return tensor
        self.gather(None)  # the sum is asynchronous, so only this lets the watchdog see who waits for whom
        return self._all_reduce(tensor)


def main() -> None:
    if is_msruns_scheduler():
        return _schedule()
    rank = int(os.environ.setdefault("RANK", os.environ["RANK_ID"]))
    if devices := os.environ.get(DEVICES_VARIABLE):
        os.environ["DEVICE_ID"] = devices.split(",")[rank]
    if child := os.fork():  # msrun would take a minute to tell of a rank's death, and not say whose it was
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.write(1, Fault(rank, "died", status=status).line.encode())
        os._exit(status if status >= 0 else SIGNAL_BASE - status)
    serve(Path(sys.argv[1]), rank, MindSporeCollectives)


def _schedule() -> None:
    """Introduce the ranks to each other. MindSpore stays in this call until they have gone."""
    import mindspore as ms

    ms.set_device("CPU")
    ms.communication.init("mccl")
