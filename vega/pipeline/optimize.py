"""Searches without a pipeline file: of a function in this process, or on a simulated clock. Both use the trial loop."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vega.config.binding import find_component
from vega.config.diagnostics import Diagnostics, raising
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.execution.context import StepContext
from vega.execution.executor import Executor
from vega.execution.simulated import EpochModel, JobShape, SimulatedExecutor
from vega.execution.trial_loop import TrialLoop
from vega.execution.worker import InlineExecutor, JobRunner
from vega.pipeline.result import RunResult
from vega.registry import ClassType
from vega.registry.scope import entered
from vega.report.progress import Progress
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.search.algorithms import algorithm_class
from vega.search.scheduler import FullLength
from vega.search.setup import DEFAULT_ALGORITHM
from vega.search.space import Sample
from vega.seeding import derive_seed
from vega.steps.search import check_function_search, publish_front, strategy_for
from vega.storage.layout import TaskFolder
from vega.trainer.function import FunctionPlan
from vega.trainer.job import Role, StepSetup
from vega.trainer.plan import CommonSettings
from vega.trainer.trial_config import TrialConfig

SpaceSection = Sequence[Mapping[str, object]] | Mapping[str, object]

_STEP = "optimize"


def optimize(
    objective: Callable[[Sample], object], space: SpaceSection, algorithm: Mapping[str, object], seed: int
) -> RunResult:
    """Search for the best hyperparameters of a function, by calling it in this process."""

    def plan(config: TrialConfig) -> FunctionPlan:
        return FunctionPlan(config, lambda trial: objective(trial.hps), {}, CommonSettings())

    _refuse_what_needs_a_trainer(Node.of(algorithm, Origin(path="algorithm")))
    result = _search(space, algorithm, seed, 1, lambda setup: InlineExecutor(JobRunner(setup, plan)))
    if failed := [trial for trial in result.trials if trial.status is Status.FAILED]:
        count = f"{len(failed)} of {len(result.trials)}"
        warnings.warn(f"{count} trials failed, the first with: {failed[0].error}", stacklevel=3)
    return result


def _refuse_what_needs_a_trainer(section: Node) -> None:
    """Raise ConfigError for settings that need epochs or a network, since a plain objective has neither."""
    no_epochs = "and an objective has none; use vega.run with a function trainer, which reports its epochs"
    with raising() as diagnostics:
        component = find_component(ClassType.SEARCH_ALGORITHM, section, diagnostics, default=DEFAULT_ALGORITHM)
        if (algorithm := algorithm_class(component)) is None:
            return  # a user's algorithm may mean its own by these keys
        if section["scheduler"].given:
            if find_component(ClassType.SCHEDULER, section["scheduler"], diagnostics) not in (FullLength, None):
                diagnostics.error(section["scheduler"], f"acts on epochs, {no_epochs}")
        elif algorithm.sets_epochs:
            diagnostics.error(section["type"], f"{algorithm.__name__} shares out epochs, {no_epochs}")
        if algorithm.needs_network or section["screen"].value:
            place = section["type" if algorithm.needs_network else "screen"]
            diagnostics.error(place, "works on networks, and an objective has none; use vega.run")


def simulate(
    model: EpochModel,
    space: SpaceSection,
    algorithm: Mapping[str, object],
    *,
    epochs: int = 1,
    workers: int = 1,
    seed: int = 0,
    watcher: Callable[[Executor], Progress] = lambda executor: Progress(),
    records: Path | None = None,
    real_driver: bool = False,
) -> RunResult:
    """Run a search on a simulated clock, where `model` gives each epoch's seconds and metrics.

    `watcher` makes a display that can read that clock. The search goes on from any `records` in that folder. With
    `real_driver`, the time that the driver takes counts too.
    """
    driver = time.perf_counter if real_driver else None

    def make_executor(setup: StepSetup) -> Executor:
        return SimulatedExecutor(workers, lambda job: JobShape(epochs), setup.objectives, model, 0.0, driver)

    return _search(space, algorithm, seed, epochs, make_executor, watcher, TaskFolder(records) if records else None)


def _search(
    space: SpaceSection,
    algorithm: Mapping[str, object],
    seed: int,
    epochs: int,
    make_executor: Callable[[StepSetup], Executor],
    watcher: Callable[[Executor], Progress] = lambda executor: Progress(),
    folder: TaskFolder | None = None,
) -> RunResult:
    space_section = space if isinstance(space, Mapping) else {"hyperparameters": space}
    section, diagnostics = Node.of({"search_algorithm": algorithm, "search_space": space_section}), Diagnostics()
    info = check_function_search(section, diagnostics, epochs)
    diagnostics.raise_errors()
    for problem in diagnostics.problems:
        warnings.warn(str(problem), stacklevel=4)

    general, objectives = GeneralSettings(), info.objectives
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
            info=info,
            inputs=[],
            reports=reports,
            progress=watcher(executor),
        )
        with entered(context.scope()):
            TrialLoop(context, setup, strategy_for(context), executor).run()
        reports.store.update_step(_STEP, seconds=executor.now() - begun)
        publish_front(context, list(reports.store.trials(_STEP)))
        return RunResult.of(reports)
