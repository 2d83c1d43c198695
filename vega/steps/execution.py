"""Running a step's trials on the workers that the file asks for."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from vega.config.node import Node
from vega.report.progress import counted
from vega.report.records import TrialRecord
from vega.search.strategy import Strategy
from vega.steps.context import StepContext
from vega.steps.quota import Limits
from vega.steps.trial_loop import TrialLoop
from vega.trainer.job import Role, StepSetup
from vega.workers import snapshot
from vega.workers.pool import LocalPool
from vega.workers.resources import describe_slots, share_machine


def run_trials(
    context: StepContext,
    section: Node,
    role: Role,
    strategy: Strategy,
    weights: Mapping[int, Path] | None = None,
    limits: Limits | None = None,
) -> list[TrialRecord]:
    """Run until the strategy is done, and return all of the step's trials."""
    general, folder, store = context.general, context.reports.folder, context.reports.store
    assert folder is not None
    objectives = context.outlook.objectives
    setup = StepSetup(
        name=context.name,
        role=role,
        section=section,
        general=general,
        objectives=objectives,
        folder=folder,
        limited=context.outlook.limited,
    )
    parallel = general.parallel_search if role is Role.SEARCH else general.parallel_fully_train
    planned = strategy.planned_trials
    slots = share_machine(general.workers or (None if parallel else 1), planned, general.device_category == "GPU")

    step = store.update_step(context.name, planned_trials=planned)
    context.progress.step_started(step, store.trials(context.name))
    facts = [f"{counted(planned, 'trial') if planned else 'trials'} on {describe_slots(slots)}"]
    facts += [", ".join(f"{way} {name}" for name, way in objectives.items())] if role is Role.SEARCH else []
    facts += (
        [", ".join(f"{count:,} {split}" for split, count in step.samples.items()) + " items"] if step.samples else []
    )
    context.progress.note(f"[{context.name}] {'; '.join(facts)}")

    with (
        snapshot.written(folder.temp / "snapshot.pkl", setup, context.plugins) as path,
        closing(LocalPool(setup, path, slots)) as pool,
    ):
        TrialLoop(context, setup, strategy, pool, weights, limits).run()
    return list(store.trials(context.name))
