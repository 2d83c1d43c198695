"""Dividing a budget among steps, and choosing the numbers of trials and epochs that fit a search into its share."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vega.budget.forecaster import Forecaster, StepOutline, StepOutputs
from vega.budget.simulation import CannotForecast
from vega.budget.timekeepers import makespan
from vega.config.diagnostics import config_error
from vega.config.quota import Budget
from vega.report.models import Model
from vega.report.records import BudgetedCounts
from vega.report.text import show_seconds

# The searches' part of a tight budget. A worse model costs less accuracy than a training that is much too short.
SEARCHES_PART = 1 / 3
_SCREENING_PART = 0.15  # of a budget, at most
_UNKNOWN_STEPS_PART = 0.05  # of a budget
_MARGIN = 1.05  # that a demand adds to its forecast
_REFUSAL_MARGIN = 1.2  # so that the budget which a refusal names is not refused in its turn
_WRITING_SECONDS = 2e-4  # of one trial, into reports.json and the page
_FEWEST_TRIALS = 6  # a search's trials are shortened, rather than be fewer
_FEWEST_EPOCHS, _FEWEST_MEMBERS = 4, 2  # of a population


@dataclass(frozen=True)
class Demand:
    """The seconds that a step needs to give any result, and those that it wants to do all that the file asks."""

    least: float
    wanted: float  # infinite for a search that goes on as long as it may
    searches: bool = False
    paces_itself: bool = False  # it is one trial that fills its share, and whose epochs are no passes over the data

    def fits(self, seconds: float) -> bool:
        """Tell whether the whole step is forecast to fit into so many seconds."""
        return seconds * _MARGIN >= self.wanted


@dataclass(frozen=True)
class Share:
    """A step's part of a budget, with the numbers of trials and epochs that fit into it."""

    demand: Demand
    seconds: float
    counts: BudgetedCounts


def reserved_seconds(budget: Budget, trials: int = 0) -> float:
    """Return the seconds of a budget that are reserved for writing the results and as a safety margin."""
    return 1.5 + min(budget.seconds / 100, 120.0) + trials * _WRITING_SECONDS


def probing_seconds(budget: Budget) -> float:
    """Return the seconds of a budget to spend on the probe run, which times a few batches of each step."""
    return min(max(budget.seconds / 70, 1.0), 60.0)


def screening_limit(budget_seconds: float) -> float:
    """Return the seconds that a search may spend scoring untrained networks before its first trial."""
    return _SCREENING_PART * budget_seconds


def first_shares(
    steps: Sequence[Forecaster], outputs: StepOutputs, budget: Budget, spent: float, begun: frozenset[str] = frozenset()
) -> dict[str, Share]:
    """Divide a budget among steps at a run's start, or raise ConfigError. Steps in `begun` need only overhead."""
    seconds = budget.seconds - spent - reserved_seconds(budget)
    shares = share_out(steps, outputs, seconds, budget.only_search)
    overheads = {step.name: step.costs.probe.overhead for step in steps}
    needed = {name: overheads[name] if name in begun else share.demand.least for name, share in shares.items()}
    if shares and sum(needed.values()) > seconds:
        least = math.ceil((spent + sum(needed.values()) + reserved_seconds(budget)) * _REFUSAL_MARGIN + 1)
        as_flag = f"{least}s" if least < 300 else f"{math.ceil(least / 60)}m"
        parts = ", ".join(f"{show_seconds(seconds)} for '{name}'" for name, seconds in needed.items())
        refusal = f"{show_seconds(budget.seconds)} is too short; the least that would do is {as_flag}"
        reason = f"{show_seconds(spent)} is spent, and one epoch of one model takes {parts}"
        raise config_error(budget.node.origin, f"{refusal}. {reason}")
    return shares


def share_out(steps: Sequence[Forecaster], outputs: StepOutputs, seconds: float, only_search: bool) -> dict[str, Share]:
    """Divide `seconds` among steps. `outputs` are the actual or likely output models of steps, by step name."""
    likely = dict(outputs)
    asking: list[tuple[Forecaster, Demand, StepOutline | None]] = []
    for step in steps:
        demand, outline = _assess(step, inputs := step.inputs(likely), seconds)
        likely.setdefault(step.name, outline.typical_models() if outline else inputs)
        if step.searches or not only_search:
            asking.append((step, demand, outline))
    given = divide(seconds, [demand for _, demand, _ in asking])
    return {
        step.name: Share(demand, own, step.counts or _counts_within(step, outline, demand, own))
        for (step, demand, outline), own in zip(asking, given, strict=True)
    }


def divide(seconds: float, demands: Sequence[Demand]) -> list[float]:
    """Return each step's seconds: its minimum, then what trainings want, with `SEARCHES_PART` kept for searches."""
    spare = max(0.0, seconds - sum(demand.least for demand in demands))
    more = {index: max(0.0, demand.wanted - demand.least) for index, demand in enumerate(demands)}
    searches = {index: wish for index, wish in more.items() if demands[index].searches}
    others = {index: wish for index, wish in more.items() if index not in searches}
    guaranteed = SEARCHES_PART * seconds - sum(demands[index].least for index in searches)
    searching = min(sum(searches.values()), spare, max(0.0, guaranteed, spare - sum(others.values())))
    extra = _spread(searching, searches) | _spread(spare - searching, others)
    return [demand.least + extra[index] for index, demand in enumerate(demands)]


def most_for_first(seconds: float, demands: Sequence[Demand], shares: Sequence[float]) -> float:
    """Return the running step's seconds: all that later steps are not given, and for a search its guaranteed part."""
    unclaimed = seconds - sum(shares[1:])
    if not demands[0].searches:
        # A search may hand on a network so slow that not even one epoch of each training is forecast to fit.
        least = sum(demand.least for demand in demands)
        return max(unclaimed, seconds * demands[0].least / least if least > seconds > 0 else 0.0)
    searching = min(SEARCHES_PART * seconds, seconds - sum(demand.least for demand in demands if not demand.searches))
    later = sum(share for demand, share in zip(demands[1:], shares[1:], strict=True) if demand.searches)
    return max(unclaimed, searching - later)


def _spread(seconds: float, wishes: Mapping[int, float]) -> dict[int, float]:
    """Divide `seconds` in proportion to `wishes`. If some are infinite, finite ones get at most an equal part."""
    infinite = [index for index, wish in wishes.items() if wish == math.inf]
    if not infinite:
        scale = min(1.0, seconds / (sum(wishes.values()) or 1.0))
        return {index: wish * scale for index, wish in wishes.items()}
    given = {index: min(wish, seconds / len(wishes)) for index, wish in wishes.items() if wish < math.inf}
    return given | dict.fromkeys(infinite, (seconds - sum(given.values())) / len(infinite))


def _assess(step: Forecaster, inputs: Sequence[Model], seconds: float) -> tuple[Demand, StepOutline | None]:
    """Return a step's demand, and the outline of its trials if it has one."""
    try:
        if outline := step.outline(inputs):
            return _demand(step, outline), outline
        stated = step.stated_seconds(inputs)
        return Demand(stated, stated), None
    except CannotForecast:
        return Demand(0.0, math.inf if step.searches else seconds * _UNKNOWN_STEPS_PART, step.searches), None


def _demand(step: Forecaster, outline: StepOutline) -> Demand:
    overhead, workers = step.costs.probe.overhead, step.workers(outline.placement, outline.planned_trials)
    # A search that scores networks after its epochs can do with fewer of those.
    optional = 1 - outline.plan.algorithm.ending_share_of_budget if outline.plan.algorithm else 0.0
    shortest = [
        timing.trial(work, min(1, epochs)) - optional * timing.ending for work, timing, epochs in outline.trials
    ]
    if step.searches:
        wanted = math.inf if outline.is_open_ended else step.search_seconds(outline) * _MARGIN
        is_timed = bool(outline.plan.algorithm and outline.plan.algorithm.counts_time_as_epochs)
        return Demand(overhead + sum(shortest[:1]), wanted, searches=True, paces_itself=is_timed)
    whole = makespan((timing.trial(workload) for workload, timing, _ in outline.trials), workers)
    wanted = overhead + whole * _MARGIN if step.costs.model.is_fitted else math.inf
    return Demand(overhead + makespan(shortest, workers), wanted)


def _counts_within(step: Forecaster, outline: StepOutline | None, demand: Demand, seconds: float) -> BudgetedCounts:
    """Choose the numbers of epochs and trials under which a search fits its share."""
    if not (demand.searches and outline and outline.trials):
        return BudgetedCounts()
    plan, probe, open_ended = outline.plan, step.costs.probe, outline.is_open_ended
    epoch = statistics.mean(timing.epoch(work.valid_interval) * work.folds for work, timing, _ in outline.trials)
    paces_itself = plan.algorithm and plan.algorithm.own_trainer  # its one training fills the share
    if demand.fits(seconds) or not epoch or plan.users_strategy or paces_itself:
        return BudgetedCounts(endless=open_ended)
    around = statistics.mean(timing.setup + timing.ending for _, timing, _ in outline.trials) + probe.between_jobs
    working = (seconds - probe.overhead) * step.workers(outline.placement, outline.planned_trials)
    trials = outline.planned_trials or _FEWEST_TRIALS
    if outline.in_lockstep:
        epoch += around  # it pauses about that often
        length = max(trial.epochs for trial in outline.trials)
        fewer = min(trials, max(_FEWEST_MEMBERS, int(working / (epoch * min(length, _FEWEST_EPOCHS)))))
        epochs = min(length, max(1, math.ceil(working / fewer / epoch)))
        return BudgetedCounts(epochs=epochs, trials=fewer if fewer < trials else None)
    each = working / (_FEWEST_TRIALS if open_ended else min(trials, _FEWEST_TRIALS))
    return BudgetedCounts(epochs=max(1, int((each - around) / epoch)), endless=open_ended)
