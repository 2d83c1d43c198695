"""Searches that keep no files: of a function in this process, or on a simulated clock. Both use the pipeline's loop."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vega.config.findings import Findings
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.pipeline.result import RunResult
from vega.registry.scope import entered
from vega.report.progress import Progress
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.seeding import derive_seed
from vega.steps.context import Outlook, StepContext
from vega.steps.search import publish_front, strategy_for
from vega.steps.search_setup import fill_outlook, read_objectives, read_search
from vega.steps.trial_loop import TrialLoop
from vega.storage.layout import TaskFolder
from vega.trainer.function import FunctionPlan
from vega.trainer.job import Role, StepSetup
from vega.trainer.plan import CommonSettings
from vega.workers.executor import Executor
from vega.workers.inline import InlineExecutor
from vega.workers.runner import JobRunner
from vega.workers.simulated import EpochModel, JobShape, SimulatedExecutor

SpaceSection = Sequence[Mapping[str, Any]] | Mapping[str, Any]

_STEP = "optimize"


def optimize(
    objective: Callable[[dict[str, Any]], Any], space: SpaceSection, algorithm: Mapping[str, Any], seed: int
) -> RunResult:
    def executor(setup: StepSetup) -> Executor:
        return InlineExecutor(
            JobRunner(
                setup, lambda recipe: FunctionPlan(recipe, lambda trial: objective(trial.hps), {}, CommonSettings())
            )
        )

    result = _search(space, algorithm, seed, 1, executor, lambda executor: Progress())
    if failed := [trial for trial in result.trials if trial.status is Status.FAILED]:
        warnings.warn(
            f"{len(failed)} of {len(result.trials)} trials failed, the first with: {failed[0].error}", stacklevel=3
        )
    return result


def simulate(
    model: EpochModel,
    space: SpaceSection,
    algorithm: Mapping[str, Any],
    *,
    epochs: int = 1,
    workers: int = 1,
    seed: int = 0,
    watcher: Callable[[Executor], Progress] = lambda executor: Progress(),
    records: Path | None = None,
    real_driver: bool = False,
) -> RunResult:
    """`watcher` makes a display that can read the simulated clock.

    It goes on from any `records` in that folder. With `real_driver`, the time that the driver takes counts too.
    """
    return _search(
        space,
        algorithm,
        seed,
        epochs,
        lambda setup: SimulatedExecutor(
            workers, lambda job: JobShape(epochs), setup.objectives, model, 0.0, real_driver
        ),
        watcher,
        TaskFolder(records) if records else None,
    )


def _search(
    space: SpaceSection,
    algorithm: Mapping[str, Any],
    seed: int,
    epochs: int,
    make_executor: Callable[[StepSetup], Executor],
    watcher: Callable[[Executor], Progress],
    folder: TaskFolder | None = None,
) -> RunResult:
    space_section = space if isinstance(space, Mapping) else {"hyperparameters": space}
    section, findings = Node.of({"search_algorithm": algorithm, "search_space": space_section}), Findings()
    search = read_search(section, findings)[0]
    outlook = Outlook(objectives=read_objectives(section, None, findings), epochs=epochs)
    if search:
        fill_outlook(section, search, outlook, findings)
    findings.raise_errors()
    for problem in findings.problems:
        warnings.warn(str(problem), stacklevel=4)

    general, objectives = GeneralSettings(), outlook.objectives
    setup = StepSetup(
        name=_STEP, role=Role.SEARCH, section=Node({}), general=general, objectives=objectives, folder=None
    )
    executor = make_executor(setup)
    begun = executor.now()
    with ReportServer.writing(folder) as reports:
        reports.store.save_step(StepRecord(name=_STEP, type="SearchPipeStep", position=0, objectives=objectives))
        context = StepContext(
            name=_STEP,
            section=section,
            general=general,
            seed=derive_seed(seed, _STEP),
            outlook=outlook,
            inputs=[],
            reports=reports,
            progress=watcher(executor),
        )
        with entered(context.scope()):
            TrialLoop(context, setup, strategy_for(context), executor).run()
        reports.store.update_step(_STEP, seconds=executor.now() - begun)
        publish_front(context, list(reports.store.trials(_STEP)))
        return RunResult.of(reports)
