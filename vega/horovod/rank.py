"""A rank on Horovod: `python -m vega.horovod.rank --cf_file SNAPSHOT`."""

import argparse
import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vega.errors import RunFailed
from vega.execution.ranks.faults import engine_seconds
from vega.execution.ranks.identity import confine_engines, is_loopback, resolve
from vega.execution.ranks.rank import Meeting, serve
from vega.execution.ranks.signing import SignedCollectives
from vega.execution.resources import usable_cores
from vega.horovod.install import MENDED
from vega.horovod.start import client_settings
from vega.quick_start import hurry
from vega.trainer.distribution import Collectives

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")  # a platform may launch through MPI


class HorovodCollectives(SignedCollectives):
    def __init__(self, meeting: Meeting) -> None:
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(engine_seconds(meeting.patience))))
        import horovod.torch as engine
        import torch

        engine.init()
        super().__init__(engine.rank(), engine.size(), meeting.secret)
        self._engine, self._calls, self._open = engine, itertools.count(), 0
        if self.size != meeting.size:
            raise RuntimeError(f"the launcher started {self.size} ranks, not {meeting.size}")
        if meeting.use_gpus and torch.cuda.is_available():
            torch.cuda.set_device(engine.local_rank())
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(meeting.threads or max(1, usable_cores() // engine.local_size()))

    def _gather_bytes(self, own: Any) -> list[Any]:
        return list(self._engine.allgather(own, name=f"gather{next(self._calls)}").chunk(self.size))

    def _broadcast_bytes(self, tensor: Any) -> None:
        self.broadcast(tensor)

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


def _require_keeping_to(own: str) -> None:
    """Refuse a build of Horovod that would listen elsewhere, because it goes by the name of the host."""
    import horovod

    if hasattr(horovod, MENDED):
        return
    named = resolve(socket.gethostname())
    if named != own and not (is_loopback(named) and is_loopback(own)):
        raise RunFailed(
            f"this build of Horovod would listen at {named} instead of {own}; "
            f"run `vega install-horovod` on {socket.gethostname()}, which builds one that does not"
        )


def main() -> None:
    hurry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cf_file", type=Path, required=True)
    parser.add_argument(
        "--remove", action="store_true", help="remove the snapshot and its folder once all ranks have met"
    )
    parser.add_argument("--rendezvous", nargs=2, metavar=("ADDRESS", "PORT"), help="ours, unless a platform has one")
    options = parser.parse_args()

    def join(meeting: Meeting) -> Collectives:
        if options.rendezvous:
            address, port = options.rendezvous
            _require_keeping_to(confine_engines(address))
            os.environ.update(client_settings(address, int(port), meeting.secret))
        ranks = HorovodCollectives(meeting)
        if options.remove:
            with suppress(OSError):
                options.cf_file.unlink()
                options.cf_file.parent.rmdir()
        return ranks

    serve(options.cf_file, next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0), join)


if __name__ == "__main__":
    main()
