"""How the driver learns that a rank has failed or hung, and which rank it was.

A rank reports in a line on standard output, which every launcher brings back from any host.

An engine's own timeout cannot tell a hung rank from a slow one, and does not name it. Nor is it enough to time our own
calls: NCCL's return at once, and FSDP makes collectives that we never see. So each rank reports how many collectives it
has begun, and whether its Python code still moves. A rank that has begun fewer than another is being waited for.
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
from typing import Literal

# "refused" is an error that this package raises on purpose, and "halted" is a full disk.
FaultKind = Literal["raised", "refused", "halted", "died", "heartbeat"]
_MARK = "vega-nas rank fault: "
_LONGEST = 3000  # of a traceback, so that one write is not mixed up with another rank's
_LOST_CONNECTION = re.compile(
    r"gloo|nccl|mccl|hccl|horovod|DistBackendError|DistNetworkError|connection (reset|closed)", re.IGNORECASE
)
# Multiples of `trainer.distributed.timeout`.
_START_PATIENCE = 10  # until the first step, since data and models may load slowly on one host
_WORK_PATIENCE = 100  # for a rank whose code still moves, since that may also be an endless loop
_TICK_SECONDS = 0.25
_HEARTBEAT_SECONDS = 5.0


@dataclass(frozen=True)
class Heartbeat:
    """What a rank reports about its progress every few seconds."""

    begun: dict[str, int] = field(default_factory=dict)  # collectives, for each group that it belongs to
    quiet: float = 0.0  # seconds since it last began a collective
    still: float = 0.0  # seconds for which its code has been at one place
    waiting: bool = False  # it is inside one of our own collectives
    stepping: bool = False  # its job has got past the start


@dataclass(frozen=True)
class Fault:
    """A rank's report that it has failed. A heartbeat is no failure, but travels in the same form."""

    rank: int
    kind: FaultKind
    error: str = ""
    traceback: str | None = None
    status: int = 0
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    @property
    def line(self) -> str:
        """Return the report as the line that a rank prints."""
        fields = asdict(self) | {"error": self.error[:1000], "traceback": self.traceback and self.traceback[-_LONGEST:]}
        return f"\n{_MARK}{json.dumps(fields)}\n"

    @classmethod
    def in_line(cls, line: str) -> "Fault | None":
        """Parse a line of a rank's output, and return None if it is ordinary output."""
        if exited := re.match(r"Process (\d+) exit with status code (-?\d+)", line):  # as a platform's horovodrun does
            return cls(int(exited[1]), "died", status=int(exited[2]))
        with suppress(ValueError, TypeError, KeyError):
            fields = json.loads(line.partition(_MARK)[2])
            return cls(**fields | {"heartbeat": Heartbeat(**fields["heartbeat"])})
        return None


def first_cause(faults: Sequence[Fault]) -> Fault:
    """Pick the fault that caused the others. Once one rank goes, the rest report only their lost connections."""
    raised = [fault for fault in faults if fault.kind in ("raised", "refused", "halted")]
    if own := [fault for fault in raised if fault.kind == "refused" or not _LOST_CONNECTION.search(fault.error)]:
        return own[0]
    silent = (fault for fault in faults if fault.kind == "died" and all(fault.rank != other.rank for other in raised))
    return next(silent, raised[0] if raised else faults[0])


def engine_timeout(patience: float) -> float:
    """Return the timeout for torch's or Horovod's collectives, long enough for our hang detection to fire first."""
    return patience * _WORK_PATIENCE + 300


class HangDetector:
    """Compares the heartbeats of a group's ranks during one job, to find a rank that has hung."""

    def __init__(self, size: int, patience: float) -> None:
        self._patience = patience
        self._heartbeats, self._heard = [Heartbeat()] * size, [0.0] * size
        self._stacks: list[str | None] = [None] * size
        self._clock, self._looked = 0.0, time.monotonic()

    def hear(self, fault: Fault) -> None:
        """Note a rank's latest heartbeat, and the stack that came with it."""
        self._heartbeats[fault.rank], self._heard[fault.rank] = fault.heartbeat, self._clock
        self._stacks[fault.rank] = fault.traceback

    def hang(self) -> Fault | None:
        """Return the fault of a rank that has hung, if one has. The driver calls this several times a second."""
        # A rank's silence counts only while the driver listens.
        before, self._looked = self._looked, time.monotonic()
        self._clock += min(self._looked - before, 1.0)
        limit = self._patience * (1 if any(beat.stepping for beat in self._heartbeats) else _START_PATIENCE)
        beats = [self._current_heartbeat(rank, limit) for rank in range(len(self._heartbeats))]
        if max(beat.quiet for beat in beats) < limit:
            return None
        waiting, behind = _waiting_and_behind(beats)
        waited = max((beats[rank].quiet for rank in waiting), default=0.0)
        if waited < limit:
            return None
        others = set(range(len(beats))) - waiting
        if not others and min(beat.quiet for beat in beats) >= limit:
            return Fault(0, "raised", "all ranks waited for each other", self._stacks[0])
        for rank in sorted(others & behind or others):
            if beats[rank].still >= limit:
                cause = f"it hung: the others waited for {limit:g} seconds (trainer.distributed.timeout)"
                return Fault(rank, "raised", cause, self._stacks[rank])
            if waited >= (longest := self._patience * _WORK_PATIENCE):
                setting = f"{_WORK_PATIENCE} times trainer.distributed.timeout"
                cause = f"it kept working alone: the others waited for {longest:g} seconds ({setting})"
                return Fault(rank, "raised", cause, self._stacks[rank])
        return None

    def _current_heartbeat(self, rank: int, limit: float) -> Heartbeat:
        """Count a rank that has long been silent as frozen, and discount any wait from before this job."""
        beat, silent = self._heartbeats[rank], self._clock - self._heard[rank]
        if silent >= limit:
            return replace(beat, quiet=0.0, still=silent, waiting=False)
        return replace(beat, quiet=min(beat.quiet, self._clock))


def _waiting_and_behind(beats: list[Heartbeat]) -> tuple[set[int], set[int]]:
    """Return the ranks that wait for another, and those that have begun fewer collectives than another."""
    waiting, behind = {rank for rank, beat in enumerate(beats) if beat.waiting}, set[int]()
    groups: dict[str, dict[int, int]] = {}
    for rank, beat in enumerate(beats):
        for group, count in beat.begun.items():
            groups.setdefault(group, {})[rank] = count
    for counts in groups.values():
        fewest, most = min(counts.values()), max(counts.values())
        waiting |= {rank for rank, count in counts.items() if count > fewest}
        behind |= {rank for rank, count in counts.items() if count < most}
    return waiting, behind


class Watchdog:
    """A thread in each rank that sends its heartbeats, and ends the rank when its launcher has gone."""

    def __init__(self, rank: int) -> None:
        self.stepping = False  # whether the job has got past its start
        self._rank, self._output, self._main = rank, os.dup(1), threading.get_ident()
        self._patience: float | None = None
        self._engines_counts: Callable[[], dict[str, int]] = dict
        self._begun, self._waiting, self._excused = 0, False, False
        threading.Thread(target=self._watch, daemon=True).start()

    def start_heartbeats(self, patience: float, engines_counts: Callable[[], dict[str, int]]) -> None:
        """Start sending heartbeats. `engines_counts` returns the number of collectives begun in each process group."""
        self._engines_counts, self._patience = engines_counts, patience

    def tell(self, fault: Fault) -> None:
        """Print a report for the driver, on the standard output that the rank started with."""
        with suppress(OSError):
            os.write(self._output, fault.line.encode())

    @contextmanager
    def waiting(self, is_step: bool = False) -> Iterator[None]:
        """Mark a block in which this rank waits for the others. `is_step` means that training is under way."""
        self._begun, self._waiting = self._begun + 1, True
        try:
            yield
        finally:
            self._waiting = False
        self.stepping |= is_step

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Mark a block in which this rank may be idle without being reported as hung."""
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
            untold += _TICK_SECONDS
            if untold >= min(self._patience / 4, _HEARTBEAT_SECONDS):
                untold = 0.0
                heartbeat = Heartbeat(counts, quiet, still, self._waiting, self.stepping)
                stack = "".join(traceback.format_stack(frame)) if quiet >= self._patience / 2 else None
                self.tell(Fault(self._rank, "heartbeat", traceback=stack, heartbeat=heartbeat))
            del frame  # it would keep a finished job's model alive
        os._exit(1)
