"""Scoring a trial on k folds. The first is the trial proper; once that has finished, the others train beside it."""

import statistics
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vega.report.ranking import is_finite
from vega.storage.files import remove
from vega.trainer.job import Finished, JobContext, Role
from vega.trainer.stopwatch import Stopwatch
from vega.trainer.torch.statistics import SIZE_METRICS

if TYPE_CHECKING:
    from vega.trainer.torch.plan import TorchPlan


def cross_validate(plan: "TorchPlan", context: JobContext, seed: int, total_epochs: int) -> Finished:
    """Return the first fold's model, with the mean of each validation metric and its `_std`."""
    job, allowance = context.job, context.job.allowance
    own = replace(allowance, seconds=allowance.seconds / plan.folds) if allowance else None
    first = plan.run_once(replace(context, job=replace(job, allowance=own)), seed, total_epochs)
    if first.paused or job.probe:
        return first
    scratch, begun = context.folder / "folds", context.stopwatch.elapsed
    setup = replace(context.setup, role=Role.SEARCH)
    # Inherited weights have seen the other folds' validation items. No fold needs the test split, or any file.
    recipe = replace(plan.recipe, role=Role.SEARCH, candidate=replace(plan.recipe.candidate, weights=None))
    settings, scores = replace(plan.settings, save_checkpoint=False, model_statistics=False), [first.performance]
    try:
        for fold in range(1, plan.folds):
            share = replace(own, seconds=context.seconds_left / (plan.folds - fold)) if own else None
            fresh = replace(job, attempt=1, history={}, pause_at=None, allowance=share)
            silent = JobContext(setup, fresh, lambda message: False, context.cache, Stopwatch(), scratch=scratch)
            other = replace(plan, recipe=recipe, settings=settings, fold=fold)
            scores.append(other.run_once(silent, seed, total_epochs).performance)
    finally:
        remove(scratch)
    context.stopwatch.move(begun - context.stopwatch.elapsed, None, "ending")  # a forecast counts the folds itself
    means: dict[str, float] = {}
    for name in (name for name in scores[-1] if name not in (*SIZE_METRICS, "latency")):
        values: list[Any] = [score.get(name) for score in scores]
        if all(map(is_finite, values)):
            means |= {name: statistics.mean(values), f"{name}_std": statistics.stdev(values)}
    return replace(first, performance=first.performance | means)
