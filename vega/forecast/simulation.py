"""Running a step's real strategy through the real loop, on a simulated clock."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from vega.costs.timing import Timing, Workload
from vega.forecast.disk import DiskUse
from vega.forecast.results import Scenario
from vega.forecast.share import share_of
from vega.forecast.step_costs import StepCosts
from vega.report.models import Model
from vega.report.progress import Progress
from vega.report.ranking import pareto_front
from vega.report.records import Metrics, Status, StepRecord, TrialRecord, only_compares
from vega.search.dominance import best_trials
from vega.search.strategy import Strategy
from vega.steps.timekeeper import Timekeeper
from vega.steps.trial_loop import TrialLoop
from vega.steps.work import Work
from vega.trainer.job import Job, Role
from vega.workers.simulated import JobShape, SimulatedExecutor

_USUAL_FRONT = 4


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
        self, work: Work, costs: StepCosts, workers: int, number: int, patience: Callable[[float], float]
    ) -> None:
        self._work, self._costs, self._workers, self._patience = work, costs, workers, patience
        objectives, probed = work.context.outlook.objectives, costs.probed
        self._scenario = Scenario(number, work.context.outlook)
        self._executor = SimulatedExecutor(workers, self._shape, objectives, self._epoch, probed.startup, True)
        self._trials: dict[int, tuple[Workload, Timing]] = {}
        self._outcome, self._training = Outcome(), 0.0
        self._begun = time.monotonic()

    def run(self, strategy: Strategy, seconds: float = math.inf) -> Outcome:
        work, outcome = self._work, self._outcome
        context, keeps = work.context, work.setup.keeps_files
        self._disk = DiskUse(keeps or strategy.uses_trial_folders, keeps, moves_weights=work.role is Role.SWEEP)
        keeper = Timekeeper() if seconds == math.inf else share_of(work, self._costs, self._workers, seconds)
        general = replace(context.general, skip_trainer_error=True, stop_after_failures=0)
        context = replace(context, general=general, progress=self)
        context.reports.store.save_step(StepRecord(name=context.name, type="", position=0))
        limits, scale = replace(work.limits(), target=None), 1.0
        try:
            TrialLoop(context, work.setup, strategy, self._executor, None, limits, keeper).run()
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
        outcome.models = likely_models(work, self._costs, records, None)
        outcome.peak_disk, outcome.kept_disk = self._disk.publish(
            [model.id for model in outcome.models], 1.0 if strategy.in_lockstep else scale
        )
        return outcome

    def _scale(self, strategy: Strategy, seconds: float, trials: float) -> float:
        started, planned = len(self._trials), min(strategy.planned_trials or math.inf, trials)
        scale = planned / max(started, 1)
        if started >= planned:
            lengths = sum(trial.total_epochs or 0 for trial in self._work.context.reports.store.trials(self._name))
            scale = lengths / max(self._disk.epochs, 1) if strategy.in_lockstep or self._disk.jobs == started else 1.0
        if (scale := min(scale, seconds / self._executor.now())) == math.inf:
            raise Endless
        return max(scale, 1.0)

    @property
    def _name(self) -> str:
        return self._work.context.name

    def _shape(self, job: Job) -> JobShape:
        if job.trial not in self._trials:
            self._outcome.starts.append(self._executor.now())
        workload, timing = self._trials[job.trial] = self._costs.predict(self._work, job.hps, job.desc)
        self._disk.running(job.trial, timing)
        length = job.length(workload.epochs)
        folds = timing.folds(workload, length) if (job.pause_at or length) >= length else 0.0
        ending = (job.allowance.expected if job.allowance else timing).ending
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


def likely_models(work: Work, costs: StepCosts, records: list[TrialRecord], number: int | None) -> list[Model]:
    """Return what a simulated step hands on. With a scenario's number, as if its results had been that one's."""
    if work.role is not Role.SEARCH:
        return [
            Model(id=trial.id, hps=trial.hps, desc=trial.desc) for trial in records if not only_compares(trial.extras)
        ]
    objectives = work.context.outlook.objectives
    finished = [trial for trial in records if trial.status is Status.FINISHED]
    if number is not None or not finished:
        scenario = Scenario(number or 0, work.context.outlook)
        results = (
            (t, scenario.metrics(t.id, t.hps, 9, *costs.predict(work, t.hps, t.desc))) for t in finished or records
        )
        finished = [replace(trial, status=Status.FINISHED, performance=metrics) for trial, metrics in results]
    count = work.context.outlook.search and work.context.outlook.search.hand_on
    chosen = best_trials(finished, objectives, (), count) if count else pareto_front(finished, objectives)
    return as_many([Model(id=trial.id, hps=trial.hps, desc=trial.desc) for trial in chosen], work)


def as_many(models: list[Model], work: Work) -> list[Model]:
    """One training that shares weights stands for all the networks that it will find."""
    search = work.context.outlook.search
    if not (models and search and work.algorithm and work.algorithm.finds_several):
        return models
    count = search.hand_on or (_USUAL_FRONT if len(work.context.outlook.objectives) > 1 else 1)
    last = max(model.id for model in models)
    return models + [replace(models[0], id=last + number + 1) for number in range(count - len(models))]
