"""Forecasting a whole pipeline."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from vega.budget.chain import run_tiny
from vega.budget.estimate import Estimate, Span, StepEstimate, Summary, model_error, play
from vega.budget.forecaster import Forecaster, Unknown
from vega.budget.simulation import Outcome
from vega.config.diagnostics import Diagnostics
from vega.errors import InputError
from vega.execution.ranks.copies import leading_the_copies
from vega.execution.ray.executor import own_session
from vega.execution.resources import available_memory, machine_holds, usable_cores
from vega.html_report.page import page_bytes
from vega.pipeline import timetable
from vega.pipeline.check import check_steps, with_inputs_fetched
from vega.pipeline.load import Pipeline, load_pipeline
from vega.pipeline.options import Options, Source
from vega.pipeline.timetable import forecasters_of
from vega.report.progress import Lines, Progress
from vega.report.text import counted, show_bytes

_EXIT_SECONDS = 0.3
_DISK_HEADROOM = 1.5  # a file is written beside the one that it replaces


@leading_the_copies()
@own_session()
def estimate_pipeline(
    source: Source, options: Options, probe_seconds: float, display: Progress | None = None
) -> Estimate:
    """Raises InputError for a mistake in the file, and for a step that fails in its tiny run."""
    if not 0 < probe_seconds <= 86400:
        raise InputError(f"the time to probe must be above 0 and at most a day, not {probe_seconds:g} seconds")
    diagnostics = Diagnostics(options.strict)
    loaded, fetching_began = load_pipeline(source, options, diagnostics), time.monotonic()
    with with_inputs_fetched(loaded, diagnostics, display or Progress()) as pipeline:
        # The run will find its files in the cache.
        options = replace(options, begun=options.begun + time.monotonic() - fetching_began)
        return _estimate(pipeline, options, probe_seconds, diagnostics)


def _estimate(pipeline: Pipeline, options: Options, probe_seconds: float, diagnostics: Diagnostics) -> Estimate:
    checked = check_steps(pipeline, diagnostics, reads_data=True)
    diagnostics.raise_errors()
    before = time.monotonic() - options.begun
    warnings, assumptions = [str(problem).removeprefix("warning: ") for problem in diagnostics.problems], []
    holds = machine_holds(pipeline.general.device_category == "GPU")
    if pretended := options.workers if (options.workers or 0) > holds else None:
        pipeline = replace(pipeline, general=replace(pipeline.general, workers=holds))
        assumptions.append(
            f"{pretended} workers are {counted(-(-pretended // holds), 'machine')} like this one, with {holds} each, "
            f"and moving data and checkpoints between them takes no time. For {pretended} on this machine alone, use "
            f"--set general.workers={pretended}"
        )
    steps = forecasters_of(pipeline, checked, pipeline.general.seed or 0)
    for step in steps:
        step.pretended_workers, step.asks_users_strategy = pretended, True
    watcher = Lines(warnings.append, brief=True)
    run_tiny(steps, {}, pipeline.folder, watcher, seconds=probe_seconds, patience=probe_seconds * 2 / 3, strict=True)
    screening = {s.name: search.screening_seconds for s in steps if (search := s.context.info.search)}
    for step in steps:
        step.costs.probed.closing += screening.get(step.name, 0.0)
    slices, budget = {}, pipeline.budget if pipeline.budget and pipeline.budget.is_set else None
    if budget:
        # Under a budget workers start once, for the tiny run, and are kept.
        before += timetable.probing_seconds(budget) + max(step.costs.probed.startup for step in steps)
        before += sum(screening.values())
        for step in steps:
            step.costs.probed.startup = step.costs.probed.closing = 0.0
        slices = timetable.first_plan(steps, {}, budget, before)

    played, summary = (
        play(steps, slices),
        Summary(lambda step, workers: _processes_here(step, min(workers, holds) if pretended else workers)),
    )
    known = {name: outcomes for name, outcomes in played.items() if not isinstance(outcomes, Unknown)}
    estimates = [
        summary.of(step, known[step.name], slices.get(step.name))
        if step.name in known
        else StepEstimate(name=step.name, unknown=str(played[step.name]))
        for step in steps
    ]
    around = before + _EXIT_SECONDS
    seconds = around + sum(estimate.seconds or 0.0 for estimate in estimates)
    totals = [around + sum(outcome.seconds for outcome in run) for run in zip(*known.values(), strict=True)]
    errors = (
        (e.seconds or 0) * model_error(s, known[s.name]) for s, e in zip(steps, estimates, strict=True) if e.seconds
    )
    span = Span.of(totals or [around], sum(errors) / seconds, seconds)
    high = min(span.high, budget.seconds) if budget and not budget.only_search else span.high
    for step in steps:
        assumptions += [f"step '{step.name}': {text}" for text in _assumptions(step, played[step.name], pipeline)]
    return Estimate(
        seconds=min(seconds, high),
        low=span.low,
        high=high if len(known) == len(steps) else None,
        steps=estimates,
        peak_memory_bytes=max(estimate.peak_memory_bytes or 0 for estimate in estimates),
        disk_bytes=max(_final_size(summary), *(estimate.disk_bytes or 0 for estimate in estimates)),
        budget_seconds=budget.seconds if budget else None,
        assumptions=assumptions,
        warnings=[*warnings, *_shortages(pipeline, summary)],
    )


def _final_size(summary: Summary) -> int:
    """The page is written after the last step, when the checkpoints have gone."""
    return round(summary.left_on_disk) + page_bytes()


def _processes_here(step: Forecaster, workers: int) -> int:
    """A cluster's nodes are taken to be like this machine."""
    each = step.placement.processes_here if step.placement else 1
    return workers * each or min(workers, usable_cores())


def _assumptions(step: Forecaster, outcomes: Sequence[Outcome] | Unknown, pipeline: Pipeline) -> Iterator[str]:
    if isinstance(outcomes, Unknown):
        return
    if step.doubt:
        yield step.doubt
    if outcomes[0].scaled:
        yield "too long to simulate whole, so its first part is scaled up"
    if step.searches and pipeline.quota.target:
        yield "the quota's target is never reached"
    seconds = [outcome.seconds for outcome in outcomes]
    if not step.searches and max(seconds) > 1.15 * min(seconds):
        yield "its time depends on what the search chooses; costlier trials are taken to win more often"


def _shortages(pipeline: Pipeline, summary: Summary) -> Iterator[str]:
    memory = available_memory() + psutil.Process().memory_info().rss
    if summary.worst_memory > memory:
        yield (
            f"memory will not do: up to {show_bytes(summary.worst_memory)} are needed, and {show_bytes(memory)} are "
            "free; use fewer workers or smaller batches"
        )
    near = next(folder for folder in pipeline.folder.root.parents if folder.exists())
    if (needed := max(summary.worst_disk * _DISK_HEADROOM, _final_size(summary))) > (
        free := shutil.disk_usage(near).free
    ):
        yield (
            f"the disk will not do: up to {show_bytes(needed)} are needed, and {show_bytes(free)} are free in {near}; "
            "choose another --output"
        )
