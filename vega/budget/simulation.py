"""Running a step's real strategy through the real loop, on a simulated clock.

Made-up results for simulated trials. A scheduler needs something to rank, and only real training could tell.
Counting what a simulated step would write.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from vega.budget.controller import share_of
from vega.budget.cost_model import StepCosts
from vega.budget.deadline import Deadline
from vega.execution.context import StepInfo, StepPlan
from vega.execution.simulated import JobShape, SimulatedExecutor
from vega.execution.timekeeper import Timekeeper
from vega.execution.trial_loop import TrialLoop
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.ranking import pareto_front
from vega.report.records import Metrics, Status, StepRecord, TrialRecord, only_compares
from vega.search.evolution import best_trials
from vega.search.parameters import Choice, Interval, position
from vega.search.strategy import Strategy
from vega.trainer.job import Job, Role
from vega.trainer.timing import Timing, Workload

# All in units of the usual effect of a hyperparameter.
_MOST_SIZE_ADVANTAGE = 0.8  # of a trial that costs e times as much
_NETWORK_EFFECT = 0.6  # of a key of the network, beside what it costs
_LUCK, _SLOPE, _CURVE_NOISE = 0.25, 0.15, 0.25
_PAGE = 4096
_LOG_LIMIT = 1000 * _PAGE  # SQLite starts its write-ahead log over at this size
_LOG_PAGES = {"job": 8, "epoch": 2.2, "second": 2}
_TRIAL_BYTES, _EPOCH_BYTES = 2600, 150  # its rows, its JSON files and its line in reports.json
_USUAL_FRONT = 4


class Scenario:
    """One way in which a search may go: how much a costlier trial is favoured, where the best values lie, and luck."""

    def __init__(self, number: int, info: StepInfo) -> None:
        self._number, self._rng, self._objectives = number, Random(number), info.objectives
        self._parameters = info.search.space.parameters if info.search else {}
        # Spread evenly over successive numbers, and beginning in the middle.
        self._advantage = _MOST_SIZE_ADVANTAGE * ((0.5 + number * 0.618) % 1)
        self._curves: dict[tuple[int, str], tuple[float, float]] = {}
        self._usual: float | None = None

    def metrics(self, trial: int, hps: Mapping[str, Any], epoch: int, workload: Workload, timing: Timing) -> Metrics:
        size = math.log(timing.train or timing.setup or 1)
        self._usual = size if self._usual is None else self._usual
        known: dict[str, Any] = {"latency": timing.valid * 1e3 / max(workload.valid_batches, 1)}
        known["device_latency"] = known["latency"]
        if workload.parameters:
            known |= {"parameters": workload.parameters, "params": workload.parameters / 1e3}
            known |= {"macs": workload.macs, "flops": workload.macs / 1e9}
        for name, way in self._objectives.items():
            if not known.get(name):
                if (trial, name) not in self._curves:
                    effects = sum(self._effect(name, key, value) for key, value in hps.items())
                    self._curves[trial, name] = effects + self._rng.gauss(0, _LUCK), self._rng.gauss(1, _SLOPE)
                level, slope = self._curves[trial, name]
                merit = self._advantage * (size - self._usual) + level + slope * math.log1p(epoch)
                merit += self._rng.gauss(0, _CURVE_NOISE / math.sqrt(epoch + 1))
                known[name] = (1 + math.tanh(-merit / 8 if way == "min" else merit / 8)) / 2
        return known

    def _effect(self, objective: str, key: str, value: Any) -> float:
        """A hill somewhere along an ordered parameter, and else a draw for each value."""
        parameter, rng = self._parameters.get(key), Random(f"{self._number} {objective} {key}")
        weight = rng.uniform(0.5, 1.5) * (_NETWORK_EFFECT if key.startswith("network.") else 1.0)
        if isinstance(parameter, Interval) and parameter.low < parameter.high and parameter.contains(value):
            low, own, high = map(math.log if parameter.log else float, (parameter.low, value, parameter.high))
            place = (own - low) / (high - low)
        elif isinstance(parameter, Choice) and parameter.ordered and parameter.contains(value):
            place = (position(value, parameter.choices) + 0.5) / len(parameter.choices)
        else:
            return weight * Random(f"{rng.random()} {value}").gauss(0, 0.7) if parameter else 0.0
        return -4 * weight * (place - rng.uniform(0.15, 0.85)) ** 2


class DiskUse:
    def __init__(self, keeps_checkpoints: bool, keeps_weights: bool, moves_weights: bool = False) -> None:
        self._moves_weights = moves_weights  # to the output folder, rather than copying them
        self._keeps_checkpoints, self._keeps_weights = keeps_checkpoints, keeps_weights
        self._held: dict[int, float] = {}
        self._weights: dict[int, float] = {}
        self._files = self.peak = 0.0
        self.jobs = self.epochs = 0

    def running(self, trial: int, timing: Timing) -> None:
        self.jobs += 1
        self._hold(trial, timing.checkpoint_bytes)

    def ended(self, trial: TrialRecord, timing: Timing) -> None:
        self._weights[trial.id] = timing.weights_bytes if trial.status is Status.FINISHED else 0.0
        self._hold(trial.id, timing.checkpoint_bytes + self._weights[trial.id])
        if trial.status is not Status.PAUSED and not self._keeps_checkpoints:
            self._hold(trial.id, self._weights[trial.id])

    def publish(self, chosen: list[int], scale: float = 1.0) -> tuple[float, float]:
        """Return the most that the step held, and what it leaves. `scale` is the whole over what was simulated."""
        records = _TRIAL_BYTES * len(self._held) + _EPOCH_BYTES * self.epochs
        output = sum(self._weights.get(trial, 0.0) for trial in chosen)
        staying = self._files * scale - (output if self._moves_weights else 0.0)
        kept = staying if self._keeps_weights else 0.0
        return max(self.peak * scale, staying + output) + records * scale, kept + output + records * scale

    def _hold(self, trial: int, size: float) -> None:
        self._files += size - self._held.get(trial, 0.0)
        self._held[trial] = size
        self.peak = max(self.peak, self._files)


def log_bytes(jobs: float, epochs: float, seconds: float) -> float:
    pages = _LOG_PAGES["job"] * jobs + _LOG_PAGES["epoch"] * epochs + _LOG_PAGES["second"] * seconds
    return min(_LOG_LIMIT, (pages + 30) * _PAGE)


class Endless(Exception):
    """The simulation was given up, and there is no count from which to scale it."""


class _OutOfPatience(Exception):
    pass


@dataclass(kw_only=True)
class Outcome:
    """How one simulated run of a step went."""

    seconds: float = 0.0
    trials: int = 0
    epochs: float = 0.0  # of all trials
    jobs: float = 0.0
    longest: int = 0  # the most epochs of one trial
    epoch_seconds: float = 0.0
    peak_disk: float = 0.0
    kept_disk: float = 0.0
    workers: int = 0
    footprint: float = 0.0  # of its largest trial
    scaled: bool = False  # from the part that there was time to simulate
    records: list[TrialRecord] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)  # of each trial
    epoch_ends: list[float] = field(default_factory=list)

    def position(self, trials: int, epochs: int) -> float:
        """Return when so many trials had been started and so many epochs had ended."""
        if trials > len(self.starts) or (self.scaled and epochs > len(self.epoch_ends)):
            done = trials / self.trials if len(self.starts) < self.trials else epochs / max(self.epochs, 1)
            return self.seconds * min(1.0, done)
        by_epochs = self.epoch_ends[min(epochs, len(self.epoch_ends)) - 1] if epochs and self.epoch_ends else 0.0
        latest = self.starts[trials] if trials < len(self.starts) else self.seconds
        return min(max(by_epochs, self.starts[trials - 1] if trials else 0.0), latest)


class Simulation(Progress):
    """`patience` gives the real seconds that it may take, from the simulated ones so far."""

    def __init__(
        self, step_plan: StepPlan, costs: StepCosts, workers: int, number: int, patience: Callable[[float], float]
    ) -> None:
        self._step_plan, self._costs, self._workers, self._patience = step_plan, costs, workers, patience
        objectives, probed = step_plan.context.info.objectives, costs.probed
        self._scenario = Scenario(number, step_plan.context.info)
        self._executor = SimulatedExecutor(workers, self._shape, objectives, self._epoch, probed.startup, True)
        self._trials: dict[int, tuple[Workload, Timing]] = {}
        self._outcome, self._training = Outcome(), 0.0
        self._begun = time.monotonic()

    def run(self, strategy: Strategy, seconds: float = math.inf) -> Outcome:
        step_plan, outcome = self._step_plan, self._outcome
        context, keeps = step_plan.context, step_plan.setup.keeps_files
        self._disk = DiskUse(keeps or strategy.uses_trial_folders, keeps, moves_weights=step_plan.role is Role.SWEEP)
        keeper = Timekeeper() if seconds == math.inf else share_of(step_plan, self._costs, self._workers, seconds)
        general = replace(context.general, skip_trainer_error=True, stop_after_failures=0)
        context = replace(context, general=general, progress=self)
        context.reports.store.save_step(StepRecord(name=context.name, type="", position=0))
        limits, scale = replace(step_plan.limits(), target=None), 1.0
        try:
            TrialLoop(context, step_plan.setup, strategy, self._executor, None, limits, keeper).run()
        except _OutOfPatience:
            scale = self._scale(strategy, min(seconds, limits.seconds), limits.trials)
        records = outcome.records = list(context.reports.store.trials(context.name))
        outcome.scaled, outcome.seconds = scale > 1, self._executor.now() * scale + self._costs.probed.closing
        outcome.trials = len(records) if strategy.in_lockstep else round(len(records) * scale)
        outcome.workers = self._workers
        outcome.footprint = max((workload.footprint for workload, _ in self._trials.values()), default=0.0)
        outcome.epochs, outcome.jobs = self._disk.epochs * scale, self._disk.jobs * scale
        outcome.epoch_seconds = self._training / max(self._disk.epochs, 1)
        outcome.longest = max((t.total_epochs or 0 if scale > 1 else t.epochs for t in records), default=0)
        outcome.models = likely_models(step_plan, self._costs, records, None)
        outcome.peak_disk, outcome.kept_disk = self._disk.publish(
            [model.id for model in outcome.models], 1.0 if strategy.in_lockstep else scale
        )
        return outcome

    def _scale(self, strategy: Strategy, seconds: float, trials: float) -> float:
        started, planned = len(self._trials), min(strategy.planned_trials or math.inf, trials)
        scale = planned / max(started, 1)
        if started >= planned:
            lengths = sum(trial.total_epochs or 0 for trial in self._step_plan.context.reports.store.trials(self._name))
            scale = lengths / max(self._disk.epochs, 1) if strategy.in_lockstep or self._disk.jobs == started else 1.0
        if (scale := min(scale, seconds / self._executor.now())) == math.inf:
            raise Endless
        return max(scale, 1.0)

    @property
    def _name(self) -> str:
        return self._step_plan.context.name

    def _shape(self, job: Job) -> JobShape:
        if job.trial not in self._trials:
            self._outcome.starts.append(self._executor.now())
        workload, timing = self._trials[job.trial] = self._costs.predict(self._step_plan, job.hps, job.desc)
        self._disk.running(job.trial, timing)
        length = job.length(workload.epochs)
        folds = timing.folds(workload, length) if (job.pause_at or length) >= length else 0.0
        ending = (job.time_limit.expected if isinstance(job.time_limit, Deadline) else timing).ending
        return JobShape(workload.epochs, timing.setup + self._costs.probed.between_jobs, ending + folds)

    def _epoch(self, job: Job, epoch: int) -> tuple[float, Metrics]:
        workload, timing = self._trials[job.trial]
        last = min(job.pause_at or math.inf, job.length(workload.epochs)) - 1
        seconds = timing.train + timing.checkpoint + timing.valid * workload.validates(epoch, int(last))
        self._training += seconds
        return seconds, self._scenario.metrics(job.trial, job.hps, epoch, workload, timing)

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        self._disk.epochs += 1
        self._outcome.epoch_ends.append(now := self._executor.now())
        if time.monotonic() - self._begun > self._patience(now) and self._disk.epochs > self._workers:
            raise _OutOfPatience

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._disk.ended(trial, self._trials[trial.id][1])


def likely_models(step_plan: StepPlan, costs: StepCosts, records: list[TrialRecord], number: int | None) -> list[Model]:
    """Return what a simulated step hands on. With a scenario's number, as if its results had been that one's."""
    if step_plan.role is not Role.SEARCH:
        return [
            Model(id=trial.id, hps=trial.hps, desc=trial.desc) for trial in records if not only_compares(trial.extras)
        ]
    objectives = step_plan.context.info.objectives
    finished = [trial for trial in records if trial.status is Status.FINISHED]
    if number is not None or not finished:
        scenario = Scenario(number or 0, step_plan.context.info)
        results = (
            (t, scenario.metrics(t.id, t.hps, 9, *costs.predict(step_plan, t.hps, t.desc))) for t in finished or records
        )
        finished = [replace(trial, status=Status.FINISHED, performance=metrics) for trial, metrics in results]
    count = step_plan.context.info.search and step_plan.context.info.search.hand_on
    chosen = best_trials(finished, objectives, (), count) if count else pareto_front(finished, objectives)
    return as_many([Model(id=trial.id, hps=trial.hps, desc=trial.desc) for trial in chosen], step_plan)


def as_many(models: list[Model], step_plan: StepPlan) -> list[Model]:
    """One training that shares weights stands for all the networks that it will find."""
    search = step_plan.context.info.search
    if not (models and search and step_plan.algorithm and step_plan.algorithm.finds_several):
        return models
    count = search.hand_on or (_USUAL_FRONT if len(step_plan.context.info.objectives) > 1 else 1)
    last = max(model.id for model in models)
    return models + [replace(models[0], id=last + number + 1) for number in range(count - len(models))]
