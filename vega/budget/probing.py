"""The probe run: a few batches of a few trials of each step, on real workers and in a scratch folder.

It times the steps for their cost models, and meets their errors early.
"""

import math
import os
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vega.budget.cost_model import Observation, ProbeResult, StepCosts
from vega.budget.forecaster import Forecaster, StepOutputs
from vega.budget.simulation import likely_models
from vega.budget.timekeepers import first_requests
from vega.errors import InputError, describe_with_place
from vega.execution.context import Limits, StepPlan
from vega.execution.placement import Placement, run_trials
from vega.execution.timekeeper import Timekeeper
from vega.execution.trial_loop import explain, timed_out
from vega.report.models import preprocessing_of
from vega.report.progress import Progress
from vega.report.records import Status, StepRecord, TrialRecord
from vega.report.server import ReportServer
from vega.search.strategy import Idle, Strategy, TrialRequest
from vega.storage.layout import TaskFolder
from vega.trainer.job import Job, Probe, Role
from vega.trainer.lineage import lineage_of
from vega.trainer.timing import Timing

_MOST_CANDIDATES = 40
_MOST_HANDED_ON = 6
_LEAST_JOB_SECONDS, _MOST_JOB_SECONDS = 0.15, 3.0  # of training
_FEWEST_REPEATS = 5  # jobs for each worker, if there is time
_MOST_FAILURES = 8  # with no success


@dataclass
class ProbeRun:
    """Times a few batches of each step in order, giving each the models that the probe of its input step made."""

    task: TaskFolder
    progress: Progress
    seconds: float  # for all steps, beyond their workers' start
    timeout: float  # of a trial that cannot be shortened
    strict: bool  # if not, a function trainer may fail, since that may be only because it was cut short

    def run(self, steps: Sequence[Forecaster], finished: StepOutputs) -> None:
        """Time the steps, and fill in their costs. Raises InputError if one of them fails."""
        self._made = dict(finished)  # with files, for the next probe to run on
        self._likely = dict(finished)  # as many as the real step would hand on, for the placement
        self._names: list[str] = []
        self._inputs_are_real = True
        weights = [2 if step.searches else 1 for step in steps]
        # On the task's own disk if possible, since writing checkpoints is part of what is timed.
        near = next(folder for folder in self.task.root.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".vega-probe-", dir=near if os.access(near, os.W_OK) else None) as path:
            self._scratch = TaskFolder(Path(path))
            self._scratch.logs.mkdir()
            with ReportServer.writing(self._scratch) as self._reports:
                for step, weight in zip(steps, weights, strict=True):
                    self._try_step(step, self.seconds * weight / sum(weights))

    def _try_step(self, step: Forecaster, seconds: float) -> None:
        self._reports.store.save_step(StepRecord(name=step.name, type="", position=len(self._names)))
        self._made[step.name], self._likely[step.name] = step.inputs(self._made), step.inputs(self._likely)
        asked, step.asks_users_strategy = step.asks_users_strategy, True
        try:
            self._time_step(step, seconds)
        except Exception as error:
            reason = describe_with_place(error)
            if self._inputs_are_real and (self.strict or step.context.info.data.samples):
                raise InputError(f"step '{step.name}' fails in a short probe run: {reason}") from error
            step.costs.probe.unknown = "a short probe run of it failed: " + reason.partition("\n")[0]
            self._inputs_are_real = False
        finally:
            step.asks_users_strategy = asked
            self._names.append(step.name)

    def _time_step(self, step: Forecaster, seconds: float) -> None:
        if (outline := step.outline(self._likely[step.name])) is None:
            self._inputs_are_real = False
            return
        section, inputs = step.context.section.map_text(self._in_scratch), self._made[step.name]
        with step.planned(replace(step.context, section=section, inputs=inputs, reports=self._reports)) as plan:
            assert plan is not None
            requests = first_requests(plan, _MOST_CANDIDATES if plan.role is Role.SEARCH else None)
            if not requests:
                raise InputError("its search algorithm proposes nothing")
            trials = _StepProbe(plan, step.costs, requests, outline.placement, seconds, self.timeout).run()
            if plan.users_strategy:
                step.costs.probe.requests, step.costs.probe.planned_trials = requests, outline.planned_trials
            self._report_failures(step, trials)
            first_pass = {request.trial for request in requests}
            self._publish(plan, [trial for trial in trials if trial.id in first_pass])
        likely = likely_models(plan, step.costs, trials, 0) if plan.role is Role.SEARCH else outline.typical_models()
        self._likely[step.name] = likely

    def _report_failures(self, step: Forecaster, trials: list[TrialRecord]) -> None:
        failed = [trial for trial in trials if trial.status is Status.FAILED and not timed_out(trial)]
        if failed and len(failed) == len(trials):
            raise InputError(explain(failed[0]))
        if failed:
            cause = (failed[0].error or "").partition("\n")[0]
            count = f"{len(failed)} of {len(trials)}"
            self.progress.warning(f"[{step.name}] {count} probe trials failed, first with: {cause}")
        was_cut_off, timeout = any(map(timed_out, trials)), f"{self.timeout:g} seconds"
        if was_cut_off and step.costs.probe.observations:
            step.caveat = f"a trial that took over {timeout} was cut off, so the step may take longer"
        elif was_cut_off:
            step.costs.probe.unknown = f"its trainer ended no epoch in {timeout}, and cannot be shortened"

    def _publish(self, plan: StepPlan, trials: list[TrialRecord]) -> None:
        name, finished = plan.context.name, [trial for trial in trials if trial.status is Status.FINISHED]
        self._inputs_are_real &= bool(finished) and plan.hands_on_trials
        self._reports.publish(name, (finished or trials)[:_MOST_HANDED_ON])
        self._made[name] = self._reports.models(name)

    def _in_scratch(self, text: str) -> str:
        """Point a path into an earlier step's folders at the scratch folder instead."""
        folders = (top / name for name in self._names for top in (self.task.output, self.task.workers))
        if any(Path(text).is_relative_to(folder) for folder in folders):
            return str(self._scratch.root / Path(text).relative_to(self.task.root))
        return text


@dataclass
class _StepProbe(Strategy, Timekeeper):
    """Times one step by running shortened trials over and over, for `seconds` counted from a worker's warm-up."""

    plan: StepPlan
    costs: StepCosts
    requests: Sequence[TrialRequest]
    placement: Placement
    seconds: float
    timeout: float

    def __post_init__(self) -> None:
        self._clock, workers = self.plan.context.clock, self.placement.workers
        self.requests = _most_informative_first(self.plan, self.costs, self.requests)
        jobs = max(min(len(self.requests), 16), 3 * workers)
        each = min(max(0.6 * self.seconds * workers / jobs, _LEAST_JOB_SECONDS), _MOST_JOB_SECONDS)
        self._probe = Probe(seconds=each, patience=self.timeout)
        self._given: dict[int, TrialRequest] = {}
        self._submitted: dict[int, float] = {}
        self._timings: dict[int, Timing] = {}
        self._startups: dict[int, float] = {}  # the wait for each trial that was its worker's first
        self._free_since: dict[int | None, float] = {}
        self._gaps: list[float] = []
        self._trials: list[TrialRecord] = []
        self._until = self._last_end = math.inf

    def run(self) -> list[TrialRecord]:
        """Store what was measured in the step's costs, and return the trials."""
        general = replace(self.plan.context.general, skip_trainer_error=True, stop_after_failures=0)
        context = replace(self.plan.context, general=general, timekeeper_for=lambda plan, workers: self)
        run_trials(replace(self.plan, context=context, strategy=lambda: self, limits=Limits), self.placement)
        self.costs.probe = self._result(closing=max(self._clock() - self._last_end, 0.0))
        return self._trials

    def ask(self) -> TrialRequest | Idle:
        number = len(self._given)
        if self._has_seen_enough(number) and number >= self.placement.workers:
            return Idle.DONE
        request = self.requests[number % len(self.requests)]
        # The first pass keeps the ids, under which later steps look for the files.
        trial = request.trial if number < len(self.requests) else max(self._given) + 1
        self._given[trial] = request
        return TrialRequest(trial=trial, hps=request.hps, desc=request.desc, total_epochs=request.total_epochs)

    def recall(self, answer: object) -> None:
        """Do nothing, since a probe run is never resumed."""

    def prepare(self, job: Job) -> Job:
        self._submitted[job.trial] = self._clock()
        weights = self.plan.weights(self._given[job.trial].trial)
        preprocessing = preprocessing_of(self.plan.context.inputs, weights)
        lineage = lineage_of(self.plan.context.inputs, weights)
        return replace(job, probe=self._probe, weights=weights, preprocessing=preprocessing, lineage=lineage)

    def started(self, trial: TrialRecord) -> None:
        if trial.worker in self._free_since:
            self._gaps.append(self._clock() - self._free_since[trial.worker])
        else:
            self._startups[trial.id] = self._clock() - self._submitted[trial.id]

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        if timing:
            self._timings[trial.id] = timing
            self._until = min(self._until, self._clock() + self.seconds - self._probe.seconds)

    def ended(self, trial: TrialRecord) -> None:
        self._free_since[trial.worker] = self._last_end = self._clock()
        self._trials.append(trial)

    def _has_seen_enough(self, given: int) -> bool:
        trials, count = self._trials, len(self.requests)
        if any(map(timed_out, trials)):
            return True
        if trials and not any(trial.status is Status.FINISHED for trial in trials):
            return given >= min(_MOST_FAILURES, count)
        usual = statistics.median(trial.seconds for trial in trials) if len(trials) > 1 else 0.0
        is_late = self._clock() + usual / 2 > self._until and given >= min(2, count)
        return is_late or given >= max(count, _FEWEST_REPEATS * self.placement.workers)

    def _result(self, closing: float) -> ProbeResult:
        costs, warm_workers = self.costs, self.plan.context.warm_workers
        seen: dict[int, Observation] = {}
        largest: dict[int | None, float] = {}
        memory = []
        for trial in self._trials:
            if trial.id in self._timings and (workload := costs.workload(self.plan, trial.hps, trial.desc)):
                seen[trial.id] = Observation(trial.hps, workload, self._timings[trial.id])
                largest[trial.worker] = max(largest.get(trial.worker, 0.0), workload.footprint)
                memory.append((largest[trial.worker], self._timings[trial.id].memory_bytes))
        cold = {trial: each for trial, each in seen.items() if trial in self._startups}
        if len(cold) < len(seen):  # a worker's first job also pays for imports, which are part of its start
            seen |= {trial: replace(each, timing=replace(each.timing, setup=0.0)) for trial, each in cold.items()}
        costs.model.fit(list(seen.values()))
        costs.forget_predictions()
        is_kept = warm_workers and warm_workers.workers  # then the real step takes these workers over
        startups = []
        for number, each in cold.items():
            imports = max(0.0, each.timing.setup - costs.model.predict(each.hps, each.workload).setup)
            startups.append(each.timing.data + (0.0 if is_kept else self._startups[number] + imports))
        return ProbeResult(
            memory=memory,
            observations=list(seen.values()),
            startup=statistics.mean(startups or self._startups.values() or [0.0]),
            between_jobs=statistics.median(self._gaps or [0.0]),
            closing=closing,
        )


def _most_informative_first(plan: StepPlan, costs: StepCosts, requests: Sequence[TrialRequest]) -> list[TrialRequest]:
    """Order trials for timing: the smallest and largest in memory first, then by farthest-point sampling."""
    footprints, points = {}, {}
    for request in requests:
        if work := costs.workload(plan, {**plan.context.inherited_hps, **request.hps}, request.desc):
            sizes = (work.macs, work.activations, work.layers, work.train_batches, work.parameters)
            footprints[request.trial], points[request.trial] = work.footprint, list(map(math.log1p, sizes))
    by_size = sorted(footprints, key=footprints.__getitem__)
    extremes = [by_size[0], by_size[-1]] if len(set(footprints.values())) > 1 else by_size[:1]
    distances = dict.fromkeys(points, math.inf)  # from each to the nearest that has its place
    place: dict[int, int] = {}
    while distances:
        trial = extremes.pop(0) if extremes else max(distances, key=distances.__getitem__)
        if distances.pop(trial) == 0:
            break
        place[trial] = len(place)
        distances = {other: min(d, math.dist(points[other], points[trial])) for other, d in distances.items()}
    return sorted(requests, key=lambda request: place.get(request.trial, len(place)))
