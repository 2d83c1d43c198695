"""Planning a run to its budget, before step one."""

import math
from collections.abc import Iterator, Mapping, Sequence

from vega.config.budget import Budget
from vega.config.findings import refusal
from vega.forecast.chain import Handed, Slice, plan_budget
from vega.forecast.forecaster import Forecaster, Unknown
from vega.forecast.simulation import Outcome
from vega.report.text import counted, show_seconds

_WRITING_SECONDS = 2e-4  # of one trial, into reports.json and the page
_LEAST_MARGIN = 1.2  # so that the budget which a refusal names is not refused in its turn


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
        work = (
            f"{counted(outcome.trials, 'trial' if step.searches else 'model')} of {counted(outcome.longest, 'epoch')}"
        )
        whole = part.claim.fits(part.seconds)
        verdict = "as the file asks" if whole else "to fill its share" if part.allotment.endless else "lowered to fit"
        yield f"  {step.name}: {show_seconds(outcome.seconds)}" + (f", {work}, {verdict}" if outcome.trials else "")


def _as_flag(seconds: int) -> str:
    return f"{seconds}s" if seconds < 300 else f"{math.ceil(seconds / 60)}m"
