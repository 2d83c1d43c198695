"""Searches without a pipeline file: their sections, and running one in this process or on a simulated clock."""

import inspect
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vega.config.binding import find_component
from vega.config.diagnostics import Diagnostics, raising
from vega.config.general import GeneralSettings
from vega.config.node import Node, Origin
from vega.errors import InputError, RunFailed
from vega.execution.context import StepContext
from vega.execution.executor import Executor
from vega.execution.simulated import EpochModel, JobShape, SimulatedExecutor
from vega.execution.trial_loop import TrialLoop
from vega.pipeline.objects import Objects
from vega.pipeline.result import RunResult
from vega.registry import ClassType
from vega.registry.scope import entered
from vega.report.progress import Progress
from vega.report.records import StepRecord
from vega.report.server import ReportServer
from vega.search.algorithms import algorithm_class
from vega.search.distributions import space_section
from vega.search.scheduler import FullLength
from vega.search.setup import DEFAULT_ALGORITHM
from vega.seeding import derive_seed
from vega.steps.search import check_function_search, publish_front, strategy_for
from vega.storage.layout import TaskFolder
from vega.trainer.job import Role, StepSetup
from vega.trainer.objective import NEEDS_EPOCHS, ObjectiveTrainer

Sections = dict[str, Any]  # `search_algorithm` and `search_space`
STEP = "optimize"


def search_section(
    space: object,
    algorithm: str | Mapping[str, Any] | None,
    direction: str | Mapping[str, str] | None,
    initial: Sequence[Mapping[str, Any]] | None,
    constraints: str | Sequence[str] | None,
    epochs: int | None,
) -> Sections:
    """Return the sections of a search step for the arguments of `vega.optimize`."""
    section: dict[str, Any] = dict(algorithm) if isinstance(algorithm, Mapping) else {"type": algorithm}
    objectives = direction if direction is None or isinstance(direction, Mapping) else {"value": direction}
    for key, value in {"objective_keys": objectives, "initial": initial, "constraints": constraints}.items():
        if value is not None and section.get(key) is not None:
            argument = "direction" if key == "objective_keys" else key
            raise InputError(f"give {argument} or {key} in the algorithm's section, but not both")
        section |= {} if value is None else {key: value}
    if section.get("objective_keys") is None:
        section["objective_keys"] = {"value": "min"}
    if epochs is not None and (type(epochs) is not int or epochs < 1):
        raise InputError(f"`epochs` must be a whole number above 0, and is {epochs!r}")
    _refuse_what_needs_a_trainer(Node.of(section, Origin(path="algorithm")), has_epochs=epochs is not None)
    return _sections(space, section)


def _sections(space: object, algorithm: Mapping[str, object]) -> Sections:
    space = space_section(space)
    return {
        "search_algorithm": algorithm,
        "search_space": space if isinstance(space, Mapping) else {"hyperparameters": space},
    }


def _refuse_what_needs_a_trainer(section: Node, has_epochs: bool) -> None:
    """Raise ConfigError for settings that need a network, or that need epochs where the objective has none."""
    no_epochs = "and this objective has none; give `epochs`, and have it yield a result after each"
    with raising() as diagnostics:
        component = find_component(ClassType.SEARCH_ALGORITHM, section, diagnostics, default=DEFAULT_ALGORITHM)
        if (algorithm := algorithm_class(component)) is None:
            return  # a user's algorithm may mean its own by these keys
        if section["scheduler"].given:
            scheduler = find_component(ClassType.SCHEDULER, section["scheduler"], diagnostics)
            if scheduler not in (FullLength, None) and not has_epochs:
                diagnostics.error(section["scheduler"], f"acts on epochs, {no_epochs}")
        elif algorithm.sets_epochs and not has_epochs:
            diagnostics.error(section["type"], f"{algorithm.__name__} shares out epochs, {no_epochs}")
        if algorithm.needs_network or section["screen"].value:
            place = section["type" if algorithm.needs_network else "screen"]
            diagnostics.error(place, "works on networks, and an objective has none; use vega.run")


def check_objective(objective: object, epochs: int | None) -> None:
    """Raise InputError for an objective that cannot be run."""
    if not callable(objective):
        raise InputError(
            f"the objective must be a function of the hyperparameters, and not a {type(objective).__name__}"
        )
    if inspect.isgeneratorfunction(objective) and epochs is None:
        raise InputError(NEEDS_EPOCHS)


def objective_pipeline(
    objects: Objects, objective: Callable[..., object], sections: Sections, trials: int | None, epochs: int | None
) -> dict[str, Any]:
    """Return the pipeline that searches an objective on workers, and register the objective."""
    check_objective(objective, epochs)
    code = getattr(objective, "func", objective)
    component = ObjectiveTrainer(objective, code if inspect.isfunction(code) else type(code))
    step = sections | {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": sections["search_algorithm"] | ({} if trials is None else {"trials": trials}),
        "trainer": {"type": objects.add(ClassType.TRAINER, component, like=objective), "epochs": epochs or 1},
    }
    return {"pipeline": [STEP], STEP: step}


class FunctionSearch:
    """A checked search that has no trainer, data or network. It goes on from any trials that `reports` hold."""

    def __init__(self, sections: Sections, reports: ReportServer, seed: int, epochs: int) -> None:
        section, diagnostics, general = Node.of(sections), Diagnostics(), GeneralSettings()
        info = check_function_search(section, diagnostics, epochs)
        diagnostics.raise_errors()
        for problem in diagnostics.problems:
            warnings.warn(str(problem), stacklevel=5)
        self.setup = StepSetup(
            name=STEP, role=Role.SEARCH, section=Node({}), general=general, objectives=info.objectives, folder=None
        )
        self.context = StepContext(
            name=STEP,
            section=section,
            general=general,
            seed=derive_seed(seed, STEP),
            info=info,
            inputs=[],
            reports=reports,
            progress=Progress(),
        )
        if not reports.store.steps():
            reports.store.save_step(
                StepRecord(name=STEP, type="SearchPipeStep", position=0, objectives=info.objectives)
            )

    def run(self, executor: Executor, progress: Progress) -> None:
        """Run trials until the strategy is done."""
        context, store = replace(self.context, progress=progress), self.context.reports.store
        begun = executor.now() - store.step(STEP).seconds
        with entered(context.scope()):
            strategy = strategy_for(context)
            if strategy.in_lockstep and not isinstance(executor, SimulatedExecutor):
                raise InputError("population-based training copies trials' files, so it needs a `task_id`")
            progress.step_started(store.update_step(STEP, planned_trials=strategy.planned_trials), store.trials(STEP))
            TrialLoop(context, self.setup, strategy, executor).run()
        store.update_step(STEP, seconds=executor.now() - begun)

    def result(self) -> RunResult:
        """Choose the best trials so far. Raises RunFailed if there are none."""
        if not (trials := list(self.context.reports.store.trials(STEP))):
            raise RunFailed("no trial has run yet")
        publish_front(self.context, trials)
        return RunResult.of(self.context.reports)


def simulate(
    model: EpochModel,
    space: object,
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
    with ReportServer.writing(TaskFolder(records) if records else None) as reports:
        search = FunctionSearch(_sections(space, algorithm), reports, seed, epochs)
        executor = SimulatedExecutor(workers, lambda job: JobShape(epochs), search.setup.objectives, model, 0.0, driver)
        search.run(executor, watcher(executor))
        return search.result()
