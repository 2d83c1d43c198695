"""Forecasting one step, for whatever models the steps before it may hand on."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vega.budget.controller import MARGIN, Claim, listed_requests, makespan
from vega.budget.cost_model import StepCosts
from vega.budget.simulation import Endless, Outcome, Simulation, as_many
from vega.errors import describe_with_place
from vega.execution.context import StepContext, StepPlan
from vega.execution.journal import desc_of
from vega.execution.placement import Placement, place
from vega.registry.scope import entered
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import BudgetedCounts, only_compares
from vega.report.server import ReportServer
from vega.search.strategy import FixedTrials, Strategy, TrialRequest
from vega.seeding import PrivateRandomness
from vega.steps.base import PipeStep
from vega.trainer.job import Role
from vega.trainer.timing import Timing, Workload

Patience = Callable[[float], float]

_FEWEST_TRIALS = 6  # a search's trials are shortened, rather than be fewer
_FEWEST_EPOCHS, _FEWEST_MEMBERS = 4, 2  # of a population
_SAMPLED_ORDERS = 9


class Unknown(Exception):
    """The step cannot be forecast, for the reason given."""


@dataclass(frozen=True)
class Sketch:
    """What can be said of a step without simulating it."""

    step_plan: StepPlan
    placement: Placement
    planned_trials: int | None
    in_lockstep: bool
    requests: list[TrialRequest]  # of a search only the first few
    trials: list[tuple[Workload, Timing, int]]  # for each order, with its length

    @property
    def is_endless(self) -> bool:
        return not (self.step_plan.has_own_count or self.in_lockstep)


class Forecaster:
    def __init__(
        self, component: type[PipeStep], arguments: dict[str, Any], context: StepContext, base: StepCosts | None
    ) -> None:
        """`context` is the step's own, but for its inputs and records."""
        self._component, self._arguments, self.context = component, arguments, context
        self.name = context.name
        self.costs = StepCosts(base)
        self.allotment: BudgetedCounts | None = None  # once it is settled
        self.asks_users_strategy = False  # else that is stood in for by the orders that it is known to have given
        self.pretended_workers: int | None = None
        self.doubt: str | None = None
        self._in_first_trials: float | None = None
        self.placement: Placement | None = None  # as last simulated

    @contextmanager
    def working(self, context: StepContext) -> Iterator[StepPlan | None]:
        with entered(context.scope()), PrivateRandomness(context.seed).active():
            yield self._component._step_plan(context, self._arguments)

    @contextmanager
    def _imagined(self, inputs: Sequence[Model], allotment: BudgetedCounts | None = None) -> Iterator[StepPlan | None]:
        with ReportServer.writing(None) as reports:
            context = replace(self.context, inputs=inputs, reports=reports, progress=Progress())
            with self.working(replace(context, allotment=allotment or self.allotment or BudgetedCounts())) as step_plan:
                if step_plan and step_plan.users_strategy and not self.asks_users_strategy:
                    step_plan = replace(step_plan, strategy=self._stand_in)
                yield step_plan

    def _stand_in(self) -> Strategy:
        probed = self.costs.probed
        if not (probed.orders and (count := self.context.info.planned_trials or probed.planned_trials)):
            raise Unknown("its search algorithm does not say how many trials it will run; give it `trials`")
        return FixedTrials(replace(probed.orders[n % len(probed.orders)], trial=n + 1) for n in range(count))

    @property
    def searches(self) -> bool:
        return self.context.info.search is not None

    def stated_seconds(self, inputs: Sequence[Model]) -> float:
        """For a step that runs no trials."""
        if self._component.estimate_seconds is not PipeStep.estimate_seconds:
            with (
                ReportServer.writing(None) as reports,
                self.working(replace(self.context, inputs=inputs, reports=reports)),
            ):
                try:
                    if (seconds := self._component(**self._arguments).estimate_seconds()) is not None:
                        return max(0.0, float(seconds))
                except Exception as error:
                    raise Unknown(f"its estimate_seconds failed: {describe_with_place(error)}") from error
        raise Unknown("a plug-in step cannot be shortened, so it was not run; it can define estimate_seconds()")

    def sketch(self, inputs: Sequence[Model]) -> Sketch | None:
        """Return None for a step that runs no trials."""
        with self._imagined(inputs, BudgetedCounts()) as step_plan:
            if step_plan is None:
                return None
            strategy, trials = step_plan.strategy(), []
            requests = listed_requests(step_plan, _SAMPLED_ORDERS if step_plan.role is Role.SEARCH else None)
            for request in requests:
                workload, timing = self.costs.predict(
                    step_plan, dict(step_plan.context.inherited_hps) | request.hps, request.desc
                )
                trials.append((workload, timing, request.total_epochs or workload.epochs))
            return Sketch(
                step_plan,
                place(step_plan, strategy.planned_trials),
                strategy.planned_trials,
                strategy.in_lockstep,
                requests,
                trials,
            )

    def workers(self, placement: Placement, trials: int | None) -> int:
        return min(self.pretended_workers or placement.workers, trials or 10**9)

    def simulate(
        self,
        inputs: Sequence[Model],
        number: int,
        patience: Patience,
        seconds: float = math.inf,
        allotment: BudgetedCounts | None = None,
    ) -> Outcome:
        """Raises Unknown."""
        with self._imagined(inputs, allotment) as step_plan:
            if step_plan is None:
                return Outcome(seconds=self.stated_seconds(inputs), models=list(inputs))
            if reason := self.costs.probed.unknown or (not self.costs.model.knows and "it has not been timed yet"):
                raise Unknown(reason)
            try:
                strategy = step_plan.strategy()
                placement = self.placement = place(step_plan, strategy.planned_trials)
                self.costs.set_threads(placement.threads if step_plan.context.info.samples else 1)
                workers = self.workers(placement, strategy.planned_trials)
                simulation = Simulation(step_plan, self.costs, workers, number, patience)
                return simulation.run(strategy, seconds - self.costs.probed.closing)
            except Endless:
                raise Unknown("its search algorithm did not end on made-up results; give it `trials`") from None
            except Exception as error:
                if not step_plan.users_strategy or not self.asks_users_strategy:
                    raise
                self.asks_users_strategy = False  # it may need its trials' real files or metrics
                self.doubt = f"its search algorithm cannot run on made-up results ({describe_with_place(error)})"
        return self.simulate(inputs, number, patience, seconds, allotment)

    def whole_seconds(self, sketch: Sketch, patience: Patience) -> float:
        """Return a search's time without a budget. It is simulated once, and then follows its first trials' cost."""
        first_trials = sum(timing.trial(workload, length) for workload, timing, length in sketch.trials) or 1.0
        if self._in_first_trials is None:
            outcome = self.simulate(sketch.step_plan.context.inputs, 0, patience, allotment=BudgetedCounts())
            self._in_first_trials = outcome.seconds / first_trials
        return self._in_first_trials * first_trials

    def typical_models(self, sketch: Sketch) -> list[Model]:
        """Stand in for what the step hands on. A search's is a trial of middling cost or, for a front, a few of all."""
        step_plan, costs = sketch.step_plan, [timing.epoch() for _, timing, _ in sketch.trials]
        requests = [sketch.requests[index] for index in sorted(range(len(costs)), key=costs.__getitem__)]
        chosen = (
            requests[1::3] or requests
            if len(step_plan.context.info.objectives) > 1
            else requests[len(requests) // 2 :][:1]
        )
        if count := step_plan.context.info.search and step_plan.context.info.search.hand_on:
            chosen = requests[max(0, (len(requests) - count) // 2) :][:count]
        chosen = (
            chosen if step_plan.role is Role.SEARCH else [o for o in sketch.requests if not only_compares(o.extras)]
        )
        inherited = dict(step_plan.context.inherited_hps)
        return as_many(
            [Model(id=o.trial, hps=inherited | o.hps, desc=desc_of(step_plan.section, o)) for o in chosen], step_plan
        )

    def claim(self, sketch: Sketch, simulated: float | None) -> Claim:
        """`simulated` is the time that a search takes without a budget, if that is known."""
        probed, searches = self.costs.probed, sketch.step_plan.role is Role.SEARCH
        overhead, workers = probed.startup + probed.closing, self.workers(sketch.placement, sketch.planned_trials)
        shortest = [timing.trial(workload, min(1, length)) for workload, timing, length in sketch.trials]
        if searches:
            wanted = math.inf if simulated is None else simulated * MARGIN
            return Claim(overhead + (shortest[0] if shortest else 0.0), wanted, searches=True)
        whole = makespan((timing.trial(workload) for workload, timing, _ in sketch.trials), workers)
        wanted = overhead + whole * MARGIN if self.costs.model.knows else math.inf
        return Claim(overhead + makespan(shortest, workers), wanted)

    def allot(self, sketch: Sketch, claim: Claim, seconds: float) -> BudgetedCounts:
        """Choose a search's counts for its share."""
        if not claim.searches or not sketch.trials:
            return BudgetedCounts()
        endless = sketch.is_endless
        epoch = statistics.mean(
            timing.epoch(workload.valid_interval) * workload.folds for workload, timing, _ in sketch.trials
        )
        paces_itself = (
            sketch.step_plan.algorithm and sketch.step_plan.algorithm.own_trainer
        )  # its one training fills the share
        if claim.fits(seconds) or not epoch or sketch.step_plan.users_strategy or paces_itself:
            return BudgetedCounts(endless=endless)
        probed, length = self.costs.probed, max(length for *_, length in sketch.trials)
        around = statistics.mean(timing.setup + timing.ending for _, timing, _ in sketch.trials) + probed.between_jobs
        working = (seconds - probed.startup - probed.closing) * self.workers(sketch.placement, sketch.planned_trials)
        trials = sketch.planned_trials or _FEWEST_TRIALS
        if sketch.in_lockstep:
            epoch += around  # it pauses about that often
            fewer = min(trials, max(_FEWEST_MEMBERS, int(working / (epoch * min(length, _FEWEST_EPOCHS)))))
            epochs = min(length, max(1, math.ceil(working / fewer / epoch)))
            return BudgetedCounts(epochs=epochs, trials=fewer if fewer < trials else None)
        epochs = int((working / (_FEWEST_TRIALS if endless else min(trials, _FEWEST_TRIALS)) - around) / epoch)
        return BudgetedCounts(epochs=max(1, epochs), endless=endless)
