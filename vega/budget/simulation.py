"""Forecasting a step by running its search algorithm and the trial loop on a simulated clock, with made-up results."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from vega.budget.cost_model import StepCosts, Values
from vega.budget.deadline import Deadline
from vega.budget.timekeepers import timekeeper_class
from vega.execution.context import StepInfo, StepPlan
from vega.execution.simulated import JobShape, SimulatedExecutor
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

RealTimeLimit = Callable[[float], float]  # the real seconds that a simulation may take, from its simulated ones

# These five are in units of the usual effect of a hyperparameter.
_MOST_SIZE_ADVANTAGE = 0.8  # of a trial that costs e times as much
_NETWORK_EFFECT = 0.6  # of a network hyperparameter, besides the effect of its cost
_LUCK, _SLOPE, _CURVE_NOISE = 0.25, 0.15, 0.25
_TRIAL_BYTES, _EPOCH_BYTES = 2600, 150  # a trial's rows, JSON files and line in reports.json
_USUAL_FRONT = 4
_LATE_EPOCH = 9  # whose made-up metrics stand for a result


class CannotForecast(Exception):
    """A step cannot be forecast, for the reason given."""


class _TakingTooLong(Exception):
    """Ends a simulation that has used up its real time."""


@dataclass(kw_only=True)
class SimulatedRun:
    """The outcome of one simulated run of a step: its duration, trials, disk use and output models."""

    seconds: float = 0.0
    trials: int = 0
    epochs: float = 0.0  # of all trials
    jobs: float = 0.0
    longest: int = 0  # the most epochs of one trial
    epoch_seconds: float = 0.0
    peak_disk: float = 0.0
    kept_disk: float = 0.0
    weights_bytes: list[float] = field(default_factory=list)  # of each output model
    workers: int = 0
    footprint: float = 0.0  # of its largest trial
    scaled: bool = False  # from the part that there was time to simulate
    records: list[TrialRecord] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)  # of each trial
    epoch_ends: list[float] = field(default_factory=list)

    def time_at(self, trials: int, epochs: int) -> float:
        """Return the simulated time at which `trials` trials had started and `epochs` epochs had ended."""
        if trials > len(self.starts) or (self.scaled and epochs > len(self.epoch_ends)):
            done = trials / self.trials if len(self.starts) < self.trials else epochs / max(self.epochs, 1)
            return self.seconds * min(1.0, done)
        by_epochs = self.epoch_ends[min(epochs, len(self.epoch_ends)) - 1] if epochs and self.epoch_ends else 0.0
        latest = self.starts[trials] if trials < len(self.starts) else self.seconds
        return min(max(by_epochs, self.starts[trials - 1] if trials else 0.0), latest)


class Simulation(Progress):
    """One simulated run of a step. If it takes too much real time, its first part is scaled up to the whole."""

    def __init__(
        self, plan: StepPlan, costs: StepCosts, workers: int, scenario: int, real_time_limit: RealTimeLimit
    ) -> None:
        self._plan, self._costs, self._workers, self._real_time_limit = plan, costs, workers, real_time_limit
        info, self._clock = plan.context.info, plan.context.clock
        self._results = _MadeUpResults(scenario, info)
        objectives, startup = info.objectives, costs.probe.startup
        self._executor = SimulatedExecutor(workers, self._shape, objectives, self._epoch, startup, self._clock)
        self._trials: dict[int, tuple[Workload, Timing]] = {}
        self._run = SimulatedRun(workers=workers)
        self._training_seconds = 0.0
        self._begun = self._clock()

    def run(self, strategy: Strategy, seconds: float) -> SimulatedRun:
        """Simulate the step to its end, applying the budget's rules if `seconds` is finite."""
        plan, run, now = self._plan, self._run, self._executor.now
        context, keeps = plan.context, plan.setup.keeps_files
        disk = self._disk = _DiskUse(keeps or strategy.uses_trial_folders, keeps, moves_weights=plan.role is Role.SWEEP)
        context.reports.store.save_step(StepRecord(name=context.name, type="", position=0))
        rules = timekeeper_class(plan, seconds)(plan, self._costs, self._workers, now, now() + seconds, lambda *_: None)
        general = replace(context.general, skip_trainer_error=True, stop_after_failures=0)
        context = replace(context, general=general, progress=self)
        limits = replace(plan.limits(), target=None)
        with suppress(_TakingTooLong):
            TrialLoop(context, plan.setup, strategy, self._executor, None, limits, rules).run()
        records = run.records = list(context.reports.store.trials(context.name))
        scale = trials_scale = 1.0
        if run.scaled:
            planned = min(strategy.planned_trials or math.inf, limits.trials)
            scale = self._scale(planned, strategy.in_lockstep, min(seconds, rules.quota_end))
            trials_scale = min(scale, planned / len(records))
        run.scaled = scale > 1
        run.seconds = now() * scale + self._costs.probe.closing
        run.trials = round(len(records) * trials_scale)
        run.epochs, run.jobs = disk.epochs * scale, disk.jobs * scale
        run.footprint = max((workload.footprint for workload, _ in self._trials.values()), default=0.0)
        run.epoch_seconds = self._training_seconds / max(disk.epochs, 1)
        run.longest = max(((t.total_epochs or 0) if run.scaled else t.epochs for t in records), default=0)
        run.models = likely_models(plan, self._costs, records, None)
        run.peak_disk, run.kept_disk = disk.publish([model.id for model in run.models], trials_scale)
        run.weights_bytes = [disk.weights.get(model.id, 0.0) for model in run.models]
        return run

    def epoch_ended(self, step: str, trial: TrialRecord, metrics: Metrics) -> None:
        self._disk.epochs += 1
        self._run.epoch_ends.append(now := self._executor.now())
        if self._clock() - self._begun > self._real_time_limit(now) and self._disk.epochs > self._workers:
            self._run.scaled = True
            raise _TakingTooLong

    def trial_ended(self, step: str, trial: TrialRecord) -> None:
        self._disk.ended(trial, self._trials[trial.id][1])

    def _scale(self, planned: float, in_lockstep: bool, seconds: float) -> float:
        """Return how many times longer the whole step is than the part that was simulated."""
        started = len(self._trials)
        scale = planned / started
        if in_lockstep or self._disk.jobs == started >= planned:  # then every trial runs to its full length
            lengths = [trial.total_epochs for trial in self._run.records if trial.total_epochs]
            scale = planned * statistics.mean(lengths) / self._disk.epochs
        scale = min(scale, seconds / self._executor.now())
        if scale == math.inf:
            raise CannotForecast("its search algorithm did not end on made-up results; give it `trials`")
        return max(scale, 1.0)

    def _shape(self, job: Job) -> JobShape:
        if job.trial not in self._trials:
            self._run.starts.append(self._executor.now())
        workload, timing = self._trials[job.trial] = self._costs.predict(self._plan, job.hps, job.desc)
        self._disk.running(job.trial, timing)
        length = job.length(workload.epochs)
        folds = timing.folds(workload, length) if (job.pause_at or length) >= length else 0.0
        ending = job.time_limit.expected.ending if isinstance(job.time_limit, Deadline) else timing.ending
        return JobShape(workload.epochs, timing.setup + self._costs.probe.between_jobs, ending + folds)

    def _epoch(self, job: Job, epoch: int) -> tuple[float, Metrics]:
        workload, timing = self._trials[job.trial]
        length = job.length(workload.epochs)
        seconds = timing.train + timing.checkpoint
        if workload.validates(epoch, min(job.pause_at or length, length) - 1):
            seconds += timing.valid
        self._training_seconds += seconds
        return seconds, self._results.metrics(job.trial, job.hps, epoch, workload, timing)


def likely_models(plan: StepPlan, costs: StepCosts, records: list[TrialRecord], scenario: int | None) -> list[Model]:
    """Return a simulated step's output models. A `scenario` number makes up a search's results anew to choose by."""
    info = plan.context.info
    if plan.role is not Role.SEARCH:
        return [Model(id=t.id, hps=t.hps, desc=t.desc) for t in records if not only_compares(t.extras)]
    finished = [trial for trial in records if trial.status is Status.FINISHED]
    if scenario is not None or not finished:
        made_up = _MadeUpResults(scenario or 0, info)
        trials, finished = finished or records, []
        for trial in trials:
            metrics = made_up.metrics(trial.id, trial.hps, _LATE_EPOCH, *costs.predict(plan, trial.hps, trial.desc))
            finished.append(replace(trial, status=Status.FINISHED, performance=metrics))
    count = info.search.setup.hand_on if info.search else None
    chosen = best_trials(finished, info.objectives, (), count) if count else pareto_front(finished, info.objectives)
    return with_discovered([Model(id=trial.id, hps=trial.hps, desc=trial.desc) for trial in chosen], plan)


def with_discovered(models: list[Model], plan: StepPlan) -> list[Model]:
    """Add placeholders for the extra networks that a weight-sharing search, such as a supernet, finds in one trial."""
    info = plan.context.info
    if not (models and info.search and plan.algorithm and plan.algorithm.discovers_several):
        return models
    count = info.search.setup.hand_on or (_USUAL_FRONT if len(info.objectives) > 1 else 1)
    last = max(model.id for model in models)
    return models + [replace(models[0], id=last + number + 1) for number in range(count - len(models))]


class _MadeUpResults:
    """Learning curves for simulated trials, since a scheduler needs something to rank.

    Each `number` is one scenario: how much a costlier trial is favored, where the best values lie, and luck.
    """

    def __init__(self, number: int, info: StepInfo) -> None:
        self._number, self._rng, self._objectives = number, Random(number), info.objectives
        self._parameters = info.search.setup.space.parameters if info.search else {}
        # Spread evenly over successive numbers, and beginning in the middle.
        self._advantage = _MOST_SIZE_ADVANTAGE * ((0.5 + number * 0.618) % 1)
        self._curves: dict[tuple[int, str], tuple[float, float]] = {}
        self._usual: float | None = None

    def metrics(self, trial: int, hps: Values, epoch: int, workload: Workload, timing: Timing) -> Metrics:
        size = math.log(timing.train or timing.setup or 1)
        self._usual = size if self._usual is None else self._usual
        known: Metrics = {"latency": timing.valid * 1e3 / max(workload.valid_batches, 1)}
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
        """Return a hyperparameter's effect on a made-up metric: a parabola if it is ordered, and else random."""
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


class _DiskUse:
    """Counts the bytes that a simulated step would write, and its jobs and epochs."""

    def __init__(self, keeps_checkpoints: bool, keeps_weights: bool, moves_weights: bool) -> None:
        self._moves_weights = moves_weights  # to the output folder, rather than copying them
        self._keeps_checkpoints, self._keeps_weights = keeps_checkpoints, keeps_weights
        self._held: dict[int, float] = {}
        self._products: dict[int, float] = {}  # a trial's weights and test results
        self.weights: dict[int, float] = {}
        self._files = self._peak = 0.0
        self.jobs = self.epochs = 0

    def running(self, trial: int, timing: Timing) -> None:
        self.jobs += 1
        self._hold(trial, timing.checkpoint_bytes)

    def ended(self, trial: TrialRecord, timing: Timing) -> None:
        is_finished = trial.status is Status.FINISHED
        self.weights[trial.id] = timing.weights_bytes if is_finished else 0.0
        self._products[trial.id] = timing.weights_bytes + timing.results_bytes if is_finished else 0.0
        self._hold(trial.id, timing.checkpoint_bytes + self._products[trial.id])
        if trial.status is not Status.PAUSED and not self._keeps_checkpoints:
            self._hold(trial.id, self._products[trial.id])

    def publish(self, chosen: list[int], scale: float) -> tuple[float, float]:
        """Return the step's peak and final bytes on disk. `scale` extrapolates from the simulated part."""
        records = _TRIAL_BYTES * len(self._held) + _EPOCH_BYTES * self.epochs
        output = sum(self._products.get(trial, 0.0) for trial in chosen)
        staying = self._files * scale - (output if self._moves_weights else 0.0)
        kept = staying if self._keeps_weights else 0.0
        return max(self._peak * scale, staying + output) + records * scale, kept + output + records * scale

    def _hold(self, trial: int, size: float) -> None:
        self._files += size - self._held.get(trial, 0.0)
        self._held[trial] = size
        self._peak = max(self._peak, self._files)
