"""Learning from a step as it really runs.

Keeping what was forecast, so that it can be set beside what happened.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from vega.budget.controller import share_of
from vega.budget.cost_model import StepCosts
from vega.errors import describe
from vega.execution.context import StepPlan
from vega.execution.executor import Executor
from vega.execution.timekeeper import Timekeeper
from vega.report.records import Status, TrialRecord
from vega.report.store import RecordStore
from vega.search.strategy import TrialRequest
from vega.trainer.job import Job, Role
from vega.trainer.timing import Observation, Timing

_MOST_TOTALS = 200
_REVIEW_SECONDS = 2.0  # at least so long between reviews, and before the first
_REVIEW_SHARE = 0.01  # of the driver's time
_RECENT_SECONDS = 8.0
_MOST_REMEMBERED = 60


class ForecastLog:
    """Times are seconds of the task's running time."""

    def __init__(self, store: RecordStore) -> None:
        self._store, stored = store, store.task().get("forecasts", {})
        begun = {step.name for step in store.steps() if step.started is not None}
        self._steps = {name: first for name, first in stored.get("steps", {}).items() if name in begun}
        self._totals = stored.get("totals", []) if begun else []

    def note(self, at: float, steps: Mapping[str, float], total: float | None) -> None:
        """Of each step the first forecast is kept, and of the whole run all, thinned out."""
        for name, seconds in steps.items():
            self._steps.setdefault(name, {"seconds": seconds, "at": at})
        if total is not None:
            self._totals = self._totals[:: 2 if len(self._totals) >= _MOST_TOTALS else 1]
            self._totals.append([round(at, 2), round(total, 2)])
        with self._store.transaction():
            self._store.save_task(forecasts={"steps": self._steps, "totals": self._totals})


@dataclass(frozen=True)
class _Stretch:
    """The time between two messages of a job."""

    trial: TrialRecord
    seconds: float
    opens: bool
    is_epoch: bool


class Watch(Timekeeper):
    """Feeds real timings to the step's costs, has the plan reviewed now and then, and keeps the step to its share."""

    def __init__(
        self,
        step_plan: StepPlan,
        costs: StepCosts,
        workers: int,
        share_end: Callable[[], float],
        on_tick: Callable[[], None],
        replan: Callable[["Watch"], None],
        foresee: Callable[["Watch"], None],
    ) -> None:
        self.step_plan, self._costs = step_plan, costs
        self._share_end, self._on_tick, self._replan, self._foresee = share_end, on_tick, replan, foresee
        self._share = share_of(step_plan, costs, workers, math.inf) if share_end() < math.inf else None
        self._keeper = self._share or Timekeeper()
        self.finished: list[TrialRecord] = []  # those that may still be chosen
        self._epochs: dict[int, int] = {}
        self._news: dict[int, tuple[TrialRecord, Timing]] = {}
        self._heard: dict[int, tuple[float, int, bool]] = {}  # when, after how many epochs, and whether only its start
        self._stretches: deque[_Stretch] = deque(maxlen=_MOST_REMEMBERED)
        self._warm: set[int | None] = set()
        self._cold: set[int] = set()

    @property
    def trials(self) -> int:
        return len(self._epochs)

    @property
    def epochs(self) -> int:
        return sum(self._epochs.values())

    @property
    def seconds_since_news(self) -> float:
        return time.monotonic() - max((heard[0] for heard in self._heard.values()), default=time.monotonic())

    def begin(self, executor: Executor) -> None:
        self._begun = time.monotonic()
        self._plan_due = self._forecast_due = self._begun + _REVIEW_SECONDS
        self._keeper.begin(executor)
        self._move_share()

    def take_up(self, trial: TrialRecord) -> None:
        self._note(trial)
        self._keeper.take_up(trial)

    def fit(self, job: Job) -> Job:
        self._epochs.setdefault(job.trial, 0)
        probed, context = self._costs.probed, self.step_plan.context
        if (
            self.step_plan.users_strategy and len(probed.orders) < _MOST_REMEMBERED
        ):  # they stand in for it in simulations
            probed.orders.append(TrialRequest(trial=job.trial, hps=job.hps, desc=job.desc or None))
            probed.planned_trials = context.reports.store.step(context.name).planned_trials
        return self._keeper.fit(job)

    def started(self, trial: TrialRecord) -> None:
        self._heard[trial.id] = time.monotonic(), trial.epochs, True
        (self._cold.discard if trial.worker in self._warm else self._cold.add)(trial.id)
        self._warm.add(trial.worker)

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        now, (since, epochs, opens) = time.monotonic(), self._heard[trial.id]
        self._heard[trial.id], self._epochs[trial.id] = (now, trial.epochs, False), trial.epochs
        cold = trial.id in self._cold  # a worker's first job also pays for imports
        if not (opens and cold):
            self._stretches.append(_Stretch(trial, now - since, opens, trial.epochs > epochs))
        if timing:
            self._news[trial.id] = trial, replace(timing, setup=0.0) if cold and timing.train else timing
            if len(self._news) > _MOST_REMEMBERED:
                del self._news[next(iter(self._news))]

    def ended(self, trial: TrialRecord) -> None:
        self._heard.pop(trial.id, None)
        self._note(trial)
        self._keeper.ended(trial)

    def tick(self) -> None:
        self._on_tick()
        # Planning is cheap and must follow the leader. Simulating is not, and only feeds the display.
        now = time.monotonic()
        if self._news and now > (self._plan_due if self._share else self._forecast_due):
            try:
                self._review(now)
            except Exception as error:  # the last plan still holds, and no forecast is worth a run
                self._plan_due = self._forecast_due = math.inf
                context = self.step_plan.context
                context.progress.warning(f"[{context.name}] the time left can no longer be forecast: {describe(error)}")

    def _review(self, begun: float) -> None:
        self._learn()
        self._replan(self)
        self._move_share()
        self._plan_due = _next_review(begun)
        if begun > self._forecast_due:
            self._foresee(self)
            self._forecast_due = _next_review(begun)

    def is_closing(self) -> bool:
        return self._keeper.is_closing()

    def lets_leader_finish(self) -> bool:
        return self._keeper.lets_leader_finish()

    def overdue(self) -> list[int]:
        return self._keeper.overdue()

    def _note(self, trial: TrialRecord) -> None:
        self._epochs[trial.id] = trial.epochs
        if trial.status is Status.FINISHED and self.step_plan.role is Role.SEARCH:
            self.finished.append(trial)
            if len(self.finished) % 500 == 0:
                self.finished = self.step_plan.choose(self.finished)

    def _move_share(self) -> None:
        if self._share:
            self._share.seconds = self._share_end() - self._begun

    def _learn(self) -> None:
        costs, step_plan = self._costs, self.step_plan
        for trial, timing in self._news.values():
            if workload := costs.workload(step_plan, trial.hps, trial.desc):
                costs.observe(trial.id, Observation(trial.hps, workload, timing))
        self._news.clear()
        costs.refit()
        real = expected = 0.0
        for stretch in reversed(self._stretches):
            workload, timing = costs.predict(step_plan, stretch.trial.hps, stretch.trial.desc)
            real += stretch.seconds
            expected += timing.epoch(workload.valid_interval) if stretch.is_epoch else timing.ending
            expected += 0.0 if stretch.is_epoch else timing.folds(workload, stretch.trial.epochs)
            expected += timing.setup * stretch.opens
            if real > _RECENT_SECONDS:
                break
        # A second or two of evidence moves the pace only part of the way.
        costs.model.pace = (real + 1.0) / (expected + 1.0)
        costs.forget_predictions()


def _next_review(begun: float) -> float:
    return time.monotonic() + max(_REVIEW_SECONDS, (time.monotonic() - begun) / _REVIEW_SHARE)
