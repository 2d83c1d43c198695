"""Running jobs, in whatever process."""

import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vega.config.findings import raising
from vega.errors import DiskFull, TrialFailed, describe
from vega.registry.scope import Scope, entered
from vega.report.records import Metrics
from vega.storage.files import is_disk_full
from vega.trainer.collectives import Collectives
from vega.trainer.job import (
    Ending,
    Failed,
    Finished,
    Halted,
    Job,
    JobContext,
    Message,
    Role,
    Started,
    StepSetup,
    Stopped,
    TrialStopped,
)
from vega.trainer.memory import Sweeper, peak_memory, reset_peak_memory
from vega.trainer.plan import TrialPlan
from vega.trainer.planning import plan_trial
from vega.trainer.recipe import Candidate, Recipe, resolve
from vega.trainer.reported import require_finite
from vega.trainer.stopwatch import Stopwatch


class JobRunner:
    """Takes one job after another, and keeps the data that they have read."""

    def __init__(
        self, setup: StepSetup, planner: Callable[[Recipe], TrialPlan] | None = None, ranks: Collectives | None = None
    ) -> None:
        self._ranks = ranks or Collectives()
        self._setup = setup
        self._planner = planner or _plan
        self._cache: dict[str, Any] = {}
        self._sweeper = Sweeper()

    def run(self, job: Job, send: Callable[[Message], bool]) -> Ending:
        if self._setup.role is Role.SWEEP:
            reset_peak_memory()
        with self._sweeper.around_job():
            return self._run(job, send)

    def _run(self, job: Job, send: Callable[[Message], bool]) -> Ending:
        setup = self._setup
        root = setup.folder.root if setup.folder else None
        stopwatch = Stopwatch(job.probe.seconds if job.probe else None, self._ranks.agree)
        try:
            candidate = Candidate.of(f"trial {job.trial}", job.hps, job.desc, job.weights, job.preprocessing)
            recipe = resolve(setup.section, candidate, setup.role)
            scope = Scope(setup.name, recipe.section.plain(), root, general=setup.general, trial=job.trial)
            with entered(scope):
                plan = self._planner(recipe)
                seed = job.seed if plan.settings.seed is None else plan.settings.seed
                total_epochs = job.length(plan.settings.epochs)
                timeout = plan.settings.timeout or setup.general.worker.timeout
                if job.probe:
                    timeout = None if plan.can_be_shortened else job.probe.patience
                send(Started(seed, total_epochs, timeout))
                finished = plan.run(
                    JobContext(setup, job, send, self._cache, stopwatch, self._ranks), seed, total_epochs
                )
            finished = _with_reported(finished, scope.reported)
            require_finite(finished.performance, _required(setup, finished.performance))
        except TrialStopped:
            return Stopped()
        except (Exception, SystemExit) as error:
            if is_disk_full(error, root):
                return Halted(DiskFull())
            ours = isinstance(error, TrialFailed) and error.__cause__ is None
            return Failed(describe(error), None if ours else traceback.format_exc())
        timing = stopwatch.timing()
        memory = {"peak_memory_bytes": int(timing.device_bytes or peak_memory())} if setup.role is Role.SWEEP else {}
        return replace(finished, performance=finished.performance | memory, timing=timing)


def _with_reported(finished: Finished, reported: dict[str, Any]) -> Finished:
    notes = {key: value for key, value in reported.items() if key not in ("performance", "desc")}
    performance = finished.performance | reported.get("performance", {})
    return replace(finished, performance=performance, notes=finished.notes | notes, desc=reported.get("desc"))


def _required(setup: StepSetup, performance: Metrics) -> list[str]:
    """Return the metrics that must be finite. Outside a search none need be given, but NaN is still no result."""
    if setup.role is Role.SEARCH:
        return list(setup.objectives)
    return [name for name in setup.objectives or performance if isinstance(performance.get(name), float)]


def _plan(recipe: Recipe) -> TrialPlan:
    with raising() as findings:
        plan = plan_trial(recipe, findings)
    assert plan is not None
    return plan
