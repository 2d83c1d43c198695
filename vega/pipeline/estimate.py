"""Forecasting a whole pipeline, for `vega estimate`."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from vega.budget.estimate import Estimate, StepEstimate, StepEstimator, TimeRange, model_error, simulate_scenarios
from vega.budget.forecaster import Forecaster
from vega.budget.probing import ProbeRun
from vega.budget.sharing import first_shares, probing_seconds
from vega.budget.simulation import CannotForecast, SimulatedRun
from vega.config.diagnostics import Diagnostics
from vega.errors import InputError
from vega.execution.ranks.copies import leading_the_copies
from vega.execution.ray.executor import own_session
from vega.execution.resources import machine_holds
from vega.html_report.page import page_bytes
from vega.pipeline.check import check_steps, with_inputs_fetched
from vega.pipeline.load import Pipeline, load_pipeline
from vega.pipeline.options import Options, Source
from vega.pipeline.run import REAL, Machine, forecasters_of, with_fork_server
from vega.report.progress import LineProgress, Progress
from vega.report.text import counted, show_bytes
from vega.trainer.timing import available_memory

_EXIT_SECONDS = 0.3
_DISK_HEADROOM = 1.5  # a file is written beside the one that it replaces


@leading_the_copies()
@own_session()
def estimate_pipeline(
    source: Source, options: Options, probe_seconds: float, display: Progress | None = None, machine: Machine = REAL
) -> Estimate:
    """Forecast a pipeline's time, memory and disk use. Raises InputError for a mistake or a step that fails."""
    if not 0 < probe_seconds <= 86400:
        raise InputError(f"the time to probe must be above 0 and at most a day, not {probe_seconds:g} seconds")
    diagnostics = Diagnostics(options.strict)
    loaded, fetching_began = load_pipeline(source, options, diagnostics), machine.clock()
    with (
        with_fork_server(machine, loaded) as machine,
        with_inputs_fetched(loaded, diagnostics, display or Progress()) as pipeline,
    ):
        begun = options.begun + machine.clock() - fetching_began  # the run will find its files in the cache
        checked = check_steps(pipeline, diagnostics, reads_data=True)
        diagnostics.raise_errors()
        before = machine.clock() - begun
        warnings = [str(problem).removeprefix("warning: ") for problem in diagnostics.problems]
        holds = machine_holds(pipeline.general.device_category == "GPU")
        assumed = options.workers if (options.workers or 0) > holds else None
        if assumed:
            pipeline = replace(pipeline, general=replace(pipeline.general, workers=holds))
        steps = forecasters_of(pipeline, checked, pipeline.general.seed or 0, machine)
        for step in steps:
            step.assumed_workers, step.asks_users_strategy = assumed, True
        watcher = LineProgress(warnings.append, brief=True)
        ProbeRun(pipeline.folder, watcher, probe_seconds, probe_seconds * 2 / 3, strict=True).run(steps, {})
        estimate = _estimate(pipeline, steps, before, holds)
    assumptions = [_further_machines(assumed, holds)] if assumed else []
    return replace(estimate, assumptions=assumptions + estimate.assumptions, warnings=warnings + estimate.warnings)


def _estimate(pipeline: Pipeline, steps: Sequence[Forecaster], before: float, holds: int) -> Estimate:
    """Forecast steps that have been probed. `before` is the time that a run takes to reach its first step."""
    screening = {s.name: search.screening_seconds for s in steps if (search := s.context.info.search)}
    for step in steps:
        step.costs.probe.closing += screening.get(step.name, 0.0)
    budget = pipeline.budget if pipeline.budget and pipeline.budget.is_set else None
    shares = {}
    if budget:
        # Under a budget workers start once, for the probe run, and are kept.
        before += probing_seconds(budget) + max(step.costs.probe.startup for step in steps) + sum(screening.values())
        for step in steps:
            step.costs.probe.startup = step.costs.probe.closing = 0.0
        shares = first_shares(steps, {}, budget, before)

    scenarios, estimator = simulate_scenarios(steps, shares), StepEstimator(holds, steps[0].context.fork_server)
    estimates, known, assumptions, error = [], [], [], 0.0
    for step in steps:
        runs = scenarios[step.name]
        if isinstance(runs, CannotForecast):
            estimates.append(StepEstimate(name=step.name, unknown=str(runs)))
            continue
        estimates.append(estimator.add(step, runs, shares.get(step.name)))
        known.append(runs)
        error += (estimates[-1].seconds or 0.0) * model_error(step, runs)
        assumptions += [f"step '{step.name}': {text}" for text in _assumptions(step, runs, pipeline)]
    around = before + _EXIT_SECONDS
    seconds = around + sum(estimate.seconds or 0.0 for estimate in estimates)
    totals = [around + sum(run.seconds for run in scenario) for scenario in zip(*known, strict=True)]
    whole = TimeRange.of(totals or [around], error / seconds, seconds)
    high = min(whole.high, budget.seconds) if budget and not budget.only_search else whole.high
    final_size = round(estimator.left_on_disk) + page_bytes()  # the page is written when the checkpoints have gone
    worst_disk = max(estimator.worst_disk * _DISK_HEADROOM, final_size)
    return Estimate(
        seconds=min(seconds, high),
        low=whole.low,
        high=high if len(known) == len(steps) else None,
        steps=estimates,
        peak_memory_bytes=max(estimate.peak_memory_bytes or 0 for estimate in estimates),
        disk_bytes=max(final_size, *(estimate.disk_bytes or 0 for estimate in estimates)),
        budget_seconds=budget.seconds if budget else None,
        assumptions=assumptions,
        warnings=[*_shortages(pipeline, estimator.worst_memory, worst_disk)],
    )


def _further_machines(workers: int, holds: int) -> str:
    return (
        f"{workers} workers are {counted(math.ceil(workers / holds), 'machine')} like this one, with {holds} each, and "
        f"moving data and checkpoints between them takes no time. For {workers} on this machine alone, use "
        f"--set general.workers={workers}"
    )


def _assumptions(step: Forecaster, runs: Sequence[SimulatedRun], pipeline: Pipeline) -> Iterator[str]:
    if step.caveat:
        yield step.caveat
    if runs[0].scaled:
        yield "too long to simulate whole, so its first part is scaled up"
    if step.searches and pipeline.quota.target:
        yield "the quota's target is never reached"
    seconds = [run.seconds for run in runs]
    if not step.searches and max(seconds) > 1.15 * min(seconds):
        yield "its time depends on what the search chooses; costlier trials are taken to win more often"


def _shortages(pipeline: Pipeline, memory: float, disk: float) -> Iterator[str]:
    if memory > (free := available_memory() + psutil.Process().memory_info().rss):
        amounts = f"up to {show_bytes(memory)} are needed, and {show_bytes(free)} are free"
        yield f"there is too little memory: {amounts}; use fewer workers or smaller batches"
    near = next(folder for folder in pipeline.folder.root.parents if folder.exists())
    if disk > (free := shutil.disk_usage(near).free):
        amounts = f"up to {show_bytes(disk)} are needed, and {show_bytes(free)} are free in {near}"
        yield f"there is too little disk space: {amounts}; choose another --output"
