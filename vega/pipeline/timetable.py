"""A run's time: what it has spent, what is left, and how a budget is shared from here on.

From checked steps to their forecasters.
Planning a run to its budget, before step one.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from vega.budget.chain import Handed, Slice, foresee, plan_budget, run_tiny
from vega.budget.controller import most_for_first
from vega.budget.cost_model import Probed, StepCosts
from vega.budget.forecaster import Forecaster, Unknown
from vega.budget.simulation import Outcome
from vega.budget.watch import ForecastLog, Watch
from vega.config.budget import Budget
from vega.config.diagnostics import refusal
from vega.config.node import typed
from vega.errors import RunFailed
from vega.execution.context import StepContext, StepPlan
from vega.execution.local import WarmWorkers
from vega.execution.timekeeper import Timekeeper
from vega.pipeline.check import CheckedStep
from vega.pipeline.load import Pipeline
from vega.pipeline.resume import ResumePlan
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import BudgetedCounts, Status, StepRecord, TimeLeft
from vega.report.server import ReportServer
from vega.report.text import counted, show_seconds
from vega.seeding import derive_seed

_WRITING_SECONDS = 2e-4  # of one trial, into reports.json and the page
_LEAST_MARGIN = 1.2  # so that the budget which a refusal names is not refused in its turn
_LAST_SECONDS = 0.8  # before the budget ends, when whatever still runs is ended
_SAVE_SECONDS = 1.0


def step_context(pipeline: Pipeline, step: CheckedStep, seed: int, reports: ReportServer) -> StepContext:
    """Without inputs, and watched by nobody."""
    return StepContext(
        name=step.name,
        section=step.section,
        general=pipeline.general,
        quota=pipeline.quota,
        seed=derive_seed(seed, step.name),
        info=step.info,
        inputs=[],
        reports=reports,
        progress=Progress(),
        plugins=pipeline.plugins,
        pipeline=pipeline.root,
    )


def forecasters_of(pipeline: Pipeline, steps: Sequence[CheckedStep], seed: int) -> list[Forecaster]:
    found, latest = [], dict[str, StepCosts]()
    with ReportServer.writing(None) as nowhere:  # each simulation brings records of its own
        for step in steps:
            trainer = typed(step.section["trainer"])["type"]
            name = trainer.as_text.lower() if trainer.given else "trainer"
            name = getattr(step.info.search and step.info.search.algorithm, "own_trainer", None) or name
            context = step_context(pipeline, step, seed, nowhere)
            found.append(Forecaster(step.component, step.arguments, context, latest.get(name)))
            if found[-1].searches or name not in latest:
                latest[name] = found[-1].costs
    return found


def closing_seconds(budget: Budget, trials: int = 0) -> float:
    """Return the time that is kept back for writing the results and for the unforeseen."""
    return 1.5 + min(budget.seconds / 100, 120.0) + trials * _WRITING_SECONDS


def probing_seconds(budget: Budget) -> float:
    return min(max(budget.seconds / 70, 1.0), 60.0)


def patience_within(budget: Budget) -> float:
    return max(budget.seconds / 30, 4.0)


def quickly(clock: float) -> float:
    return min(0.15 + clock / 1000, 2.0)


def first_plan(
    steps: Sequence[Forecaster], handed: Handed, budget: Budget, spent: float, begun: frozenset[str] = frozenset()
) -> dict[str, Slice]:
    """Raises ConfigError if the budget cannot be kept. A step that has `begun` only needs to be brought to an end."""
    seconds = budget.seconds - spent - closing_seconds(budget)
    slices = plan_budget(steps, handed, seconds, budget.only_search, quickly)
    overheads = {step.name: step.costs.probed.startup + step.costs.probed.closing for step in steps}
    needed = {name: overheads[name] if name in begun else part.claim.least for name, part in slices.items()}
    if slices and sum(needed.values()) > seconds:
        least = math.ceil((spent + sum(needed.values()) + closing_seconds(budget)) * _LEAST_MARGIN + 1)
        parts = ", ".join(f"{show_seconds(seconds)} for '{name}'" for name, seconds in needed.items())
        raise refusal(
            budget.node.origin,
            f"{show_seconds(budget.seconds)} is too short; the least that would do is {_as_flag(least)}. "
            f"{show_seconds(spent)} is spent, and one epoch of one model takes {parts}",
        )
    return slices


def plan_lines(
    steps: Sequence[Forecaster], outcomes: Mapping[str, Outcome | Unknown], slices: Mapping[str, Slice]
) -> Iterator[str]:
    for step in (step for step in steps if step.name in slices):
        part, outcome = slices[step.name], outcomes[step.name]
        if isinstance(outcome, Unknown):
            yield f"  {step.name}: up to {show_seconds(part.seconds)}, but {outcome}"
            continue
        step_plan = (
            f"{counted(outcome.trials, 'trial' if step.searches else 'model')} of {counted(outcome.longest, 'epoch')}"
        )
        whole = part.claim.fits(part.seconds)
        verdict = "as the file asks" if whole else "to fill its share" if part.allotment.endless else "lowered to fit"
        yield f"  {step.name}: {show_seconds(outcome.seconds)}" + (
            f", {step_plan}, {verdict}" if outcome.trials else ""
        )


def _as_flag(seconds: int) -> str:
    return f"{seconds}s" if seconds < 300 else f"{math.ceil(seconds / 60)}m"


class Timetable:
    def __init__(
        self,
        pipeline: Pipeline,
        steps: Sequence[CheckedStep],
        resume_plan: ResumePlan,
        stored: ReportServer | None,
        begun: float,
    ) -> None:
        facts = stored.store.task() if stored else {}
        self._task, self._records = pipeline.folder, {record.name: record for record in resume_plan.steps}
        self._origin: float = begun - facts.get("seconds", 0.0)
        self._origin += sum(stored.store.step(name).seconds for name in resume_plan.set_aside if stored)
        self._budget = pipeline.budget if pipeline.budget and pipeline.budget.is_set else None
        self._steps = forecasters_of(pipeline, steps, resume_plan.seed)
        finished = [record.name for record in resume_plan.steps if record.status is Status.FINISHED]
        self._handed: dict[str, Sequence[Model]] = {name: stored.models(name) for name in finished if stored}
        for step, record in zip(self._steps, resume_plan.steps, strict=True):
            step.allotment = BudgetedCounts(**record.allotment) if record.allotment else None
            if record.probed:
                step.costs.probed = Probed.from_json(record.probed)
                step.costs.refit()
        self._uncounted = sum(self._records[step.name].seconds for step in self._steps if not self._counts(step))
        self._warm_workers = WarmWorkers() if self._budget else None
        for step in self._steps:
            step.context = replace(step.context, warm_workers=self._warm_workers)
        self._ahead, self._entered = self._steps, begun  # the running step and those after it, and when it began
        self._plan: list[str] = []
        self._planned: dict[str, Outcome | Unknown] = {}
        self._trials: dict[str, int] = {}  # so far, by step
        self._left: TimeLeft | None = None
        self._saved = 0.0

    def plan(self, progress: Progress) -> None:
        """Fit the steps to the budget, if there is one. Raises InputError if they cannot be, and writes nothing."""
        budget, steps = self._budget, [step for step in self._steps if step.name not in self._handed]
        if budget is None or not steps:
            return
        if not all(self._records[step.name].probed for step in steps):
            progress.note("timing a tiny run, to plan the budget")
            seconds, patience = probing_seconds(budget), patience_within(budget)
            run_tiny(steps, self._handed, self._task, progress, seconds=seconds, patience=patience, strict=False)
        begun = frozenset(name for name, record in self._records.items() if record.seconds)
        slices = first_plan(steps, self._handed, budget, self._spent, begun)
        whose = " for the searches" if budget.only_search else ""
        self._plan = [f"plan for {show_seconds(budget.seconds)}{whose}, of which {show_seconds(self._spent)} is spent:"]
        outcomes = foresee(steps, self._handed, slices, quickly)
        self._plan += plan_lines(steps, outcomes, slices)
        self._planned = outcomes

    def close(self) -> None:
        if self._warm_workers:
            self._warm_workers.close()

    def open(self, reports: ReportServer, progress: Progress) -> None:
        self._reports, self._store, self._progress = reports, reports.store, progress
        seconds_given = self._budget and self._budget.seconds
        flagged = seconds_given if self._budget and self._budget.is_flag else None
        with self._store.transaction():
            self._store.save_task(budget_flag=flagged, budget=seconds_given)
            for step in self._steps if self._plan else ():
                self._store.save_step(replace(self._store.step(step.name), probed=step.costs.probed.to_json()))
        self.save(None)
        self._log = ForecastLog(self._store)
        if self._planned:
            seconds, now = _seconds_of(self._planned), self.running_time
            unbegun = {name: each for name, each in seconds.items() if not self._records[name].seconds}
            self._log.note(now, unbegun, now + sum(seconds.values()) if len(unbegun) == len(self._planned) else None)
        for line in self._plan:
            progress.note(line)

    def save(self, left: TimeLeft | None) -> None:
        self._saved = time.monotonic()
        with self._store.transaction():
            self._store.save_task(seconds=self._saved - self._origin, left=left and asdict(left))

    def enter(self, context: StepContext, record: StepRecord) -> StepContext:
        """Give a step that is about to run its counts and its timekeeper."""
        position = [step.name for step in self._steps].index(context.name)
        self._ahead, step = self._steps[position:], self._steps[position]
        self._handed = {done.name: self._reports.models(done.name) for done in self._steps[:position]}
        self._entered, self._earlier_seconds, self._left = time.monotonic(), record.seconds, None
        self._slices = self._replan() if self._counts(step) else {}
        if record.allotment:
            step.allotment = BudgetedCounts(**record.allotment)
        else:
            # The journal of a search that has begun must be replayed under the counts that it began with.
            fresh = self._slices and not self._store.trial_counts(step.name)
            step.allotment = self._slices[step.name].allotment if fresh else BudgetedCounts()
            self._store.update_step(step.name, allotment=asdict(step.allotment))
        if not self._slices:
            step.allotment = replace(step.allotment, endless=False)
        if self._warm_workers and not context.info.runs_trials:  # it may need their memory
            self._warm_workers.close()
        return replace(context, allotment=step.allotment, warm_workers=self._warm_workers, keeper_for=self._keeper)

    def leave(self) -> None:
        if not self._counts(self._ahead[0]):
            self._uncounted += time.monotonic() - self._entered
        self.save(None)

    @property
    def running_time(self) -> float:
        """Over all of the task's starts."""
        return time.monotonic() - self._origin

    @property
    def _spent(self) -> float:
        return self.running_time - self._uncounted

    def _counts(self, step: Forecaster) -> bool:
        return self._budget is None or step.searches or not self._budget.only_search

    def _replan(self) -> dict[str, Slice]:
        """Share out the time from the running step's start on."""
        if (budget := self._budget) is None:
            return {}
        used = self._earlier_seconds + time.monotonic() - self._entered
        seconds = budget.seconds - closing_seconds(budget, sum(self._trials.values())) - self._spent + used
        slices = plan_budget(self._ahead, self._handed, seconds, budget.only_search, quickly)
        name, parts = self._ahead[0].name, slices.values()
        own = most_for_first(seconds, [part.claim for part in parts], [part.seconds for part in parts])
        return slices | {name: replace(slices[name], seconds=own)}

    def _share_end(self) -> float:
        if (part := self._slices.get(self._ahead[0].name)) is None:
            return math.inf
        return self._entered + part.seconds - self._earlier_seconds - self._ahead[0].costs.probed.closing

    def _keeper(self, step_plan: StepPlan, workers: int) -> Timekeeper:
        if self._warm_workers:
            self._warm_workers.close(keep=workers)
        return Watch(step_plan, self._ahead[0].costs, workers, self._share_end, self._tick, self._review, self._foresee)

    def _tick(self) -> None:
        if self._slices and self._budget and self._spent > self._budget.seconds - _LAST_SECONDS:
            raise RunFailed(
                f"the budget of {show_seconds(self._budget.seconds)} ran out, since a trial took longer than it could "
                "be foreseen to; nothing is lost, so resume with a larger --budget"
            )
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.save(self._left)

    def _review(self, watch: Watch) -> None:
        """Plan again, from the real timings and the real leader."""
        step = self._ahead[0]
        self._trials[step.name] = watch.trials
        for later in self._ahead:
            later.costs.forget_predictions()
        if step.searches and (chosen := watch.step_plan.choose(watch.finished)):
            self._handed[step.name] = [Model.of(trial, None) for trial in chosen]
        self._slices = self._replan() if self._slices else {}

    def _foresee(self, watch: Watch) -> None:
        step = self._ahead[0]
        outcomes = foresee(self._ahead, self._handed, self._slices, quickly)
        own = outcomes.pop(step.name)
        if isinstance(own, Unknown):
            return
        seconds = min(own.seconds - own.position(watch.trials, watch.epochs), self._share_end() - time.monotonic())
        if step.allotment and step.allotment.endless:
            seconds = self._share_end() - time.monotonic()
        seconds = max(0.0, seconds - (0.0 if self._slices else watch.seconds_since_news))
        later = _seconds_of(outcomes)
        self._left = left = TimeLeft(
            step=seconds, run=seconds + sum(later.values()), whole=len(later) == len(outcomes), at=time.time()
        )
        self._progress.time_left(step.name, left)
        now, so_far = self.running_time, self._earlier_seconds + time.monotonic() - self._entered
        self._log.note(now, later | {step.name: so_far + seconds}, now + left.run if left.whole else None)


def _seconds_of(outcomes: Mapping[str, Outcome | Unknown]) -> dict[str, float]:
    return {name: outcome.seconds for name, outcome in outcomes.items() if not isinstance(outcome, Unknown)}
