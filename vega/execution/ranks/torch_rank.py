"""A rank on torch.distributed: Gloo on the CPU, NCCL on CUDA."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from vega.execution.ranks.faults import engine_seconds
from vega.execution.ranks.rank import Meeting, serve
from vega.execution.ranks.signing import SignedCollectives

_JOIN_SECONDS = 300
_IDLE_PATIENCE = timedelta(days=20)  # for the next job. Within a job, the driver finds a hang long before


class TorchCollectives(SignedCollectives):
    def __init__(self, meeting: Meeting) -> None:
        import torch
        from torch import distributed

        super().__init__(int(os.environ["RANK"]), meeting.size, meeting.secret)
        self._engine = distributed
        on_gpu = meeting.use_gpus and torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if meeting.store and meeting.driver:
            port, prefix = meeting.store
            store: Any = distributed.PrefixStore(
                prefix, distributed.TCPStore(meeting.driver, port, timeout=timedelta(seconds=_JOIN_SECONDS))
            )
        else:
            store = distributed.FileStore(f"{meeting.socket}.store", meeting.size)
        timeout = min(timedelta(seconds=engine_seconds(meeting.patience)), _IDLE_PATIENCE)
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=self.rank, world_size=self.size, timeout=timeout
        )
        self._for_values = distributed.new_group(backend="gloo", timeout=_IDLE_PATIENCE)

    def _gather_bytes(self, own: Any) -> list[Any]:
        each = [own.new_empty(own.shape) for _ in range(self.size)]
        self._engine.all_gather(each, own, self._for_values)
        return each

    def _broadcast_bytes(self, tensor: Any) -> None:
        self._engine.broadcast(tensor, 0, self._for_values)

    def broadcast(self, tensor: Any) -> None:
        self._engine.broadcast(tensor, 0)

    def add_up(self, tensor: Any) -> Callable[[], object]:
        wait: Callable[[], object] = self._engine.all_reduce(tensor, async_op=True).wait
        return wait

    def begun(self) -> dict[str, int]:
        # torch has no public way to list its groups, or to ask how far one has got.
        groups: dict[Any, Any] = self._engine.distributed_c10d._world.pg_names.copy()
        counts = {}
        for group, name in groups.items():
            with suppress(RuntimeError):  # a plug-in's group may be on a back end that keeps no count
                counts[name] = group._get_sequence_number_for_group()
        return counts


def main() -> None:
    serve(Path(sys.argv[1]), int(os.environ["RANK"]), TorchCollectives)
