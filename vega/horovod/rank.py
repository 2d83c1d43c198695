"""The program of one Horovod rank: `python -m vega.horovod.rank --cf_file SNAPSHOT`."""

import argparse
import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vega.errors import RunFailed
from vega.execution.ranks.faults import engine_timeout
from vega.execution.ranks.identity import GroupSpec, confine_engines, is_loopback, resolve
from vega.execution.ranks.rank import serve
from vega.execution.ranks.signing import SignedCollectives
from vega.execution.resources import usable_cores
from vega.horovod.install import PATCH_MARK
from vega.horovod.start import client_settings
from vega.quick_start import speed_up_process
from vega.trainer.distribution import Collectives

if TYPE_CHECKING:
    from torch import Tensor

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")  # a platform may launch through MPI


class HorovodCollectives(SignedCollectives):
    """Joins this process to its group through Horovod."""

    def __init__(self, spec: GroupSpec) -> None:
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(engine_timeout(spec.patience))))
        import horovod.torch as engine
        import torch

        engine.init()
        super().__init__(engine.rank(), engine.size(), spec.secret)
        self._engine = engine
        self._calls, self._open = itertools.count(), 0  # to name the calls, and the all-reduces that are under way
        if self.size != spec.size:
            raise RuntimeError(f"the launcher started {self.size} ranks, not {spec.size}")
        if spec.use_gpus and torch.cuda.is_available():
            torch.cuda.set_device(engine.local_rank())
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(spec.threads or max(1, usable_cores() // engine.local_size()))

    def _gather_bytes(self, own: "Tensor") -> list["Tensor"]:
        return list(self._engine.allgather(own, name=f"gather{next(self._calls)}").chunk(self.size))

    def _broadcast_bytes(self, tensor: "Tensor") -> None:
        self.broadcast(tensor)

    def broadcast(self, tensor: "Tensor") -> None:
        self._engine.broadcast_(tensor, 0, name=f"broadcast{next(self._calls)}")

    def add_up(self, tensor: "Tensor") -> Callable[[], object]:
        # A name that comes again lets Horovod skip its negotiation.
        self._open += 1
        handle = self._engine.allreduce_async_(tensor, op=self._engine.Sum, name=f"sum{self._open}")

        def wait() -> None:
            self._engine.synchronize(handle)
            self._open -= 1

        return wait


def _require_listening_at(own: str) -> None:
    """Refuse a build of Horovod that would listen elsewhere, because it goes by the name of the host."""
    import horovod

    if hasattr(horovod, PATCH_MARK):
        return
    named = resolve(socket.gethostname())
    if named != own and not (is_loopback(named) and is_loopback(own)):
        raise RunFailed(
            f"this build of Horovod would listen at {named} instead of {own}; "
            f"run `vega install-horovod` on {socket.gethostname()}, which builds one that does not"
        )


def main() -> None:
    """Run this process as a Horovod rank, under our own launcher or a platform's."""
    speed_up_process()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cf_file", type=Path, required=True, help="the snapshot that the driver wrote")
    parser.add_argument("--remove", action="store_true", help="remove the snapshot and its folder once all have met")
    parser.add_argument("--rendezvous", nargs=2, metavar=("ADDRESS", "PORT"), help="the server at which the ranks meet")
    options = parser.parse_args()

    def join(spec: GroupSpec) -> Collectives:
        if options.rendezvous:
            address, port = options.rendezvous
            _require_listening_at(confine_engines(address))
            os.environ.update(client_settings(address, int(port), spec.secret))
        ranks = HorovodCollectives(spec)
        if options.remove:
            with suppress(OSError):
                options.cf_file.unlink()
                options.cf_file.parent.rmdir()
        return ranks

    serve(options.cf_file, next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0), join)


if __name__ == "__main__":
    main()
