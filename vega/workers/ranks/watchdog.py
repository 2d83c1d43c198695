"""A thread in each rank that tells the driver how the rank is getting on, and ends it when its launcher has gone."""

import os
import select
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from vega.workers.ranks.faults import Fault
from vega.workers.ranks.hangs import Pulse, pulse_seconds

_TICK_SECONDS = 0.25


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
