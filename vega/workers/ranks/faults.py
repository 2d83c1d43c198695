"""How ranks tell of faults: as a line on standard output, which every launcher brings back from any host."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

_MARK = "vega-nas rank fault: "
_LONGEST = 3000  # so that one write is not mixed up with another rank's
_ECHOES = re.compile(
    r"gloo|nccl|mccl|hccl|horovod|DistBackendError|DistNetworkError|connection (reset|closed)", re.IGNORECASE
)


@dataclass(frozen=True)
class Fault:
    """A `pulse` is no fault, but travels the same way: the driver finds hung ranks by comparing their pulses."""

    rank: int
    kind: Literal["raised", "halted", "died", "pulse"]
    error: str = ""
    traceback: str | None = None
    status: int = 0
    pulse: dict[str, Any] = field(default_factory=dict)

    @property
    def line(self) -> str:
        fields = asdict(self) | {"error": self.error[:1000], "traceback": self.traceback and self.traceback[-_LONGEST:]}
        return f"\n{_MARK}{json.dumps(fields)}\n"

    @classmethod
    def in_line(cls, line: str) -> "Fault | None":
        if exited := re.match(r"Process (\d+) exit with status code (-?\d+)", line):  # as a platform's horovodrun does
            return cls(int(exited[1]), "died", status=int(exited[2]))
        with suppress(ValueError, TypeError):
            return cls(**json.loads(line.partition(_MARK)[2]))
        return None


def first_cause(faults: Sequence[Fault]) -> Fault:
    """When one rank goes, the others lose their connection. That is an echo, and never the cause."""
    raised = [fault for fault in faults if fault.kind in ("raised", "halted")]
    if own := [fault for fault in raised if not _ECHOES.search(fault.error)]:
        return own[0]
    silent = (fault for fault in faults if fault.kind == "died" and all(fault.rank != other.rank for other in raised))
    return next(silent, raised[0] if raised else faults[0])
