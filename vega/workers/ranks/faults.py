"""How ranks tell of faults: as a line on standard output, which every launcher brings back from any host."""

import json
import os
import re
import select
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Literal

_MARK = "vega-nas rank fault: "
_LONGEST = 3000  # so that one write is not mixed up with another rank's
_START_PATIENCE = 10  # times the usual, until the first step: data and models may load slowly on one host
_ECHOES = re.compile(
    r"gloo|nccl|mccl|hccl|horovod|DistBackendError|DistNetworkError|connection (reset|closed)", re.IGNORECASE
)


@dataclass(frozen=True)
class Fault:
    """`busy` is no fault yet: the rank has long been at its own work. `waited` is one, of some other rank."""

    rank: int
    kind: Literal["raised", "halted", "died", "busy", "waited"]
    error: str = ""
    traceback: str | None = None
    status: int = 0

    @property
    def line(self) -> str:
        fields = asdict(self) | {"error": self.error[:1000], "traceback": self.traceback and self.traceback[-_LONGEST:]}
        return f"\n{_MARK}{json.dumps(fields)}\n"

    @classmethod
    def in_line(cls, line: str) -> "Fault | None":
        if exited := re.match(r"Process (\d+) exit with status code (-?\d+)", line):  # as Horovod's launcher says it
            return cls(int(exited[1]), "died", status=int(exited[2]))
        with suppress(ValueError, TypeError):
            return cls(**json.loads(line.partition(_MARK)[2]))
        return None


def first_cause(faults: Sequence[Fault], size: int) -> Fault:
    """When one rank goes, the others lose their connection. That is an echo, and never the cause."""
    raised = [fault for fault in faults if fault.kind in ("raised", "halted")]
    if own := [fault for fault in raised if not _ECHOES.search(fault.error)]:
        return own[0]
    if waits := [fault for fault in faults if fault.kind == "waited"]:
        hung = min(set(range(size)) - {fault.rank for fault in waits}, default=None)
        stack = next((f.traceback for f in reversed(faults) if f.kind == "busy" and f.rank == hung), None)
        error = f"it hung: the others waited for {waits[0].error} (trainer.distributed.timeout)"
        return (
            Fault(hung, "raised", error, stack)
            if hung is not None
            else Fault(0, "raised", "all ranks waited for each other", waits[0].traceback)
        )
    silent = (fault for fault in faults if fault.kind == "died" and all(fault.rank != other.rank for other in raised))
    return next(silent, raised[0] if raised else faults[0])


class Watchdog:
    """Notices a rank that waits for the others too long, and ends one whose launcher has gone."""

    def __init__(self) -> None:
        self.rank = 0
        self.patience: float | None = None  # None between jobs
        self.stepping = False
        self._output = os.dup(1)
        self._main = threading.get_ident()
        self._since, self._waiting, self._told = time.monotonic(), False, False
        threading.Thread(target=self._watch, daemon=True).start()

    def tell(self, fault: Fault) -> None:
        with suppress(OSError):
            os.write(self._output, fault.line.encode())

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._since, self._waiting, self._told = time.monotonic(), True, False
        try:
            yield
        finally:
            self._since, self._waiting, self._told = time.monotonic(), False, False

    def _watch(self) -> None:
        hung_up = select.poll()
        hung_up.register(self._output, 0)
        while not hung_up.poll(250):
            limit = (self.patience or float("inf")) * (1 if self.stepping else _START_PATIENCE)
            if not self._told and time.monotonic() - self._since > limit * (1 if self._waiting else 0.9):
                self._told = True
                stack = "".join(traceback.format_stack(sys._current_frames()[self._main]))
                self.tell(Fault(self.rank, "waited" if self._waiting else "busy", f"{limit:g} seconds", stack))
        os._exit(1)
