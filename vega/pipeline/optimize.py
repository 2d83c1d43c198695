"""Tuning a function in this process, through the same loop as a pipeline but without files."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vega.config.findings import Findings
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.pipeline.result import RunResult
from vega.registry.scope import Scope, entered
from vega.report.progress import Progress
from vega.report.ranking import pareto_front
from vega.report.records import Status, StepRecord
from vega.report.server import ReportServer
from vega.seeding import derive_seed
from vega.steps.context import Outlook, StepContext
from vega.steps.failures import require_success
from vega.steps.search import strategy_for
from vega.steps.search_setup import count_trials, read_objectives, read_search
from vega.steps.trial_loop import TrialLoop
from vega.trainer.function import FunctionPlan
from vega.trainer.job import Role, StepSetup
from vega.trainer.plan import CommonSettings
from vega.workers.inline import InlineExecutor
from vega.workers.runner import JobRunner

_STEP = "optimize"


def optimize(
    objective: Callable[[dict[str, Any]], Any],
    space: Sequence[Mapping[str, Any]] | Mapping[str, Any],
    algorithm: Mapping[str, Any],
    seed: int,
) -> RunResult:
    space_section = space if isinstance(space, Mapping) else {"hyperparameters": space}
    section, findings = Node.of({"search_algorithm": algorithm, "search_space": space_section}), Findings()
    search = read_search(section, findings)[0]
    objectives = read_objectives(section, None, findings)
    count_trials(section, search, objectives, findings)
    findings.raise_errors()
    for problem in findings.problems:
        warnings.warn(str(problem), stacklevel=3)

    general = GeneralSettings()
    setup = StepSetup(
        name=_STEP, role=Role.SEARCH, section=Node({}), general=general, objectives=objectives, folder=None
    )
    runner = JobRunner(
        setup, lambda recipe: FunctionPlan(recipe, lambda trial: objective(trial.hps), {}, CommonSettings())
    )
    with ReportServer.writing(None) as reports:
        reports.store.save_step(StepRecord(name=_STEP, type="SearchPipeStep", position=0, objectives=objectives))
        context = StepContext(
            name=_STEP,
            section=section,
            general=general,
            seed=derive_seed(seed, _STEP),
            outlook=Outlook(objectives=objectives),
            inputs=[],
            reports=reports,
            progress=Progress(),
        )
        with entered(Scope(_STEP, section.plain(), None, reports, context)):
            TrialLoop(context, setup, strategy_for(context), InlineExecutor(runner), {}).run()
        trials = list(reports.store.trials(_STEP))
        require_success(trials, of_all=False)
        if failed := [trial for trial in trials if trial.status is Status.FAILED]:
            warnings.warn(
                f"{len(failed)} of {len(trials)} trials failed, the first with: {failed[0].error}", stacklevel=3
            )
        reports.publish(_STEP, pareto_front(trials, objectives))
        return RunResult.of(reports)
