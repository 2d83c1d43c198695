"""The programs that ranks run, and their collectives, on torch.distributed and on MindSpore."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vega.execution.ranks.faults import Fault, engine_timeout
from vega.execution.ranks.identity import DEVICES_VARIABLE, GroupSpec, is_msruns_scheduler
from vega.execution.ranks.rank import serve
from vega.execution.ranks.signing import SignedCollectives
from vega.execution.supervisor import SIGNAL_BASE

if TYPE_CHECKING:
    from torch import Tensor

_JOIN_TIMEOUT = timedelta(seconds=300)
_IDLE_PATIENCE = timedelta(days=20)  # for the next job. Within a job, the driver finds a hang long before


class TorchCollectives(SignedCollectives):
    """Joins this process to its group through torch.distributed: Gloo on the CPU, and NCCL on CUDA."""

    def __init__(self, spec: GroupSpec) -> None:
        import torch
        from torch import distributed

        super().__init__(int(os.environ["RANK"]), spec.size, spec.secret)
        self._engine = distributed
        on_gpu = spec.use_gpus and torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        store: distributed.Store
        if spec.store and spec.driver:
            port, prefix = spec.store
            store = distributed.PrefixStore(prefix, distributed.TCPStore(spec.driver, port, timeout=_JOIN_TIMEOUT))
        else:
            store = distributed.FileStore(f"{spec.socket}.store", spec.size)
        timeout = min(timedelta(seconds=engine_timeout(spec.patience)), _IDLE_PATIENCE)
        backend = "nccl" if on_gpu else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        self._for_values = distributed.new_group(backend="gloo", timeout=_IDLE_PATIENCE)

    def _gather_bytes(self, own: "Tensor") -> list["Tensor"]:
        each = [own.new_empty(own.shape) for _ in range(self.size)]
        self._engine.all_gather(each, own, self._for_values)
        return each

    def _broadcast_bytes(self, tensor: "Tensor") -> None:
        self._engine.broadcast(tensor, 0, self._for_values)

    def broadcast(self, tensor: "Tensor") -> None:
        self._engine.broadcast(tensor, 0)

    def add_up(self, tensor: "Tensor") -> Callable[[], object]:
        wait: Callable[[], object] = self._engine.all_reduce(tensor, async_op=True).wait
        return wait

    def begun(self) -> dict[str, int]:
        # torch has no public way to list its groups, or to ask how far one has got.
        groups: dict[Any, str] = dict(self._engine.distributed_c10d._world.pg_names)
        counts = {}
        for group, name in groups.items():
            with suppress(RuntimeError):  # a plug-in's group may be on a back end that keeps no count
                counts[name] = group._get_sequence_number_for_group()
        return counts


class MindSporeCollectives(TorchCollectives):
    """All-reduces gradients through MindSpore: MCCL on the CPU, and HCCL on Ascend.

    All else is small and lives on the host, so it goes through Gloo, which also lets a rank wait for its next job for
    as long as it likes.
    """

    def __init__(self, spec: GroupSpec) -> None:
        import mindspore as ms
        from mindspore import communication

        from vega.trainer.engines.mindspore.device import use_device

        super().__init__(replace(spec, use_gpus=False))
        communication.init("hccl" if use_device("NPU" if spec.use_npus else "CPU") == "Ascend" else "mccl")
        if (joined := (communication.get_rank(), communication.get_group_size())) != (self.rank, self.size):
            raise RuntimeError(f"MindSpore made this rank {joined[0]} of {joined[1]}, not {self.rank} of {self.size}")
        self._all_reduce = ms.ops.AllReduce(ms.ops.ReduceOp.SUM)

    def total(self, tensor: Any) -> Any:
        if self.size == 1:
            return tensor
        self.gather(None)  # the all-reduce is asynchronous, so only this shows the watchdog who waits for whom
        return self._all_reduce(tensor)


def torch_main() -> None:
    """Run this process as a torch rank, starting from the snapshot file in its first command-line argument."""
    serve(Path(sys.argv[1]), int(os.environ["RANK"]), TorchCollectives)


def mindspore_main() -> None:
    """Run this process as a MindSpore rank, or as the ranks' rendezvous scheduler, as the environment says."""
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
    """Run MindSpore's scheduler, the ranks' rendezvous. The call blocks until the ranks have exited."""
    import mindspore as ms

    ms.set_device("CPU")
    ms.communication.init("mccl")
