"""Forecasting a step's duration from its likely input models, and refining that with real timings as it runs."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from vega.budget.cost_model import Observation, StepCosts
from vega.budget.simulation import CannotForecast, RealTimeLimit, SimulatedRun, Simulation, with_discovered
from vega.budget.timekeepers import first_requests
from vega.errors import describe_with_place
from vega.execution.context import StepContext, StepPlan
from vega.execution.journal import desc_of
from vega.execution.placement import Placement, place
from vega.registry.scope import entered
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import BudgetedCounts, Status, TrialRecord, only_compares
from vega.report.server import ReportServer
from vega.search.strategy import FixedTrials, Strategy, TrialRequest
from vega.seeding import PrivateRandomness
from vega.steps.base import PipeStep, StepArguments
from vega.trainer.job import Job, Role
from vega.trainer.timing import Timing, Workload

StepOutputs = Mapping[str, Sequence[Model]]  # the models that each step hands on, by the step's name

_SAMPLED_REQUESTS = 9
_MOST_REMEMBERED = 60
_RECENT_SECONDS = 8.0


def quick_simulation(simulated_seconds: float) -> float:
    """Return the real seconds allowed for a simulation during a run, kept short since trials wait for the driver."""
    return min(0.15 + simulated_seconds / 1000, 2.0)


class TrialCost(NamedTuple):
    """One trial's workload, the forecast time of its phases (setup, training and so on), and its epochs."""

    workload: Workload
    timing: Timing
    epochs: int


@dataclass(frozen=True)
class StepOutline:
    """A summary of a step's trials that needs no simulation: their number, workers and forecast costs."""

    plan: StepPlan
    placement: Placement
    planned_trials: int | None
    in_lockstep: bool
    requests: list[TrialRequest]  # of a search only the first few
    trials: list[TrialCost]  # one for each request

    @property
    def is_open_ended(self) -> bool:
        """Whether the step has no count of trials, and so can go on for as long as a budget allows."""
        return not (self.plan.has_own_count or self.in_lockstep)

    def typical_models(self) -> list[Model]:
        """Return placeholders for the step's output models: for a search, median-cost trials or a spread of costs."""
        plan, info = self.plan, self.plan.context.info
        pairs = sorted(zip(self.trials, self.requests, strict=True), key=lambda pair: pair[0].timing.epoch())
        by_cost = [request for _, request in pairs]
        if plan.role is not Role.SEARCH:
            chosen = [request for request in self.requests if not only_compares(request.extras)]
        elif info.search and (count := info.search.setup.hand_on):
            chosen = by_cost[max(0, (len(by_cost) - count) // 2) :][:count]
        elif len(info.objectives) > 1:
            chosen = by_cost[1::3] or by_cost
        else:
            chosen = by_cost[len(by_cost) // 2 :][:1]
        inherited = dict(plan.context.inherited_hps)
        models = [Model(id=each.trial, hps=inherited | each.hps, desc=desc_of(plan.section, each)) for each in chosen]
        if plan.role.inherits:  # only its figures tell how large a user's own module is
            known = {model.id: model.performance for model in plan.context.inputs}
            sizes = {id: {k: v for k, v in own.items() if k in ("parameters", "macs")} for id, own in known.items()}
            models = [replace(model, performance=sizes.get(model.id, {})) for model in models]
        return with_discovered(models, plan)


class Forecaster:
    """Forecasts a step's duration from its cost model. `base` holds the costs of an earlier step with its trainer."""

    def __init__(
        self, component: type[PipeStep], arguments: StepArguments, context: StepContext, base: StepCosts | None
    ) -> None:
        self._component, self._arguments = component, arguments
        self.context = context  # each forecast gives it inputs and records of its own
        self.name = context.name
        self.searches = context.info.search is not None
        self.costs = StepCosts(base)
        self.counts: BudgetedCounts | None = None  # once the budget has settled them
        self.asks_users_strategy = False  # if not, a user's algorithm is imitated by repeating its known requests
        self.assumed_workers: int | None = None  # if there are to be more than this machine holds
        self.caveat: str | None = None  # why the forecast may be off
        self.placement: Placement | None = None  # as last simulated
        self._whole_over_sample: float | None = None

    def inputs(self, outputs: StepOutputs) -> Sequence[Model]:
        """Return the step's input models, or one blank model if its input step has no output models yet."""
        source = self.context.info.inputs
        return (outputs.get(source.step) or [Model(id=1)]) if source.step else source.models

    @contextmanager
    def planned(self, context: StepContext) -> Iterator[StepPlan | None]:
        """Yield the step's plan of trials, or None, with its plug-in scope entered and its random seed set."""
        with entered(context.scope()), PrivateRandomness(context.seed).active():
            yield self._component._step_plan(context, self._arguments)

    def workers(self, placement: Placement, trials: int | None) -> int:
        """Return how many trials the forecast runs at once."""
        workers = self.assumed_workers or placement.workers
        return min(workers, trials or workers)

    def stated_seconds(self, inputs: Sequence[Model]) -> float:
        """Return the `estimate_seconds` of a step that runs no trials. Raises CannotForecast if it has none."""
        if self._component.estimate_seconds is not PipeStep.estimate_seconds:
            with self._planned_in_memory(inputs, BudgetedCounts()):
                try:
                    if (seconds := self._component(**self._arguments).estimate_seconds()) is not None:
                        return max(0.0, float(seconds))
                except Exception as error:
                    raise CannotForecast(f"its estimate_seconds failed: {describe_with_place(error)}") from error
        raise CannotForecast("a plug-in step cannot be shortened, so it was not run; it can define estimate_seconds()")

    def stored_bytes(self, inputs: Sequence[Model], weights: Sequence[float]) -> float:
        """Return what a step that runs no trials writes, given the size of each input model."""
        with self._planned_in_memory(inputs, BudgetedCounts()):
            return self._component(**self._arguments)._stored_bytes(weights)

    def outline(self, inputs: Sequence[Model]) -> StepOutline | None:
        """List the step's first trials with their costs, or return None for a step that runs no trials."""
        with self._planned_in_memory(inputs, BudgetedCounts()) as plan:
            if plan is None:
                return None
            strategy, trials = plan.strategy(), []
            requests = first_requests(plan, _SAMPLED_REQUESTS if plan.role is Role.SEARCH else None)
            for request in requests:
                workload, timing = self.costs.predict(plan, {**plan.context.inherited_hps, **request.hps}, request.desc)
                trials.append(TrialCost(workload, timing, request.total_epochs or workload.epochs))
            count = strategy.planned_trials
            return StepOutline(plan, place(plan, count), count, strategy.in_lockstep, requests, trials)

    def simulate(
        self,
        inputs: Sequence[Model],
        scenario: int,
        real_time_limit: RealTimeLimit,
        seconds: float = math.inf,
        counts: BudgetedCounts | None = None,
    ) -> SimulatedRun:
        """Run the step once on a simulated clock, within `seconds` and `counts` if given. Raises CannotForecast."""
        with self._planned_in_memory(inputs, counts or self.counts or BudgetedCounts()) as plan:
            if plan is None:
                return SimulatedRun(seconds=self.stated_seconds(inputs), models=list(inputs))
            if self.costs.probe.unknown or not self.costs.model.is_fitted:
                raise CannotForecast(self.costs.probe.unknown or "it has not been timed yet")
            try:
                strategy = plan.strategy().for_simulation()
                placement = self.placement = place(plan, strategy.planned_trials)
                self.costs.set_threads(placement.threads if plan.context.info.data.samples else 1)
                workers = self.workers(placement, strategy.planned_trials)
                simulation = Simulation(plan, self.costs, workers, scenario, real_time_limit)
                run = simulation.run(strategy, seconds - self.costs.probe.closing)
                if run.scaled and not self.searches and (outline := self.outline(inputs)):
                    run.models = outline.typical_models()  # with those that the simulation did not reach
                return run
            except Exception as error:
                if isinstance(error, CannotForecast) or not (plan.users_strategy and self.asks_users_strategy):
                    raise
                self.asks_users_strategy = False  # it may need its trials' real files or metrics
                self.caveat = f"its search algorithm cannot run on made-up results ({describe_with_place(error)})"
        return self.simulate(inputs, scenario, real_time_limit, seconds, counts)

    def search_seconds(self, outline: StepOutline) -> float:
        """Return a search's seconds without a budget: simulated once, then scaled by its first trials' cost."""
        sample = sum(timing.trial(workload, epochs) for workload, timing, epochs in outline.trials) or 1.0
        if self._whole_over_sample is None:
            run = self.simulate(outline.plan.context.inputs, 0, quick_simulation, counts=BudgetedCounts())
            self._whole_over_sample = run.seconds / sample
        return self._whole_over_sample * sample

    @contextmanager
    def _planned_in_memory(self, inputs: Sequence[Model], counts: BudgetedCounts) -> Iterator[StepPlan | None]:
        with ReportServer.writing(None) as reports:
            context = replace(self.context, inputs=inputs, reports=reports, progress=Progress(), allotment=counts)
            with self.planned(context) as plan:
                if plan and plan.users_strategy and not self.asks_users_strategy:
                    plan = replace(plan, strategy=self._repeating_known_requests)
                yield plan

    def _repeating_known_requests(self) -> Strategy:
        known, count = self.costs.probe.requests, self.context.info.planned_trials or self.costs.probe.planned_trials
        if not (known and count):
            raise CannotForecast("its search algorithm does not say how many trials it will run; give it `trials`")
        return FixedTrials(replace(known[n % len(known)], trial=n + 1) for n in range(count))


class _Message(NamedTuple):
    """A job's latest message: its time, the epochs done, and whether it only announced the job's start."""

    at: float
    epochs: int
    is_start: bool


class _Interval(NamedTuple):
    """The time between two messages of a job."""

    trial: TrialRecord
    seconds: float
    has_setup: bool
    is_epoch: bool


class StepMonitor:
    """Tracks the progress of the running step, and updates its cost model from the timings of its real trials."""

    def __init__(self, plan: StepPlan, costs: StepCosts) -> None:
        self._plan, self._costs, self._clock = plan, costs, plan.context.clock
        self.epochs: dict[int, int] = {}  # so far, of every trial that has begun
        self.unlearnt: dict[int, tuple[TrialRecord, Timing]] = {}  # the timings since the last `learn`
        self._finished: list[TrialRecord] = []  # those that may still be chosen
        self._latest: dict[int, _Message] = {}
        self._intervals: deque[_Interval] = deque(maxlen=_MOST_REMEMBERED)
        self._warm_workers: set[int | None] = set()
        self._cold_trials: set[int] = set()  # a worker's first job also pays for imports

    def leaders(self) -> list[Model]:
        """Return the models that a search would hand on if it ended now."""
        return [Model.of(trial, None) for trial in self._plan.choose(self._finished)]

    def seconds_of_silence(self) -> float:
        """Return the seconds since the latest message from any running job."""
        now = self._clock()
        return now - max((message.at for message in self._latest.values()), default=now)

    def submitted(self, job: Job) -> None:
        """Count a submitted trial. If a user's algorithm proposed it, keep the request for simulations to repeat."""
        self.epochs.setdefault(job.trial, 0)
        probe, context = self._costs.probe, self._plan.context
        if self._plan.users_strategy and len(probe.requests) < _MOST_REMEMBERED:
            probe.requests.append(TrialRequest(trial=job.trial, hps=job.hps, desc=job.desc or None))
            probe.planned_trials = context.reports.store.step(context.name).planned_trials

    def started(self, trial: TrialRecord) -> None:
        """Note when a job began, and whether it is its worker's first."""
        self._latest[trial.id] = _Message(self._clock(), trial.epochs, is_start=True)
        self._cold_trials.discard(trial.id)
        if trial.worker not in self._warm_workers:
            self._warm_workers.add(trial.worker)
            self._cold_trials.add(trial.id)

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        """Store the timing that a job reported, and the time since its last message, for `learn` to use."""
        now, last, is_cold = self._clock(), self._latest[trial.id], trial.id in self._cold_trials
        self._latest[trial.id] = _Message(now, trial.epochs, is_start=False)
        self.epochs[trial.id] = trial.epochs
        if not (last.is_start and is_cold):
            self._intervals.append(_Interval(trial, now - last.at, last.is_start, trial.epochs > last.epochs))
        if timing:
            self.unlearnt[trial.id] = trial, replace(timing, setup=0.0) if is_cold and timing.train else timing
            if len(self.unlearnt) > _MOST_REMEMBERED:
                del self.unlearnt[next(iter(self.unlearnt))]

    def ended(self, trial: TrialRecord) -> None:
        """Record a trial that has ended or paused, in this run or before a resume."""
        self._latest.pop(trial.id, None)
        self.epochs[trial.id] = trial.epochs
        if trial.status is Status.FINISHED and self._plan.role is Role.SEARCH:
            self._finished.append(trial)
            if len(self._finished) % 500 == 0:
                self._finished = self._plan.choose(self._finished)

    def learn(self) -> None:
        """Refit the cost model to the new timings, and set its `pace` from the machine's speed in recent seconds."""
        costs, plan = self._costs, self._plan
        for trial, timing in self.unlearnt.values():
            if workload := costs.workload(plan, trial.hps, trial.desc):
                costs.observe(trial.id, Observation(trial.hps, workload, timing))
        self.unlearnt.clear()
        costs.refit()
        real = expected = 0.0
        for trial, seconds, has_setup, is_epoch in reversed(self._intervals):
            workload, timing = costs.predict(plan, trial.hps, trial.desc)
            real += seconds
            expected += timing.setup if has_setup else 0.0
            if is_epoch:
                expected += timing.epoch(workload.valid_interval)
            else:
                expected += timing.ending + timing.folds(workload, trial.epochs)
            if real > _RECENT_SECONDS:
                break
        # A second or two of evidence moves the pace only part of the way.
        costs.model.pace = (real + 1.0) / (expected + 1.0)
        costs.forget_predictions()
