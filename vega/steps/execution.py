"""Running a step's trials on the workers that the file asks for."""

import math

from vega.report.records import TrialRecord
from vega.report.text import counted
from vega.steps.placement import Placement, place
from vega.steps.trial_loop import TrialLoop
from vega.steps.work import Work
from vega.trainer.job import Role


def run_trials(work: Work, placement: Placement | None = None) -> list[TrialRecord]:
    """Run until the strategy is done, and return all of the step's trials."""
    context, setup, strategy = work.context, work.setup, work.strategy()
    store, placement = context.reports.store, placement or place(work, strategy.planned_trials)
    planned = None if context.allotment.endless else strategy.planned_trials
    step = store.update_step(context.name, planned_trials=planned)
    context.progress.step_started(step, store.trials(context.name))
    count = counted(planned, "trial") if planned else "trials"
    may_be_cut = planned and work.role is Role.SEARCH and math.isfinite(context.outlook.budget_seconds)
    facts = [f"{'up to ' if may_be_cut else ''}{count} on {placement.description}"]
    if work.role is Role.SEARCH:
        facts.append(", ".join(f"{way} {name}" for name, way in setup.objectives.items()))
    if step.samples:
        facts.append(", ".join(f"{count:,} {split}" for split, count in step.samples.items()) + " items")
    context.progress.note(f"[{context.name}] {'; '.join(facts)}")
    with placement.open(work) as executor:
        keeper = context.keeper_for(work, placement.workers)
        TrialLoop(context, setup, strategy, executor, work.weights, work.limits(), keeper).run()
    return list(store.trials(context.name))
