"""Running this server's ranks until all have finished or one has failed."""

import queue
import shutil
import threading
from collections.abc import Sequence

from vega.ascend.launch_plan import LocalRank
from vega.errors import InputError, RunFailed
from vega.storage.secrets import masked
from vega.workers.keeper import SIGNAL_BASE
from vega.workers.process import Kept, ending_of, log_tail

_SHOWN_LINES = 15


class RankFailed(RunFailed):
    """The first rank that failed. The exit status is that rank's."""

    def __init__(self, rank: LocalRank, status: int) -> None:
        self.exit_status = status if status > 0 else SIGNAL_BASE - status
        cause = ending_of(status, f"rank {rank.device.rank} (device {rank.device.id})", []).error
        tail = (log_tail([rank.log]) or "").splitlines()[-_SHOWN_LINES:]
        super().__init__(masked("\n    ".join([f"{cause}, so the others were stopped. Its log is {rank.log}", *tail])))


def run_ranks(ranks: Sequence[LocalRank]) -> None:
    """Nothing that a rank starts outlives this call, or this process."""
    if not shutil.which("taskset"):
        raise InputError("pinning ranks to cores needs `taskset`, which is in the package util-linux")
    for rank in ranks:
        rank.prepare_folder()
    ended: queue.SimpleQueue[tuple[LocalRank, int]] = queue.SimpleQueue()
    processes: list[Kept] = []

    def watch(rank: LocalRank, process: Kept) -> None:
        ended.put((rank, process.keeper.wait()))

    try:
        for rank in ranks:
            with rank.log.open("ab") as log:
                processes.append(Kept(["run", *rank.command], log, rank.environment, cwd=rank.folder))
            threading.Thread(target=watch, args=(rank, processes[-1]), daemon=True).start()
        for _ in ranks:
            rank, status = ended.get()
            if status:
                raise RankFailed(rank, status)
    finally:
        for process in processes:
            process.end()
