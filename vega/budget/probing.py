"""The tiny run of a step: a few batches of a few of its trials, on its real workers."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from vega.budget.cost_model import Probed, StepCosts
from vega.execution.context import Limits, StepPlan
from vega.execution.placement import Placement, run_trials
from vega.execution.timekeeper import Timekeeper
from vega.execution.trial_loop import timed_out
from vega.report.models import preprocessing_of
from vega.report.records import Status, TrialRecord
from vega.search.strategy import Idle, Strategy, TrialRequest
from vega.trainer.job import Job, Probe
from vega.trainer.timing import Observation, Timing

_PROBE_SECONDS = (0.15, 3.0)  # of training, at least and at most
_FEWEST_REPEATS = 5  # probes for each worker, if there is time
_MOST_FAILURES = 8  # with no success


class Prober(Strategy, Timekeeper):
    """Gives the orders in turn, over and over, until the time is up. That time starts once a worker is warm."""

    def __init__(
        self, step_plan: StepPlan, costs: StepCosts, requests: Sequence[TrialRequest], seconds: float, patience: float
    ) -> None:
        self._step_plan, self._costs, self._seconds, self._patience = step_plan, costs, seconds, patience
        self._requests = _most_telling_first(step_plan, costs, requests)
        self._given: dict[int, TrialRequest] = {}
        self._submitted: dict[int, float] = {}
        self._timings: dict[int, Timing] = {}
        self._starts: dict[int, float] = {}  # of each worker's first job
        self._free_since: dict[int | None, float] = {}
        self._gaps: list[float] = []
        self._trials: list[TrialRecord] = []
        self._until = self._last_end = math.inf
        self.gave_up = False

    def run(self, placement: Placement) -> list[TrialRecord]:
        """Fill in what the step's costs say was probed, and return the trials under the ids of their orders."""
        step_plan, context = self._step_plan, self._step_plan.context
        self._workers = placement.workers
        wanted = max(min(len(self._requests), 16), 3 * placement.workers)
        low, high = _PROBE_SECONDS
        self._probe = Probe(
            seconds=min(max(0.6 * self._seconds * placement.workers / wanted, low), high), patience=self._patience
        )
        general = replace(context.general, skip_trainer_error=True, stop_after_failures=0)
        context = replace(context, general=general, keeper_for=lambda step_plan, workers: self)
        run_trials(replace(step_plan, context=context, strategy=lambda: self, limits=Limits), placement)
        self._costs.probed = self._measured(time.monotonic() - self._last_end)
        return self._trials

    def ask(self) -> TrialRequest | Idle:
        number, succeeded = len(self._given), any(trial.status is Status.FINISHED for trial in self._trials)
        if not succeeded and self._trials:
            enough = self.gave_up or number >= min(_MOST_FAILURES, len(self._requests))
        else:
            usual = statistics.median(trial.seconds for trial in self._trials) if len(self._trials) > 1 else 0.0
            late = time.monotonic() + usual / 2 > self._until and number >= min(2, len(self._requests))
            enough = self.gave_up or late or number >= max(len(self._requests), _FEWEST_REPEATS * self._workers)
        if enough and number >= self._workers:
            return Idle.DONE
        request = self._requests[number % len(self._requests)]
        # The first pass keeps the ids, under which later steps look for the files.
        trial = request.trial if number < len(self._requests) else max(self._given) + 1
        self._given[trial] = request
        return TrialRequest(trial=trial, hps=request.hps, desc=request.desc, total_epochs=request.total_epochs)

    def recall(self, answer: TrialRequest | Idle) -> None:
        """A tiny run is never resumed."""

    def fit(self, job: Job) -> Job:
        self._submitted[job.trial] = time.monotonic()
        weights = self._step_plan.weights.get(self._given[job.trial].trial)
        preprocessing = preprocessing_of(self._step_plan.context.inputs, weights)
        return replace(job, probe=self._probe, weights=weights, preprocessing=preprocessing)

    def started(self, trial: TrialRecord) -> None:
        if trial.worker in self._free_since:
            self._gaps.append(time.monotonic() - self._free_since[trial.worker])
        else:
            self._starts[trial.id] = time.monotonic() - self._submitted[trial.id]

    def timed(self, trial: TrialRecord, timing: Timing | None) -> None:
        if timing:
            self._timings[trial.id] = timing
            self._until = min(self._until, time.monotonic() + self._seconds - self._probe.seconds)

    def ended(self, trial: TrialRecord) -> None:
        self._free_since[trial.worker] = self._last_end = time.monotonic()
        self.gave_up |= timed_out(trial)
        self._trials.append(trial)

    def _measured(self, closing: float) -> Probed:
        step_plan, costs = self._step_plan, self._costs
        seen = {
            trial.id: Observation(trial.hps, workload, self._timings[trial.id])
            for trial in self._trials
            if trial.id in self._timings and (workload := costs.workload(step_plan, trial.hps, trial.desc))
        }
        cold, observations = {t: o for t, o in seen.items() if t in self._starts}, list(seen.values())
        if len(cold) < len(seen):  # a worker's first job also pays for imports, which are part of its start
            observations = [
                replace(o, timing=replace(o.timing, setup=0.0)) if t in cold else o for t, o in seen.items()
            ]
        costs.model.fit(observations)
        startups = [
            self._starts[trial]
            + o.timing.data
            + max(0.0, o.timing.setup - costs.model.predict(o.hps, o.workload).setup)
            for trial, o in cold.items()
        ]
        if (
            step_plan.context.warm_workers and step_plan.context.warm_workers.workers
        ):  # the real step takes over these workers
            startups = [o.timing.data for o in cold.values()]
        costs.forget_predictions()
        largest: dict[int | None, float] = {}
        memory = []
        for trial in (trial for trial in self._trials if trial.id in seen):
            largest[trial.worker] = max(largest.get(trial.worker, 0.0), seen[trial.id].workload.footprint)
            memory.append((largest[trial.worker], seen[trial.id].timing.memory_bytes))
        return Probed(
            memory=memory,
            observations=observations,
            startup=statistics.mean(startups or self._starts.values() or [0.0]),
            between_jobs=statistics.median(self._gaps or [0.0]),
            closing=max(closing, 0.0),
        )


def _most_telling_first(step_plan: StepPlan, costs: StepCosts, requests: Sequence[TrialRequest]) -> list[TrialRequest]:
    """The smallest and the largest first, for the memory, and then always the one least like those before."""
    points = {}
    for request in requests:
        if workload := costs.workload(step_plan, dict(step_plan.context.inherited_hps) | request.hps, request.desc):
            sizes = (workload.macs, workload.activations, workload.layers, workload.train_batches, workload.parameters)
            points[request.trial] = [workload.footprint, *map(math.log1p, sizes)]
    by_size = sorted(points, key=lambda trial: points[trial][0])
    ends = by_size[:1] + by_size[-1:] * (len({point[0] for point in points.values()}) > 1)
    distances = dict.fromkeys(points, math.inf)
    place: dict[int, int] = {}
    while distances and distances[trial := ends.pop(0) if ends else max(distances, key=distances.__getitem__)] > 0:
        place[trial] = len(place)
        distances = {t: min(d, math.dist(points[t][1:], points[trial][1:])) for t, d in distances.items() if t != trial}
    rest = itertools.count(len(place))
    return sorted(requests, key=lambda request: place[request.trial] if request.trial in place else next(rest))
