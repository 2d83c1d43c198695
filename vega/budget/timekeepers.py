"""The budget's decisions inside one step: which trials start, how long each may take, and which are stopped.

The controller applies them to the real step, and a forecast to the simulated one.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vega.budget.cost_model import StepCosts
from vega.budget.deadline import Deadline
from vega.execution.context import StepPlan
from vega.execution.timekeeper import Admission, Clock, Timekeeper
from vega.report.records import Status, TrialRecord
from vega.report.text import counted, show_seconds
from vega.search.strategy import Idle, TrialRequest
from vega.trainer.job import Job, Role
from vega.trainer.timing import Timing

DecisionKind = Literal["share", "quota", "closing", "leader", "shortened", "stopped", "out_of_time"]
Recorder = Callable[[DecisionKind, int | None, str], None]  # takes a decision's kind, its trial and its reason

_WORTH_STARTING = 0.4  # the part of a trial for which there must be time
_GRACE = 0.05  # of a job's time, past which it is stopped
_LEAST_GRACE_SECONDS = 0.5
_MOST_IDLE_ANSWERS = 200


@dataclass
class _Running:
    """The time limit and the expected end of a running job. Points in time are readings of the clock."""

    limit: float | None  # in seconds, if it was told to shorten itself
    expected_end: float
    cutoff: float = math.inf
    planned_epochs: int = 0


@dataclass
class StepTimekeeper(Timekeeper):
    """Keeps a step to the duration that the quota gives it. Its subclasses keep it to its share of a budget too."""

    plan: StepPlan
    costs: StepCosts
    workers: int
    clock: Clock
    end: float  # the clock's reading by which the share is used up; it may be moved as the step runs
    record: Recorder

    def __post_init__(self) -> None:
        context = self.plan.context
        hours = context.quota.hours.get(context.name, math.inf) if self.plan.role is Role.SEARCH else math.inf
        self.quota_end = self.clock() + hours * 3600 - context.reports.store.step(context.name).seconds
        self._running: dict[int, _Running] = {}
        self._has_trials = False
        self._announced: set[DecisionKind] = set()

    def recall(self, trial: TrialRecord) -> None:
        self._has_trials = True

    def admission(self) -> Admission:
        if not self._has_trials or self.clock() < self.quota_end:  # the first trial always starts
            return Admission.ANY
        self._announce("quota", "the quota's duration is reached, so no more trials start")
        return Admission.NO_NEW_TRIALS

    def prepare(self, job: Job) -> Job:
        self._has_trials = True
        return job

    def started(self, trial: TrialRecord) -> None:
        if running := self._running.get(trial.id):
            running.planned_epochs = trial.total_epochs or 0

    def ended(self, trial: TrialRecord) -> None:
        job, epochs = self._running.pop(trial.id, None), trial.total_epochs or 0
        if job and job.limit is not None and trial.status is Status.FINISHED and epochs < job.planned_epochs:
            change = f"from {job.planned_epochs:,} to {counted(epochs, 'epoch')}"
            reason = f"trial {trial.id} was shortened {change}, to fit into {show_seconds(job.limit)}"
            self.record("shortened", trial.id, reason)

    def _announce(self, kind: DecisionKind, reason: str) -> None:
        """Record a decision about the whole step, the first time that it is made."""
        if kind not in self._announced:
            self._announced.add(kind)
            self.record(kind, None, reason)

    def _seconds_left(self) -> float:
        return max(0.0, self.end - self.clock())

    def _forecast(self, job: Job) -> tuple[float, Timing]:
        """Return the seconds that it takes to bring a job's trial to its end, and the forecast of its parts."""
        workload, timing = self.costs.predict(self.plan, job.hps, job.desc)
        return timing.trial(workload, max(0, job.length(workload.epochs) - len(job.history))), timing


class SearchTimekeeper(StepTimekeeper):
    """Keeps a search within its share: starts trials while the best paused one can still finish, then finishes it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._paused: dict[int, TrialRecord] = {}
        self._furthest: TrialRecord | None = None  # the paused trial with most epochs; forecasts take it for the best
        self._usual_trial = 0.0  # a moving average of the seconds that new trials are forecast to take
        self._has_result = self._keeping_time_for_leader = False

    def recall(self, trial: TrialRecord) -> None:
        super().recall(trial)
        self.ended(trial)

    def admission(self) -> Admission:
        left, expects_result = self.end - self.clock(), self._has_result or bool(self._running)
        if self._furthest:
            needed, whose = self._leaders_rest(), "finishing the leader"
            self._keeping_time_for_leader |= left < needed
            is_closing = self._keeping_time_for_leader
        else:
            needed, whose = self._usual_trial, "a trial"
            is_closing = expects_result and (self._keeping_time_for_leader or left < _WORTH_STARTING * needed)
        algorithm = self.plan.algorithm
        is_one_trial = algorithm and algorithm.own_trainer and self.plan.context.info.planned_trials == 1
        if not is_closing or is_one_trial:  # that paces itself, and no other waits for time
            return super().admission()
        facts = f"{show_seconds(max(left, 0.0))} of the step's share is left, and {whose} takes {show_seconds(needed)}"
        self._announce("closing", f"no more trials start: {facts}")
        if not expects_result or left > _WORTH_STARTING * self._leaders_rest():
            return Admission.LEADER_ONLY
        return Admission.NONE

    def prepare(self, job: Job) -> Job:
        rest, timing = self._forecast(super().prepare(job))
        left, algorithm = self._seconds_left(), self.plan.algorithm
        if algorithm and algorithm.ending_share_of_budget < 1:
            timing = replace(timing, ending=min(timing.ending, algorithm.ending_share_of_budget * left))
        if not job.history:
            self._usual_trial += (rest - self._usual_trial) * (0.2 if self._usual_trial else 1.0)
        if paused := self._paused.pop(job.trial, None):
            if paused is self._furthest:
                self._furthest = max(self._paused.values(), key=lambda trial: trial.epochs, default=None)
            if self._keeping_time_for_leader:
                self.record("leader", job.trial, f"trial {job.trial} leads the paused trials, so it runs to its end")
        pauses = job.pause_at is not None and job.pause_at < (job.total_epochs or math.inf)
        end, grace = self.clock() + left, max(_GRACE * min(left, rest), _LEAST_GRACE_SECONDS)
        self._running[job.trial] = _Running(None if pauses else left, end, end + grace)
        return replace(job, under_budget=True, time_limit=None if pauses else Deadline(seconds=left, expected=timing))

    def ended(self, trial: TrialRecord) -> None:
        super().ended(trial)
        self._has_result |= trial.status is Status.FINISHED
        if trial.status is Status.PAUSED:
            self._paused[trial.id] = trial
            self._furthest = max(self._furthest or trial, trial, key=lambda paused: paused.epochs)

    def overdue(self) -> list[int]:
        if not self._has_result:  # any of them may be the only one that the search will have
            return []
        now = self.clock()
        late = [trial for trial, running in self._running.items() if running.cutoff < now]
        for trial in late:
            self.record("stopped", trial, f"trial {trial} is stopped, since it has run past the step's share")
        return late

    def _leaders_rest(self) -> float:
        if (trial := self._furthest) is None:
            return math.inf
        workload, timing = self.costs.predict(self.plan, trial.hps, trial.desc)
        return timing.trial(workload, (trial.total_epochs or workload.epochs) - trial.epochs)


class TrainingTimekeeper(StepTimekeeper):
    """Keeps a training step within its share by shortening the training of all models in the same proportion."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._waiting = {request.trial: request for request in first_requests(self.plan)}

    def recall(self, trial: TrialRecord) -> None:
        if trial.status in (Status.FINISHED, Status.FAILED):
            self._waiting.pop(trial.id, None)

    def prepare(self, job: Job) -> Job:
        self._waiting.pop(job.trial, None)
        self._running.pop(job.trial, None)
        rest, timing = self._forecast(job)
        now, seconds = self.clock(), self._seconds_left()
        if self._waiting and len(self._waiting) + len(self._running) >= self.workers:  # some must follow this one
            rest = rest or 1.0
            predicted = (self.costs.predict(self.plan, each.hps, each.desc) for each in self._waiting.values())
            jobs = [rest, *(parts.trial(workload) or 1.0 for workload, parts in predicted)]
            busy = [max(0.0, running.expected_end - now) for running in self._running.values()]
            seconds = min(seconds, rest * _largest_scale(jobs, self.workers, busy, seconds))
        self._running[job.trial] = _Running(seconds, now + min(rest, seconds))
        return replace(job, under_budget=True, time_limit=Deadline(seconds=seconds, expected=timing))


def timekeeper_class(plan: StepPlan, end: float) -> type[StepTimekeeper]:
    """Return the timekeeper class for a step whose share of the budget ends at `end`, which is infinite without one."""
    if end == math.inf:
        return StepTimekeeper
    return SearchTimekeeper if plan.role is Role.SEARCH else TrainingTimekeeper


def makespan(jobs: Iterable[float], workers: int, busy: Sequence[float] = ()) -> float:
    """Return when the last job ends if each goes to the first free worker. `busy` are the jobs under way."""
    free_at = sorted([*busy, *[0.0] * (workers - len(busy))])
    for seconds in jobs:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)


def _largest_scale(jobs: Sequence[float], workers: int, busy: Sequence[float], seconds: float) -> float:
    """Return the largest factor on the jobs' durations that lets all end within `seconds`, found by bisection."""
    scale = 1e-3
    for exponent in (8, 4, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64):
        larger = scale * 2.0**exponent
        if makespan((job * larger for job in jobs), workers, busy) <= seconds:
            scale = larger
    return scale


def first_requests(plan: StepPlan, most: int | None = None) -> list[TrialRequest]:
    """Return up to `most` of the trials that a step's strategy requests before it is told any result."""
    strategy, requests, idle = plan.strategy(), list[TrialRequest](), 0
    try:
        while len(requests) != most and idle < _MOST_IDLE_ANSWERS and (answer := strategy.ask()) is not Idle.DONE:
            if isinstance(answer, TrialRequest):
                requests.append(answer)
                idle = 0
            else:
                idle += 1
    except Exception:
        if not requests or not plan.users_strategy:  # a user's may count on a result after each proposal
            raise
    return requests
