"""A rank on torch.distributed: Gloo on the CPU, NCCL on CUDA."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from vega.trainer.collectives import Collectives, Value
from vega.workers.ranks.rank import Meeting, serve

_JOIN_SECONDS = 300
_ENGINE_PATIENCE = timedelta(days=1)  # our own watchdog comes first, and can tell who is to blame


class TorchCollectives(Collectives):
    def __init__(self, meeting: Meeting) -> None:
        import torch
        from torch import distributed

        self._engine, self.rank, self.size = distributed, int(os.environ["RANK"]), meeting.size
        on_gpu = meeting.use_gpus and torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if meeting.store:
            host, port, prefix = meeting.store
            store: Any = distributed.PrefixStore(
                prefix, distributed.TCPStore(host, port, timeout=timedelta(seconds=_JOIN_SECONDS))
            )
        else:
            store = distributed.FileStore(f"{meeting.socket}.store", meeting.size)
        backend = "nccl" if on_gpu else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=_ENGINE_PATIENCE
        )
        self._for_objects = distributed.new_group(backend="gloo", timeout=_ENGINE_PATIENCE) if on_gpu else None

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        self._engine.all_gather_object(values, value, self._for_objects)
        return values

    def agree(self, value: Value) -> Value:
        values = [value]
        self._engine.broadcast_object_list(values, 0, self._for_objects)
        return values[0]

    def broadcast(self, tensor: Any) -> None:
        self._engine.broadcast(tensor, 0)

    def add_up(self, tensor: Any) -> Callable[[], object]:
        wait: Callable[[], object] = self._engine.all_reduce(tensor, async_op=True).wait
        return wait


def main() -> None:
    serve(Path(sys.argv[1]), int(os.environ["RANK"]), TorchCollectives)
