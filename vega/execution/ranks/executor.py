"""Running each job on a group of ranks. A group stays warm for as long as the jobs ask for the same of it."""

import itertools
import select
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from vega.errors import DiskFull, RunFailed
from vega.execution.executor import Executor, Listener
from vega.execution.local import ending_of, log_tail
from vega.execution.ranks.faults import Fault, first_cause
from vega.execution.ranks.group import LAUNCHER, Group, Launcher
from vega.execution.resources import Slot
from vega.execution.snapshot import Snapshot
from vega.trainer.distribution import Distribution
from vega.trainer.job import Ending, EpochEnded, Failed, Halted, Job, Started

_HEARING_SECONDS = 1.0  # after a first fault, for the other ranks to tell theirs
_PARTING_SECONDS = 5.0


@dataclass
class _Place:
    slot: Slot  # the GPUs of the whole group, and the threads of one rank
    group: Group | None = None
    job: Job | None = None
    submitted: float | None = None  # a job that waits for the ranks to start pays for that


class RankGroups(Executor):
    def __init__(
        self,
        taken: Snapshot,
        slots: list[Slot],
        distribution: Callable[[Job], Distribution],
        launcher: Callable[[Distribution], Launcher],
    ) -> None:
        assert taken.setup.folder is not None
        self._taken, self._folder, self._distribution, self._launcher = (
            taken,
            taken.setup.folder,
            distribution,
            launcher,
        )
        self._places, self._numbers = [_Place(slot) for slot in slots], itertools.count()

    def has_room(self) -> bool:
        return any(place.job is None for place in self._places)

    def submit(self, job: Job) -> int:
        number, place = next((number, place) for number, place in enumerate(self._places) if place.job is None)
        how, place.submitted = self._distribution(job), time.monotonic()
        if place.group and (_needs(place.group.how) != _needs(how) or place.group.faults):
            self._dissolve(place, _PARTING_SECONDS)
        place.group = place.group or Group(how, self._launcher(how), self._taken, place.slot, next(self._numbers))
        place.job, place.group.log = job, self._folder.trial_log(self._taken.setup.name, job.trial)
        if place.group.channel:
            with suppress(OSError):  # it has just died, which `wait` will find
                place.group.send(job)
        return number

    def wait(self, seconds: float, listener: Listener) -> None:
        ready = select.select([end for p in self._places if p.group for end in p.group.readable], [], [], seconds)[0]
        for place in self._places:
            if (group := place.group) is None:
                continue
            heard = group.readable[0] not in ready or self._receive(place, group, listener)
            group.read_output()
            if not group.channel and time.monotonic() > group.due:
                group.faults.append(
                    Fault(LAUNCHER, "raised", "the ranks did not all start in time", log_tail([group.log]))
                )
            if group.channel and place.job and (hang := group.hangs.hang()):
                group.faults.append(hang)
            if not heard or group.faults:
                job, ending = place.job, self._hear_out(group)
                self._dissolve(place)
                if job:
                    listener(job.trial, ending)

    def abort(self, trial: int) -> None:
        self._dissolve(next(place for place in self._places if place.job and place.job.trial == trial))

    def close(self) -> None:
        for place in self._places:
            self._dissolve(place, 0.0 if place.job else _PARTING_SECONDS)

    def _receive(self, place: _Place, group: Group, listener: Listener) -> bool:
        """Return whether rank 0 is still there."""
        try:
            if not group.channel:
                group.accept()
                group.send(place.job and place.job.less_start_up(place.submitted))
                return True
            message = group.channel.recv()
        except (EOFError, OSError):
            return False
        assert place.job is not None
        trial = place.job.trial
        if not isinstance(message, Started | EpochEnded):
            place.job = None
        reply = listener(trial, message)
        if isinstance(message, EpochEnded):
            with suppress(OSError):
                group.channel.send(reply)
        return True

    def _hear_out(self, group: Group) -> Ending:
        deadline = time.monotonic() + _HEARING_SECONDS
        while time.monotonic() < deadline + _PARTING_SECONDS * (not group.faults):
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

    def _dissolve(self, place: _Place, grace: float = 0.0) -> None:
        group, place.group, place.job = place.group, None, None
        if group:
            group.end(grace)


def _needs(how: Distribution) -> tuple[object, ...]:
    return how.launcher, how.size, how.timeout
