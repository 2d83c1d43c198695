"""Running a step's trials on the workers that the file asks for."""

from contextlib import closing

from vega.report.progress import counted
from vega.report.records import TrialRecord
from vega.steps.trial_loop import TrialLoop
from vega.steps.work import Work
from vega.trainer.job import Role
from vega.workers import snapshot
from vega.workers.pool import LocalPool
from vega.workers.resources import Slot, describe_slots, share_machine


def slots_for(work: Work, trials: int | None) -> list[Slot]:
    return share_machine(work.workers, trials, work.context.general.device_category == "GPU")


def run_trials(work: Work, slots: list[Slot] | None = None) -> list[TrialRecord]:
    """Run until the strategy is done, and return all of the step's trials."""
    context, setup, strategy = work.context, work.setup, work.strategy()
    folder, store = context.reports.folder, context.reports.store
    assert folder is not None
    slots = slots or slots_for(work, strategy.planned_trials)
    planned = None if context.allotment.endless else strategy.planned_trials
    step = store.update_step(context.name, planned_trials=planned)
    context.progress.step_started(step, store.trials(context.name))
    facts = [f"{counted(planned, 'trial') if planned else 'trials'} on {describe_slots(slots)}"]
    if work.role is Role.SEARCH:
        facts.append(", ".join(f"{way} {name}" for name, way in setup.objectives.items()))
    if step.samples:
        facts.append(", ".join(f"{count:,} {split}" for split, count in step.samples.items()) + " items")
    context.progress.note(f"[{context.name}] {'; '.join(facts)}")
    with (
        snapshot.written(folder.temp / "snapshot.pkl", setup, context.plugins) as path,
        closing(LocalPool(setup, path, slots, context.spares)) as pool,
    ):
        keeper = context.keeper_for(work, len(slots))
        TrialLoop(context, setup, strategy, pool, work.weights, work.limits(), keeper).run()
    return list(store.trials(context.name))
