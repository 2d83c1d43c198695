"""A plain function, or a class with `__call__(trial)`, as a trainer."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from vega.config.binding import bind
from vega.config.findings import Findings
from vega.config.signature import signature_of
from vega.costs.timing import Workload
from vega.errors import TrialFailed
from vega.report.ranking import rank_key
from vega.report.records import Metrics, Objectives
from vega.seeding import seed_globals
from vega.trainer.distribution import written_distribution
from vega.trainer.job import Finished, JobContext
from vega.trainer.plan import CommonSettings, TrialPlan
from vega.trainer.recipe import Recipe
from vega.trainer.reported import as_metrics
from vega.trainer.trial import CutShort, Trial

_COMMON_KEYS = list(signature_of(CommonSettings).options)


@dataclass(frozen=True)
class FunctionPlan(TrialPlan):
    recipe: Recipe
    component: Any
    arguments: dict[str, Any]
    settings: CommonSettings

    def workload(self, cache: dict[str, Any]) -> Workload:
        return Workload(epochs=self.settings.epochs)

    def run(self, context: JobContext, seed: int, total_epochs: int) -> Finished:
        trial = Trial(context, self.recipe.section, seed, total_epochs)
        seed_globals(seed)
        function = partial(self.component, **self.arguments)
        try:
            returned = function()(trial) if inspect.isclass(function.func) else function(trial)
        except CutShort:
            returned = None
        objectives = context.setup.objectives
        history, paused = trial._close()
        reported = history[max(history)] if paused and history else _best_epoch(history, objectives)
        return Finished(reported | _as_result(returned, objectives), paused=paused)


def plan_function(
    component: Any, recipe: Recipe, findings: Findings, kind: type[FunctionPlan] = FunctionPlan
) -> FunctionPlan | None:
    errors, section = findings.error_count, recipe.section["trainer"]
    options = list(signature_of(component).options)
    is_class = inspect.isclass(component)
    if is_class and not any("__call__" in vars(base) for base in component.__mro__):
        findings.error(section["type"], "a trainer class must extend vega.Trainer or define __call__(self, trial)")
    elif not is_class and not options:
        findings.error(section["type"], "a trainer function takes the trial as its first argument")
    if written_distribution(section):
        findings.error(
            section["distributed"], "needs the built-in trainer or a subclass; a function runs as one process"
        )
        section = section.without("distributed", "mesh")
    # The search space may use any keys, whether or not the function declares them.
    sampled = [key.split(".")[1] for key in recipe.candidate.hps if key.startswith("trainer.")]
    settings = bind(CommonSettings, section, findings, elsewhere=section.entries)
    known = ["type", "distributed", *_COMMON_KEYS, *sampled]
    arguments = bind(component, section, findings, supplied=[] if is_class else options[:1], elsewhere=known)
    if findings.error_count > errors:
        return None
    return kind(recipe, component, arguments, CommonSettings(**settings))


def _best_epoch(history: dict[int, Metrics], objectives: Objectives) -> Metrics:
    """Return the metrics of the epoch that is best by the objectives reported, and of equals the latest."""
    reported = {name: way for name, way in objectives.items() if any(name in metrics for metrics in history.values())}
    return min(reversed(history.values()), key=lambda metrics: rank_key(metrics, reported), default={})


def _as_result(returned: Any, objectives: Objectives) -> Metrics:
    if returned is None or isinstance(returned, Mapping):
        return as_metrics(returned or {})
    values = list(returned) if isinstance(returned, list | tuple) else [returned]
    names = list(objectives) or ["value"]
    if len(values) != len(names):
        wanted = ", ".join(names)
        raise TrialFailed(f"the function returned {returned!r:.80}; return a mapping of {wanted} to numbers")
    return as_metrics(dict(zip(names, values, strict=True)))
