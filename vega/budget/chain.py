"""Forecasting the steps of a pipeline in their order, each from what the one before is likely to hand on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vega.budget.controller import Claim, divide
from vega.budget.forecaster import Forecaster, Patience, Sketch, Unknown
from vega.budget.simulation import Outcome
from vega.budget.tiny_run import TinyRun, scratch_task
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.records import BudgetedCounts
from vega.storage.layout import TaskFolder

Handed = Mapping[str, Sequence[Model]]  # by step
_UNKNOWN_STEPS_PART = 0.05  # of a budget


@dataclass(frozen=True)
class Slice:
    """A step's part of a budget."""

    claim: Claim
    seconds: float
    allotment: BudgetedCounts
    inputs: Sequence[Model]


def inputs_of(step: Forecaster, handed: Handed) -> Sequence[Model]:
    info = step.context.info
    return handed.get(info.input_step) or [Model(id=1)] if info.input_step else info.input_models or []


def run_tiny(
    steps: Sequence[Forecaster],
    finished: Handed,
    task: TaskFolder,
    progress: Progress,
    *,
    seconds: float,
    patience: float,
    strict: bool,
) -> None:
    """Probe the steps, for about `seconds` in all beyond their workers' start."""
    made, likely = dict(finished), dict(finished)
    weights = [2 if step.searches else 1 for step in steps]
    with scratch_task(task) as reports:
        tiny = TinyRun(reports, task, progress, strict)
        for step, weight in zip(steps, weights, strict=True):
            made[step.name], likely[step.name] = tiny.probe(
                step, inputs_of(step, made), inputs_of(step, likely), seconds * weight / sum(weights), patience
            )


def plan_budget(
    steps: Sequence[Forecaster], handed: Handed, seconds: float, only_search: bool, patience: Patience
) -> dict[str, Slice]:
    """Share out the time. `handed` holds what is known of the steps' results, or likely."""
    likely, claims = dict(handed), dict[str, tuple[Claim, Sketch | None, Sequence[Model]]]()
    for step in steps:
        inputs = inputs_of(step, likely)
        claim, sketch, models = _claim(step, inputs, seconds, patience)
        likely.setdefault(step.name, models)
        if step.searches or not only_search:
            claims[step.name] = claim, sketch, inputs
    shares = dict(zip(claims, divide(seconds, [claim for claim, _, _ in claims.values()]), strict=True))
    slices = {}
    for step in (step for step in steps if step.name in claims):
        claim, sketch, inputs = claims[step.name]
        allotment = step.allotment or (step.allot(sketch, claim, shares[step.name]) if sketch else BudgetedCounts())
        slices[step.name] = Slice(claim, shares[step.name], allotment, inputs)
    return slices


def _claim(
    step: Forecaster, inputs: Sequence[Model], seconds: float, patience: Patience
) -> tuple[Claim, Sketch | None, Sequence[Model]]:
    try:
        if (sketch := step.sketch(inputs)) is None:
            return Claim(stated := step.stated_seconds(inputs), stated), None, inputs
        if not step.searches:
            return step.claim(sketch, None), sketch, step.typical_models(sketch)
        whole = None if sketch.is_endless else step.whole_seconds(sketch, patience)
        return (
            step.claim(sketch, whole),
            sketch,
            step.typical_models(sketch),
        )
    except Unknown:
        return Claim(0.0, math.inf if step.searches else seconds * _UNKNOWN_STEPS_PART, step.searches), None, inputs


def foresee(
    steps: Sequence[Forecaster], handed: Handed, slices: Mapping[str, Slice], patience: Patience
) -> dict[str, Outcome | Unknown]:
    """Simulate each step once, within its slice if it has one."""
    likely, outcomes = dict(handed), dict[str, Outcome | Unknown]()
    for step in steps:
        inputs, part = inputs_of(step, likely), slices.get(step.name)
        try:
            outcome = step.simulate(inputs, 0, patience, *((part.seconds, part.allotment) if part else ()))
        except Unknown as unknown:
            outcomes[step.name] = unknown
            likely.setdefault(step.name, inputs)
        else:
            outcomes[step.name] = outcome
            likely.setdefault(step.name, outcome.models)
    return outcomes
