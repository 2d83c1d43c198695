"""Holding a step to its share of a budget. It reads the executor's clock, so it serves a simulation too.

Sharing time among steps, and among the models of a step.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vega.budget.cost_model import StepCosts
from vega.budget.deadline import Deadline
from vega.execution.context import StepPlan
from vega.execution.executor import Executor
from vega.execution.timekeeper import Timekeeper
from vega.report.records import Status, TrialRecord
from vega.search.strategy import Idle, TrialRequest
from vega.trainer.job import Job, Role
from vega.trainer.timing import Timing

# When not everything fits. A worse model costs less accuracy than a training that is much too short.
SEARCHES_PART = 1 / 3
MARGIN = 1.05  # that a claim adds to its forecast
_WORTH_STARTING = 0.4  # the part of a trial for which there must be time
_MOST_IDLE_ANSWERS = 200
_GRACE = 0.05  # of a job's time, past which it is stopped
_LEAST_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Claim:
    least: float
    wanted: float  # infinite for a search that goes on as long as it may
    searches: bool = False

    def fits(self, seconds: float) -> bool:
        return seconds * MARGIN >= self.wanted


def divide(seconds: float, claims: Sequence[Claim]) -> list[float]:
    """Give each step its least. Of the rest, trainings get what they want, but leave the searches their part."""
    spare = max(0.0, seconds - sum(claim.least for claim in claims))
    more = {
        kind: {i: max(0.0, claim.wanted - claim.least) for i, claim in enumerate(claims) if claim.searches == kind}
        for kind in (True, False)
    }
    wanted = {kind: sum(wishes.values()) for kind, wishes in more.items()}
    part = SEARCHES_PART * seconds - sum(claim.least for claim in claims if claim.searches)
    searching = min(wanted[True], spare, max(0.0, part, spare - wanted[False]))
    extra = _spread(searching, more[True]) | _spread(spare - searching, more[False])
    return [claim.least + extra[index] for index, claim in enumerate(claims)]


def most_for_first(seconds: float, claims: Sequence[Claim], shares: Sequence[float]) -> float:
    """The running step may use what the others are not given. A search that outlasts its forecast keeps its part."""
    unclaimed = seconds - sum(shares[1:])
    if not claims[0].searches:
        return unclaimed
    searching = min(SEARCHES_PART * seconds, seconds - sum(claim.least for claim in claims if not claim.searches))
    later = sum(share for claim, share in zip(claims[1:], shares[1:], strict=True) if claim.searches)
    return max(unclaimed, searching - later)


def _spread(seconds: float, wishes: dict[int, float]) -> dict[int, float]:
    """In proportion to the wishes. Beside endless ones, each of the others has its wish, up to an equal part."""
    endless = [index for index, wish in wishes.items() if wish == math.inf]
    if not endless:
        scale = min(1.0, seconds / (sum(wishes.values()) or 1.0))
        return {index: wish * scale for index, wish in wishes.items()}
    given = {index: min(wish, seconds / len(wishes)) for index, wish in wishes.items() if wish < math.inf}
    return given | dict.fromkeys(endless, (seconds - sum(given.values())) / len(endless))


def makespan(jobs: Iterable[float], workers: int, busy: Sequence[float] = ()) -> float:
    """Return when the last job ends if each goes to the first free worker. `busy` are the jobs under way."""
    free_at = sorted([*busy, *[0.0] * (workers - len(busy))])
    for seconds in jobs:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)


@dataclass
class _Running:
    expected_end: float
    cutoff: float


class Share(Timekeeper):
    """`seconds` count from the start of the loop, and may be changed as it runs."""

    def __init__(self, step_plan: StepPlan, costs: StepCosts, workers: int, seconds: float) -> None:
        self._step_plan, self._costs, self._workers = step_plan, costs, workers
        self.seconds = seconds
        self._running: dict[int, _Running] = {}

    def begin(self, executor: Executor) -> None:
        self._now, self._begun = executor.now, executor.now()

    @property
    def _left(self) -> float:
        return self._begun + self.seconds - self._now()

    def _rest_of(self, job: Job) -> tuple[float, Timing]:
        """Return the seconds that it takes to bring a job's trial to its end."""
        workload, timing = self._costs.predict(self._step_plan, job.hps, job.desc)
        return timing.trial(workload, max(0, job.length(workload.epochs) - len(job.history))), timing

    def ended(self, trial: TrialRecord) -> None:
        self._running.pop(trial.id, None)


class SearchShare(Share):
    """Starts trials for as long as the leader can still be finished, and then finishes it."""

    def __init__(self, step_plan: StepPlan, costs: StepCosts, workers: int, seconds: float) -> None:
        super().__init__(step_plan, costs, workers, seconds)
        self._paused: dict[int, TrialRecord] = {}
        self._furthest: TrialRecord | None = None
        self._usual_trial = 0.0
        self._has_result = self._closing = False

    def take_up(self, trial: TrialRecord) -> None:
        self.ended(trial)

    def fit(self, job: Job) -> Job:
        (rest, timing), left = self._rest_of(job), max(self._left, 0.0)
        if self._step_plan.algorithm and (share := self._step_plan.algorithm.endings_share) < 1:
            timing = replace(timing, ending=min(timing.ending, share * left))
        if not job.history:
            self._usual_trial += (rest - self._usual_trial) * (0.2 if self._usual_trial else 1.0)
        if self._paused.pop(job.trial, None) is self._furthest:
            self._furthest = max(self._paused.values(), key=lambda trial: trial.epochs, default=None)
        end = self._now() + left
        self._running[job.trial] = _Running(end, end + max(_GRACE * min(left, rest), _LEAST_GRACE_SECONDS))
        pauses = job.pause_at is not None and job.pause_at < (job.total_epochs or math.inf)
        return replace(job, on_the_clock=True, time_limit=None if pauses else Deadline(seconds=left, expected=timing))

    def ended(self, trial: TrialRecord) -> None:
        super().ended(trial)
        self._has_result |= trial.status is Status.FINISHED
        if trial.status is Status.PAUSED:
            self._paused[trial.id] = trial
            self._furthest = max(self._furthest or trial, trial, key=lambda paused: paused.epochs)

    def is_closing(self) -> bool:
        if self._furthest:
            self._closing |= self._left < self._leaders_rest()
        elif self._has_result or self._running:
            return self._closing or self._left < _WORTH_STARTING * self._usual_trial
        return self._closing and bool(self._has_result or self._furthest or self._running)

    def lets_leader_finish(self) -> bool:
        return not (self._has_result or self._running) or self._left > _WORTH_STARTING * self._leaders_rest()

    def overdue(self) -> list[int]:
        now = self._now()
        return [trial for trial, running in self._running.items() if running.cutoff < now] if self._has_result else []

    def _leaders_rest(self) -> float:
        if (trial := self._furthest) is None:
            return math.inf
        workload, timing = self._costs.predict(self._step_plan, trial.hps, trial.desc)
        return timing.trial(workload, (trial.total_epochs or workload.epochs) - trial.epochs)


class TrainingShare(Share):
    """Every model is trained, and all are shortened in the same proportion."""

    def __init__(self, step_plan: StepPlan, costs: StepCosts, workers: int, seconds: float) -> None:
        super().__init__(step_plan, costs, workers, seconds)
        self._waiting = {request.trial: request for request in listed_requests(step_plan)}

    def take_up(self, trial: TrialRecord) -> None:
        if trial.status in (Status.FINISHED, Status.FAILED):
            self._waiting.pop(trial.id, None)

    def fit(self, job: Job) -> Job:
        self._waiting.pop(job.trial, None)
        self._running.pop(job.trial, None)
        (rest, timing), now, seconds = self._rest_of(job), self._now(), max(self._left, 0.0)
        predicted = (
            self._costs.predict(self._step_plan, request.hps, request.desc) for request in self._waiting.values()
        )
        others = [timing.trial(workload) or 1.0 for workload, timing in predicted]
        if len(others) + len(self._running) >= self._workers and others:  # some will have to follow this one
            rest, busy = rest or 1.0, [max(0.0, running.expected_end - now) for running in self._running.values()]
            scale = 1e-3  # the largest factor under which all end in time, by bisecting its logarithm
            for step in (2.0**exponent for exponent in (8, 4, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)):
                if makespan((each * scale * step for each in [rest, *others]), self._workers, busy) <= seconds:
                    scale *= step
            seconds = min(seconds, rest * scale)
        self._running[job.trial] = _Running(now + min(rest, seconds), math.inf)
        return replace(job, on_the_clock=True, time_limit=Deadline(seconds=seconds, expected=timing))


def share_of(step_plan: StepPlan, costs: StepCosts, workers: int, seconds: float) -> Share:
    return (SearchShare if step_plan.role is Role.SEARCH else TrainingShare)(step_plan, costs, workers, seconds)


def listed_requests(step_plan: StepPlan, most: int | None = None) -> list[TrialRequest]:
    """Return the orders that a step's strategy gives before it has heard of any result."""
    strategy, requests = step_plan.strategy(), list[TrialRequest]()
    idle = 0
    try:
        while len(requests) != most and idle < _MOST_IDLE_ANSWERS and (answer := strategy.ask()) is not Idle.DONE:
            requests += [answer] if isinstance(answer, TrialRequest) else []
            idle = 0 if isinstance(answer, TrialRequest) else idle + 1
    except Exception:
        if not requests or not step_plan.users_strategy:  # which may count on a result after each proposal
            raise
    return requests
