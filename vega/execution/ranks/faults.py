"""How ranks tell of faults: as a line on standard output, which every launcher brings back from any host.

Telling a rank that hangs from one that the others merely have to wait for.

An engine's own time-out cannot do that, and it does not name the rank. Nor is it enough to time our own calls: NCCL's
return at once, and FSDP makes collectives that we never see. So each rank reports how many collectives it has begun,
and whether its Python code still moves. A rank that has begun fewer than another is the one that is waited for.
A thread in each rank that tells the driver how the rank is getting on, and ends it when its launcher has gone.
"""

import json
import os
import re
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

_MARK = "vega-nas rank fault: "
_LONGEST = 3000  # so that one write is not mixed up with another rank's
_ECHOES = re.compile(
    r"gloo|nccl|mccl|hccl|horovod|DistBackendError|DistNetworkError|connection (reset|closed)", re.IGNORECASE
)
# Multiples of `trainer.distributed.timeout`.
_START_PATIENCE = 10  # until the first step, since data and models may load slowly on one host
_WORK_PATIENCE = 100  # for a rank whose code still moves, since that may also be an endless loop
_TICK_SECONDS = 0.25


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


def pulse_seconds(patience: float) -> float:
    return min(patience / 4, 5.0)


def engine_seconds(patience: float) -> float:
    """Return the time-out for an engine's own collectives. It comes after ours, for a fault in the engine itself."""
    return patience * _WORK_PATIENCE + 300


@dataclass(frozen=True)
class Pulse:
    """What a rank says about itself every few seconds."""

    begun: dict[str, int] = field(default_factory=dict)  # collectives, for each group that it belongs to
    quiet: float = 0.0  # seconds since it began one
    still: float = 0.0  # seconds for which its code has been at one place
    waiting: bool = False  # it is inside one of our own collectives
    stepping: bool = False  # its job has got past the start


class HangFinder:
    """Follows the pulses of a group's ranks during one job."""

    def __init__(self, size: int, patience: float) -> None:
        self._patience = patience
        self._pulses, self._heard = [Pulse()] * size, [0.0] * size
        self._stacks: list[str | None] = [None] * size
        self._clock, self._looked = 0.0, time.monotonic()

    def hear(self, fault: Fault) -> None:
        self._pulses[fault.rank], self._heard[fault.rank] = Pulse(**fault.pulse), self._clock
        self._stacks[fault.rank] = fault.traceback

    def hang(self) -> Fault | None:
        """Return the fault of a rank that has hung, if one has. The driver calls this several times a second."""
        # A rank's silence counts only while the driver listens.
        before, self._looked = self._looked, time.monotonic()
        self._clock += min(self._looked - before, 1.0)
        limit = self._patience * (1 if any(pulse.stepping for pulse in self._pulses) else _START_PATIENCE)
        pulses = [self._present_pulse(rank, limit) for rank in range(len(self._pulses))]
        if max(pulse.quiet for pulse in pulses) < limit:
            return None
        waiting, behind = _waiting_and_behind(pulses)
        waited = max((pulses[rank].quiet for rank in waiting), default=0.0)
        if waited < limit:
            return None
        others = set(range(len(pulses))) - waiting
        if not others and min(pulse.quiet for pulse in pulses) >= limit:
            return Fault(0, "raised", "all ranks waited for each other", self._stacks[0])
        for rank in sorted(others & behind or others):
            if pulses[rank].still >= limit:
                cause = f"it hung: the others waited for {limit:g} seconds (trainer.distributed.timeout)"
                return Fault(rank, "raised", cause, self._stacks[rank])
            if waited >= (longest := self._patience * _WORK_PATIENCE):
                setting = f"{_WORK_PATIENCE} times trainer.distributed.timeout"
                cause = f"it kept working alone: the others waited for {longest:g} seconds ({setting})"
                return Fault(rank, "raised", cause, self._stacks[rank])
        return None

    def _present_pulse(self, rank: int, limit: float) -> Pulse:
        """A rank that has long said nothing is frozen, or cut off. A wait from before this job is not counted."""
        pulse, silent = self._pulses[rank], self._clock - self._heard[rank]
        if silent >= limit:
            return replace(pulse, quiet=0.0, still=silent, waiting=False)
        return replace(pulse, quiet=min(pulse.quiet, self._clock))


def _waiting_and_behind(pulses: list[Pulse]) -> tuple[set[int], set[int]]:
    """Return the ranks that wait for another, and those that have begun fewer collectives than another."""
    waiting, behind = {rank for rank, pulse in enumerate(pulses) if pulse.waiting}, set[int]()
    groups: dict[str, dict[int, int]] = {}
    for rank, pulse in enumerate(pulses):
        for group, count in pulse.begun.items():
            groups.setdefault(group, {})[rank] = count
    for counts in groups.values():
        fewest, most = min(counts.values()), max(counts.values())
        waiting |= {rank for rank, count in counts.items() if count > fewest}
        behind |= {rank for rank, count in counts.items() if count < most}
    return waiting, behind


class Watchdog:
    """It only observes. Whether a rank has hung is judged by the driver, which hears from all of them."""

    def __init__(self, rank: int) -> None:
        self.stepping = False  # whether the job has got past its start
        self._rank, self._output, self._main = rank, os.dup(1), threading.get_ident()
        self._patience: float | None = None
        self._engines_counts: Callable[[], dict[str, int]] = dict
        self._begun, self._waiting, self._excused = 0, False, False
        threading.Thread(target=self._watch, daemon=True).start()

    def start_pulses(self, patience: float, engines_counts: Callable[[], dict[str, int]]) -> None:
        self._engines_counts, self._patience = engines_counts, patience

    def tell(self, fault: Fault) -> None:
        with suppress(OSError):
            os.write(self._output, fault.line.encode())

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a block in which this rank waits for the others."""
        self._begun, self._waiting = self._begun + 1, True
        try:
            yield
        finally:
            self._waiting = False

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Mark a block in which this rank may stand still without being taken for hung."""
        self._excused = True
        try:
            yield
        finally:
            self._excused = False

    def _watch(self) -> None:
        hung_up = select.poll()
        hung_up.register(self._output, 0)
        counts: dict[str, int] = {}
        place: list[tuple[object, int]] = []
        quiet = still = untold = 0.0  # counted in ticks, so that the time of a suspended job does not count
        while not hung_up.poll(_TICK_SECONDS * 1000):
            if self._patience is None:
                continue
            frame = sys._current_frames()[self._main]
            counts_before, counts = counts, {"ours": self._begun} | self._engines_counts()
            place_before, place = place, [(each.f_code, each.f_lasti) for each, _ in traceback.walk_stack(frame)]
            quiet = quiet + _TICK_SECONDS if counts == counts_before else 0.0
            still = still + _TICK_SECONDS if quiet and place == place_before and not self._excused else 0.0
            if (untold := untold + _TICK_SECONDS) >= pulse_seconds(self._patience):
                pulse, untold = Pulse(counts, quiet, still, self._waiting, self.stepping), 0.0
                stack = "".join(traceback.format_stack(frame)) if quiet >= self._patience / 2 else None
                self.tell(Fault(self._rank, "pulse", traceback=stack, pulse=asdict(pulse)))
            del frame  # it would keep a finished job's model alive
        os._exit(1)
