"""The executor for distributed trials. A group of ranks is reused while jobs need the same size and launcher."""

import itertools
import select
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

from vega.errors import DiskFull, RunFailed
from vega.execution.executor import Executor, Listener
from vega.execution.local import ending_of, log_tail
from vega.execution.ranks.faults import Fault, first_cause
from vega.execution.ranks.group import LAUNCHER, Group, Launcher
from vega.execution.resources import Slot
from vega.execution.snapshot import Snapshot
from vega.trainer.distribution import Distribution
from vega.trainer.job import Ending, EpochEnded, Failed, Halted, Job, Started

_LaunchOf = Callable[[Job], tuple[Distribution, Launcher]]  # how a job is spread over ranks, and what starts those
_REPORTING_SECONDS = 1.0  # after a first fault, for the other ranks to tell theirs
_EXIT_SECONDS = 5.0
_fixed_settings = attrgetter("launcher", "size", "timeout")  # those that a running group cannot change


@dataclass
class _Seat:
    """The share of the machine for one group of ranks, with the group and the job that now occupy it."""

    slot: Slot  # the GPUs of the whole group, and the threads of one rank
    group: Group | None = None
    job: Job | None = None
    submitted: float | None = None  # when; the wait for the ranks to start counts as the job's time


class RankGroups(Executor):
    """Runs each job on a group of ranks, and starts a new group when a job needs another size or launcher."""

    def __init__(self, taken: Snapshot, slots: Sequence[Slot], launch_of: _LaunchOf) -> None:
        assert taken.setup.folder is not None
        self._taken, self._folder = taken, taken.setup.folder
        self._launch_of = launch_of
        self._seats = [_Seat(slot) for slot in slots]
        self._numbers = itertools.count()  # of the groups

    def has_room(self) -> bool:
        return any(seat.job is None for seat in self._seats)

    def submit(self, job: Job) -> int:
        number, seat = next((number, seat) for number, seat in enumerate(self._seats) if seat.job is None)
        how, launcher = self._launch_of(job)
        seat.submitted = time.monotonic()
        if seat.group and (_fixed_settings(seat.group.how) != _fixed_settings(how) or seat.group.faults):
            self._end_group(seat, _EXIT_SECONDS)
        seat.group = seat.group or Group(how, launcher, self._taken, seat.slot, next(self._numbers))
        seat.job, seat.group.log = job, self._folder.trial_log(self._taken.setup.name, job.trial)
        if seat.group.channel:
            with suppress(OSError):  # it has just died, which `wait` will find
                seat.group.send(job)
        return number

    def wait(self, seconds: float, listener: Listener) -> None:
        watched = [end for seat in self._seats if seat.group for end in seat.group.readable]
        ready = select.select(watched, [], [], seconds)[0]
        for seat in self._seats:
            if (group := seat.group) is None:
                continue
            is_connected = group.readable[0] not in ready or self._receive(seat, group, listener)
            group.read_output()
            if not group.channel and time.monotonic() > group.due:
                late = "the ranks did not all start in time"
                group.faults.append(Fault(LAUNCHER, "raised", late, log_tail([group.log])))
            if group.channel and seat.job and (hang := group.hangs.hang()):
                group.faults.append(hang)
            if not is_connected or group.faults:
                job, ending = seat.job, self._diagnose(group)
                self._end_group(seat)
                if job:
                    listener(job.trial, ending)

    def abort(self, trial: int) -> None:
        self._end_group(next(seat for seat in self._seats if seat.job and seat.job.trial == trial))

    def close(self) -> None:
        for seat in self._seats:
            self._end_group(seat, 0.0 if seat.job else _EXIT_SECONDS)

    def _receive(self, seat: _Seat, group: Group, listener: Listener) -> bool:
        """Handle one message from rank 0, and return whether rank 0 is still connected."""
        try:
            if not group.channel:
                group.accept()
                group.send(seat.job.charged_for_start_up(seat.submitted) if seat.job else None)
                return True
            message = group.channel.recv()
        except (EOFError, OSError):
            return False
        assert seat.job is not None
        trial = seat.job.trial
        if not isinstance(message, Started | EpochEnded):
            seat.job = None
        reply = listener(trial, message)
        if isinstance(message, EpochEnded):
            with suppress(OSError):
                group.channel.send(reply)
        return True

    def _diagnose(self, group: Group) -> Ending:
        """Wait briefly for the ranks' fault reports, and return the job's final message, naming the root cause."""
        deadline = time.monotonic() + _REPORTING_SECONDS
        while time.monotonic() < deadline + (0 if group.faults else _EXIT_SECONDS):
            group.read_output(0.05)
            if all(process.has_ended for process in group.processes) and len(group.processes) != 1:
                break
        cause = first_cause(group.faults or [Fault(0, "raised", "it hung up on the driver")])
        who = f"the {group.how.launcher} launcher" if cause.rank <= LAUNCHER else f"rank {cause.rank}"
        if cause.kind == "halted":
            return Halted(DiskFull() if cause.rank == 0 else RunFailed(f"the disk of {who} is full"))
        if cause.kind != "died":
            return Failed(f"{who}: {cause.error}", cause.traceback)
        ending = ending_of(cause.status, who, [group.log])
        if isinstance(ending, Failed) and cause.rank == LAUNCHER and ending.traceback:
            return replace(ending, error=f"{ending.error}: {ending.traceback.strip().splitlines()[-1]}")
        return ending

    def _end_group(self, seat: _Seat, grace: float = 0.0) -> None:
        group, seat.group, seat.job = seat.group, None, None
        if group:
            group.end(grace)
