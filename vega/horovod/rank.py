"""A rank on Horovod: `python -m vega.horovod.rank --cf_file SNAPSHOT`."""

import argparse
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vega.quick_start import hurry
from vega.trainer.collectives import Collectives, Value
from vega.workers.ranks.rank import Meeting, serve
from vega.workers.resources import usable_cores

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")  # a platform may launch through MPI


class HorovodCollectives(Collectives):
    def __init__(self, meeting: Meeting) -> None:
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(meeting.patience * 20 + 300)))
        import horovod.torch as engine
        import torch

        engine.init()
        self._engine, self.rank, self.size = engine, engine.rank(), engine.size()
        self._calls, self._open = itertools.count(), 0
        if self.size != meeting.size:
            raise RuntimeError(f"the launcher started {self.size} ranks, not {meeting.size}")
        if meeting.use_gpus and torch.cuda.is_available():
            torch.cuda.set_device(engine.local_rank())
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(meeting.threads or max(1, usable_cores() // engine.local_size()))

    def gather(self, value: Value) -> list[Value]:
        return list(self._engine.allgather_object(value, name=f"gather{next(self._calls)}"))

    def agree(self, value: Value) -> Value:
        agreed: Value = self._engine.broadcast_object(value, name=f"agree{next(self._calls)}")
        return agreed

    def broadcast(self, tensor: Any) -> None:
        self._engine.broadcast_(tensor, 0, name=f"broadcast{next(self._calls)}")

    def add_up(self, tensor: Any) -> Callable[[], object]:
        # A name that comes again lets Horovod skip its negotiation.
        self._open += 1
        handle = self._engine.allreduce_async_(tensor, op=self._engine.Sum, name=f"sum{self._open}")

        def wait() -> None:
            self._engine.synchronize(handle)
            self._open -= 1

        return wait


def main() -> None:
    hurry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cf_file", type=Path, required=True)
    parser.add_argument(
        "--remove", action="store_true", help="remove the snapshot and its folder once all ranks have met"
    )
    options = parser.parse_args()

    def join(meeting: Meeting) -> Collectives:
        ranks = HorovodCollectives(meeting)
        if options.remove:
            with suppress(OSError):
                options.cf_file.unlink()
                options.cf_file.parent.rmdir()
        return ranks

    serve(options.cf_file, next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0), join)


if __name__ == "__main__":
    main()
