"""The `BudgetController`, which makes every decision about a run's time, and records each with its reason.

Its rules are in three modules, by how far they reach: `sharing` between steps, `timekeepers` between the trials of a
step, and `deadline` inside one job. The rest of the package supplies the forecasts on which they act.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TypedDict

from vega.budget.cost_model import ProbeResult
from vega.budget.forecaster import Forecaster, StepMonitor, StepOutputs, quick_simulation
from vega.budget.probing import ProbeRun
from vega.budget.sharing import Share, first_shares, most_for_first, probing_seconds, reserved_seconds, share_out
from vega.budget.simulation import CannotForecast, SimulatedRun
from vega.budget.timekeepers import DecisionKind, timekeeper_class
from vega.config.quota import Budget
from vega.errors import RunFailed, describe
from vega.execution.context import StepContext, StepPlan
from vega.execution.local import WarmWorkers
from vega.execution.timekeeper import Admission, Clock, Timekeeper
from vega.report.progress import Progress
from vega.report.records import BudgetedCounts, StepRecord, TimeLeft, TrialRecord
from vega.report.server import ReportServer
from vega.report.store import RecordStore
from vega.report.text import counted, show_seconds
from vega.storage.layout import TaskFolder
from vega.trainer.job import Job
from vega.trainer.timing import Timing

Forecasts = dict[str, SimulatedRun | CannotForecast]  # by step

_LAST_SECONDS = 0.8  # before the budget ends, when all running trials are ended
_SAVE_SECONDS = 1.0
_REVIEW_SECONDS = 2.0  # at least so long between reviews, and before the first
_REVIEW_PART = 0.01  # of the driver's time
_MOST_TOTALS = 200
_MOST_DECISIONS = 100  # that are stored about one step's single trials; the log has them all


class BudgetController(Timekeeper):
    """Keeps a run within its budget and its quota's durations, and forecasts the time left, also without a budget.

    A run calls `plan` and `open`, then `enter` and `leave` around each step. In between, the trial loop asks it which
    jobs may run. `origin` is the clock's reading at which the task would have begun if it had never stopped.
    """

    def __init__(
        self,
        budget: Budget | None,
        steps: Sequence[Forecaster],
        records: Sequence[StepRecord],
        finished: StepOutputs,
        origin: float,
        clock: Clock,
    ) -> None:
        self.clock, self._origin = clock, origin
        self._budget = budget if budget and budget.is_set else None
        self._steps, self._outputs = steps, dict(finished)
        self._records = {record.name: record for record in records}
        self._warm_workers = WarmWorkers() if self._budget else None
        for step, record in zip(steps, records, strict=True):
            step.context = replace(step.context, warm_workers=self._warm_workers)
            step.counts = BudgetedCounts(**record.allotment) if record.allotment else None
            if record.probed:
                step.costs.probe = ProbeResult.from_json(record.probed)
                step.costs.refit()
        self._uncharged = sum(self._records[step.name].seconds for step in steps if not self._is_charged(step))
        self._ahead = steps  # the running step and those after it
        self._shares: dict[str, Share] = {}  # of those steps; empty if the running step is under no budget
        self._plan_lines: list[str] = []
        self._first_forecasts: Forecasts = {}
        self._trial_counts: dict[str, int] = {}
        self._left: TimeLeft | None = None
        self._entered = clock()  # a step may be interrupted, and so be left, before it has been entered
        self._plan_due = self._forecast_due = math.inf  # readings of the clock, at which each is made again

    @property
    def running_time(self) -> float:
        """The seconds that the task has run, summed over its first run and all resumes."""
        return self.clock() - self._origin

    def plan(self, task: TaskFolder, progress: Progress) -> None:
        """Fit the steps to the budget, if there is one. Raises InputError if they cannot be, and writes nothing."""
        budget, steps = self._budget, [step for step in self._steps if step.name not in self._outputs]
        if budget is None or not steps:
            return
        if not all(self._records[step.name].probed for step in steps):
            progress.note("timing a short probe run, to plan the budget")
            timeout = max(budget.seconds / 30, 4.0)
            ProbeRun(task, progress, probing_seconds(budget), timeout, strict=False).run(steps, self._outputs)
        begun = frozenset(name for name, record in self._records.items() if record.seconds)
        shares = first_shares(steps, self._outputs, budget, self._spent, begun)
        whose = " for the searches" if budget.only_search else ""
        heading = f"plan for {show_seconds(budget.seconds)}{whose}, of which {show_seconds(self._spent)} is spent:"
        self._first_forecasts = _forecast_steps(steps, self._outputs, shares)
        self._plan_lines = [heading, *_describe_plan(self._first_forecasts, shares)]

    def open(self, reports: ReportServer, progress: Progress) -> None:
        """Store and show the plan, once the task's records can be written."""
        self._reports, self._store, self._progress = reports, reports.store, progress
        seconds = self._budget.seconds if self._budget else None
        flagged = seconds if self._budget and self._budget.is_flag else None
        with self._store.transaction():
            self._store.save_task(budget_flag=flagged, budget=seconds)
            for step in self._steps if self._plan_lines else ():
                self._store.save_step(replace(self._store.step(step.name), probed=step.costs.probe.to_json()))
        self._save(None)
        self._log = _TimeLog(self._store)
        if forecasts := self._first_forecasts:
            known, now = _seconds_of(forecasts), self.running_time
            fresh = {name: each for name, each in known.items() if not self._records[name].seconds}
            self._log.add_forecast(now, fresh, now + sum(known.values()) if len(fresh) == len(forecasts) else None)
        for line in self._plan_lines:
            progress.note(line)

    def enter(self, context: StepContext, record: StepRecord) -> StepContext:
        """Give the next step its share of the budget, and return its context with trial and epoch counts to fit."""
        position = [step.name for step in self._steps].index(context.name)
        step, self._ahead = self._steps[position], self._steps[position:]
        self._outputs = {done.name: self._reports.models(done.name) for done in self._steps[:position]}
        self._entered = self.clock()
        self._step_origin = self._entered - record.seconds
        self._left = None
        self._shares = self._share_out() if self._is_charged(step) else {}
        if record.started is None:
            self._log.forget_decisions(step.name)
        if record.allotment:
            step.counts = BudgetedCounts(**record.allotment)
        else:
            # The journal of a search that has begun must be replayed under the counts that it began with.
            is_fresh = self._shares and not self._store.trial_counts(step.name)
            step.counts = self._shares[step.name].counts if is_fresh else BudgetedCounts()
            self._store.update_step(step.name, allotment=asdict(step.counts))
        if not self._shares:
            step.counts = replace(step.counts, endless=False)
        elif context.info.trials is not None:
            self._decide("share", None, _describe_share(self._shares[step.name].seconds, step.counts))
        if self._warm_workers and context.info.trials is None:  # it may need their memory
            self._warm_workers.dismiss()
        context = replace(context, allotment=step.counts, warm_workers=self._warm_workers)
        return replace(context, timekeeper_for=self._timekeeper, seconds_left=lambda: self._share_end() - self.clock())

    def leave(self) -> None:
        """Store the task's running time after a step, and exempt that step's time if the budget does not cover it."""
        if not self._is_charged(self._ahead[0]):
            self._uncharged += self.clock() - self._entered
        self._save(None)

    def close(self) -> None:
        """End the workers that were kept from step to step."""
        if self._warm_workers:
            self._warm_workers.close()

    def recall(self, trial: TrialRecord) -> None:
        self._monitor.ended(trial)
        self._rules.recall(trial)

    def admission(self) -> Admission:
        return self._rules.admission()

    def prepare(self, job: Job) -> Job:
        self._monitor.submitted(job)
        return self._rules.prepare(job)

    def started(self, trial: TrialRecord) -> None:
        self._monitor.started(trial)
        self._rules.started(trial)

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        self._monitor.timed(trial, timing)

    def ended(self, trial: TrialRecord) -> None:
        self._monitor.ended(trial)
        self._rules.ended(trial)

    def overdue(self) -> list[int]:
        return self._rules.overdue()

    def tick(self) -> None:
        if self._shares and self._budget and self._spent > self._budget.seconds - _LAST_SECONDS:
            reason = f"the budget of {show_seconds(self._budget.seconds)} ran out, since a trial outlasted its forecast"
            self._decide("out_of_time", None, reason)
            raise RunFailed(f"{reason}; nothing is lost, so resume with a larger --budget")
        now = self.clock()
        if now - self._saved > _SAVE_SECONDS:
            self._save(self._left)
        if self._monitor.unlearnt and now > (self._plan_due if self._shares else self._forecast_due):
            try:
                self._review(now)
            except Exception as error:  # the last plan still holds, and no forecast is worth a run
                self._plan_due = self._forecast_due = math.inf
                name = self._ahead[0].name
                self._progress.warning(f"[{name}] the time left can no longer be forecast: {describe(error)}")

    def _timekeeper(self, plan: StepPlan, workers: int) -> Timekeeper:
        if self._warm_workers:
            self._warm_workers.dismiss(keep=workers)
        costs, end = self._ahead[0].costs, self._share_end()
        self._monitor = StepMonitor(plan, costs)
        self._rules = timekeeper_class(plan, end)(plan, costs, workers, self.clock, end, self._decide)
        self._plan_due = self._forecast_due = self.clock() + _REVIEW_SECONDS
        return self

    def _decide(self, kind: DecisionKind, trial: int | None, reason: str) -> None:
        name = self._ahead[0].name
        self._log.add_decision(name, Decision(at=round(self.running_time, 2), kind=kind, trial=trial, reason=reason))
        self._progress.note(f"[{name}] {reason}")

    def _save(self, left: TimeLeft | None) -> None:
        self._saved = self.clock()
        self._store.update_task(seconds=self._saved - self._origin, left=asdict(left) if left else None)

    @property
    def _spent(self) -> float:
        return self.running_time - self._uncharged

    def _is_charged(self, step: Forecaster) -> bool:
        """Tell whether a step's time counts against the budget, which may be for the searches alone."""
        return self._budget is None or step.searches or not self._budget.only_search

    def _share_out(self) -> dict[str, Share]:
        """Divide the budget that was left at the running step's start among that step and the later ones."""
        if (budget := self._budget) is None:
            return {}
        used = self.clock() - self._step_origin
        seconds = budget.seconds - reserved_seconds(budget, sum(self._trial_counts.values())) - self._spent + used
        shares, name = share_out(self._ahead, self._outputs, seconds, budget.only_search), self._ahead[0].name
        parts = shares.values()
        own = most_for_first(seconds, [part.demand for part in parts], [part.seconds for part in parts])
        return shares | {name: replace(shares[name], seconds=own)}

    def _share_end(self) -> float:
        step = self._ahead[0]
        seconds = self._shares[step.name].seconds if self._shares else math.inf
        return self._step_origin + seconds - step.costs.probe.closing

    def _review(self, begun: float) -> None:
        """Redo the shares and the forecast, from the real timings and the search's best models so far."""
        step = self._ahead[0]
        self._monitor.learn()
        self._trial_counts[step.name] = len(self._monitor.epochs)
        for later in self._ahead:
            later.costs.forget_predictions()
        if step.searches and (leaders := self._monitor.leaders()):
            self._outputs[step.name] = leaders
        if self._shares:
            self._shares = self._share_out()
            self._rules.end = self._share_end()
        self._plan_due = self._next_review(begun)
        # Planning is cheap and must track the best trial. Simulating is slow, and only feeds the display.
        if begun > self._forecast_due:
            self._forecast_time_left(step)
            self._forecast_due = self._next_review(begun)

    def _next_review(self, begun: float) -> float:
        now = self.clock()
        return now + max(_REVIEW_SECONDS, (now - begun) / _REVIEW_PART)

    def _forecast_time_left(self, step: Forecaster) -> None:
        forecasts = _forecast_steps(self._ahead, self._outputs, self._shares)
        own, epochs = forecasts.pop(step.name), self._monitor.epochs
        if isinstance(own, CannotForecast):
            return
        seconds = self._share_end() - self.clock()
        if not (step.counts and step.counts.endless):
            seconds = min(seconds, own.seconds - own.time_at(len(epochs), sum(epochs.values())))
        if not self._shares:
            seconds -= self._monitor.seconds_of_silence()
        seconds, later = max(0.0, seconds), _seconds_of(forecasts)
        is_whole = len(later) == len(forecasts)
        self._left = left = TimeLeft(step=seconds, run=seconds + sum(later.values()), whole=is_whole, at=time.time())
        self._progress.time_left(step.name, left)
        now, own_total = self.running_time, self.clock() - self._step_origin + seconds
        self._log.add_forecast(now, later | {step.name: own_total}, now + left.run if is_whole else None)


class Decision(TypedDict):
    """One decision about time, such as stopping a trial, as it is stored and as `vega status --json` gives it."""

    at: float  # the task's running time
    kind: DecisionKind
    trial: int | None  # None if it is about the whole step
    reason: str


class _TimeLog:
    """Stores in the task's records the budget's decisions, and the forecasts that the report compares with reality."""

    def __init__(self, store: RecordStore) -> None:
        self._store, facts = store, store.task()
        forecasts = facts.get("forecasts", {})
        begun = {step.name for step in store.steps() if step.started is not None}
        self._steps = {name: first for name, first in forecasts.get("steps", {}).items() if name in begun}
        self._totals = forecasts.get("totals", []) if begun else []
        self._decisions: dict[str, list[Decision]] = facts.get("decisions", {})
        for name in self._decisions.keys() - begun:
            self.forget_decisions(name)

    def add_forecast(self, at: float, steps: Mapping[str, float], total: float | None) -> None:
        """Store each step's first forecast, and a thinned-out history of the forecasts for the whole run."""
        for name, seconds in steps.items():
            self._steps.setdefault(name, {"seconds": seconds, "at": at})
        if total is not None:
            if len(self._totals) >= _MOST_TOTALS:
                self._totals = self._totals[::2]
            self._totals.append([round(at, 2), round(total, 2)])
        self._store.update_task(forecasts={"steps": self._steps, "totals": self._totals})

    def add_decision(self, step: str, decision: Decision) -> None:
        earlier = self._decisions.setdefault(step, [])
        if decision["trial"] is None or len(earlier) < _MOST_DECISIONS:
            earlier.append(decision)
            self._store.update_task(decisions=self._decisions)

    def forget_decisions(self, step: str) -> None:
        if self._decisions.pop(step, None):
            self._store.update_task(decisions=self._decisions)


def _forecast_steps(steps: Sequence[Forecaster], outputs: StepOutputs, shares: Mapping[str, Share]) -> Forecasts:
    """Simulate each step once, within its share if it has one, on what the step before is likely to hand on."""
    likely, forecasts = dict(outputs), Forecasts()
    for step in steps:
        inputs, share = step.inputs(likely), shares.get(step.name)
        limits = (share.seconds, share.counts) if share else ()
        try:
            forecasts[step.name] = run = step.simulate(inputs, 0, quick_simulation, *limits)
            likely.setdefault(step.name, run.models)
        except CannotForecast as reason:
            forecasts[step.name] = reason
            likely.setdefault(step.name, inputs)
    return forecasts


def _seconds_of(forecasts: Forecasts) -> dict[str, float]:
    return {name: run.seconds for name, run in forecasts.items() if isinstance(run, SimulatedRun)}


def _describe_plan(forecasts: Forecasts, shares: Mapping[str, Share]) -> Iterator[str]:
    for name, share in shares.items():
        run = forecasts[name]
        if isinstance(run, CannotForecast):
            yield f"  {name}: up to {show_seconds(share.seconds)}, but {run}"
        elif not run.trials or share.demand.paces_itself:
            yield f"  {name}: {show_seconds(run.seconds)}"
        else:
            adapted = "to fill its share" if share.counts.endless else "lowered to fit"
            verdict = "as the file asks" if share.demand.fits(share.seconds) else adapted
            trials = counted(run.trials, "trial" if share.demand.searches else "model")
            yield f"  {name}: {show_seconds(run.seconds)}, {trials} of {counted(run.longest, 'epoch')}, {verdict}"


def _describe_share(seconds: float, counts: BudgetedCounts) -> str:
    parts = [f"the budget gives this step {show_seconds(seconds)}"]
    if counts.trials:
        parts.append(f"at most {counted(counts.trials, 'trial')}")
    if counts.epochs:
        parts.append(f"at most {counted(counts.epochs, 'epoch')} for each trial")
    return ", and ".join(parts)
