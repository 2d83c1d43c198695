"""Telling a rank that hangs from one that the others merely have to wait for.

An engine's own time-out cannot do that, and it does not name the rank. Nor is it enough to time our own calls: NCCL's
return at once, and FSDP makes collectives that we never see. So each rank reports how many collectives it has begun,
and whether its Python code still moves. A rank that has begun fewer than another is the one that is waited for.
"""

import time
from dataclasses import dataclass, field, replace

from vega.workers.ranks.faults import Fault

# Multiples of `trainer.distributed.timeout`.
_START_PATIENCE = 10  # until the first step, since data and models may load slowly on one host
_WORK_PATIENCE = 100  # for a rank whose code still moves, since that may also be an endless loop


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
